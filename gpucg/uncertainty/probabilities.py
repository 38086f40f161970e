"""From a classifier's scores to probabilities, by one rising curve that is fitted to held-out rows.

A score estimates 2p − 1, so the curve starts out as a softened logarithm of p, and is bent from there. With several
classes the probabilities are the softmax of its values. With two it gives the log odds, and passes through zero. So
the likeliest class is always the one with the highest score.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from gpucg.data.weights import effective_count
from gpucg.metric.classes import SOFTENING
from gpucg_kernels.arrays import Array, namespace

OFFSETS = np.array([-0.3, -0.1, -0.03, -0.01, 0, 0.003, 0.01, 0.03, 0.07, 0.15, 0.3])
"""Knots, as values of p. They are mirrored about one half."""
KNOTS = np.concatenate([2 * OFFSETS - 1, [0], 1 - 2 * OFFSETS[::-1]])
STEEPNESS_SPREAD, BEND_SPREAD = 1.5, 0.4
"""Prior deviations of the logarithm of the slopes: of their mean, and from one piece to the next."""


@dataclass(frozen=True)
class Probabilities:
    slopes: Array
    """Between the knots. The outer ones go on for ever."""

    def __call__(self, scores: Array) -> Array:
        """Their logarithms, as (rows, classes). For two classes `scores` has one column."""
        return _log_softmax(_curve(self.slopes, *_locate(scores)))


def calibrate(scores: Array, indicators: Array, weights: Array, shares: Array) -> Probabilities:
    """`shares` are the classes' among all the training rows. With no held-out rows, the curve is not bent."""
    binary = scores.shape[1] == 1
    start, (pieces, beyond) = _first_slopes(binary), _locate(scores)
    if not len(scores):
        return Probabilities(start)
    counts = _smoothed_counts(np.c_[indicators < 0, indicators > 0] if binary else indicators > 0, weights, shares)
    totals = counts.sum(axis=1, keepdims=True)

    def objective(bends: Array) -> tuple[float, Array]:
        slopes = start * np.exp(bends)
        log_probabilities = _log_softmax(_curve(slopes, pieces, beyond))
        by_value = (totals * np.exp(log_probabilities) - counts)[:, int(binary) :].ravel()
        by_height = np.bincount(pieces.ravel(), by_value, len(slopes))
        by_slope = np.bincount(pieces.ravel(), by_value * beyond.ravel(), len(slopes)) + by_height @ _RISES
        loss = bends @ _PRIOR @ bends / 2 - (counts * log_probabilities).sum()
        return float(loss), by_slope * slopes + _PRIOR @ bends

    found = minimize(objective, np.zeros(len(start)), jac=True, method="L-BFGS-B", bounds=[(-8, 8)] * len(start))
    return Probabilities(start * np.exp(found.x))


def _smoothed_counts(members: Array, weights: Array, shares: Array) -> Array:
    """Each row's weight by class. As in Platt's method, two made-up rows are spread over all, so nothing is certain.

    A class that is too rare to be expected among these rows gets only its own share of them.
    """
    weights = weights * effective_count(weights) / weights.sum()
    made_up = np.minimum(shares * weights.sum(), 1) * 2 / len(shares)
    return weights[:, None] * (members + made_up / weights.sum())


def _first_slopes(binary: bool) -> Array:
    p = (KNOTS + 1) / 2
    heights = np.arcsinh(p / SOFTENING) - binary * np.arcsinh((1 - p) / SOFTENING)
    return np.diff(heights) / np.diff(KNOTS)


def _locate(scores: Array) -> tuple[Array, Array]:
    """Each score's piece of the curve, and how far it lies beyond the start of that."""
    xp = namespace(scores)
    pieces = xp.searchsorted(xp.asarray(KNOTS[1:-1]), scores, side="right")
    return pieces, scores - xp.asarray(KNOTS)[pieces]


def _curve(slopes: Array, pieces: Array, beyond: Array) -> Array:
    xp = namespace(beyond)
    return xp.asarray(_RISES @ slopes)[pieces] + xp.asarray(slopes)[pieces] * beyond


def _log_softmax(values: Array) -> Array:
    xp = namespace(values)
    if values.shape[1] == 1:
        return -xp.logaddexp(0, xp.concatenate([values, -values], axis=1))
    values = values - values.max(axis=1, keepdims=True)
    return values - xp.log(xp.exp(values).sum(axis=1, keepdims=True))


def _prior_precision(size: int) -> Array:
    steps = np.diff(np.eye(size), axis=0)
    return steps.T @ steps / BEND_SPREAD**2 + 1 / (size * STEEPNESS_SPREAD) ** 2


_PRIOR = _prior_precision(len(KNOTS) - 1)
_RISES = (np.tri(len(KNOTS) - 1, k=-1) - (KNOTS[:-1] < 0)) * np.diff(KNOTS)
"""From the slopes to the curve's height at the start of each piece. It is 0 at a score of 0."""
