"""Backends `numpy` and `cupy`: form one tile of K at a time and multiply by it. BLAS does the work at high d."""

import numpy as np

from gpucg_kernels.arrays import Array, namespace, on_device
from gpucg_kernels.dense import exact_block
from gpucg_kernels.problem import Problem, Progress
from gpucg_kernels.strips import Strip, add_up, cut


class TilesEngine:
    def __init__(self, problem: Problem) -> None:
        self.profile, self.form = problem.profile, problem.form
        # Rounding can take a zero distance below zero, where it has no root or logarithm.
        self.needs_sign = any(name in problem.formula.python() for name in ("sqrt", "log2"))
        self.x, self.z = problem.operands(1.0)
        self.weights = None if (problem.lengthscale == 1).all() else problem.weights(1.0)
        # A tile should stay in cache, unless d is so high that the matrix product is all that matters.
        self.side = 8192 if on_device(self.x) else 256 if self.x.shape[1] < 100 else 1024
        self.strips = cut(problem, 64 * self.side**2)

    def tile(self, rows: slice, columns: slice) -> Array:
        x, z, xp = self.x[rows], self.z[columns], namespace(self.x)
        if self.form == "difference":
            return exact_block(self.profile, x, z, self.weights).astype(x.dtype, copy=False)
        r2 = x @ z.T
        return self.profile(xp.abs(r2, out=r2) if self.needs_sign else r2, xp)

    def product(self, v: Array, progress: Progress | None = None) -> Array:
        xp, side = namespace(v), self.side
        v = v.astype(self.x.dtype)

        def run(strip: Strip) -> tuple[Array, Array]:
            top, bottom, left, right, mirror = strip
            sums, mirrored = xp.zeros((len(v), bottom - top)), xp.zeros((len(v), right - mirror))
            with np.errstate(all="ignore"):  # the guard finds overflow
                for i in range(top, bottom, side):
                    rows = slice(i, min(i + side, bottom))
                    for begin, end in ((left, mirror), (mirror, right)):
                        for j in range(begin, end, side):
                            columns = slice(j, min(j + side, end))
                            tile = self.tile(rows, columns)
                            sums[:, i - top : i - top + side] += v[:, columns] @ tile.T
                            if j >= mirror:
                                mirrored[:, j - mirror : j - mirror + side] += v[:, rows] @ tile
            return sums, mirrored

        return add_up(self.strips, run, v, len(self.x), progress)


class LinearEngine:
    """The linear kernel needs no tiles: K v is X (Zᵀ v)."""

    def __init__(self, problem: Problem) -> None:
        self.features = problem.shard.of(problem.x.shape[1])
        self.x = problem.scaled(problem.x, 1.0)[0][:, self.features]
        self.z = self.x if problem.z is None else problem.scaled(problem.z, 1.0)[0][:, self.features]

    def product(self, v: Array, progress: Progress | None = None) -> Array:
        return (v @ self.z) @ self.x.T
