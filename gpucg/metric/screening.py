"""Find the few features that bear on the target, by testing each alone. Samples here are on the host."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtri, ndtri_exp

from gpucg.data.rows import Sample
from gpucg.metric.pilot import Pilot, leading_signals
from gpucg_kernels.arrays import Array

BINS = np.array([6, 12, 24, 48, 96, 192, 384, 768])
"""Each holds equally many rows."""
COARSE_BINS, ROWS_PER_BIN = 12, 4
SIGNALS = 3
ALARMS = 1.0
"""Tests in a round that pass by chance, on average. A spare feature costs little, and held-out rows have a veto."""
TAKEN_AT_ONCE, MOST_TAKEN, MOST_SHARE = 8, 48, 1 / 3
SURE = 5.0
"""Standard deviations."""


class Wave(NamedTuple):
    feature: int
    length: float
    """About the width that one bin had to have to follow it, in standard deviations."""


class Bins:
    def __init__(self, x: Array) -> None:
        self.order = np.argsort(np.ascontiguousarray(x.T, np.float32), axis=1)
        self.counts = BINS[: max(1, np.count_nonzero(len(x) >= BINS * ROWS_PER_BIN))]
        self.edges = np.linspace(0, len(x), self.counts[-1] + 1).astype(int)

    def explained(self, signal: Array) -> Array:
        """(counts, features) sums of squares between the bins. They are χ² for a signal that is mere noise."""
        sums = np.add.reduceat(signal.astype(np.float32)[self.order], self.edges[:-1], axis=1)
        totals = []
        for count in self.counts:
            sizes = np.diff(self.edges[:: self.counts[-1] // count])
            totals.append((sums.reshape(len(sums), count, -1).sum(axis=2) ** 2 / sizes).sum(axis=1))
        return np.array(totals)


def _deviations(squares: Array, freedom: Array | int) -> Array:
    """A χ² value as a standard normal one (Wilson and Hilferty)."""
    variance = 2 / (9 * freedom)
    return (np.cbrt(squares / freedom) - 1 + variance) / variance**0.5


def screen(sample: Sample) -> Array | None:
    """The features that matter, or None if they are not few. Each round tests what the earlier ones leave."""
    features, bins = sample.x.shape[1], Bins(sample.x)
    most = min(MOST_TAKEN, MOST_SHARE * features, len(sample) / ROWS_PER_BIN)
    x = (sample.x - sample.x.mean(axis=0)).astype(np.float32)
    x /= np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), np.inf)
    taken, residuals = np.zeros(0, int), sample.y
    while len(taken) <= most:
        scores = _scores(x, bins, leading_signals(residuals, sample.weight, SIGNALS), taken)
        best = scores.max(axis=0, initial=0)
        best[taken] = 0
        found = np.count_nonzero(best > -ndtri(ALARMS / (scores.size + 2)))
        if not found:
            return np.sort(taken) if len(taken) else None
        if len(taken) > TAKEN_AT_ONCE and found > 2 * most:
            return None
        taken = np.append(taken, np.argsort(-best)[: min(found, TAKEN_AT_ONCE)])
        residuals = Pilot.tuned(replace(sample, x=sample.x[:, taken])).residuals
    return None


def _scores(x: Array, bins: Bins, signals: Array, taken: Array) -> Array:
    """(tests, features), each standard normal for a feature that has no bearing."""
    scores = [np.zeros((0, x.shape[1]))]
    for signal in signals.T:
        # A feature that acts only through others shows in the size of the residuals, or in its product with one.
        size = abs(signal) - abs(signal).mean()
        lines = np.column_stack([signal, signal[:, None] * x[:, taken]]).astype(np.float32)
        squares = (lines.T @ x) ** 2 / np.maximum((lines**2).sum(axis=0)[:, None], (lines**2).T @ x**2).clip(1e-30)
        scores.append(-ndtri_exp(np.log(2) + log_ndtr(-np.sqrt(squares.clip(1e-6)))))  # either sign counts
        scores.append(_deviations(bins.explained(signal), bins.counts[:, None] - 1))
        scores.append(_deviations(bins.explained(size / (size.std() or 1.0))[:1], bins.counts[0] - 1))
    return np.concatenate(scores)


def fast_waves(sample: Sample, least_share: float) -> list[Wave]:
    """Features along which the target varies too fast for a smooth fit to notice, by that share of its variance."""
    if len(sample) < 4 * COARSE_BINS * ROWS_PER_BIN:
        return []
    bins, waves = Bins(sample.x), {}
    fine = bins.counts > 2 * COARSE_BINS
    for signal in leading_signals(sample.y, sample.weight, SIGNALS).T:
        explained = bins.explained(signal)
        further, freedom = explained[fine] - explained[bins.counts == COARSE_BINS], bins.counts[fine] - COARSE_BINS
        scores = _deviations(further, freedom[:, None])
        notable = (scores > SURE) & (further - freedom[:, None] > least_share * len(sample))
        for feature in np.flatnonzero(notable.any(axis=0)):
            width = np.ptp(np.quantile(sample.x[:, feature], [0.25, 0.75])) * 2 / bins.counts[fine]
            waves[feature] = Wave(int(feature), float(width[scores[:, feature].argmax()]))
    return [wave for wave in waves.values() if wave.length > 0]
