"""The preconditioner P = F Fᵀ + blockdiag(K − F Fᵀ) + μI, as a factor S with S Sᵀ = P⁻¹.

F captures the smooth part of K, and the blocks, which are leaves of nearby points, its rough part. With
L Lᵀ = blockdiag + μI and G = L⁻¹F, S = L⁻ᵀ(I − G W Gᵀ) for a small matrix W.

A fold's run needs P restricted to its own rows. Its held-out rows go last in each leaf, and since L is triangular, the
rest of L is then that restriction. So the first fold shares its factors with the run on all rows.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from gpucg.operators.landmarks import Landmarks
from gpucg.operators.linalg import add_to_diagonal, inverse_cholesky
from gpucg.operators.protocols import Kernel
from gpucg.runtime.communicator import Communicator
from gpucg_kernels.arrays import Array, namespace, on_device
from gpucg_kernels.problem import Shard
from gpucg_kernels.threads import in_order, thread_count


class Recipe(NamedTuple):
    kernel: Kernel
    x: Array
    landmarks: Landmarks
    mu: float
    dtype: str


class SplitPreconditioner:
    """Each rank builds and applies the factors of its own leaves."""

    def __init__(self, recipe: Recipe, roots: Array, leaves: Array, comm: Communicator) -> None:
        """`roots` is (runs, rows): the square roots of each run's weights."""
        x, xp = recipe.x, namespace(recipe.x)
        self.comm, self.xp, self.rows, self.leaves = comm, xp, len(x), leaves.shape
        self.mine = comm.shard.of(len(leaves))
        roots = xp.concatenate([roots, xp.zeros((len(roots), leaves.size - len(x)))], axis=1)
        self.groups = [slice(0, 2), *(slice(v, v + 1) for v in range(2, len(roots)))]
        self.factors = [_Factors(recipe, roots[runs], leaves[self.mine], comm) for runs in self.groups]

    @staticmethod
    def memory(rows: int, rank: int, leaf: int, runs: int, itemsize: int) -> int:
        """L⁻¹ and G for each group of runs, and the small matrices."""
        return itemsize * rows * (leaf + rank) * max(1, runs - 1) + 8 * 16 * rank**2

    @staticmethod
    def working_memory(rows: int, rank: int, leaf: int, threads: int, device: bool) -> int:
        """For the leaves that are built at once."""
        return 2**31 if device and rows > 2**16 else 3 * 8 * leaf * (leaf + rank) * threads

    def apply(self, u: Array) -> Array:
        """S u."""
        out, own = self.xp.zeros(u.shape), u.reshape(*u.shape[:2], *self.leaves)[:, :, self.mine]
        for runs, factors in zip(self.groups, self.factors, strict=True):
            out[runs][:, :, factors.order] = factors.apply(own[runs])
        return self.comm.sum(out)[:, :, : self.rows]

    def apply_transposed(self, r: Array) -> Array:
        """Sᵀ r."""
        out = self.xp.zeros((*r.shape[:2], *self.leaves))
        for runs, factors in zip(self.groups, self.factors, strict=True):
            out[runs, :, self.mine] = factors.apply_transposed(r[runs][:, :, factors.order % self.rows])
        return self.comm.sum(out.reshape(*r.shape[:2], -1))


def _middle(gram: Array) -> Array:
    """With C Cᵀ = I + GᵀG, W = C⁻ᵀ(C + I)⁻¹ makes I − G W Gᵀ a square root of (I + G Gᵀ)⁻¹."""
    inverse = inverse_cholesky(add_to_diagonal(gram, 1.0))
    return inverse.T @ namespace(gram).linalg.solve(add_to_diagonal(inverse.copy(), 1.0), inverse)


class _Factors:
    """L⁻¹, G and each run's W, for runs that differ only in the last rows of each leaf.

    Vectors come and go as (runs, targets, leaves, rows in a leaf).
    """

    def __init__(self, recipe: Recipe, roots: Array, leaves: Array, comm: Communicator) -> None:
        kernel, x, landmarks, mu, dtype = recipe
        xp, (count, size), rank = namespace(x), leaves.shape, len(landmarks.points)
        self.xp, self.comm, self.threaded = xp, comm, not on_device(x)
        held_last = xp.argsort((roots[-1][leaves] == 0) * size + xp.arange(size), axis=1)
        self.order = xp.take_along_axis(leaves, held_last, axis=1)
        self.active = (roots[:, self.order] > 0)[:, None]
        self.inverse, self.smooth = xp.empty((count, size, size), dtype), xp.empty((count, size, rank), dtype)

        def build(part: slice, working: str) -> Array:
            points, weights = x[self.order[part] % len(x)], roots[0][self.order[part]][:, :, None].astype(working)
            features = landmarks.features(kernel, points, working)
            rough = kernel.block(points, points, working)
            rough -= features @ features.swapaxes(1, 2)
            rough *= weights
            rough *= weights.swapaxes(1, 2)
            self.inverse[part] = inverse = inverse_cholesky(add_to_diagonal(rough, mu))
            self.smooth[part] = (inverse * weights.swapaxes(1, 2)) @ features
            smooth = self.smooth[part].reshape(-1, rank).astype(working, copy=False)
            gram = smooth.T @ smooth
            left_out = (smooth[(active[0] ^ self.active[0, 0])[part].ravel()] for active in self.active[1:])
            return xp.stack([gram, *(gram - rows.T @ rows for rows in left_out)])

        def build_quickly(part: slice) -> Array:
            # Rounding here only makes the preconditioner a little worse, unless it makes a block indefinite.
            with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
                if rough_enough and xp.isfinite(grams := build(part, "float32")).all():
                    return grams
            return build(part, "float64")

        rough_enough = dtype == "float32" and kernel.stationary and mu > 0.001 * float(roots.max()) ** 2
        step = max(1, (2**18 if self.threaded else 2**25) // (size * max(size, rank)))
        parts = [slice(start, start + step) for start in range(0, count, step)]
        grams = comm.sum(sum(in_order(build_quickly, parts, self.threaded), xp.zeros((len(roots), rank, rank))))
        middle, mine = xp.zeros_like(grams), comm.mine(range(len(grams)))
        for run, matrix in zip(mine, in_order(lambda v: _middle(grams[v]), mine, self.threaded), strict=True):
            middle[run] = matrix
        self.middle = comm.sum(middle)

    def apply(self, u: Array) -> Array:
        return self._by_leaf(self._correct(u * self.active, self.middle.swapaxes(1, 2)), self.inverse)

    def apply_transposed(self, r: Array) -> Array:
        u = self._by_leaf(r, self.inverse, transposed=True) * self.active
        return self._correct(u, self.middle)

    def _correct(self, u: Array, middle: Array) -> Array:
        """u − u G middle Gᵀ, on each run's own rows."""
        small = self.comm.sum(self._by_leaf(u, self.smooth).sum(axis=2, dtype=float)) @ middle
        spread = self.xp.broadcast_to(small[:, :, None], (*u.shape[:3], small.shape[-1]))
        return u - self._by_leaf(spread, self.smooth, transposed=True) * self.active

    def _by_leaf(self, u: Array, matrices: Array, transposed: bool = False) -> Array:
        """Each leaf's stretch of `u` times that leaf's matrix."""
        runs, targets, count, size = u.shape
        rows = u.transpose(2, 0, 1, 3).astype(self.inverse.dtype, order="C").reshape(count, runs * targets, size)
        threads = thread_count() if self.threaded and self.smooth.size > 2**21 else 1
        parts = [Shard(index, threads).of(count) for index in range(threads)]

        def multiply(part: slice) -> Array:
            # CuPy copies a transposed batch before it multiplies, so the small operand is the one to transpose.
            return (
                (matrices[part] @ rows[part].swapaxes(1, 2)).swapaxes(1, 2)
                if transposed
                else rows[part] @ matrices[part]
            )

        out = self.xp.concatenate(list(in_order(multiply, parts)))
        return out.reshape(count, runs, targets, out.shape[-1]).transpose(1, 2, 0, 3)
