"""The variance of a Gaussian process on many rows, at a cost that hardly grows with them.

k is split into a smooth part, φ(x)·φ(z) on some landmarks, and a rough remainder. Every row informs the smooth part,
with the remainder counted as noise that is correlated within leaves of nearby rows. Only the rows nearest to a query
inform the rough part, so the variance errs on the large side.
"""

from dataclasses import dataclass

import numpy as np
from sklearn import config_context
from sklearn.neighbors import NearestNeighbors

from gpucg.operators.landmarks import PivotedCholesky
from gpucg.operators.leaves import split_into_leaves
from gpucg.operators.linalg import add_to_diagonal, inverse_cholesky
from gpucg.operators.protocols import Kernel
from gpucg.uncertainty.exact import resolvable
from gpucg.uncertainty.pieces import in_pieces, pieces
from gpucg_kernels.arrays import Array, is_sparse, namespace, on_device, squared_norms
from gpucg_kernels.dense import squared_distances
from gpucg_kernels.threads import in_order

LEAST_NOISE = 1e-10
"""As a fraction of k(x, x). Below it, float64 cannot factor the remainders."""
POOL_PER_LANDMARK, LEAF_ROWS = 8, 128
FEATURED_ROWS = 2**17
"""The most rows whose features are in memory at once."""
BATCH_ROWS = 2**14
SEARCH_MB = 32
TREE_WIDTH = 5
"""For wider points, comparing all pairs is quicker than a k-d tree."""


class Split:
    def __init__(self, kernel: Kernel, points: Array, noise: Array, rank: int) -> None:
        self.kernel, self.points, self.noise = kernel, points, resolvable(kernel, points, noise, LEAST_NOISE)
        self.xp = namespace(points)
        pool = np.random.default_rng(0).permutation(len(noise))[: POOL_PER_LANDMARK * rank]
        pivoting = PivotedCholesky(kernel, points[self.xp.asarray(pool)], LEAST_NOISE, seed=0)
        pivoting.extend(rank)
        self.landmarks = pivoting.landmarks()
        self.rank = len(self.landmarks.inverse_factor)
        leaves = split_into_leaves(points, LEAF_ROWS)
        groups = [leaves[part] for part in pieces(leaves, LEAF_ROWS * self.rank)]
        precision = sum(in_order(self._information, groups, not on_device(points)))
        self.whitening = inverse_cholesky(add_to_diagonal(precision, 1.0))
        """Its square is the covariance of the smooth part's weights."""
        self._search = _Search(points)

    def given_neighbours(self, x: Array, count: int, own_rows: Array | None) -> Array:
        """The variance at x, with that many neighbours. If x are `own_rows`, each is left out."""
        kernel, xp = self.kernel, self.xp
        nearest = self._search.nearest(x, count, own_rows)
        needed, places = xp.unique(nearest.ravel(), return_inverse=True)
        places, points = places.reshape(nearest.shape), self.points[needed]
        queries = xp.arange(x.shape[0])[:, None]
        features = in_pieces(lambda part: self.landmarks.features(kernel, points[part]), points, self.rank)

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

        return in_pieces(variance, x, count * self.rank // 2)

    def _information(self, leaves: Array) -> Array:
        """What these leaves add to the precision of the smooth part's weights."""
        rows, real = leaves % len(self.noise), (leaves < len(self.noise))[:, :, None]
        features = self.landmarks.features(self.kernel, self.points[rows.ravel()]).reshape(*rows.shape, -1) * real
        rough = _blocks(self.kernel, self.points, rows, self.points, rows) * real * real.swapaxes(1, 2)
        rough -= features @ features.swapaxes(1, 2)
        whitened = inverse_cholesky(add_to_diagonal(rough, self.noise[rows])) @ features
        whitened = whitened.reshape(-1, self.rank)
        return whitened.T @ whitened


@dataclass(frozen=True)
class LocalVariance:
    split: Split
    neighbours: int
    share: float = 1.0
    """The true variance over this one, among the rows. Far from them, both are the prior's."""

    def at(self, x: Array) -> Array:
        return self._in_batches(x, own_rows=None)

    def left_out(self, rows: Array) -> Array:
        return self._in_batches(self.split.points[rows], own_rows=rows)

    def _in_batches(self, x: Array, own_rows: Array | None) -> Array:
        split, prior = self.split, self.split.kernel.diagonal(x)
        step = BATCH_ROWS if len(split.noise) <= FEATURED_ROWS else FEATURED_ROWS // self.neighbours
        found = split.xp.empty(x.shape[0])
        for start in range(0, len(found), step):
            batch = slice(start, start + step)
            found[batch] = split.given_neighbours(
                x[batch], self.neighbours, None if own_rows is None else own_rows[batch]
            )
        unexplained = (found / prior.clip(np.finfo(float).tiny)).clip(0, 1)
        return prior * unexplained * (self.share + (1 - self.share) * unexplained)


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
            rows = in_pieces(by_sorting, x, self.points.shape[0])
        else:
            with config_context(working_memory=SEARCH_MB):
                rows = self._index.kneighbors(x, count + 1, return_distance=False)
        if own_rows is not None:
            rows = xp.where(rows == own_rows[:, None], rows[:, -1:], rows)
        return rows[:, :count]


def _blocks(kernel: Kernel, x: Array, x_rows: Array, z: Array, z_rows: Array) -> Array:
    """k between x[x_rows[i]] and z[z_rows[i]], for each i. A sparse matrix has no batch axis."""
    if not is_sparse(x):
        return kernel.block(x[x_rows], z[z_rows])
    return namespace(x).stack([kernel.block(x[left], z[right]) for left, right in zip(x_rows, z_rows, strict=True)])
