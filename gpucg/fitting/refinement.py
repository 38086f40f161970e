"""Solve, and try again with more centres or more precision while that helps."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from gpucg.fitting.attempt import Attempt, attempt
from gpucg.fitting.measuring import at_present
from gpucg.fitting.plan import Plan
from gpucg.fitting.policy import Policy
from gpucg.fitting.rules import Rules
from gpucg.krylov.stopping import StopReason
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.problem import Problem
from gpucg.solvers.projected import Projected
from gpucg.solvers.solution import Solution
from gpucg_kernels.arrays import Array, move, to_host

WORTH_MORE_CENTRES = 0.99
"""Doubling goes on while it takes the held-out mean squared error below this fraction."""
PROBED_ROWS, PROBED_AT_ONCE = 32, 2**16
FOURTH_DIGIT = 2e-6
"""With no held-out error to compare with, this fraction of the squared predictions stands in for it."""


@dataclass(frozen=True)
class Refinement:
    problem: Problem
    offset: Array
    rules: Rules
    policy: Policy
    runtime: Runtime
    _passes: list[int] = field(default_factory=list)
    """Of each attempt so far."""

    def attempt(self, plan: Plan) -> Attempt:
        runtime = self.runtime.within(f"attempt {len(self._passes)}")
        made = attempt(plan, self.problem, self.offset, self.rules, runtime)
        self._passes.append(made.solution.passes)
        return made

    def refined(self, best: Attempt) -> Attempt:
        """The best attempt, with the passes of all of them."""
        request = self.policy.request
        if request.centres is None and self.problem.runs.folds:
            best = self._with_more_centres(best)
        if request.precision == "auto" and best.solution.route.dtype == "float32":
            best = self._in_float64(best)
        return replace(best, solution=replace(best.solution, passes=sum(self._passes)))

    def _with_more_centres(self, best: Attempt) -> Attempt:
        latest = best
        # With fewer centres than were asked for, the kernel has no more to give.
        while (
            isinstance(solver := latest.plan.solver, Projected) and latest.solution.support.shape[0] == solver.centres
        ):
            plan = self._next_plan("centres", lambda policy: policy.larger(latest.plan, solver.centres))  # noqa: B023
            if plan is None:
                break
            latest = self.attempt(plan)
            ratio = self._error_ratio(latest, best)
            best = latest if ratio < 1 else best
            if ratio > WORTH_MORE_CENTRES:
                break
        return best

    def _in_float64(self, best: Attempt) -> Attempt:
        plan = self._next_plan("float64", lambda policy: policy.in_float64(best.plan, self._harm(best.solution)))
        if plan is None:
            return best
        again = self.attempt(replace(plan, last_step=None))
        cut_short = any(stop.reason in (StopReason.MAX_TIME, StopReason.MAX_MEMORY) for stop in again.solution.stops)
        return best if cut_short and self._error_ratio(again, best) >= 1 else again

    def _next_plan(self, question: str, answer: Callable[[Policy], Plan | None]) -> Plan | None:
        key = f"{question} after {len(self._passes)}"
        return self.runtime.decide(key, Plan | None, lambda: answer(at_present(self.policy, self.runtime)))

    def _error_ratio(self, new: Attempt, old: Attempt) -> float:
        return self.runtime.decide(f"ratio after {len(self._passes)}", float, lambda: error_ratio(new, old))

    def _harm(self, solution: Solution) -> float:
        """The fraction that float32 adds to the squared error, or infinity if it ended a recursion that was gaining."""
        if any(stop.cut_by_rounding for stop in solution.stops):
            return np.inf
        kernel, xp = self.problem.kernel, self.runtime.xp
        rows = self.problem.spectrum.sample.x[:PROBED_ROWS]
        support, coefficients = move(solution.support, xp), xp.asarray(solution.coefficients)
        rounded = kernel.operator(rows, support, self.runtime.backend, "auto")(coefficients)
        pieces = [slice(start, start + PROBED_AT_ONCE) for start in range(0, support.shape[0], PROBED_AT_ONCE)]
        exact: Array = sum(coefficients[:, piece] @ kernel.exact_block(rows, support[piece]).T for piece in pieces)
        rounding, signal = (to_host((values**2).mean(axis=1)) for values in (rounded - exact, exact))
        validated = self.rules.request.rule is None and self.problem.runs.folds
        errors = np.array([stop.error for stop in solution.stops]) if validated else FOURTH_DIGIT * signal
        return float((rounding / np.maximum(errors, 1e-300)).max())


def error_ratio(new: Attempt, old: Attempt) -> float:
    """Of held-out squared errors. The worst thousandth are clipped, or the luck of one outlier would decide."""
    if not old.runs.folds:
        return 1.0
    squares = [each.solution.residuals**2 for each in (new, old)]
    cap = np.quantile(squares[1], 0.999, axis=0)
    weights = old.runs.held_weights[old.runs.held_weights > 0]
    after, before = (weights @ np.minimum(values, cap) + 1e-300 for values in squares)
    return float(np.mean(after / before))
