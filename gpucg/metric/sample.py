"""The rows that a kernel is learned from."""

from dataclasses import dataclass

import numpy as np

from gpucg.data.folds import Fold
from gpucg.data.outliers import centre_and_scale, fences
from gpucg.data.rows import Sample
from gpucg_kernels.arrays import Array, namespace

MOST_TARGETS = 32


@dataclass(frozen=True)
class LearningSample(Sample):
    """In random order, with the targets standardised and the weights of mean 1."""

    group: Array | None = None
    """Rows with the same number may not predict each other."""
    time: Array | None = None
    """If there is one, a row may be predicted only from earlier rows."""
    patched: bool = False
    """Whether the groups are patches of dense lines, whose rows would leak into a neighbour's if left out singly."""

    def __getitem__(self, rows: Array) -> "LearningSample":
        group, time = (None if values is None else values[rows] for values in (self.group, self.time))
        return LearningSample(self.x[rows], self.y[rows], self.weight[rows], group, time, self.patched)


def learning_sample(
    drawn: Sample, rows: Array, groups: Array | None, folds: tuple[Fold, ...], centred: bool, forward: bool
) -> LearningSample:
    """`drawn` holds these `rows` of the data.

    The first fold's are left out, so that it can judge what is learned.
    A forecast needs the latest rows most, so it keeps all.
    """
    xp = namespace(drawn.y)
    kept = np.flatnonzero(~np.isin(rows, folds[0].excluded)) if folds and not forward else np.arange(len(rows))
    own, rows = drawn[xp.asarray(kept)], rows[kept]
    centre, scale = map(xp.asarray, centre_and_scale(own.y, own.weight))
    y = (xp.clip(own.y, *fences(own.y)) - (centre if centred else 0)) / scale
    if (targets := y.shape[1]) > MOST_TARGETS:  # random combinations have the same mean squared error, on average
        y = y @ xp.asarray(np.random.default_rng(0).standard_normal((targets, MOST_TARGETS)) / targets**0.5)
    group = None if groups is None else xp.asarray(np.unique(groups[rows], return_inverse=True)[1])
    return LearningSample(own.x, y, own.weight / own.weight.mean(), group, xp.asarray(rows) if forward else None)
