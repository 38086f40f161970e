"""The variance of a Gaussian process with covariance k, given noisy rows: k(x, x) − kᵀ(K + noise)⁻¹k."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import scipy.linalg
from sklearn.neighbors import NearestNeighbors

from gpucg.operators.landmarks import PivotedCholesky
from gpucg.operators.leaves import split_into_leaves
from gpucg.operators.linalg import add_to_diagonal, inverse_cholesky
from gpucg.operators.protocols import Kernel
from gpucg_kernels.arrays import Array, is_sparse, namespace, on_device, squared_norms, to_host
from gpucg_kernels.dense import squared_distances
from gpucg_kernels.threads import in_order

EXACT_ROWS = 2048
LEAST_EXACT_NOISE, LEAST_NOISE = 1e-12, 1e-10
"""As fractions of k(x, x). Below them, float64 cannot factor the whole matrix, and its blocks' remainders."""
MANY_ROWS = 2**14
LANDMARKS, NEIGHBOURS = 512, 128
LANDMARKS_OF_MANY, NEIGHBOURS_OF_MANY = 256, 80
QUICK_NEIGHBOURS = 48
POOL_PER_LANDMARK, LEAF_ROWS = 8, 128
FEATURED_ROWS = 2**17
"""The most rows whose features are in memory at once."""
TREE_WIDTH = 5
"""For wider points, comparing all pairs is quicker than a k-d tree."""
HOST_ENTRIES, DEVICE_ENTRIES = 2**18, 2**25


class Variance(Protocol):
    """With `quick`, it may be a little too large, and takes a fraction of the time."""

    def at(self, x: Array, quick: bool) -> Array: ...

    def left_out(self, rows: Array, quick: bool) -> Array:
        """At each of these of its own rows, given all the others."""


def conditioned(kernel: Kernel, points: Array, noise: Array) -> Variance:
    """`noise` is each row's variance, beside the points."""
    return (ExactVariance if points.shape[0] <= EXACT_ROWS else LocalVariance)(kernel, points, noise)


class ExactVariance:
    def __init__(self, kernel: Kernel, points: Array, noise: Array) -> None:
        self.kernel, self.points, self.noise = kernel, points, _resolvable(kernel, points, noise, LEAST_EXACT_NOISE)
        gram = to_host(add_to_diagonal(kernel.exact_block(points, points), self.noise))
        # LAPACK's substitution stays accurate at the least noise, which `inverse_cholesky` does not.
        inverse, _ = scipy.linalg.lapack.dtrtri(scipy.linalg.cholesky(gram, lower=True), lower=1)
        self.inverse_factor = namespace(points).asarray(inverse)

    def at(self, x: Array, quick: bool) -> Array:
        def unexplained(part: slice) -> Array:
            whitened = self.kernel.exact_block(x[part], self.points) @ self.inverse_factor.T
            return self.kernel.diagonal(x[part]) - squared_norms(whitened)

        return _in_parts(unexplained, x, len(self.noise)).clip(0)

    def left_out(self, rows: Array, quick: bool) -> Array:
        return (1 / squared_norms(self.inverse_factor[:, rows].T) - self.noise[rows]).clip(0)

    def left_out_residuals(self, y: Array) -> Array:
        """Of the process's own mean."""
        return (self.inverse_factor @ y) @ self.inverse_factor / squared_norms(self.inverse_factor.T)

    def gap_residuals(self, y: Array, regions: int) -> Array:
        """Each row's residual were its whole region left out, in standard deviations, on the host."""
        factor, y, residuals = to_host(self.inverse_factor), to_host(y), np.zeros(len(y))
        dual = (factor @ y) @ factor
        for leaf in to_host(split_into_leaves(self.points, -(-len(y) // regions))):
            rows = leaf[leaf < len(y)]
            # The covariance is the inverse of these columns' Gram matrix, which is too ill-conditioned to form.
            root = np.linalg.inv(np.linalg.qr(factor[:, rows], mode="r"))
            residuals[rows] = root @ (dual[rows] @ root) / np.sqrt(squared_norms(root))
        return residuals


class LocalVariance:
    """k is split into a smooth part, φ(x)·φ(z) on some landmarks, and a rough remainder.

    Every row informs the smooth part, with the remainder counted as noise that is correlated within leaves of nearby
    rows. Only the rows nearest to a query inform the rough part.
    """

    def __init__(self, kernel: Kernel, points: Array, noise: Array) -> None:
        self.kernel, self.points, self.noise = kernel, points, _resolvable(kernel, points, noise, LEAST_NOISE)
        self.xp, rows = namespace(points), points.shape[0]
        rank, self.neighbours = (
            (LANDMARKS, NEIGHBOURS) if rows <= MANY_ROWS else (LANDMARKS_OF_MANY, NEIGHBOURS_OF_MANY)
        )
        pool = np.random.default_rng(0).permutation(rows)[: POOL_PER_LANDMARK * rank]
        pivoting = PivotedCholesky(kernel, points[self.xp.asarray(pool)], LEAST_NOISE, seed=0)
        pivoting.extend(rank)
        self.landmarks = pivoting.landmarks()
        self.rank = len(self.landmarks.inverse_factor)
        leaves = split_into_leaves(points, LEAF_ROWS)
        groups = [leaves[part] for part in _parts(leaves, LEAF_ROWS * self.rank)]
        precision = sum(in_order(self._information, groups, not on_device(points)))
        self.whitening = inverse_cholesky(add_to_diagonal(precision, 1.0))
        """Its square is the covariance of the smooth part's weights."""
        self._search = _Search(points)

    def at(self, x: Array, quick: bool) -> Array:
        return self._conditioned(x, quick, own_rows=None)

    def left_out(self, rows: Array, quick: bool) -> Array:
        return self._conditioned(self.points[rows], quick, own_rows=rows)

    def _information(self, leaves: Array) -> Array:
        """What these leaves add to the precision of the smooth part's weights."""
        rows, real = leaves % len(self.noise), (leaves < len(self.noise))[:, :, None]
        features = self.landmarks.features(self.kernel, self.points[rows.ravel()]).reshape(*rows.shape, -1) * real
        rough = _blocks(self.kernel, self.points, rows, self.points, rows) * real * real.swapaxes(1, 2)
        rough -= features @ features.swapaxes(1, 2)
        whitened = inverse_cholesky(add_to_diagonal(rough, self.noise[rows])) @ features
        whitened = whitened.reshape(-1, self.rank)
        return whitened.T @ whitened

    def _conditioned(self, x: Array, quick: bool, own_rows: Array | None) -> Array:
        count = QUICK_NEIGHBOURS if quick else self.neighbours
        step = FEATURED_ROWS // (8 if len(self.noise) <= FEATURED_ROWS else count)
        batches = (slice(start, start + step) for start in range(0, x.shape[0], step))
        found = [self._batch(x[batch], count, None if own_rows is None else own_rows[batch]) for batch in batches]
        return self.xp.minimum(self.xp.concatenate(found), self.kernel.diagonal(x))

    def _batch(self, x: Array, count: int, own_rows: Array | None) -> Array:
        kernel, xp = self.kernel, self.xp
        nearest = self._search.nearest(x, count, own_rows)
        needed, places = xp.unique(nearest.ravel(), return_inverse=True)
        places, points = places.reshape(nearest.shape), self.points[needed]
        queries = xp.arange(x.shape[0])[:, None]
        features = _in_parts(lambda part: self.landmarks.features(kernel, points[part]), points, self.rank)

        def variance(part: slice) -> Array:
            own, near, rows = self.landmarks.features(kernel, x[part]), features[places[part]], nearest[part]
            among = _blocks(kernel, self.points, rows, self.points, rows) - near @ near.swapaxes(1, 2)
            towards = _blocks(kernel, self.points, rows, x, queries[part]) - near @ own[:, :, None]
            weights = xp.linalg.solve(add_to_diagonal(among, self.noise[rows]), towards)
            rough = (kernel.diagonal(x[part]) - squared_norms(own) - (weights * towards).sum(axis=(1, 2))).clip(0)
            smooth = squared_norms((own - (weights.swapaxes(1, 2) @ near)[:, 0]) @ self.whitening.T)
            if own_rows is not None:  # take back what the row itself told of the smooth part
                smooth /= (1 - smooth / (rough + self.noise[own_rows[part]])).clip(LEAST_NOISE)
            return rough + smooth

        return _in_parts(variance, x, count * self.rank // 2)


class _Search:
    def __init__(self, points: Array) -> None:
        self.points = points
        if not on_device(points):
            narrow = points.shape[1] <= TREE_WIDTH and not is_sparse(points)
            self._index = NearestNeighbors(algorithm="kd_tree" if narrow else "brute").fit(points)

    def nearest(self, x: Array, count: int, own_rows: Array | None) -> Array:
        """(queries, count) row numbers, none of them the query's own."""
        xp = namespace(x)

        def by_sorting(part: slice) -> Array:
            return xp.argsort(squared_distances(x[part], self.points), axis=1)[:, : count + 1].copy()

        if on_device(x):
            rows = _in_parts(by_sorting, x, self.points.shape[0])
        else:
            rows = self._index.kneighbors(x, count + 1, return_distance=False)
        return (
            rows[:, :count] if own_rows is None else xp.where(rows == own_rows[:, None], rows[:, -1:], rows)[:, :count]
        )


def _resolvable(kernel: Kernel, points: Array, noise: Array, least: float) -> Array:
    return noise.clip(least * (float(kernel.diagonal(points).mean()) or 1.0))


def _blocks(kernel: Kernel, x: Array, x_rows: Array, z: Array, z_rows: Array) -> Array:
    """k between x[x_rows[i]] and z[z_rows[i]], for each i. A sparse matrix has no batch axis."""
    if not is_sparse(x):
        return kernel.block(x[x_rows], z[z_rows])
    return namespace(x).stack([kernel.block(x[left], z[right]) for left, right in zip(x_rows, z_rows, strict=True)])


def _parts(x: Array, entries_per_row: int) -> list[slice]:
    step = max(1, (DEVICE_ENTRIES if on_device(x) else HOST_ENTRIES) // entries_per_row)
    return [slice(start, start + step) for start in range(0, x.shape[0], step)]


def _in_parts(function: Callable[[slice], Array], x: Array, entries_per_row: int) -> Array:
    return namespace(x).concatenate(list(in_order(function, _parts(x, entries_per_row), not on_device(x))))
