"""A low-rank approximation of a kernel, on landmarks that randomly pivoted Cholesky picks."""

from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from gpucg.data.weights import priority_sample
from gpucg.operators.linalg import add_to_diagonal, inverse_cholesky
from gpucg.operators.protocols import Kernel
from gpucg_kernels.arrays import Array, is_sparse, namespace, on_device, squared_norms, to_host
from gpucg_kernels.threads import in_order, threaded_blas

TILE_ENTRIES = 2**16
THREADED_ORDER = 800
"""A smaller factorisation, such as any cell's, gains nothing from threads."""


def large_block(kernel: Kernel, x: Array, z: Array, dtype: str = "float64") -> Array:
    """`kernel.block` of two lists of points. On the host it goes by tiles, whose temporaries stay in cache."""
    if on_device(x) or is_sparse(x):
        return kernel.block(x, z, dtype)
    out, step = np.empty((x.shape[0], z.shape[0]), dtype), max(32, TILE_ENTRIES // z.shape[0])

    def fill(start: int) -> None:
        out[start : start + step] = kernel.block(x[start : start + step], z, dtype)

    list(in_order(fill, range(0, x.shape[0], step)))
    return out


class Landmarks(NamedTuple):
    """Points whose features k(x, points) · inverse_factorᵀ have inner products close to k."""

    points: Array
    inverse_factor: Array
    residual: float
    """The mean of k(x, x) that they leave unexplained."""

    def features(self, kernel: Kernel, x: Array, dtype: str = "float64") -> Array:
        flat = x if is_sparse(x) else x.reshape(-1, x.shape[-1])
        features = kernel.block(self.points, flat, dtype).T @ self.inverse_factor.T.astype(dtype, copy=False)
        return features.reshape(*x.shape[:-1], self.points.shape[0])


class PivotedCholesky:
    """K + jitter·I ≈ FᵀF on a pool of points, with pivots drawn in proportion to the weighted residual.

    The jitter bounds the inverse factor, and so the rounding error that products with it can amplify.
    F's columns are the pool's points in `order`, pivots first. So F is zero below its diagonal, which saves work.
    """

    def __init__(
        self,
        kernel: Kernel,
        pool: Array,
        jitter: float,
        seed: int,
        weights: Array | float = 1.0,
        least: float = np.inf,
        dtype: str = "float64",
    ) -> None:
        self.kernel, self.pool, self.xp = kernel, pool, namespace(pool)
        self.left = to_host(kernel.diagonal(pool))
        self.weights = np.full(pool.shape[0], weights, float)
        typical = float(np.median(self.left) or 1)
        self.jitter, self.least = jitter * typical, min(jitter, least) * typical
        self.factor = self.xp.empty((0, pool.shape[0]), dtype)
        self.order, self.rank = np.arange(pool.shape[0]), 0
        self._random = np.random.default_rng(seed)

    @property
    def pivots(self) -> Array:
        return self.order[: self.rank]

    @property
    def residual(self) -> float:
        free = self.order[self.rank :]
        return float(np.average(self.left[free].clip(0), weights=self.weights[free])) if free.size else 0.0

    def extend(self, rank: int) -> None:
        """Grow to `rank` pivots, or until no more than the jitter, or `least`, is left to explain."""
        xp, rank = self.xp, min(rank, len(self.order))
        factor, most = xp.zeros((rank, len(self.order)), self.factor.dtype), 1024 if on_device(self.pool) else 256
        factor[: self.rank] = self.factor
        while (done := self.rank) < rank and (self.left.max() > self.least or not done):
            chosen, inverse = self._draw(factor[:done], min(rank - done, max(32, min(done // 2, most))))
            self._bring_forward(chosen, factor[:done])
            self._eliminate(xp.asarray(inverse.astype(factor.dtype)), factor)
            self.left[chosen] = 0
            self.rank += len(chosen)
        self.factor = factor[: self.rank]

    def thin(self, size: int) -> None:
        """Keep `size` points: the pivots, and a sample of the rest that favours the badly explained."""
        if size >= len(self.order):
            return
        free = self.order[self.rank :]
        importance = self.weights[free] * np.sqrt(np.maximum(self.left[free], self.least))
        drawn, stands_for = priority_sample(importance, size - self.rank, self._random)
        self.weights[free[drawn]] *= stands_for
        self.left[np.delete(free, drawn)] = 0
        kept = np.r_[: self.rank, self.rank + drawn]
        self.order, self.factor = self.order[kept], self.factor[:, self.xp.asarray(kept)]

    def release_factor(self) -> Array:
        """F, of which this keeps no copy. It cannot be extended afterwards."""
        factor, self.factor = self.factor, None
        return factor

    def landmarks(self) -> Landmarks:
        points = self.pool[self.xp.asarray(self.pivots)]
        gram = add_to_diagonal(large_block(self.kernel, points, points), self.jitter)
        # BLAS's threads are process-wide, so asking for them would change the rounding in cells fitted beside this one.
        with threaded_blas() if len(gram) > THREADED_ORDER else nullcontext():
            return Landmarks(points, inverse_cholesky(gram), self.residual)

    def _columns(self, points: Array) -> Array:
        columns = np.empty(self.pool.shape[0], int)
        columns[self.order] = np.arange(len(self.order))
        return columns[points]

    def _bring_forward(self, chosen: Array, factor: Array) -> None:
        """Move these points' columns up behind the pivots', and those that they displace to where they were."""
        old, new = self._columns(chosen), np.arange(self.rank, self.rank + len(chosen))
        source, target = np.r_[old, np.setdiff1d(new, old)], np.r_[new, np.setdiff1d(old, new)]
        self.order[target] = self.order[source]
        factor[:, self.xp.asarray(target)] = factor[:, self.xp.asarray(source)]

    def _eliminate(self, inverse: Array, factor: Array) -> None:
        """Fill the factor's rows for the next pivots, given the inverse factor of their block."""
        done, new = self.rank, slice(self.rank, self.rank + len(inverse))
        pool = self.pool[self.xp.asarray(self.order)]
        points, known = pool[new], factor[:done, new].T
        step = pool.shape[0] if on_device(points) else 512

        def fill(start: int) -> None:
            part = slice(start, start + step)
            rows = self.kernel.block(points, pool[part], factor.dtype.name)
            rows -= known @ factor[:done, part]
            factor[new, part] = rows = inverse @ rows
            self.left[self.order[part]] -= to_host(squared_norms(rows.T))

        list(in_order(fill, range(done, pool.shape[0], step)))
        factor[new, new] = self.xp.triu(factor[new, new] + self.jitter * inverse)

    def _draw(self, factor: Array, count: int) -> tuple[Array, Array]:
        """Up to `count` new pivots that do not repeat one another, and the inverse factor of their block."""
        eligible = np.flatnonzero(self.left > min(self.least, self.left.max() - self.least * 1e-6))
        # A race of exponential clocks samples without replacement, and rounding hardly ever changes its result.
        clocks = self._random.exponential(size=len(self.left))[eligible]
        drawn = eligible[np.argsort(-(self.weights * self.left)[eligible] / clocks)[:count]]
        points, known = self.pool[self.xp.asarray(drawn)], factor[:, self.xp.asarray(self._columns(drawn))]
        schur = add_to_diagonal(to_host(self.kernel.block(points, points) - known.T @ known), self.jitter)
        lower, order, rank, _ = lapack.dpstrf(schur, tol=0.05 * float(np.median(schur.diagonal())), lower=1)
        inverse, _ = lapack.dtrtri(np.tril(lower[:rank, :rank]), lower=1)
        return drawn[order[:rank] - 1], inverse
