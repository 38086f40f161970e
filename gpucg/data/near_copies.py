"""Rows that repeat another up to jitter or rounding.

Rows spread along a line, or in more dimensions, have at least as many pairs between r and 2r apart as within r.
Near-copies show as a radius at which that fails, and within which y differs no more than X does.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from scipy.special import bdtr

from gpucg.data.chance import DISAGREEMENT, SIGNIFICANCE
from gpucg.data.matching import chunks, hashed, multipliers, read
from gpucg_kernels.arrays import Array, squared_norms

SKETCH_COLUMNS = 24
LEAF_ROWS = 32
RADII = 2.0 ** np.arange(-20, 0, 0.5)
"""Distances are root mean squares over the columns, in standard deviations."""
OCTAVE = 2
"""The steps of `RADII` that double a radius."""
SPARSE_RING = 1 / 2
"""The most pairs between r and 2r apart, for each one within r."""
LARGEST_JITTER = 0.1
"""Of a column's deviation, between two copies. Rows that differ by more in any column only resemble each other."""
ONLY_JITTER = 5
"""A column whose neighbours differ this many times more than in most columns may be a constant plus jitter."""
PROBES = 64
FEWEST_CLUSTERS = 8
LIKE_JITTER = 5
"""Copies may differ in y by this many times their typical difference in X: the far tail of an equal jitter."""
NEGLIGIBLE = 0.01
"""They may also differ by this share of what neighbours do, however small the jitter in X."""
CLOSER_THAN_NEIGHBOURS = 4
FINE_TARGET = 0.8
FINE_STRANGERS = 1 / 4
"""Where at least `FINE_TARGET` of neighbours differ in y, this share of close pairs may be unrelated rows."""
GRID_AXES = 8
CELL_JITTERS = 16
"""The side of a grid cell. Two copies then share a cell about two times in three."""
MOST_GRIDS = 16
FEW_LINKS = 1 / 500
CHAIN_RADII = 2


class Sketch:
    """Reads rows in standard units, projected if wide, so that distances are root mean squares over the columns."""

    def __init__(self, table: Array, sample: Array, random: np.random.Generator, used: Array = True) -> None:
        self.table, self.width = table, table.shape[1]
        self.origin = read(table, sample[:1]).astype(float)
        total, squares = np.zeros(self.width), np.zeros(self.width)
        for part in chunks(len(sample), self.width):
            block = read(table, sample[part]) - self.origin
            total += block.sum(axis=0)
            squares += squared_norms(block.T)
        deviation = np.sqrt(np.maximum(squares / len(sample) - (total / len(sample)) ** 2, 0))
        deviation *= used
        self.scale = 1 / np.where(deviation > 0, deviation, np.inf)
        narrow = self.width <= SKETCH_COLUMNS
        axes = np.eye(self.width) if narrow else random.normal(0, SKETCH_COLUMNS**-0.5, (self.width, SKETCH_COLUMNS))
        self.axes = axes * self.scale[:, None] / np.sqrt(np.count_nonzero(deviation) or 1)

    def __call__(self, rows: Array) -> Array:
        blocks = (read(self.table, rows[part]) - self.origin for part in chunks(len(rows), self.width))
        return np.vstack([block @ self.axes for block in blocks])

    def differences(self, rows: Array, others: Array) -> Array:
        return np.subtract(read(self.table, rows), read(self.table, others), dtype=float)

    def spread(self, rows: Array, others: Array) -> Array:
        """How much these pairs differ in each column, in its deviations."""
        return np.sqrt(np.mean(self.differences(rows, others) ** 2, axis=0)) * self.scale

    def distances(self, rows: Array, others: Array) -> Array:
        squares = np.empty(len(rows))
        for part in chunks(len(rows), self.width):
            squares[part] = squared_norms(self.differences(rows[part], others[part]) @ self.axes)
        return np.sqrt(squares)


@dataclass(frozen=True)
class Likeness:
    """How close near-copies are."""

    features: Sketch
    targets: Sketch
    jitter: float
    """Their typical distance in X."""
    radius: float
    """Their greatest distance in X."""
    tolerance: float
    """Their greatest distance in y."""

    def holds(self, rows: Array, others: Array) -> Array:
        close = self.features.distances(rows, others) <= self.radius
        close[close] = self.targets.distances(rows[close], others[close]) <= self.tolerance
        return close


class Neighbours(NamedTuple):
    """What is seen by comparing only the points that share a leaf."""

    points: Array
    nearest: Array
    distance: Array
    pairs_within: Array
    """A count for each of `RADII`."""


def find_likeness(X: Array, y: Array, sample: Array, random: np.random.Generator) -> Likeness | None:
    """None unless the sample, whose rows of X are distinct, has near-copies."""
    if len(sample) < 2 * FEWEST_CLUSTERS:
        return None
    features = Sketch(X, sample, random)
    found = _neighbours(features(sample), random)
    # Jitter on a constant column is as large as the column's deviation, and would hide the copies.
    closest = np.argsort(found.distance)[:PROBES]
    spread = features.spread(sample[closest], sample[found.nearest[closest]])
    typical = np.median(spread)
    used = spread <= max(ONLY_JITTER * typical, LARGEST_JITTER)
    if 0 < typical < LARGEST_JITTER and not used.all():
        features = Sketch(X, sample, random, used)
        found = _neighbours(features(sample), random)

    for radius in _valleys(found.pairs_within):
        tight = np.flatnonzero(found.distance <= radius)
        probes = random.choice(tight, min(PROBES, len(tight)), replace=False)
        if features.spread(sample[probes], sample[found.nearest[probes]]).max() > LARGEST_JITTER:
            continue
        outside = _neighbours_of_clusters(found.points, probes, radius, y, sample)
        if outside is None:
            continue
        targets = Sketch(y, sample, random)
        within = targets.distances(sample[tight], sample[found.nearest[tight]])
        between = targets.distances(sample[probes], sample[outside])
        jitter = max(_root_mean_square(found.distance[tight]), RADII[0])
        tolerance = max(LIKE_JITTER * jitter, NEGLIGIBLE * _root_mean_square(between))
        if _targets_copied(within, between, tolerance, _are_indicators(read(y, sample[probes]))):
            return Likeness(features, targets, jitter, radius, tolerance)
    return None


def _targets_copied(within: Array, between: Array, tolerance: float, labels: bool) -> bool:
    """Whether distances in y are those of copies, rather than of fresh readings, within clusters and between them."""
    small = _root_mean_square(between) / CLOSER_THAN_NEIGHBOURS
    differ = within > tolerance
    allowed = DISAGREEMENT
    if not labels and np.mean(between > tolerance) >= FINE_TARGET and np.sum(within > small) > differ.sum() / 2:
        allowed = FINE_STRANGERS
    return bool(differ.mean() <= allowed and _root_mean_square(within[~differ]) <= small)


def _are_indicators(targets: Array) -> bool:
    return bool(np.all(np.abs(targets) == 1))


def _root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _leaves(points: Array, random: np.random.Generator) -> Array:
    """The leaves of a random projection tree, one a row. A few points are left out to make their sizes equal."""
    depth = ((len(points) - 1) // LEAF_ROWS).bit_length()
    nodes = random.permutation(len(points))[: len(points) >> depth << depth].reshape(1, -1)
    for _ in range(depth):
        height = points @ random.standard_normal(points.shape[1])
        half = nodes.shape[1] // 2
        nodes = np.take_along_axis(nodes, height[nodes].argpartition(half, axis=1), axis=1).reshape(-1, half)
    return nodes


def _neighbours(points: Array, random: np.random.Generator) -> Neighbours:
    leaves = _leaves(points, random)
    size = leaves.shape[1]
    pairs_within = np.zeros(len(RADII), int)
    nearest, distance = np.zeros(len(points), int), np.full(len(points), np.inf)
    for part in chunks(len(leaves), size**2):
        members = leaves[part]
        local = points[members] - points[members[:, :1]]
        squares = local @ (-2 * local.mT)
        norms = squares.diagonal(axis1=1, axis2=2) / -2
        squares += norms[:, None]
        squares += norms[:, :, None]
        squares[:, np.arange(size), np.arange(size)] = np.inf
        closest = squares.argmin(axis=2)
        nearest[members] = np.take_along_axis(members, closest, axis=1)
        distance[members] = np.sqrt(np.take_along_axis(squares, closest[..., None], axis=2)[..., 0].clip(0))
        pairs_within += np.sort(squares[squares < RADII[-1] ** 2]).searchsorted(RADII**2) // 2
    return Neighbours(points, nearest, distance, pairs_within)


def _valleys(pairs_within: Array) -> Iterator[float]:
    """The emptiest radius of each stretch in which too few pairs lie between r and 2r."""
    inside = pairs_within[:-OCTAVE]
    ring = pairs_within[OCTAVE:] - inside
    empty = np.flatnonzero((ring <= SPARSE_RING * inside) & (bdtr(ring, inside + ring, 1 / 2) < SIGNIFICANCE))
    if not len(empty):
        return
    for stretch in np.split(empty, np.flatnonzero(np.diff(empty) > 1) + 1):
        shares = ring[stretch] / inside[stretch]
        emptiest = stretch[shares == shares.min()]
        # One step on, where that is as empty, takes in the tail of the jitter that the sample missed.
        yield RADII[emptiest[:2][-1]]


def _neighbours_of_clusters(points: Array, probes: Array, radius: float, y: Array, sample: Array) -> Array | None:
    """Each probe's nearest point beyond the radius, if the probes lie in many separate clusters.

    The edge of a leaf also empties a ring, so this looks at every point. A cluster that is most of a class does not
    count: held out, it would leave nothing of that class to learn from.
    """
    outside, clusters, isolated = np.empty_like(probes), set(), 0
    for number, probe in enumerate(probes):
        distance = cdist(points[probe, None], points)[0]
        inside = np.flatnonzero(distance <= radius)
        distance[inside] = np.inf
        outside[number] = distance.argmin()
        if np.sum(distance <= 2 * radius) < len(inside) / 2 and not _most_of_a_class(y, sample, probe, len(inside)):
            clusters.add(inside[0])
            isolated += 1
        elif number + 1 - isolated > len(probes) / 2:
            return None
    return outside if len(clusters) >= FEWEST_CLUSTERS else None


def _most_of_a_class(y: Array, sample: Array, probe: int, size: int) -> bool:
    indicators = read(y, sample[probe, None])[0]
    if len(indicators) == 1 or not _are_indicators(indicators):
        return False
    return bool(2 * size > np.sum(read(y[:, int(indicators.argmax())], sample) > 0))


def near_groups(likeness: Likeness, rows: Array, random: np.random.Generator) -> Array:
    """A label for each of `rows`, shared by near-copies. New grids are tried until they join almost nothing more."""
    count = len(rows)
    label, groups = np.arange(count), count
    for _ in range(MOST_GRIDS):
        left, right = _neighbours_on_a_grid(likeness, rows, label, random)
        close = likeness.holds(rows[left], rows[right])
        links = scipy.sparse.coo_array((np.ones(close.sum()), (label[left[close]], label[right[close]])), (groups,) * 2)
        before = groups
        groups, merged = connected_components(links, directed=False)
        label = merged[label]
        if before - groups <= FEW_LINKS * (count - groups):
            break
    return _without_chains(likeness, rows, label)


def _without_chains(likeness: Likeness, rows: Array, label: Array) -> Array:
    """Names each group after one of its members, and frees those that a chain of links has led far from that one."""
    own = np.arange(len(rows))
    leader = np.empty_like(own)
    leader[label] = own
    leader = leader[label]
    followers = np.flatnonzero(leader != own)
    chained = likeness.features.distances(rows[followers], rows[leader[followers]]) > CHAIN_RADII * likeness.radius
    leader[followers[chained]] = followers[chained]
    return leader


def _neighbours_on_a_grid(likeness: Likeness, rows: Array, label: Array, random: np.random.Generator) -> Array:
    """Pairs with different labels that follow each other, along a random direction, in a cell of a random grid."""
    features = likeness.features
    side = max(CELL_JITTERS * likeness.jitter, np.sqrt(likeness.jitter) / 4)  # a small jitter leaves room for more
    axes = random.standard_normal((features.axes.shape[1], GRID_AXES + 1)) / side
    shift, factors = random.random(GRID_AXES + 1), multipliers(GRID_AXES, random)
    keys = np.empty(len(rows), np.uint64)
    place_bits = 20
    for part in chunks(len(rows), features.width + GRID_AXES):
        position = features(rows[part]) @ axes + shift
        place = (position[:, 0] / CELL_JITTERS % 1 * 2**place_bits).astype(np.uint64)
        keys[part] = hashed(np.floor(position[:, 1:]), factors) << place_bits | place
    order = keys.argsort()
    cell, label = keys[order] >> place_bits, label[order]
    pairs = np.flatnonzero((cell[1:] == cell[:-1]) & (label[1:] != label[:-1]))
    return order[[pairs, pairs + 1]]
