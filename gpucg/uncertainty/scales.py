"""Bring the second fit's inputs to a variance near 1. Each scale is constant past the range of its rows."""

from typing import NamedTuple

import numpy as np

from gpucg_kernels.arrays import Array, namespace

LEVELS = np.linspace(0, 1, 65)
MOST_DEVIATIONS = 4


class Scale(NamedTuple):
    """A piecewise-linear map of one column."""

    column: int
    knots: Array
    values: Array


def by_rank(inputs: Array, column: int) -> Scale:
    knots, places, ties = np.unique(np.quantile(inputs[:, column], LEVELS), return_inverse=True, return_counts=True)
    return Scale(column, knots, (np.bincount(places, LEVELS) / ties - 0.5) * 12**0.5)


def by_size(inputs: Array, column: int, least_deviation: float = 0.0) -> Scale:
    values = inputs[:, column]
    knots = np.unique(np.quantile(values, LEVELS))
    sizes = (knots - values.mean()) / (max(values.std(), least_deviation) or 1)
    return Scale(column, knots, sizes.clip(-MOST_DEVIATIONS, MOST_DEVIATIONS))


def scale(inputs: Array, scales: list[Scale]) -> Array:
    """A float32 column for each scale, and then one of ones."""
    xp = namespace(inputs)
    columns, scaled = xp.ascontiguousarray(inputs.T), xp.ones((len(inputs), len(scales) + 1), np.float32)
    for place, (column, knots, values) in enumerate(scales):
        scaled[:, place] = xp.interp(columns[column], xp.asarray(knots), xp.asarray(values))
    return scaled
