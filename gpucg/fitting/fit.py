"""The one fit routine: plan, solve, and try again with more centres or more precision while that helps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpucg.fitting.attempt import Outcome, attempt
from gpucg.fitting.centres import Centres
from gpucg.fitting.plan import Plan
from gpucg.fitting.planning import Planner
from gpucg.fitting.rules import Stop
from gpucg.fitting.settings import precision
from gpucg.fitting.task import Task
from gpucg.krylov.stopping import StopReason, last_gain
from gpucg_kernels.arrays import Array, to_host
from gpucg_kernels.dense import exact_block

WORTH_MORE_CENTRES = 0.99
"""Doubling goes on while it takes the held-out mean squared error below this fraction."""


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    passes: int
    stop: Stop


class Fit:
    def __init__(self, task: Task) -> None:
        self.task, self.centres, self.stop = task, Centres(task), Stop(task)
        self.planner, self.passes = Planner(task, self.centres), 0

    def first_plan(self) -> Plan:
        self.task.geometry  # noqa: B018 - learned, or recalled, ahead of the plan so that the journal keeps one order
        plan = self._decide(self.planner.first)
        assert plan is not None
        return plan

    def run(self) -> Result:
        settings, best = self.task.settings, self._attempt(self.first_plan())
        if not isinstance(settings.solver, Plan):
            if best.plan.n_centers and settings.n_centers == "auto" and self.task.runs.folds:
                best = self._grow(best)
            if precision(settings) == "auto" and best.plan.dtype == "float32":
                best = self._sharpen(best)
        return Result(best, self.passes, self.stop)

    def _grow(self, best: Outcome) -> Outcome:
        latest = best
        while len(latest.points) == latest.plan.n_centers:  # with fewer, the kernel has no more to give
            if not (plan := self._decide(partial(self.planner.larger, latest.plan))):
                break
            latest = self._attempt(plan)
            ratio = _ratio(latest, best)
            best = latest if ratio < 1 else best
            if ratio > WORTH_MORE_CENTRES:
                break
        return best

    def _sharpen(self, best: Outcome) -> Outcome:
        plan = self._decide(lambda: self.planner.in_float64(best.plan, self._harm_of_rounding(best)))
        if not plan:
            return best
        again = self._attempt(plan)
        cut_short = any(c.reason in (StopReason.MAX_TIME, StopReason.MAX_MEMORY) for c in again.solution.choices)
        return best if cut_short and _ratio(again, best) >= 1 else again

    def _harm_of_rounding(self, outcome: Outcome) -> float:
        """The fraction that float32 adds to the squared error, or infinity if it ended a recursion that was gaining."""
        task, solution = self.task, outcome.solution
        validated = task.settings.stopping == "auto" and task.runs.folds
        for choice, history in ((solution.choices[p], solution.histories[p]) for p in outcome.kept):
            alive, gained = history.fresh[:, :, choice.shift].all(axis=1), last_gain(history.error[:, choice.shift])
            wanted_more = 0 < gained >= (alive.sum() - 3) / 1.25 if validated else choice.reason == StopReason.BREAKDOWN
            # With a ridge the system is definite, so only rounding can end it before it has converged.
            wanted_more |= outcome.plan.shift > 0 and history.residual[-1].max() > 1e-4 * history.residual[0].max()
            if not alive[-1] and history.residual[0].any() and wanted_more:
                return np.inf
        if task.profile is None:
            return 0.0
        rows, coefficients = task.sample.x[:32], task.xp.asarray(solution.coefficients[outcome.kept])
        rounded = task.product(rows, outcome.points, "auto")(coefficients)
        exact: Array = sum(
            coefficients[:, start : start + 2**16]
            @ exact_block(task.profile, rows, outcome.points[start : start + 2**16]).T
            for start in range(0, len(outcome.points), 2**16)
        )
        blur, signal = (to_host((values**2).mean(axis=1)) for values in (rounded - exact, exact))
        # With no held-out error to compare with, the model should be exact to about four digits.
        error = outcome.errors[outcome.kept] if validated else 2e-6 * signal
        return float((blur / np.maximum(error, 1e-300)).max())

    def _attempt(self, plan: Plan) -> Outcome:
        outcome = attempt(self.task, plan, self.centres, self.stop)
        self.passes += outcome.solution.passes
        return outcome

    def _decide(self, decision: Callable[[], Plan | None]) -> Plan | None:
        fields = self.task.decide(lambda: (plan := decision()) and plan.as_dict())
        return Plan(**fields) if fields else None


def _ratio(new: Outcome, old: Outcome) -> float:
    """Of held-out squared errors. The worst thousandth are clipped, or the luck of one outlier would decide."""
    if not old.runs.folds:
        return 1.0
    squares = [outcome.solution.residuals[:, outcome.kept] ** 2 for outcome in (new, old)]
    cap, weights = np.quantile(squares[1][1:], 0.999, axis=(0, 2))[:, None], old.runs.held_weights[:, None]
    after, before = ((np.minimum(values, cap) * weights).sum(axis=(0, 2)) + 1e-300 for values in squares)
    return float(np.mean(after / before))
