"""Make copies of a row act as its weight."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from gpucg.data.copies import Copies
from gpucg.data.folds import Fold
from gpucg.data.matching import hashes
from gpucg.data.rows import Data
from gpucg_kernels.arrays import Array


@dataclass(frozen=True)
class Merged:
    data: Data
    """Exact copies are one row, with the sum of their weights. Near-copies share a group."""
    places: Array | None = None
    """Each of the user's rows' place in `data`, if any were merged."""


def merge_copies(data: Data, copies: Copies | None, keep_rows: bool) -> Merged:
    """With `keep_rows`, exact copies too only share a group."""
    if copies is None:
        return Merged(data)
    grouped = replace(data, groups=copies.group if data.groups is None else _joined(data.groups, copies.group))
    distinct, places = np.unique(copies.original, return_inverse=True)
    mapped = isinstance(data.X, np.memmap)  # its distinct rows may not fit in memory
    if keep_rows or mapped or len(distinct) == len(places):
        return Merged(grouped)
    merged = replace(grouped.subset(distinct), weight=np.bincount(places, data.weight).astype(float))
    alone = data.groups is None and (copies.group == copies.original).all()
    return Merged(replace(merged, groups=None if alone else merged.groups, unlabelled=data.unlabelled), places)


def keep_copies_together(
    folds: tuple[Fold, ...], data: Data, copies: Copies, merged: Merged, seed: int
) -> tuple[Fold, ...]:
    """Folds of the user's rows as folds of the merged ones. In each, copies all go where a random one of them does."""
    leaders = _leaders(folds, data, copies, seed)
    if merged.places is not None:
        leaders = leaders[np.unique(merged.places, return_index=True)[1]]

    def followers(members: Array) -> Array:
        return np.flatnonzero(np.isin(leaders, members))

    moved = [Fold(followers(fold.held), followers(fold.excluded)) for fold in folds]
    return tuple(fold for fold in moved if len(fold.held) and len(fold.excluded) < len(leaders))


def _leaders(folds: tuple[Fold, ...], data: Data, copies: Copies, seed: int) -> Array:
    """One of each row's copies, drawn by weight. The rows' values seed the draw, so their order does not matter."""
    rows = np.arange(len(data.y))
    _, firsts, groups = np.unique(copies.group, return_index=True, return_inverse=True)
    roles = [np.isin(rows, members) for fold in folds for members in (fold.held, fold.excluded)]
    order, weight = np.lexsort([*roles, groups]), np.ones(len(rows)) if data.weight is None else data.weight
    totals, sizes = np.bincount(groups, weight), np.bincount(groups)
    draws = (hashes([data.X, data.y], firsts, np.random.default_rng(seed)) >> 11) / 2**53
    places = np.searchsorted(np.cumsum(weight[order]), np.cumsum(totals) - draws * totals)
    return order[places.clip(np.cumsum(sizes) - sizes, np.cumsum(sizes) - 1)][groups]


def _joined(first: Array, second: Array) -> Array:
    """Labels that two rows share if either labelling links them, however indirectly."""
    first, second = (np.unique(labels, return_inverse=True)[1] for labels in (first, second))
    firsts, nodes = first.max() + 1, first.max() + second.max() + 2
    links = coo_array((np.ones(len(first), bool), (first, firsts + second)), shape=(nodes, nodes))
    return connected_components(links, directed=False)[1][first]
