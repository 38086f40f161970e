"""Targets that are indicators of classes, and the log loss by which their kernel is judged.

Squared error would charge a score for being too sure of the right class, and too little for being sure of a wrong one.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpucg_kernels.arrays import Array, namespace

SOFTENING = 0.05
"""Scores are noisy, so a p nearer to 0 than about this tells little more."""


class LogLoss(NamedTuple):
    value: Array
    """For each row."""
    by_prediction: Array
    by_steepness: Array
    """By its logarithm, for each row."""


@dataclass(frozen=True)
class Classes:
    """Each target's value for rows outside its class, and how far above that it is for the rest."""

    low: Array
    rise: Array

    @classmethod
    def of(cls, y: Array) -> "Classes | None":
        """If there is one target of two values, or several of which each row has exactly one."""
        low, high = y.min(axis=0), y.max(axis=0)
        members = (y == high) & (high > low)
        two_valued = bool((members | (y == low)).all() and members.any())
        if not two_valued or (y.shape[1] > 1 and bool((members.sum(axis=1) > 1).any())):
            return None
        return cls(low, namespace(y).where(high > low, high - low, np.inf))

    def shares(self, y: Array) -> Array:
        """Of each class, from targets or their predictions. One target stands for two classes."""
        shares = (y - self.low) / self.rise
        return namespace(y).concatenate([shares, 1 - shares], axis=-1) if len(self.low) == 1 else shares

    def log_loss(self, y: Array, predicted: Array, steepness: float) -> LogLoss:
        """Of the softmax of `steepness` times the softened logarithms of the predicted shares."""
        xp, members, shares = namespace(y), self.shares(y), self.shares(predicted)
        logits = steepness * xp.arcsinh(shares / SOFTENING)
        logits -= logits.max(axis=-1, keepdims=True)
        logs = logits - xp.log(xp.exp(logits).sum(axis=-1, keepdims=True))
        by_logit = xp.exp(logs) * members.sum(axis=-1, keepdims=True) - members
        by_share = by_logit * steepness / xp.sqrt(shares**2 + SOFTENING**2)
        by_share = by_share[..., :1] - by_share[..., 1:] if len(self.low) == 1 else by_share
        return LogLoss(-(members * logs).sum(axis=-1), by_share / self.rise, (by_logit * logits).sum(axis=-1))
