"""Stopping rules. Each looks at one problem's history and names the iterate that it would return now."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple, Protocol

import numpy as np

from gpucg_kernels.arrays import Array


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
    """One problem's steps so far, from m = 0, on the host."""

    residual: Array
    """(steps, variants, shifts), each divided by its run's scale."""
    error: Array
    """(steps, shifts): the twins' mean squared error on their held-out rows."""
    fresh: Array
    """(steps, variants, shifts): False once a run has broken down."""


@dataclass(frozen=True)
class Choice:
    step: int
    reason: StopReason | None
    """None while the rule wants more steps."""
    threshold: float = np.nan
    shift: int = 0
    twin_step: int = 0
    """The step at which the twins' held-out residuals stand for this iterate's."""


class Rule(Protocol):
    def __call__(self, history: History) -> Choice: ...


def _latest(history: History, shift: int = 0) -> int:
    return int(history.fresh[:, 0, shift].sum()) - 1


def _first_below(history: History, threshold: float, shift: int = 0) -> int | None:
    below = np.flatnonzero(history.residual[:, 0, shift] <= threshold)
    return int(below[0]) if below.size else None


@dataclass(frozen=True)
class FixedSteps:
    steps: int

    def __call__(self, history: History) -> Choice:
        step = _latest(history)
        return Choice(step, StopReason.STEPS if step >= self.steps else None, twin_step=step)


@dataclass(frozen=True)
class Threshold:
    """The discrepancy rule: stop at the first m ≥ 0 whose residual is at most `threshold`."""

    threshold: float

    def __call__(self, history: History) -> Choice:
        found = _first_below(history, self.threshold)
        step = _latest(history) if found is None else found
        return Choice(step, None if found is None else StopReason.DISCREPANCY, self.threshold, twin_step=step)


def _transferred(history: History, best: int) -> Choice:
    """The real run's first iterate whose residual is no larger than the twins' at their step `best`."""
    threshold = float(np.sqrt(np.mean(history.residual[best, 1:, 0] ** 2)))
    found = _first_below(history, threshold) if best else 0
    return Choice(min(best, _latest(history)) if found is None else found, None, threshold, twin_step=best)


def cross_validated(history: History) -> Choice:
    """The discrepancy rule, with the twins' residual at their best held-out error as its threshold."""
    error = history.error[:, 0]
    done = len(error) - 1 >= 1.2 * last_gain(error) + 7  # held-out error is not monotone, so wait a while
    return replace(_transferred(history, int(error.argmin())), reason=StopReason.CROSS_VALIDATED if done else None)


def settled(history: History) -> Choice:
    """The same for a system with a ridge, whose iterates approach a good model and so need little patience.

    The first shift is the planned one. Another must beat it by more than a trifle.
    """
    lowest = history.error.min(axis=0)
    shift = 0 if lowest[0] <= 1.015 * lowest.min() else int(lowest.argmin())
    error, steps, twins = history.error[:, shift], len(history.error) - 1, history.residual[:, 1:, 0].max(axis=1)
    level = _is_flat(error, 2 + steps // 3, 1.01) and twins[-1] <= 0.3 * twins[0]
    overfits = steps >= 1.5 * last_gain(error) + 5 and twins[-1] <= 0.03 * twins[0]
    # A twin can take long over a held-out outlier. Once the real run has converged, a rough error will do.
    real = history.residual[:, 0, 0]
    converged = real[-1] ** 2 * error[0] <= 1e-5 * real[0] ** 2 * error[-1]
    done = level or overfits or (converged and _is_flat(error, 3, 1.03)) or twins[-1] <= 1e-7 * twins[0]
    # An early dip of a trifle is the held-out rows' luck.
    best = int(np.flatnonzero(error <= 1.005 * error.min())[-1])
    choice = _transferred(history, best)
    step = max(choice.step, min(best, _latest(history)))
    return replace(choice, step=step, shift=shift, reason=StopReason.CROSS_VALIDATED if done else None)


def _is_flat(error: Array, window: int, factor: float) -> bool:
    """Whether the last `window` errors lie within `factor` of one another. It takes two steps to tell."""
    return len(error) > 2 and bool(error[-window:].max() <= factor * error[-window:].min())


def last_gain(error: Array) -> int:
    """The step after which the held-out mean squared error fell by no more than a trifle."""
    return int(np.argmax(error <= error.min() * 1.002))


@dataclass(frozen=True)
class Converged:
    """Ridge: run until the residual has fallen by `tolerance`, at the shift with the best held-out error."""

    tolerance: float

    def __call__(self, history: History) -> Choice:
        error = history.error[-1]
        shift = int(np.argmax(error <= error.min() * 1.001))  # shifts descend, and large ones converge first
        threshold = float(self.tolerance * history.residual[0, 0, shift])
        found = _first_below(history, threshold, shift)
        # The next smaller shift must have settled too, or it might still win.
        rivals = np.s_[1:, shift : shift + 2]
        settled = (history.residual[-1][rivals] <= self.tolerance**0.5 * history.residual[0][rivals]).all()
        step = _latest(history, shift) if found is None else found
        return Choice(step, StopReason.TOLERANCE if found is not None and settled else None, threshold, shift, step)
