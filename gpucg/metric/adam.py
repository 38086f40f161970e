"""Adam, on named arrays of parameters."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gpucg_kernels.arrays import Array

MEAN_DECAY, SQUARE_DECAY = 0.8, 0.95


class Rate(NamedTuple):
    size: float
    pooling: float = 0.0
    """How much of an array's mean squared gradient is added to each entry's. It keeps idle entries from wandering."""


class Adam:
    def __init__(self, rates: Mapping[str, Rate]) -> None:
        """Only the parameters that have a rate move."""
        self.rates, self.steps = rates, 0
        self._mean: dict[str, Array] = dict.fromkeys(rates, 0.0)
        self._square: dict[str, Array] = dict.fromkeys(rates, 0.0)

    def step(self, values: Mapping[str, Array], gradient: Mapping[str, Array], pace: float) -> dict[str, Array]:
        self.steps += 1
        moved = dict(values)
        for name, rate in self.rates.items():
            self._mean[name] = MEAN_DECAY * self._mean[name] + (1 - MEAN_DECAY) * gradient[name]
            self._square[name] = SQUARE_DECAY * self._square[name] + (1 - SQUARE_DECAY) * gradient[name] ** 2
            mean = self._mean[name] / (1 - MEAN_DECAY**self.steps)
            square = self._square[name] / (1 - SQUARE_DECAY**self.steps)
            typical = np.sqrt(square + rate.pooling * square.mean())
            moved[name] = values[name] - pace * rate.size * mean / (typical + 1e-9)
        return moved
