"""Finds rows that are copies of others, and so must act as weights rather than as observations."""

from dataclasses import dataclass

import numpy as np

from gpucg.data.chance import has_exact_copies
from gpucg.data.matching import chunks, first_equal, hashes, read
from gpucg.data.near_copies import find_likeness, near_groups
from gpucg_kernels.arrays import Array, is_sparse

SAMPLE_FACTOR = 30
"""A sample of 30√n rows holds both rows of about 900p pairs, whatever n is, when a share p of the rows are copies."""


@dataclass(frozen=True, eq=False)
class Copies:
    """Two host arrays, with an integer for each row."""

    original: Array
    """The first row that this one is an exact copy of, in X and y, or else itself."""
    group: Array
    """A label that exact copies and near-copies share."""


def find_copies(X: Array, y: Array, seed: int) -> Copies | None:
    """None if there are no copies, which is decided from a sample. Sparse points are searched for exact ones only."""
    rows = X.shape[0]
    if rows < 2 or _constant(y):
        return None
    random = np.random.default_rng(seed)
    sample = np.sort(random.choice(rows, min(rows, int(SAMPLE_FACTOR * rows**0.5)), replace=False, shuffle=False))
    site_keys = hashes([X], sample, random)
    sites = sample[np.sort(np.unique(site_keys, return_index=True)[1])]

    exact = 1 < len(sites) < len(sample) and has_exact_copies(X, y, sample, site_keys, random)
    likeness = None if is_sparse(X) else find_likeness(X, y, sites, random)
    if not exact and likeness is None:
        return None
    original = first_equal([X, y], random)
    if likeness is None:
        return Copies(original, original)
    distinct = np.flatnonzero(original == np.arange(rows))
    group = np.empty(rows, int)
    group[distinct] = distinct[near_groups(likeness, distinct, random)]
    return Copies(original, group[original])


def _constant(y: Array) -> bool:
    first = read(y, slice(1))
    return all((read(y, part) == first).all() for part in chunks(*y.shape))
