"""Improve hyperparameters by stochastic gradient descent on fresh blocks of neighbours."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np

from gpucg.data.rows import Sample
from gpucg.metric.adam import Adam, Rate
from gpucg.metric.hyperparameters import LEVELS, Evaluation, Hyperparameters, Usual
from gpucg.metric.neighbours import Neighbours, least_spread
from gpucg.metric.ridge import least_learned_ridge
from gpucg.metric.terms import Values
from gpucg.metric.warps import KINK_ERROR
from gpucg_kernels.arrays import on_device, to_host

Map = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]
"""Calls a function on each item, perhaps on several threads or processes."""


class Flexibility(IntEnum):
    SHARED = 0
    PER_FEATURE = 1
    FULL = 2


RATES = {
    "ridge": Rate(0.18),
    "steepness": Rate(0.06),
    "weight": Rate(0.03),  # slow, or the part that is ahead would starve the others before they have learned
    "shared": Rate(0.06),
    "gains": Rate(0.17, pooling=0.02),
    "bends": Rate(0.06, pooling=1.0),
    "mixing": Rate(0.02, pooling=1.0),
}
PRIORS = {"gains": 1.5, "bends": 0.4, "mixing": 0.15}
"""Standard deviations: of the gains about their mean, of each bend, and of the length of each row of the mixing."""
ROWS_PER_FEATURE = 2
"""With this many, the priors' variances are halved. With fewer, the features can fit the noise between them."""
EVENNESS_POWER = 32
"""A few repeated rows leave most of the likelihood's share, and a bootstrap's weights almost none."""
LIKELIHOOD_ROWS = 2500
"""With this many rows the likelihood is half of the loss. It overfits less than the leave-one-out error, but it
trusts a model that suits heavy tails badly, so its share fades as the rows grow. Classes do without it."""
FEWEST_BLOCK_ROWS, MOST_BLOCK_ROWS = 128, 240
"""Between them a block grows with the fourth root of the rows. Larger ones cost more than they show."""
EVALUATIONS, MOST_EVALUATIONS = 4.5, 800
"""Blocks in a search: so many times the root of the rows, which keeps the descent's noise near the sample's own."""
PAIRED_ROWS = 2048
"""Past this, blocks are large enough to repay a thread, and a step takes two."""
DEVICE_BLOCKS, DEVICE_STEPS = 16, 0.4
"""A GPU's time goes on launches, so it takes more blocks in a step and a share of the steps."""
REGROUPINGS = 3
"""How often in a descent the neighbours are found again. Each time, the geometry so far shows them finer detail."""
PREFERENCE = 3
"""A spread is drawn in proportion to its error to the minus this power: the full fit is like the one that does best."""
MOST_RIDGE = 100


@dataclass(frozen=True)
class Descent:
    rows: int
    """In the whole fit."""
    block_rows: int
    steps: float
    """In a whole search."""
    batches: int
    """In each step, each on a thread of its own."""
    blocks: int
    """In each batch."""
    spreads: tuple[float, ...]
    """A block is drawn from so many times as many neighbours as it has rows. The widest draws from all rows."""
    seed: int
    map: Map

    @classmethod
    def suited_to(cls, sample: Sample, rows: int, effort: float, seed: int, map: Map) -> "Descent":
        size = len(sample)
        block_rows = int(np.clip(16 * round(1.5 * size**0.25), FEWEST_BLOCK_ROWS, MOST_BLOCK_ROWS))
        batches, blocks = 2 if size > PAIRED_ROWS else 1, 1
        steps = effort * min(EVALUATIONS * size**0.5, MOST_EVALUATIONS) / batches
        if on_device(sample.x) and size > PAIRED_ROWS:
            steps, batches, blocks = DEVICE_STEPS * steps, 1, DEVICE_BLOCKS
        least = least_spread(sample, block_rows)
        spreads = np.geomspace(least, max(least, size / block_rows + 1), LEVELS)
        return cls(rows, block_rows, steps, batches, blocks, tuple(spreads.tolist()), seed, map)

    def among_nearest(self) -> "Descent":
        """For a start. Wider blocks would silence the features that matter only in detail before any was found."""
        return replace(self, spreads=self.spreads[:1] * LEVELS)

    def __call__(self, sample: Sample, current: Hyperparameters, share: float, pace: float = 1.0) -> Hyperparameters:
        """Take that `share` of the steps."""
        steps, likelihood = round(share * self.steps), _likelihood_share(sample)
        random, usual = np.random.default_rng((self.seed, steps)), dict[int, Usual]()
        adams = [Adam({name: RATES[name] for name in values}) for values in current.values]
        for step in range(steps):
            if step % (steps // REGROUPINGS + 1) == 0:
                neighbours = Neighbours(sample, current.points(sample.x))
            draws = range(step * self.batches, (step + 1) * self.batches)
            levels = [_level(draw, current.shares, random) for draw in draws]
            evaluate = partial(self._evaluate, current, neighbours, usual, likelihood, steps)
            found = self.map(evaluate, list(zip(draws, levels, strict=True)))
            usual |= {level: each.usual for level, each in zip(levels, found, strict=True)}
            slowing = min(1, 2 * (1 - step / steps))  # it falls to zero over the second half
            values = [
                adam.step(own, _gradient(own, gradients, neighbours.independent_rows, usual[0].error), pace * slowing)
                for adam, own, *gradients in zip(adams, current.values, *(each.gradient for each in found), strict=True)
            ]
            current = current.with_values(values)
            ridge = float(np.clip(current.ridge, least_learned_ridge(self.rows, usual[0].freedom), MOST_RIDGE))
            current = replace(current, ridge=ridge, shares=_shares(usual))
        return current

    def _evaluate(
        self,
        current: Hyperparameters,
        near: Neighbours,
        usual: dict[int, Usual],
        likelihood: float,
        key: int,
        item: tuple[int, int],
    ) -> Evaluation:
        draw, level = item
        blocks = near.blocks((self.seed, key, draw), self.blocks, self.block_rows, self.spreads[level])
        return current.evaluate(blocks, usual.get(level), 0.0 if blocks.classes else likelihood)


def _likelihood_share(sample: Sample) -> float:
    """It reads a weight as a precision. Where weights are counts, it would trade the ridge for a spiky part."""
    weight = to_host(sample.weight)
    evenness = np.exp(np.log(weight / weight.mean()).mean())
    return float(evenness**EVENNESS_POWER / (1 + (len(sample) / LIKELIHOOD_ROWS) ** 3))


def _level(draw: int, shares: tuple[float, ...], random: np.random.Generator) -> int:
    """Every other block is of nearest neighbours, since only they can show that a target has finer detail."""
    return int(random.choice(LEVELS, p=2 * np.array(shares) - np.eye(LEVELS)[0])) if draw % 2 else 0


def _shares(usual: dict[int, Usual]) -> tuple[float, ...]:
    errors = np.array([usual.get(level, usual[0]).error for level in range(LEVELS)])
    merits = (errors.min() / errors) ** PREFERENCE
    return tuple(((np.eye(LEVELS)[0] + merits / merits.sum()) / 2).tolist())


def _gradient(values: Values, gradients: list[Values], rows: float, error: float) -> Values:
    """The batches' mean, with a pull towards a simpler geometry that fades as the rows grow."""
    total = {name: sum(each[name] for each in gradients) / len(gradients) for name in values}
    for name in PRIORS.keys() & values.keys():
        deviation = values[name] - values[name].mean() if name == "gains" else values[name]
        variance = PRIORS[name] ** 2 / (len(deviation) if name == "mixing" else 1)
        variance /= 1 + (ROWS_PER_FEATURE * deviation.shape[-1] / rows) ** 2
        if name == "mixing":  # most targets need little of it and a few need much, so its size so far counts too
            variance += np.mean(deviation**2)
        if name == "bends":
            variance *= error / (error + KINK_ERROR)
        total[name] = total[name] + deviation / (variance * rows)
    return total
