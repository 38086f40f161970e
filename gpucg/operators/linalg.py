"""Dense factorisations that NumPy and CuPy both lack."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from gpucg_kernels.arrays import Array, namespace, on_device, squared_norms, to_host
from gpucg_kernels.dense import block, diagonal, large_block
from gpucg_kernels.formulas import Profile
from gpucg_kernels.threads import in_order, threaded_blas

PIECE_FLOPS = 3e10


def times(a: Array, b: Array) -> Array:
    """a @ b. BLAS does not answer Ctrl-C, so on the host a large product goes in pieces."""
    step = max(256, int(PIECE_FLOPS / (2 * a.size + 1)))
    if on_device(a) or b.shape[-1] <= step:
        return a @ b
    return np.concatenate([a @ b[..., start : start + step] for start in range(0, b.shape[-1], step)], axis=-1)


def lower_gram(rows: Array) -> Array:
    """The lower triangle of rows rowsᵀ, in float64. OpenBLAS's own threads can crash on this from 16,000 rows."""
    xp, size = namespace(rows), len(rows)
    out, step = xp.zeros((size, size)), 4096 if on_device(rows) else 512

    def fill(corner: tuple[int, int]) -> None:
        top, left = (slice(start, start + step) for start in corner)
        out[top, left] = rows[top] @ rows[left].T

    corners = [(top, left) for top in range(0, size, step) for left in range(0, top + 1, step)]
    list(in_order(fill, corners, not on_device(rows)))
    return out


def inverse_cholesky(matrices: Array) -> Array:
    """L⁻¹ with L Lᵀ = matrix, from its lower triangle, over any batch axes. By halves, so that products do the work."""
    xp, size = namespace(matrices), matrices.shape[-1]
    if size <= (64 if on_device(matrices) else 24):
        return xp.linalg.inv(xp.linalg.cholesky(matrices)) * xp.tri(size, dtype=matrices.dtype)
    half, out = size // 2, xp.zeros_like(matrices)
    first = out[..., :half, :half] = inverse_cholesky(matrices[..., :half, :half])
    below = times(matrices[..., half:, :half], first.swapaxes(-1, -2))
    second = inverse_cholesky(matrices[..., half:, half:] - times(below, below.swapaxes(-1, -2)))
    out[..., half:, half:], out[..., half:, :half] = second, -times(second, times(below, first))
    return out


def add_to_diagonal(matrices: Array, values: Array | float) -> Array:
    index = namespace(matrices).arange(matrices.shape[-1])
    matrices[..., index, index] += values
    return matrices


class Landmarks(NamedTuple):
    """Points whose features k(x, points) · inverse_factorᵀ have inner products close to k."""

    points: Array
    inverse_factor: Array
    residual: float
    """The mean of k(x, x) that they leave unexplained."""

    def features(self, profile: Profile, x: Array, dtype: str = "float64") -> Array:
        flat = x.reshape(-1, x.shape[-1])
        features = block(profile, self.points, flat, dtype).T @ self.inverse_factor.T.astype(dtype, copy=False)
        return features.reshape(*x.shape[:-1], len(self.points))


class PivotedCholesky:
    """K + jitter·I ≈ FᵀF on a pool of points, with pivots drawn in proportion to the weighted residual.

    The jitter bounds the inverse factor, and so the rounding error that products with it can amplify.
    """

    def __init__(
        self,
        profile: Profile,
        pool: Array,
        jitter: float,
        seed: int,
        weights: Array | float = 1.0,
        least: float = np.inf,
        dtype: str = "float64",
    ) -> None:
        self.profile, self.pool, self.xp = profile, pool, namespace(pool)
        self.left = to_host(diagonal(profile, pool))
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

    def landmarks(self) -> Landmarks:
        points = self.pool[self.xp.asarray(self.pivots)]
        gram = add_to_diagonal(large_block(self.profile, points, points), self.jitter)
        with threaded_blas():
            return Landmarks(points, inverse_cholesky(gram), self.residual)

    def _eliminate(self, pivots: Array, inverse: Array, factor: Array, new: Array) -> None:
        """Fill `new` with the factor's rows for these pivots."""
        points, known = self.pool[pivots], factor[:, pivots].T
        step = len(self.pool) if on_device(points) else 512

        def fill(start: int) -> None:
            part = slice(start, start + step)
            rows = block(self.profile, points, self.pool[part], new.dtype.name)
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
        schur = add_to_diagonal(to_host(block(self.profile, points, points) - known.T @ known), self.jitter)
        lower, order, rank, _ = lapack.dpstrf(schur, tol=0.05 * float(np.median(schur.diagonal())), lower=1)
        inverse, _ = lapack.dtrtri(np.tril(lower[:rank, :rank]), lower=1)
        return drawn[order[:rank] - 1], inverse
