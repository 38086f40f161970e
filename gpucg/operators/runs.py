"""The regressions that share one fit's passes over the kernel.

Runs form a grid of variants × problems. Variant 0 uses every row, and each other variant is a twin that leaves out
one fold. A problem is one target, posed in one way. A target may be posed in two: without and with unlabelled rows.
"""

from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import numpy as np

from gpucg_kernels.arrays import Array, move, namespace


@dataclass(frozen=True)
class Fold:
    """Sorted row numbers: those a twin is scored on, and all those it does not train on."""

    held: Array
    excluded: Array


@dataclass(frozen=True)
class Runs:
    xp: ModuleType
    y: Array
    """(labelled rows, targets), wherever the user keeps it."""
    offset: Array
    weight: Array | None
    """On the host, with mean 1."""
    folds: tuple[Fold, ...]
    unlabelled: int = 0
    padded: tuple[bool, ...] = (False,)
    """For each way that the targets are posed, whether the unlabelled rows take part."""

    @property
    def rows(self) -> int:
        return len(self.y) + self.unlabelled

    @property
    def shape(self) -> tuple[int, int]:
        return 1 + len(self.folds), len(self.padded) * self.y.shape[1]

    def targets(self, rows: slice) -> Array:
        """(variants, problems, rows), or 1 for variants where they agree."""
        xp, y = self.xp, self._centred(rows)
        y = xp.concatenate([y] * len(self.padded))
        if not self.unlabelled:
            return y[None]
        y = xp.concatenate([y, xp.zeros((len(y), self.unlabelled))], axis=1)
        gain = self.counts / self._labelled_counts[:, None]  # Theorem 2.3: the targets are (ñ/n)·(y, 0, …, 0)
        return xp.asarray(gain)[:, :, None] * y

    def weights(self, rows: slice) -> Array:
        """(variants, problems, rows), or 1 for problems where they agree."""
        xp, (start, stop, _) = self.xp, rows.indices(self.rows)
        weights = xp.ones((self.shape[0], self.shape[1] if self.unlabelled else 1, stop - start))
        if self.weight is not None:
            own = xp.asarray(self.weight[rows])
            weights[:, :, : len(own)] = own
        for variant, fold in enumerate(self.folds, 1):
            first, last = np.searchsorted(fold.excluded, (start, stop))
            weights[variant, 0][xp.asarray(fold.excluded[first:last] - start)] = 0
        if self.unlabelled:
            weights[:, 1:] = weights[:, :1]
            weights[:, :, len(self.y) :] *= xp.asarray(self._padding)[:, None]
        return weights

    @cached_property
    def counts(self) -> Array:
        """(variants, problems) on the host: the n of each run's norms."""
        return self._labelled_counts[:, None] + self.unlabelled * self._padding

    @cached_property
    def held(self) -> Array:
        """(variants, most held-out rows) on the host: each twin's held-out rows, filled out with −1."""
        held = np.full((self.shape[0], max((len(fold.held) for fold in self.folds), default=0)), -1)
        for variant, fold in enumerate(self.folds, 1):
            held[variant, : len(fold.held)] = fold.held
        return held

    @cached_property
    def held_targets(self) -> Array:
        """(variants, problems, most held-out rows)."""
        y = self._centred(self.held.ravel()).reshape(self.y.shape[1], *self.held.shape).swapaxes(0, 1)
        return self.xp.concatenate([y] * len(self.padded), axis=1)

    @cached_property
    def held_weights(self) -> Array:
        """(variants, most held-out rows) on the host. They add up to 1."""
        weights = (self.held >= 0) * (1.0 if self.weight is None else self.weight[self.held])
        return weights / (weights.sum() or 1)

    @property
    def _padding(self) -> Array:
        return np.repeat(np.array(self.padded, float), self.y.shape[1])

    @property
    def _labelled_counts(self) -> Array:
        left_out = [len(f.excluded) if self.weight is None else self.weight[f.excluded].sum() for f in self.folds]
        return len(self.y) - np.array([0.0, *left_out])

    def _centred(self, rows: slice | Array) -> Array:
        rows = rows if isinstance(rows, slice) else namespace(self.y).asarray(rows)
        return (move(self.y[rows], self.xp) - self.xp.asarray(self.offset)).T
