"""Which rows' targets may go into which rows' features."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from gpucg.tables.effects import Fold
from gpucg_kernels.arrays import Array

FOLDS = 10
DISAGREEING = 0.1
"""Rows of equal features are copies if their targets differ less often than this, relative to any two rows'."""


def first_copies(readings: Sequence[Array], y: Array) -> Array:
    """For each row, the first that it is a copy of, or itself.

    On a few categories and a label, rows also agree by chance. Those are observations in their own right: kept
    apart, a category's rows of one label would get their features from its rows of the other.
    """
    rows = np.arange(len(y))
    same_x = _first_equal(readings)
    if (same_x == rows).all():
        return rows
    same_y = _first_equal(y.T)
    same_both = _first_equal([same_x, same_y])
    with_x, with_y, with_both = map(_set_sizes, (same_x, same_y, same_both))
    shares = (_set_sizes(_first_equal([values])) / len(y) for values in readings)
    x_is_rare = sum(map(np.log, shares)) < -np.log(len(y))
    y_is_own = with_y == with_both
    targets_agree = (with_x - with_both).sum() < DISAGREEING * (with_x - 1).sum() * (1 - with_y.mean() / len(y))
    is_copy = (x_is_rare & targets_agree) | (y_is_own & (x_is_rare | (with_x > with_both)))
    return np.where(is_copy, same_both, rows)


def cross_folds(copies: Array, groups: Array | None, seed: int, ordered: bool = False) -> list[Fold]:
    """Copies and groups stay in one fold. If rows are `ordered` in time, only earlier folds inform a fold."""
    blocks = copies
    if groups is not None:
        rows, mates = np.arange(len(copies)), _first_equal([np.unique(groups, return_inverse=True)[1]])
        links = coo_array((np.ones(2 * len(rows)), (np.r_[rows, rows], np.r_[copies, mates])), (len(rows),) * 2)
        blocks = _first_equal([connected_components(links, directed=False)[1]])
    if ordered:
        last = np.zeros(len(blocks), int)
        np.maximum.at(last, blocks, np.arange(len(blocks)))
        reads, informs = (positions * FOLDS // len(blocks) for positions in (blocks, last[blocks]))
        return [Fold(np.flatnonzero(reads == k), np.flatnonzero(informs < k)) for k in range(FOLDS)]
    labels, blocks = np.unique(blocks, return_inverse=True)
    fold = np.random.default_rng(seed).permutation(len(labels))[blocks] % FOLDS
    return [Fold(np.flatnonzero(fold == k), np.flatnonzero(fold != k)) for k in range(FOLDS)]


def _first_equal(columns: Iterable[Array]) -> Array:
    """For each row, the first that equals it in all the columns, by a 64-bit hash."""
    from pandas.util import hash_array

    hashes = np.uint64(0)
    for values in columns:
        hashes = hash_array(hashes + hash_array(np.ascontiguousarray(values)))
    _, first, sets = np.unique(hashes, return_index=True, return_inverse=True)
    return first[sets]


def _set_sizes(first: Array) -> Array:
    return np.bincount(first)[first]
