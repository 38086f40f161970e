"""Backends `numpy` and `cupy`: form one tile of K at a time and multiply by it. BLAS does the work at high d."""

from functools import partial

from gpucg_kernels import sparse
from gpucg_kernels.arrays import Array, namespace, on_device
from gpucg_kernels.dense import block, exact_block
from gpucg_kernels.formulas import measure
from gpucg_kernels.problem import Problem, Progress
from gpucg_kernels.strips import Extent, Strip, add_up, by_tiles


class TilesEngine:
    def __init__(self, problem: Problem) -> None:
        self.profile, self.dtype, self.weights = problem.profile, problem.dtype, problem.needed_weights()
        self.form = None if problem.has_sparse_points or measure(self.profile) in ("overlap", "block") else problem.form
        """None where the points are left to `dense.block`."""
        if self.form is None:
            self.x = self._weighted(problem.x)
            self.z = self.x if problem.symmetric else self._weighted(problem.z)
        else:
            self.x, self.z = problem.operands(1.0)
            # Rounding can take a zero distance below zero, where it has no root or logarithm.
            self.needs_sign = any(name in problem.formula.python() for name in ("sqrt", "log2"))
        # A tile should stay in cache, unless d is so high that the matrix product is all that matters.
        self.side = 8192 if on_device(self.x) else 256 if self.x.shape[1] < 100 else 1024
        self.strips = partial(Extent.of(problem).cut, 64 * self.side**2)

    def tile(self, rows: slice, columns: slice) -> Array:
        x, z = self.x[rows], self.z[columns]
        if self.form is None:
            return block(self.profile, x, z, self.dtype.name)
        if self.form == "difference":
            return exact_block(self.profile, x, z, self.weights).astype(self.dtype, copy=False)
        xp, r2 = namespace(x), x @ z.T
        return self.profile(xp.abs(r2, out=r2) if self.needs_sign else r2, xp)

    def product(self, v: Array, progress: Progress | None = None) -> Array:
        return by_tiles(self.tile, self.side, self.strips(len(v)), v.astype(self.dtype), self.x.shape[0], progress)

    def gap_product(self, v: Array) -> Array:
        xp, (count, features), side = namespace(v), self.x.shape, self.side
        v, manhattan = v.astype(self.dtype), measure(self.profile) == "manhattan"

        def run(strip: Strip) -> tuple[Array, None]:
            sums = xp.zeros((len(v), features, strip.bottom - strip.top))
            for i in range(0, sums.shape[2], side):
                rows = slice(strip.top + i, min(strip.top + i + side, strip.bottom))
                for j in range(strip.left, strip.right, side):
                    columns = slice(j, min(j + side, strip.right))
                    entries = self.tile(rows, columns)
                    for feature in range(features):
                        gaps = self.x[rows, feature, None] - self.z[columns, feature]
                        terms = entries * (xp.sign(gaps) if manhattan else gaps)
                        sums[:, feature, i : i + side] += v[:, columns] @ terms.T
            return sums.reshape(len(v) * features, -1), None

        outputs = len(v) * features
        return add_up(self.strips(outputs), run, xp.zeros((outputs, count))).reshape(len(v), features, count)

    def _weighted(self, points: Array) -> Array:
        """Float32 spares Tanimoto's dense tiles a conversion each. Other kernels need the digits."""
        weighted = points if self.weights is None else sparse.weighted(points, self.weights)
        return sparse.cast(weighted, self.dtype) if measure(self.profile) == "overlap" else weighted


class LinearEngine:
    """The linear kernel needs no tiles: K v is X (Zᵀ v)."""

    def __init__(self, problem: Problem) -> None:
        features, weights = problem.shard.of(problem.x.shape[1]), problem.weights(1.0)
        self.x = sparse.weighted(problem.x, weights)[:, features]
        self.z = self.x if problem.z is None else sparse.weighted(problem.z, weights)[:, features]

    def product(self, v: Array, progress: Progress | None = None) -> Array:
        return namespace(v).ascontiguousarray((self.x @ (self.z.T @ v.T)).T)
