"""Improve hyperparameters by stochastic gradient descent on the leave-one-out error of fresh blocks of neighbours."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np

from gpucg.data.rows import Sample
from gpucg.metric.adam import Adam, Rate
from gpucg.metric.hyperparameters import Evaluation, Hyperparameters
from gpucg.metric.neighbours import LEAST_FREEDOM, Neighbours
from gpucg.metric.ridge import least_learned_ridge
from gpucg_kernels.arrays import on_device
from gpucg_kernels.formulas import Profile

Map = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]
"""Calls a function on each item, perhaps on several threads or processes."""


class Flexibility(IntEnum):
    SHARED = 0
    PER_FEATURE = 1
    FULL = 2


RATES = {Flexibility.SHARED: {"shared": Rate(0.06), "ridge": Rate(0.18)}}
RATES[Flexibility.PER_FEATURE] = RATES[Flexibility.SHARED] | {"gains": Rate(0.12, pooling=0.1)}
RATES[Flexibility.FULL] = RATES[Flexibility.PER_FEATURE] | {"mixing": Rate(0.036, 1.0), "slopes": Rate(0.08, 1.0)}
REGROUPINGS = 8
"""How often in a descent the neighbours are found again, under the geometry so far."""
MEMORY = 0.8
"""The weight of the past in the running means of the error and the degrees of freedom."""
WIDENING = 1.15
MOST_RIDGE = 100


@dataclass(frozen=True)
class Descent:
    rows: int
    """In the whole fit."""
    block_rows: int
    steps: int
    batches: int
    """Of blocks, in each step."""
    seed: int
    map: Map

    def __call__(
        self, profile: Profile, sample: Sample, current: Hyperparameters, flexibility: Flexibility
    ) -> Hyperparameters:
        adam = Adam(RATES[flexibility])
        usual_error = usual_freedom = 0.0
        for step in range(self.steps):
            if step % (self.steps // REGROUPINGS + 1) == 0:
                neighbours = Neighbours(current.geometry()(sample.x))
            evaluate = partial(self._evaluate, profile, sample, current, neighbours, step)
            errors, freedoms, gradients = zip(*self.map(evaluate, range(self.batches)), strict=True)
            past = MEMORY if step else 0.0
            usual_error = past * usual_error + (1 - past) * sum(errors)
            usual_freedom = past * usual_freedom + (1 - past) * float(np.mean(freedoms))
            gradient = {name: sum(each[name] for each in gradients) / max(usual_error, 1e-300) for name in adam.rates}
            pace = min(1, 2 * (1 - step / self.steps))  # it falls to zero over the second half
            values = adam.step(current.values, gradient, pace)
            least = least_learned_ridge(self.rows, usual_freedom)
            values["ridge"] = values["ridge"].clip(np.log(least), np.log(MOST_RIDGE))
            current = replace(current, values=values, spread=self._spread(current.spread, usual_freedom, len(sample)))
        return current

    def _spread(self, spread: float, freedom: float, rows: int) -> float:
        if freedom < LEAST_FREEDOM:
            spread *= WIDENING
        elif freedom > 2 * LEAST_FREEDOM:
            spread /= WIDENING
        return max(1, min(spread, rows / self.block_rows + 1))

    def _evaluate(
        self, profile: Profile, sample: Sample, current: Hyperparameters, near: Neighbours, step: int, batch: int
    ) -> Evaluation:
        count = 8 if on_device(sample.x) and len(sample) > 8 * self.block_rows else 1
        rows = near.blocks((self.seed, step, batch), count, self.block_rows, current.spread)
        return current.evaluate(profile, sample[rows])
