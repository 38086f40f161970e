"""Stopping rules. Each looks at one problem's history and names the iterate that it would return now."""

from dataclasses import dataclass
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


@dataclass(frozen=True)
class CrossValidated:
    """The discrepancy rule, with the twins' residual at their best held-out error as its threshold.

    Held-out error is not monotone, so the run goes on to `growth` times the last step that gained, plus `patience`.
    """

    patience: int
    growth: float
    trifle: float
    converges: bool = False
    """Whether the system has a ridge, so that its limit is a good model, although its first iterates may be wild."""

    def __call__(self, history: History) -> Choice:
        error, steps = history.error[:, 0], len(history.error) - 1
        best, gained = int(error.argmin()), last_gain(history, self.trifle)
        threshold = float(np.sqrt(np.mean(history.residual[best, 1:, 0] ** 2)))
        found = _first_below(history, threshold) if best else 0
        step = min(best, _latest(history)) if found is None else found
        done = steps >= self.growth * gained + self.patience
        if self.converges:  # later is then safer, and the real run may be ahead of its twins by chance
            step = max(step, min(best, _latest(history)))
        if done and self.converges:
            level = best > 0 and (error[-self.patience :].max() <= 1.01 * error[best] or steps >= 2 * gained + 10)
            done = level or history.residual[-1].max() <= 1e-4 * history.residual[0].max()
        return Choice(step, StopReason.CROSS_VALIDATED if done else None, threshold, twin_step=best)


def last_gain(history: History, trifle: float = 0.002) -> int:
    """The step after which the held-out mean squared error fell by no more than the fraction `trifle`."""
    error = history.error.min(axis=1)
    return int(np.argmax(error <= error.min() * (1 + trifle)))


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
