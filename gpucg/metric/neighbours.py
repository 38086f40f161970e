"""Small blocks of neighbouring rows.

A block of neighbours is as dense as the data, so it shows the fine structure that the full fit will see and a
uniform subsample of the same size would not. Its error stands in for the full fit's at a tiny fraction of the cost.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpucg.data.rows import Sample
from gpucg.data.weights import effective_count
from gpucg.metric.classes import Classes
from gpucg_kernels.arrays import Array, namespace, on_device, squared_norms, to_host

LEAST_FREEDOM = 1 / 16
"""A block that uses fewer degrees of freedom per row spans too little of the target to judge a length scale by."""
FEWEST_GROUPS = 100
"""With fewer, a block of one row from each would be too small, so whole groups are held out of it instead."""
GROUPS_IN_A_BLOCK = 12
HELD_SHARE = 0.25
"""Of a block's rows, and of the groups or the time that they come from, where they are held out together."""
EARLIEST_CUT = 0.5
"""The least share of the time that a forecast is made from."""
PERIODS = 100
"""A forecast's errors move together over time, so any number of rows is worth only about this many."""
CENTRING_ROWS = 256
FARTHEST = 1e15
"""In length scales. Float32 still holds a sum of such squares."""
RARE, RARE_SHARE = 0.02, 0.125
"""Classes with less than the first share of the rows are at the centre of the second share of the blocks."""


@dataclass(frozen=True)
class Blocks(Sample):
    held: int = 0
    """So many rows at the end of each are predicted from the rest. With none, each row is left out in turn."""
    classes: Classes | None = None


class Neighbours:
    """Draws blocks of `sample` that are near each other among `points`.

    No row of a block is predicted from its own group, or from later rows if the sample has times.
    """

    def __init__(self, sample: Sample, points: Array) -> None:
        self.sample, self.xp = sample, namespace(points)
        self.points = _in_float32(points)
        self.half_norms = squared_norms(self.points) / 2
        self.classes = Classes.of(sample.y)
        self.chances = np.cumsum(_chances(sample.y))
        group, time = (getattr(sample, name, None) for name in ("group", "time"))
        self.group = None if group is None else np.unique(to_host(group), return_inverse=True)[1]
        self.time = None if time is None else to_host(time).argsort().argsort()
        self.groups = 0 if self.group is None else int(self.group.max()) + 1
        by_group = self.groups > 1 and (self.groups < FEWEST_GROUPS or getattr(sample, "patched", False))
        self.holds_out = by_group or (self.time is not None and len(self.time) > 1)

    @cached_property
    def independent_rows(self) -> float:
        """How many the sample is worth, as evidence about a geometry."""
        rows = min(self.groups or np.inf, effective_count(self.sample.weight))
        return rows if self.time is None else min(rows, PERIODS)

    def blocks(self, seed: tuple[int, ...], count: int, size: int, spread: float = 1.0) -> Blocks:
        """Each is drawn from the `spread` · `size` rows nearest a random one."""
        random, rows = np.random.default_rng(seed), len(self.points)
        if self.holds_out:
            splits = [self._split(random) for _ in range(count)]
            anchors = np.array([random.choice(np.flatnonzero(held)) for _, held in splits])
            known, held = (
                self._draw(random, anchors, round(share * size), spread, np.array(allowed))
                for share, allowed in zip((1 - HELD_SHARE, HELD_SHARE), zip(*splits, strict=True), strict=True)
            )
            return self._take(np.concatenate([known, held], axis=1), held.shape[1])
        anchors = np.searchsorted(self.chances, random.uniform(0, self.chances[-1], count))
        if self.group is None or self.groups == 1:
            return self._take(self._draw(random, anchors, size, spread))
        drawn = self._draw(random, anchors, size * rows // self.groups, spread)
        firsts = [block[np.sort(np.unique(self.group[block], return_index=True)[1])] for block in drawn]
        size = min(size, *map(len, firsts))
        return self._take(np.array([block[:size] for block in firsts]))

    def _split(self, random: np.random.Generator) -> tuple[Array, Array]:
        """Which rows may predict, and which may be predicted."""
        if self.time is None:
            held = (random.permutation(self.groups) < HELD_SHARE * self.groups)[self.group]
            return ~held, held
        cut = int(len(self.time) * random.uniform(EARLIEST_CUT, 1 - HELD_SHARE / 2))
        return self.time < cut, (self.time >= cut) & (self.time < cut + HELD_SHARE * len(self.time))

    def _draw(
        self, random: np.random.Generator, anchors: Array, size: int, spread: float, allowed: Array | None = None
    ) -> Array:
        """(anchors, at most `size`) row numbers in random order, on the host."""
        xp, rows = self.xp, len(self.points)
        available = rows if allowed is None else int(allowed.sum(axis=1).min())
        size, reach = min(size, available), min(int(size * spread), available)
        if reach == rows:
            return np.array([random.choice(rows, size, replace=False) for _ in anchors])
        distances = self.half_norms - self.points[xp.asarray(anchors)] @ self.points.T
        if allowed is not None:
            distances = xp.where(xp.asarray(allowed), distances, np.inf)
        # CuPy's partition is made for a handful of neighbours, and its sort is quick.
        order = xp.argsort(distances, axis=1) if on_device(distances) else np.argpartition(distances, reach, axis=1)
        return np.sort(to_host(order[:, :reach]), axis=1)[:, random.choice(reach, size, replace=False)]

    def _take(self, rows: Array, held: int = 0) -> Blocks:
        rows = self.xp.asarray(rows)
        return Blocks(self.sample.x[rows], self.sample.y[rows], self.sample.weight[rows], held, self.classes)


def least_spread(sample: Sample, size: int) -> float:
    """The spread at which a block of that size takes in several groups, where whole ones are held out."""
    neighbours = Neighbours(sample, sample.x[:, :1])
    if neighbours.time is not None or not neighbours.holds_out:
        return 1.0
    return max(1.0, GROUPS_IN_A_BLOCK * len(sample) / neighbours.groups / size)


def _in_float32(points: Array) -> Array:
    """Centred and bounded, so that one sentinel value neither swamps the others' digits nor overflows."""
    some = to_host(points[:: len(points) // CENTRING_ROWS + 1])
    centred = points - namespace(points).asarray(np.median(some, axis=0))
    return centred.clip(-FARTHEST, FARTHEST).astype(np.float32)


def _chances(y: Array) -> Array:
    """Of being at the centre of a block. A rare class would otherwise have no say in the geometry."""
    highest = y == y.max(axis=0)
    is_rare_class = (highest | (y == y.min(axis=0))).all(axis=0) & (highest.mean(axis=0) < RARE)
    rare = to_host((highest & is_rare_class).any(axis=1))
    return (1 - RARE_SHARE) / len(rare) + RARE_SHARE * rare / max(rare.sum(), 1)
