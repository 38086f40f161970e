"""The training rows, which stay where the user keeps them and may be larger than memory."""

from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType

import numpy as np

from gpucg.runtime.communicator import Communicator
from gpucg_kernels.arrays import Array, move, namespace, to_host

SUMMED_AT_ONCE = 2**20


@dataclass(frozen=True)
class Sample:
    """Rows in float64 on the fit's device, over any leading axes."""

    x: Array
    y: Array
    """(…, rows, targets)"""
    weight: Array

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Array) -> "Sample":
        return Sample(self.x[rows], self.y[rows], self.weight[rows])


@dataclass(frozen=True)
class Data:
    X: Array
    y: Array
    """(rows, targets)"""
    weight: Array | None = None
    """On the host, as are the groups."""
    groups: Array | None = None
    unlabelled: Array | None = None
    classes: bool = False
    """Whether y holds ±1 indicators of classes, or of the second of two."""

    @property
    def rows(self) -> int:
        """Labelled or not."""
        return len(self.y) + (0 if self.unlabelled is None else self.unlabelled.shape[0])

    @cached_property
    def mean_weight(self) -> float:
        return 1.0 if self.weight is None else float(self.weight.mean())

    @cached_property
    def unit_weight(self) -> Array | None:
        return None if self.weight is None else self.weight / self.mean_weight

    def draw(self, seed: int, limit: int) -> Array:
        """Random rows of non-zero weight: all of them, up to `limit`."""
        random = np.random.default_rng((seed, 1))
        if self.weight is None:
            return random.choice(len(self.y), min(limit, len(self.y)), replace=False)
        usable = np.flatnonzero(self.weight)
        return random.choice(usable, min(limit, len(usable)), replace=False)

    def subset(self, rows: Array) -> "Data":
        weight, groups = (None if values is None else values[rows] for values in (self.weight, self.groups))
        return Data(take(self.X, rows), take(self.y, rows), weight, groups, classes=self.classes)

    def with_targets(self, targets: list[int]) -> "Data":
        if len(targets) == self.y.shape[1]:
            return self
        return replace(self, y=self.y[:, namespace(self.y).asarray(targets)])

    def labels(self) -> Array:
        """Each row's class, on the host."""
        return to_host(self.y.argmax(axis=1) if self.y.shape[1] > 1 else self.y[:, 0] > 0).astype(int)

    def sample(self, rows: Array, xp: ModuleType) -> Sample:
        x, y = (move(take(array, rows), xp).astype(float) for array in (self.X, self.y))
        return Sample(x, y, xp.asarray(np.ones(len(rows)) if self.weight is None else self.weight[rows]))

    def mean_target(self, comm: Communicator) -> Array:
        xp, first = namespace(self.y), self.y[0].astype(float)
        total, step = xp.zeros(self.y.shape[1]), max(1, SUMMED_AT_ONCE // self.y.shape[1])
        for start in comm.mine(range(0, len(self.y), step)):
            part = self.y[start : start + step] - first  # makes a constant target exactly zero
            total += part.sum(axis=0) if self.weight is None else xp.asarray(self.weight[start : start + step]) @ part
        return to_host(first + comm.sum(total) / (len(self.y) * self.mean_weight))


def take(array: Array, rows: Array) -> Array:
    """`rows` are on the host, wherever `array` is."""
    return array[namespace(array).asarray(rows)]
