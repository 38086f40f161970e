"""Compare kernels on the same blocks, so that the luck of the draw cancels."""

from dataclasses import replace

import numpy as np

from gpucg.data.rows import Sample
from gpucg.metric.descent import Descent
from gpucg.metric.hyperparameters import Hyperparameters, Trial
from gpucg.metric.neighbours import Neighbours
from gpucg.metric.ridge import least_learned_ridge

MOVES = ((1.6, 1.0), (1.0, 2.5))
"""Factors on the first part's length scales and on the ridge. Each is tried both ways."""
MOST_MOVES = 3
WORTH_A_MOVE = 0.999


class Comparison:
    """Its blocks are spread as the descent's were when it reached `current`."""

    def __init__(self, sample: Sample, current: Hyperparameters, descent: Descent, most_blocks: float) -> None:
        self.rows = descent.rows
        count = min(len(sample) / descent.block_rows, most_blocks)
        neighbours = Neighbours(sample, current.points(sample.x))
        self.blocks = [
            neighbours.blocks((descent.seed, level), own, descent.block_rows, spread)
            for level, (spread, share) in enumerate(zip(descent.spreads, current.shares, strict=True))
            if (own := max(round(count * share), int(level == 0)))
        ]

    def trial(self, candidate: Hyperparameters) -> Trial:
        """Errors at different spreads can differ a hundredfold, so their mean is geometric."""
        logs = [np.log(candidate.fit(blocks).error) for blocks in self.blocks]
        return Trial(float(np.exp(np.average(logs, weights=list(map(len, self.blocks))))), candidate)

    def tuned(self, candidate: Hyperparameters) -> Trial:
        """The same, after a short walk. A kernel that has just lost a part or changed its family needs one."""
        best = self.trial(candidate)
        for longer, ridge in MOVES:
            onwards = self._walk(best, longer, ridge)
            best = self._walk(best, 1 / longer, 1 / ridge) if onwards is best else onwards
        return best

    def _walk(self, best: Trial, longer: float, ridge: float) -> Trial:
        for _ in range(MOST_MOVES):
            current = best.hyperparameters
            least = min(current.ridge, least_learned_ridge(self.rows, 0.0))
            moved = replace(
                current.with_first(current.terms[0].longer(longer)), ridge=max(current.ridge * ridge, least)
            )
            if (trial := self.trial(moved)).error >= WORTH_A_MOVE * best.error:
                break
            best = trial
        return best
