"""The preconditioner P = F Fᵀ + blockdiag(K − F Fᵀ) + μI, as a factor S with S Sᵀ = P⁻¹.

F captures the smooth part of K, and the blocks, which are leaves of nearby points, its rough part. With
L Lᵀ = blockdiag + μI and G = L⁻¹F, S = L⁻ᵀ(I − G W Gᵀ) for a small matrix W.

A twin needs P restricted to its own rows. Its held-out rows go last in each leaf, and since L is triangular, the
rest of L is then that restriction. So the first twin shares its factors with the real run.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from gpucg.operators.linalg import Landmarks, add_to_diagonal, inverse_cholesky
from gpucg.runtime.communicator import Communicator
from gpucg_kernels.arrays import Array, namespace, on_device
from gpucg_kernels.dense import block
from gpucg_kernels.formulas import Profile, is_radial
from gpucg_kernels.problem import Shard
from gpucg_kernels.threads import in_order, thread_count


def split_into_leaves(x: Array, leaf: int) -> Array:
    """(leaves, at most `leaf`) row numbers, by halving along principal axes. Those past len(x) are fillers."""
    xp, levels = namespace(x), max(0, -(-len(x) // leaf) - 1).bit_length()
    order = xp.arange(-(-len(x) >> levels) << levels)[None]
    for _ in range(levels):
        sample = x[order[:, :: max(1, order.shape[1] // 256)] % len(x)]
        sample -= sample.mean(axis=1, keepdims=True)
        axis = sample[:, :1] - sample[:, -1:]
        for _ in range(6):
            axis = (axis @ sample.swapaxes(1, 2)) @ sample
            axis /= xp.maximum(xp.abs(axis).max(axis=2, keepdims=True), 1e-300)
        halves = xp.argsort((x[order % len(x)] * axis).sum(axis=2), axis=1)
        order = xp.take_along_axis(order, halves, axis=1).reshape(2 * len(order), -1)
    return order


class Recipe(NamedTuple):
    profile: Profile
    x: Array
    landmarks: Landmarks
    mu: float
    dtype: str


class Whitener:
    """Each member of the team builds and applies the factors of its own leaves."""

    def __init__(self, recipe: Recipe, roots: Array, leaves: Array, team: Communicator) -> None:
        """`roots` is (variants, rows): the square roots of each variant's weights."""
        x, xp = recipe.x, namespace(recipe.x)
        self.team, self.xp, self.rows, self.leaves = team, xp, len(x), leaves.shape
        self.mine = team.shard.of(len(leaves))
        roots = xp.concatenate([roots, xp.zeros((len(roots), leaves.size - len(x)))], axis=1)
        self.groups = [slice(0, 2), *(slice(v, v + 1) for v in range(2, len(roots)))]
        self.factors = [_Factors(recipe, roots[variants], leaves[self.mine], team) for variants in self.groups]

    def expand(self, u: Array) -> Array:
        """S u."""
        out, own = self.xp.zeros(u.shape), u.reshape(*u.shape[:2], *self.leaves)[:, :, self.mine]
        for variants, factors in zip(self.groups, self.factors, strict=True):
            out[variants][:, :, factors.order] = factors.expand(own[variants])
        return self.team.sum(out)[:, :, : self.rows]

    def contract(self, r: Array) -> Array:
        """Sᵀ r."""
        out = self.xp.zeros((*r.shape[:2], *self.leaves))
        for variants, factors in zip(self.groups, self.factors, strict=True):
            out[variants, :, self.mine] = factors.contract(r[variants][:, :, factors.order % self.rows])
        return self.team.sum(out.reshape(*r.shape[:2], -1))


def _middle(gram: Array) -> Array:
    """With C Cᵀ = I + GᵀG, W = C⁻ᵀ(C + I)⁻¹ makes I − G W Gᵀ a square root of (I + G Gᵀ)⁻¹."""
    inverse = inverse_cholesky(add_to_diagonal(gram, 1.0))
    return inverse.T @ namespace(gram).linalg.solve(add_to_diagonal(inverse.copy(), 1.0), inverse)


class _Factors:
    """L⁻¹, G and each variant's W, for variants that differ only in the last rows of each leaf.

    Vectors come and go as (variants, problems, leaves, rows in a leaf).
    """

    def __init__(self, recipe: Recipe, roots: Array, leaves: Array, team: Communicator) -> None:
        profile, x, landmarks, mu, dtype = recipe
        xp, (count, size), rank = namespace(x), leaves.shape, len(landmarks.points)
        self.xp, self.team, self.threaded = xp, team, not on_device(x)
        held_last = xp.argsort((roots[-1][leaves] == 0) * size + xp.arange(size), axis=1)
        self.order = xp.take_along_axis(leaves, held_last, axis=1)
        self.active = (roots[:, self.order] > 0)[:, None]
        self.inverse, self.smooth = xp.empty((count, size, size), dtype), xp.empty((count, size, rank), dtype)

        def build(part: slice, working: str) -> Array:
            points, weights = x[self.order[part] % len(x)], roots[0][self.order[part]][:, :, None].astype(working)
            features = landmarks.features(profile, points, working)
            rough = block(profile, points, points, working)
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
                if rough_enough and np.isfinite(grams := build(part, "float32")).all():
                    return grams
            return build(part, "float64")

        rough_enough = (
            self.threaded and dtype == "float32" and is_radial(profile) and mu > 0.001 * float(roots.max()) ** 2
        )
        step = max(1, (2**18 if self.threaded else 2**25) // (size * max(size, rank)))
        parts = [slice(start, start + step) for start in range(0, count, step)]
        grams = team.sum(sum(in_order(build_quickly, parts, self.threaded), xp.zeros((len(roots), rank, rank))))
        middle, mine = xp.zeros_like(grams), team.mine(range(len(grams)))
        for variant, matrix in zip(mine, in_order(lambda v: _middle(grams[v]), mine, self.threaded), strict=True):
            middle[variant] = matrix
        self.middle = team.sum(middle)

    def expand(self, u: Array) -> Array:
        return self._by_leaf(self._correct(u * self.active, self.middle.swapaxes(1, 2)), self.inverse)

    def contract(self, r: Array) -> Array:
        u = self._by_leaf(r, self.inverse, transposed=True) * self.active
        return self._correct(u, self.middle)

    def _correct(self, u: Array, middle: Array) -> Array:
        """u − u G middle Gᵀ, on each variant's own rows."""
        small = self.team.sum(self._by_leaf(u, self.smooth).sum(axis=2, dtype=float)) @ middle
        spread = self.xp.broadcast_to(small[:, :, None], (*u.shape[:3], small.shape[-1]))
        return u - self._by_leaf(spread, self.smooth, transposed=True) * self.active

    def _by_leaf(self, u: Array, matrices: Array, transposed: bool = False) -> Array:
        """Each leaf's stretch of `u` times that leaf's matrix."""
        variants, problems, count, size = u.shape
        rows = u.transpose(2, 0, 1, 3).astype(self.inverse.dtype, order="C").reshape(count, variants * problems, size)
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
        return out.reshape(count, variants, problems, out.shape[-1]).transpose(1, 2, 0, 3)
