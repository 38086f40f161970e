"""The rows that stand for the data when the full kernel on all of them is out of reach."""

from collections.abc import Callable

import numpy as np

from gpucg.data.folds import Fold
from gpucg.data.rows import Data
from gpucg_kernels.arrays import Array, squared_norms, to_host

CANDIDATES_PER_ROW = 16
ROWS_PER_CLASS = 50
FAR_SHARE = 0.02
"""Far rows are rare, and no others can predict them. Choosing rows by x alone does not bias a regression."""


def from_each_class(data: Data, count: int, seed: int) -> Array:
    """Rows that keep every class in a sample of `count`, however rare it is."""
    rows = data.draw(seed, len(data.y))
    labels = data.labels()[rows]
    order, sizes = np.argsort(labels, kind="stable"), np.bincount(labels)
    ranks = np.arange(len(rows)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return rows[order[ranks < np.clip(count // (2 * len(sizes)), 1, ROWS_PER_CLASS)]]


def choose_rows(
    candidates: Array, count: int, points: Callable[[Array], Array], folds: tuple[Fold, ...], seed: int, required: Array
) -> tuple[Array, tuple[Fold, ...]]:
    """The `required` rows and, up to `count` in all, the first of the shuffled `candidates`; and their folds."""
    count = max(count - len(required), count // 2)
    drawn, spare = np.split(candidates, [count - int(FAR_SHARE * count)])
    drawn = _with_held_rows(drawn, folds, seed)
    far = _farthest(np.sort(spare), count - len(drawn), points(drawn[-4096:]), points)
    rows = np.unique(np.concatenate([drawn, far, required]))
    # Only random rows are scored, so that the held-out error and the intervals hold for a random row.
    random = np.isin(rows, drawn)
    return rows, tuple(
        Fold(np.flatnonzero(random & np.isin(rows, fold.held)), np.flatnonzero(np.isin(rows, fold.excluded)))
        for fold in folds
    )


def _with_held_rows(drawn: Array, folds: tuple[Fold, ...], seed: int) -> Array:
    """Held-out rows displace others until they make up a tenth, since large data hold out a far smaller share."""
    random, added = np.random.default_rng((seed, 3)), [drawn[:0]]
    for fold in folds:
        absent = random.permutation(fold.held[~np.isin(fold.held, drawn)])
        missing = -(-len(drawn) // (10 * len(folds))) - (len(fold.held) - len(absent))
        added.append(absent[: max(missing, 0)])
    return np.concatenate([np.unique(np.concatenate(added)), drawn])[: len(drawn)]


def _farthest(rows: Array, count: int, typical: Array, points: Callable[[Array], Array]) -> Array:
    centre, distances, step = typical.mean(axis=0), np.empty(len(rows)), max(1, 2**18 // typical.shape[1])
    for start in range(0, len(rows), step):
        distances[start : start + step] = to_host(squared_norms(points(rows[start : start + step]) - centre))
    return rows[np.argsort(-distances)[:count]]
