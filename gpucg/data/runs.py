"""The regressions that share one fit's passes over the kernel.

Run 0 trains on every row. Each other run leaves out one fold, whose rows then get held-out predictions at no cost.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType

import numpy as np

from gpucg.data.folds import Fold
from gpucg.data.rows import Data, take
from gpucg_kernels.arrays import Array, move, namespace

LARGE_FOLD = 0.15
"""A fold that leaves out a smaller share of the rows has almost the same mean as they all do."""


@dataclass(frozen=True)
class Runs:
    """The weight that each run gives each row."""

    xp: ModuleType
    labelled: int
    weight: Array | None
    """On the host, with mean 1."""
    folds: tuple[Fold, ...]
    unlabelled: int = 0

    @classmethod
    def of(cls, data: Data, folds: tuple[Fold, ...], xp: ModuleType) -> "Runs":
        return cls(xp, len(data.y), data.unit_weight, folds, data.rows - len(data.y))

    def __len__(self) -> int:
        return 1 + len(self.folds)

    @property
    def rows(self) -> int:
        return self.labelled + self.unlabelled

    def weights(self, rows: slice) -> Array:
        """(runs, 1, rows)"""
        xp, (start, stop, _) = self.xp, rows.indices(self.rows)
        weights = xp.ones((len(self), 1, stop - start))
        if self.weight is not None:
            own = xp.asarray(self.weight[rows])
            weights[:, :, : len(own)] = own
        for run, fold in enumerate(self.folds, 1):
            first, last = np.searchsorted(fold.excluded, (start, stop))
            weights[run, 0][xp.asarray(fold.excluded[first:last] - start)] = 0
        return weights

    @cached_property
    def counts(self) -> Array:
        """On the host: the n of each run's norms."""
        left_out = [len(f.excluded) if self.weight is None else self.weight[f.excluded].sum() for f in self.folds]
        return self.rows - np.array([0.0, *left_out])

    @cached_property
    def held(self) -> Array:
        """(runs, most held-out rows) on the host: each run's held-out rows, filled out with −1."""
        held = np.full((len(self), max((len(fold.held) for fold in self.folds), default=0)), -1)
        for run, fold in enumerate(self.folds, 1):
            held[run, : len(fold.held)] = fold.held
        return held

    @property
    def held_rows(self) -> Array:
        """Those of non-zero weight, fold after fold."""
        return self.held[self.held_weights > 0]

    @cached_property
    def held_weights(self) -> Array:
        """Shaped like `held`. They add up to 1."""
        weights = (self.held >= 0) * (1.0 if self.weight is None else self.weight[self.held])
        return weights / (weights.sum() or 1)


@dataclass(frozen=True)
class Targets:
    """The right-hand sides: y less its offset."""

    y: Array
    """(labelled rows, targets), wherever the user keeps it."""
    offset: Array
    """On the host."""
    shifts: Array | None = None
    """(runs, targets) on the host: what each run adds to the offset."""

    def with_own_means(self, runs: Runs) -> "Targets":
        """Each fold centred on its own rows. In a series, the mean of all rows tells where the later ones lie."""
        if not self.offset.any() or all(len(fold.excluded) < LARGE_FOLD * runs.labelled for fold in runs.folds):
            return self
        weight = np.ones(runs.labelled) if runs.weight is None else runs.weight
        shifts = np.zeros((len(runs), len(self)))
        for shift, fold in zip(shifts[1:], runs.folds, strict=True):
            left_out = weight[fold.excluded]
            shift[:] = -(self.at(fold.excluded, np) @ left_out) / (weight.sum() - left_out.sum())
        return replace(self, shifts=shifts)

    def __len__(self) -> int:
        return len(self.offset)

    def __getitem__(self, columns: slice) -> "Targets":
        shifts = None if self.shifts is None else self.shifts[:, columns]
        return Targets(self.y[:, columns], self.offset[columns], shifts)

    def values(self, runs: Runs, rows: slice) -> Array:
        """(runs, targets, rows), or 1 for the runs where they agree."""
        xp, y = runs.xp, self._shifted(self._centred(self.y[rows], runs.xp)[None])
        if not runs.unlabelled:
            return y
        gain = runs.counts / (runs.counts - runs.unlabelled)  # Theorem 2.3: the targets are (ñ/n)·(y, 0, …, 0)
        return xp.asarray(gain)[:, None, None] * xp.concatenate([y, xp.zeros((*y.shape[:2], runs.unlabelled))], axis=2)

    def at(self, rows: Array, xp: ModuleType) -> Array:
        """(targets, rows)"""
        return self._centred(take(self.y, rows), xp)

    def held_out(self, runs: Runs) -> Array:
        """(runs, targets, most held-out rows)"""
        y = self.at(runs.held.ravel(), runs.xp)
        return self._shifted(y.reshape(len(self), *runs.held.shape).swapaxes(0, 1))

    def _shifted(self, y: Array) -> Array:
        return y if self.shifts is None else y - namespace(y).asarray(self.shifts)[:, :, None]

    def _centred(self, y: Array, xp: ModuleType) -> Array:
        return (move(y, xp) - xp.asarray(self.offset)).T
