"""A low-rank approximation of a kernel, on landmarks that randomly pivoted Cholesky picks."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from gpucg.operators.linalg import add_to_diagonal, inverse_cholesky
from gpucg.operators.protocols import Kernel
from gpucg_kernels.arrays import Array, namespace, on_device, squared_norms, to_host
from gpucg_kernels.threads import in_order, threaded_blas

TILE_ENTRIES = 2**16


def large_block(kernel: Kernel, x: Array, z: Array, dtype: str = "float64") -> Array:
    """`kernel.block` of two lists of points. On the host it goes by tiles, whose temporaries stay in cache."""
    if on_device(x):
        return kernel.block(x, z, dtype)
    out, step = np.empty((len(x), len(z)), dtype), max(32, TILE_ENTRIES // len(z))

    def fill(start: int) -> None:
        out[start : start + step] = kernel.block(x[start : start + step], z, dtype)

    list(in_order(fill, range(0, len(x), step)))
    return out


class Landmarks(NamedTuple):
    """Points whose features k(x, points) · inverse_factorᵀ have inner products close to k."""

    points: Array
    inverse_factor: Array
    residual: float
    """The mean of k(x, x) that they leave unexplained."""

    def features(self, kernel: Kernel, x: Array, dtype: str = "float64") -> Array:
        flat = x.reshape(-1, x.shape[-1])
        features = kernel.block(self.points, flat, dtype).T @ self.inverse_factor.T.astype(dtype, copy=False)
        return features.reshape(*x.shape[:-1], len(self.points))


class PivotedCholesky:
    """K + jitter·I ≈ FᵀF on a pool of points, with pivots drawn in proportion to the weighted residual.

    The jitter bounds the inverse factor, and so the rounding error that products with it can amplify.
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
        self.weights = np.broadcast_to(weights, len(pool))
        typical = float(np.median(self.left) or 1)
        self.jitter, self.least = jitter * typical, min(jitter, least) * typical
        self.factor = self.xp.empty((0, len(pool)), dtype)
        self.pivots: list[int] = []
        self._random = np.random.default_rng(seed)

    @property
    def residual(self) -> float:
        free = np.delete(np.arange(len(self.pool)), self.pivots)
        return float(np.average(self.left[free].clip(0), weights=self.weights[free])) if free.size else 0.0

    def extend(self, rank: int) -> None:
        """Grow to `rank` pivots, or until no more than the jitter, or `least`, is left to explain."""
        xp, rank = self.xp, min(rank, len(self.pool))
        factor, most = xp.empty((rank, len(self.pool)), self.factor.dtype), 1024 if on_device(self.pool) else 256
        factor[: len(self.factor)] = self.factor
        while (done := len(self.pivots)) < rank and (self.left.max() > self.least or not done):
            chosen, inverse = self._draw(factor[:done], min(rank - done, max(32, min(done // 2, most))))
            new = factor[done : done + len(chosen)]
            self._eliminate(xp.asarray(chosen), xp.asarray(inverse.astype(factor.dtype)), factor[:done], new)
            self.left[chosen] = 0
            self.pivots += chosen.tolist()
        self.factor = factor[: len(self.pivots)]

    def release_factor(self) -> Array:
        """F, of which this keeps no copy. It cannot be extended afterwards."""
        factor, self.factor = self.factor, None
        return factor

    def landmarks(self) -> Landmarks:
        points = self.pool[self.xp.asarray(self.pivots)]
        gram = add_to_diagonal(large_block(self.kernel, points, points), self.jitter)
        with threaded_blas():
            return Landmarks(points, inverse_cholesky(gram), self.residual)

    def _eliminate(self, pivots: Array, inverse: Array, factor: Array, new: Array) -> None:
        """Fill `new` with the factor's rows for these pivots."""
        points, known = self.pool[pivots], factor[:, pivots].T
        step = len(self.pool) if on_device(points) else 512

        def fill(start: int) -> None:
            part = slice(start, start + step)
            rows = self.kernel.block(points, self.pool[part], new.dtype.name)
            rows -= known @ factor[:, part]
            new[:, part] = rows = inverse @ rows
            self.left[part] -= to_host(squared_norms(rows.T))

        list(in_order(fill, range(0, len(self.pool), step)))
        new[:, pivots] += self.jitter * inverse

    def _draw(self, factor: Array, count: int) -> tuple[Array, Array]:
        """Up to `count` new pivots that do not repeat one another, and the inverse factor of their block."""
        eligible = np.flatnonzero(self.left > min(self.least, self.left.max() - self.least * 1e-6))
        # A race of exponential clocks samples without replacement, and rounding hardly ever changes its result.
        clocks = self._random.exponential(size=len(self.left))[eligible]
        drawn = eligible[np.argsort(-(self.weights * self.left)[eligible] / clocks)[:count]]
        index = self.xp.asarray(drawn)
        points, known = self.pool[index], factor[:, index]
        schur = add_to_diagonal(to_host(self.kernel.block(points, points) - known.T @ known), self.jitter)
        lower, order, rank, _ = lapack.dpstrf(schur, tol=0.05 * float(np.median(schur.diagonal())), lower=1)
        inverse, _ = lapack.dtrtri(np.tril(lower[:rank, :rank]), lower=1)
        return drawn[order[:rank] - 1], inverse
