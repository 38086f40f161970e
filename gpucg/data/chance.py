"""Whether the equal rows of a sample are copies, or observations that agree by chance.

A site is a distinct row of X, and a cell is a distinct row of X and y. Chances are worked out over these, each counted
once, so that copies do not make themselves look likely.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.ndimage import minimum_filter1d
from scipy.special import chdtr, pdtrc

from gpucg.data.matching import chunks, hashes, multipliers, read, scrambled
from gpucg_kernels import sparse
from gpucg_kernels.arrays import Array, is_sparse

SIGNIFICANCE = 1e-4
MARGIN = 3
"""Estimates of chance are rough, so repeats must exceed this multiple of them."""
STRAY_REPEATS = 0.05
"""Added to the expected number, so that one or two repeated rows prove nothing."""
REPEATS = (1, 4)
"""Many rows that repeat once are evidence, and so are a few that repeat often."""
SUBSTANTIAL = 0.1
"""The least share of all repetition that copies must explain, since the rest is merged with them."""
UNLIKELY = (1e-1, 1e-3, 1e-5)
"""Sites are judged at each of these bounds on their chance. The rarest tell most, but there may be few of them."""
DISAGREEMENT = 1 / 200
"""Copies never disagree in y. This share of pairs may, for the stray conflicts of real tables."""
STRANGERS = 1 / 8
"""This share may, where unrelated rows are known to meet by chance."""
RARE_READING = 1 / 100
"""A value of y that more than this share of the cells have is a label or a spike, on which fresh readings tie too."""
FEWEST_CELLS = 30
NEW_CELLS = 0.1
"""When fewer rows than this share are alone in their cell, new rows will fall in known cells too (Good and Turing)."""
EVEN_COUNTS = 0.01
"""Counts so even that independent draws would give them this seldom come from replication."""
FINE_COLUMN = 1 / 4
"""With this many values for each site, a column is a measurement rather than a set of levels."""
GAP_WINDOW = 33
MOST_SPARSE_COLUMNS = 128
MOST_TARGETS = 16


class Cells(NamedTuple):
    row: Array
    count: Array
    site: Array
    """Numbered from 0."""


def has_exact_copies(X: Array, y: Array, sample: Array, site_keys: Array, random: np.random.Generator) -> bool:
    """Whether rows repeat where y, or else X, is too fine for that to be chance. `site_keys` hash the sample's X."""
    _, first, count = np.unique(site_keys + hashes([y], sample, random), return_index=True, return_counts=True)
    if count.max() == 1:
        return False
    cells = Cells(sample[first], count, np.unique(site_keys[first], return_inverse=True)[1])
    return _readings_repeat(y, cells) or _sites_repeat(X, cells, random)


def _beyond_chance(cells: Cells, judged: Array, chance: Array) -> bool:
    """Whether more of the judged cells repeat than expected, and at a rate that explains much of all the repetition."""
    surplus = cells.count[judged] - 1
    if surplus.sum() <= SUBSTANTIAL * (cells.count.mean() - 1) * len(surplus):
        return False
    for repeats in REPEATS:
        seen, expected = np.sum(surplus >= repeats), np.sum(chance[judged] ** repeats) / 2  # a pair is seen twice
        if seen and pdtrc(seen - 1, MARGIN * expected + STRAY_REPEATS) < SIGNIFICANCE:
            return True
    return False


def _resolution(values: Array) -> Array:
    """The step of the lattice about each of these sorted, distinct values. It is tiny for continuous ones."""
    gaps = np.diff(values)
    return minimum_filter1d(np.r_[gaps, gaps[-1]], GAP_WINDOW)


def _readings_repeat(y: Array, cells: Cells) -> bool:
    """A fresh reading ties with another about as often as it falls one step from it."""
    targets = read(y[:, :MOST_TARGETS], cells.row).astype(float)
    reading = max(targets.T, key=lambda column: len(np.unique(column)))
    values, value, frequency = np.unique(reading, return_inverse=True, return_counts=True)
    if len(values) < FEWEST_CELLS:
        return False
    rare = frequency[value] <= max(RARE_READING * len(reading), 1)

    order = np.lexsort((reading, cells.site))
    same_site = np.diff(cells.site[order]) == 0
    gaps = np.where(same_site, np.diff(reading[order]), np.inf)
    nearest = np.empty(len(reading))
    nearest[order] = np.minimum(np.r_[gaps, np.inf], np.r_[np.inf, gaps])
    if not same_site.any() and (rare.mean() < 1 / 2 or _exhausted(cells.count)):
        return False
    step = _resolution(values)[value]
    return _beyond_chance(cells, rare, (step / np.maximum(nearest, step)) ** 2)


def _exhausted(count: Array) -> bool:
    """Whether these look like independent draws that have found nearly every cell there is."""
    even = chdtr(len(count) - 1, len(count) * count.var() / count.mean()) < EVEN_COUNTS
    return bool(np.sum(count == 1) < NEW_CELLS * count.sum() and not even)


def _sites_repeat(X: Array, cells: Cells, random: np.random.Generator) -> bool:
    """Whether sites repeat where few of the possible ones are taken, and their rows do not differ as readings would."""
    _, first, readings = np.unique(cells.site, return_index=True, return_counts=True)
    columns = _columns(X, cells.row[first], random)
    chance = np.maximum(_occupancy_by_columns(columns, random), _occupancy_by_cuts(columns, random))
    rows = np.bincount(cells.site, cells.count)
    pairs = rows * (rows - 1)
    disagreeing = pairs - np.bincount(cells.site, cells.count * (cells.count - 1))
    for bound in UNLIKELY:
        lonely = chance < bound
        if not _beyond_chance(cells, lonely[cells.site], chance[cells.site]):
            continue
        # Two originals that meet by chance make a larger site, but fresh readings disagree at sites of every size.
        usual = lonely & (rows <= np.median(rows[lonely & (rows > 1)]))
        explained = np.sum(readings[usual] > 1) <= MARGIN * chance[usual].sum() / 2
        if disagreeing[usual].sum() <= (STRANGERS if explained else DISAGREEMENT) * pairs[usual].sum():
            return True
    return False


def _columns(X: Array, rows: Array, random: np.random.Generator) -> Array:
    """The transpose of these rows. Each run of columns of a wide sparse matrix becomes one random combination."""
    if not is_sparse(X):
        return read(X, rows).T
    features = np.arange(X.shape[1])
    runs = features * min(len(features), MOST_SPARSE_COLUMNS) // len(features)
    folding = scipy.sparse.csr_array((random.uniform(1, 2, len(features)), (features, runs)))
    return np.vstack([(read(X, rows[part]) @ folding).toarray() for part in chunks(len(rows), sparse.width(X))]).T


def _occupancy_by_columns(columns: Array, random: np.random.Generator) -> Array:
    """The share of the possible sites like each one that are taken, if the columns are independent.

    A coarse column that coarser ones determine, like a square or a total, makes no more sites possible.
    """
    sites = columns.shape[1]
    occupancy = np.full(sites, float(sites))
    keys, known = np.zeros(sites, np.uint64), 1
    ordered = sorted(columns, key=lambda column: len(np.unique(column)))
    for column, factor in zip(ordered, multipliers(len(columns), random), strict=True):
        keys += scrambled(column) * factor
        before, known = known, int(np.count_nonzero(np.diff(np.sort(keys)))) + 1
        values, value, frequency = np.unique(column.astype(float), return_inverse=True, return_counts=True)
        if known > before or len(values) > max(FINE_COLUMN * sites, FEWEST_CELLS):
            on_lattice = _resolution(values) / np.ptp(values)
            occupancy *= np.clip(on_lattice, (frequency - 1) / sites, frequency / sites)[value]
    return occupancy


def _occupancy_by_cuts(columns: Array, random: np.random.Generator) -> Array:
    """The same share, if only the two sides of some cut are independent, as they are between one-hot variables."""
    sites = columns.shape[1]
    factors = multipliers(len(columns), random)
    left, occupancy = np.zeros(sites, np.uint64), np.zeros(sites)
    whole = sum(scrambled(column) * factor for column, factor in zip(columns, factors, strict=True))
    for column, factor in zip(columns, factors, strict=True):
        left += scrambled(column) * factor
        occupancy = np.maximum(occupancy, _others_with_key(left) * _others_with_key(whole - left) / sites)
    return occupancy


def _others_with_key(keys: Array) -> Array:
    _, key, count = np.unique(keys, return_inverse=True, return_counts=True)
    return count[key] - 1
