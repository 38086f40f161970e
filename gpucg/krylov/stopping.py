"""Stopping rules. Each looks at one target's history and names the iterate that it would return now."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple, Protocol

import numpy as np

from gpucg_kernels.arrays import Array

TRIFLE = 0.002
"""A smaller relative fall in the held-out squared error is no gain."""
LUCK = 0.005
"""An early dip of this size in the held-out squared error is chance."""
FEW_HELD = 10
"""With this many held-out rows, one model's squared error is often twice an equally good one's."""
OTHER_RIDGE_MARGIN = 0.015
"""By how much another ridge must beat the planned one."""


class StopReason(StrEnum):
    STEPS = "steps"
    DISCREPANCY = "discrepancy"
    CROSS_VALIDATED = "cross_validated"
    TOLERANCE = "tolerance"
    BREAKDOWN = "breakdown"
    MAX_ITER = "max_iter"
    MAX_TIME = "max_time"
    MAX_MEMORY = "max_memory"


class History(NamedTuple):
    """One target's steps so far, from m = 0, on the host. Every run but the first leaves out one fold."""

    residual: Array
    """(steps, runs, ridges)"""
    error: Array
    """(steps, ridges): the mean squared error on the held-out rows."""
    fresh: Array
    """(steps, runs, ridges): False once a run has broken down."""


@dataclass(frozen=True)
class Choice:
    step: int
    reason: StopReason | None
    """None while the rule wants more steps."""
    threshold: float | None = None
    ridge: int = 0
    """Which of the ridges."""
    validated_step: int = 0
    """The step at which the folds' held-out residuals stand for this iterate's."""


class Rule(Protocol):
    def __call__(self, history: History) -> Choice: ...


def last_gain(error: Array) -> int:
    """The step after which the held-out error fell by no more than a trifle."""
    return int(np.argmax(error <= error.min() * (1 + TRIFLE)))


def still_improving(error: Array, patience: int) -> bool:
    """Held-out error is not monotone, so a gain counts as recent for a fifth as many steps again, and `patience`."""
    return len(error) - 1 < 1.2 * last_gain(error) + patience


@dataclass(frozen=True)
class FixedSteps:
    steps: int

    def __call__(self, history: History) -> Choice:
        step = _latest(history)
        return Choice(step, StopReason.STEPS if step >= self.steps else None, validated_step=step)


@dataclass(frozen=True)
class Threshold:
    """The discrepancy rule: stop at the first m ≥ 0 whose residual is at most `threshold`."""

    threshold: float

    def __call__(self, history: History) -> Choice:
        found = _first_below(history, self.threshold)
        step = _latest(history) if found is None else found
        return Choice(step, None if found is None else StopReason.DISCREPANCY, self.threshold, validated_step=step)


def cross_validated(history: History) -> Choice:
    """The discrepancy rule, with the folds' residual at their best held-out error as its threshold."""
    error = history.error[:, 0]
    reason = None if still_improving(error, patience=7) else StopReason.CROSS_VALIDATED
    return replace(_transferred(history, int(error.argmin())), reason=reason)


def settled(history: History) -> Choice:
    """The same for a system with a ridge, whose iterates approach a good model and so need little patience.

    The first ridge is the planned one.
    """
    lowest = history.error.min(axis=0)
    ridge = 0 if lowest[0] <= (1 + OTHER_RIDGE_MARGIN) * lowest.min() else int(lowest.argmin())
    error = history.error[:, ridge]
    best = int(np.flatnonzero(error <= (1 + LUCK) * error.min())[-1])
    choice = _transferred(history, best)
    step = max(choice.step, min(best, _latest(history)))
    reason = StopReason.CROSS_VALIDATED if _has_settled(history.residual[:, :, 0], error) else None
    return replace(choice, step=step, ridge=ridge, reason=reason)


def doubting(rule: Rule, held: int) -> Rule:
    """`rule`, unless the `held` rows are so few that their seeing no gain is no evidence that there is none.

    The latest iterate then stands, short of those whose error is worse by more than chance could make it.
    """
    chance = 1 + (FEW_HELD / max(held, 1)) ** 3
    if held > 3 * FEW_HELD:
        return rule

    def choose(history: History) -> Choice:
        choice = rule(history)
        error = history.error[:, choice.ridge]
        if error.min() < error[0] / 2:
            return choice
        last = int(np.flatnonzero(error <= chance * error.min())[-1])
        step = _latest(history) if last == len(error) - 1 else min(last, _latest(history))
        return replace(choice, step=max(step, choice.step), validated_step=max(last, choice.validated_step))

    return choose


@dataclass(frozen=True)
class Converged:
    """Run until the residual has fallen by `tolerance`, at the ridge with the best held-out error."""

    tolerance: float

    def __call__(self, history: History) -> Choice:
        error = history.error[-1]
        ridge = int(np.argmax(error <= error.min() * 1.001))  # ridges descend, and large ones converge first
        threshold = float(self.tolerance * history.residual[0, 0, ridge])
        found = _first_below(history, threshold, ridge)
        # The next smaller ridge must have settled too, or it might still win.
        rivals = history.residual[:, 1:, ridge : ridge + 2]
        rivals_settled = (rivals[-1] <= self.tolerance**0.5 * rivals[0]).all()
        step = _latest(history, ridge) if found is None else found
        reason = StopReason.TOLERANCE if found is not None and rivals_settled else None
        return Choice(step, reason, threshold, ridge, step)


def _has_settled(residual: Array, error: Array) -> bool:
    folds, wanted = residual[:, 1:].max(axis=1), residual[:, 0]
    steps = len(error) - 1
    if folds[-1] <= 1e-7 * folds[0]:  # solved exactly
        return True
    if folds[-1] <= 0.3 * folds[0] and _is_flat(error, max(3, 2 + steps // 3), 0.01):
        return True
    if folds[-1] <= 0.03 * folds[0] and not still_improving(error, patience=6):  # it overfits
        return True
    # A fold can take long over a held-out outlier. Once the wanted run has converged, a rough error will do.
    converged = wanted[-1] ** 2 * error[0] <= 1e-5 * wanted[0] ** 2 * error[-1]
    return bool(converged) and _is_flat(error, 3, 0.03)


def _is_flat(error: Array, window: int, spread: float) -> bool:
    """Whether the last `window` errors lie within that relative `spread`. It takes two steps to tell."""
    return len(error) > 2 and bool(error[-window:].max() <= (1 + spread) * error[-window:].min())


def _transferred(history: History, best: int) -> Choice:
    """The wanted run's first iterate whose residual is no larger than the folds' at their step `best`."""
    threshold = float(np.sqrt(np.mean(history.residual[best, 1:, 0] ** 2)))
    found = _first_below(history, threshold) if best else 0
    step = min(best, _latest(history)) if found is None else found
    return Choice(step, None, threshold, validated_step=best)


def _latest(history: History, ridge: int = 0) -> int:
    return int(history.fresh[:, 0, ridge].sum()) - 1


def _first_below(history: History, threshold: float, ridge: int = 0) -> int | None:
    below = np.flatnonzero(history.residual[:, 0, ridge] <= threshold)
    return int(below[0]) if below.size else None
