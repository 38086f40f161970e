"""Which rows' targets may go into which rows' features."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from gpucg.data.copies import Copies
from gpucg.tables.effects import Fold
from gpucg_kernels.arrays import Array

FOLDS = 10


def blocks_of(rows: int, copies: Copies | None, groups: Array | None) -> Array:
    """Numbers from 0 that a row shares with its copies, its group, their copies, and so on."""
    labellings = [labels for labels in (groups, copies.group if copies else None) if labels is not None]
    numbered = [np.unique(labels, return_inverse=True)[1] for labels in labellings]
    if len(numbered) < 2:
        return numbered[0] if numbered else np.arange(rows)
    links = coo_array((np.ones(rows), (numbered[0], rows + numbered[1])), (2 * rows, 2 * rows))
    return np.unique(connected_components(links, directed=False)[1][numbered[0]], return_inverse=True)[1]


def cross_folds(blocks: Array, seed: int, ordered: bool = False) -> list[Fold]:
    """No block informs itself. If the rows are `ordered` in time, only blocks that have ended inform a row."""
    rows = len(blocks)
    if ordered:
        last = np.zeros(rows, int)
        np.maximum.at(last, blocks, np.arange(rows))
        fold, ends = np.arange(rows) * FOLDS // rows, last[blocks] * FOLDS // rows
        return [Fold(np.flatnonzero(fold == k), np.flatnonzero(ends < k)) for k in range(FOLDS)]
    fold = np.random.default_rng(seed).permutation(blocks.max() + 1)[blocks] % FOLDS
    return [Fold(np.flatnonzero(fold == k), np.flatnonzero(fold != k)) for k in range(FOLDS)]
