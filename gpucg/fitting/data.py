"""The training data, which stay where the user keeps them and may be larger than memory."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import numpy as np

from gpucg.fitting.geometry import fences
from gpucg.fitting.neighbourhoods import Sample
from gpucg.operators.inputs import require_finite
from gpucg.operators.runs import Fold
from gpucg.runtime.communicator import Communicator
from gpucg_kernels.arrays import Array, move, namespace, to_host

FEWEST_GROUPS = 100


class OutlierWarning(UserWarning):
    """A target is so far from the rest that it will dominate the squared loss."""


@dataclass(frozen=True)
class Data:
    X: Array
    y: Array
    """(rows, targets)"""
    weight: Array | None = None
    groups: Array | None = None
    unlabelled: Array | None = None

    @cached_property
    def mean_weight(self) -> float:
        return 1.0 if self.weight is None else float(self.weight.mean())

    @property
    def unit_weight(self) -> Array | None:
        return None if self.weight is None else self.weight / self.mean_weight

    def check(self, team: Communicator) -> None:
        rows = team.shard.of(len(self.X))
        require_finite(self.X[rows], "X", rows.start)
        require_finite(self.y[rows, 0] if self.y.shape[1] == 1 else self.y[rows], "y", rows.start)
        if self.unlabelled is not None:
            require_finite(self.unlabelled, "X_unlabeled")

    def draw(self, seed: int, limit: int) -> Array:
        """Random rows of non-zero weight: all of them, up to `limit`."""
        usable = np.flatnonzero(self.weight) if self.weight is not None else None
        count = len(self.X) if usable is None else len(usable)
        return np.random.default_rng((seed, 1)).choice(
            count if usable is None else usable, min(limit, count), replace=False
        )

    def subset(self, rows: Array) -> "Data":
        X, y = (array[namespace(array).asarray(rows)] for array in (self.X, self.y))
        return Data(X, y, None if self.weight is None else self.weight[rows])

    def take(self, rows: Array, xp: ModuleType) -> Sample:
        part = self.subset(rows)
        weight = np.ones(len(rows)) if part.weight is None else part.weight
        return Sample(move(part.X, xp).astype(float), move(part.y, xp).astype(float), xp.asarray(weight))

    def learnable(self, rows: Array, folds: tuple[Fold, ...]) -> Array:
        """Positions in `rows` that may shape the geometry: not the first fold's, and one from each group."""
        kept = np.flatnonzero(~np.isin(rows, folds[0].excluded)) if folds else np.arange(len(rows))
        if self.groups is not None:
            # Rows of one group predict each other too well, which would make leave-one-out error favour overfitting.
            firsts = np.sort(np.unique(self.groups[rows[kept]], return_index=True)[1])
            return kept[firsts] if len(firsts) >= FEWEST_GROUPS else kept
        return kept

    def mean_target(self, team: Communicator) -> Array:
        xp, first = namespace(self.y), self.y[0].astype(float)
        total, step = xp.zeros(self.y.shape[1]), 2**20
        for start in team.mine(range(0, len(self.y), step)):
            part = self.y[start : start + step] - first  # makes a constant target exactly zero
            total += part.sum(axis=0) if self.weight is None else xp.asarray(self.weight[start : start + step]) @ part
        return to_host(first + team.sum(total) / (len(self.y) if self.weight is None else self.weight.sum()))

    def warn_of_outliers(self, usual: Array) -> None:
        """`usual` is a sample of the targets."""
        xp = namespace(self.y)
        low, high = (move(fence, xp) for fence in fences(usual))
        rows = to_host(xp.flatnonzero(((self.y < low) | (self.y > high)).any(axis=1)))
        rows = rows if self.weight is None else rows[self.weight[rows] > 0]
        if len(rows):
            warning = OutlierWarning(
                f"y has {len(rows)} gross outlier{'s' * (len(rows) > 1)}, which squared loss cannot ignore: "
                + ", ".join(f"row {row} ({float(max(to_host(self.y[int(row)]), key=abs)):.6g})" for row in rows[:5])
                + ". Correct or drop such rows, or transform y."
            )
            vars(warning)["rows"] = rows
            warnings.warn(warning, stacklevel=2)
