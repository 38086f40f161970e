"""How a fit went, and where it fell short."""

from dataclasses import dataclass

import numpy as np

from gpucg.data.rows import Data
from gpucg.fitting.attempt import Attempt
from gpucg.fitting.plan import Plan
from gpucg.fitting.rules import Rules
from gpucg.krylov.discrepancy import Discrepancy
from gpucg.krylov.stopping import StopReason, still_improving
from gpucg.solvers.solution import Stop


@dataclass(frozen=True)
class Report:
    """Lists have one item for each target."""

    plan: Plan
    backend: str
    passes: int
    stops: list[Stop]
    rows: int = 0
    """How many of the training rows were fitted, or 0 if that is not known."""
    alphas: list[float] | None = None
    used_unlabelled: list[bool] | None = None
    discrepancies: list[Discrepancy] | None = None
    unlabelled_needed: list[int] | None = None


def make_report(best: Attempt, rules: Rules, data: Data) -> Report:
    solution, request = best.solution, rules.request
    alphas = [request.alpha or stop.ridge * data.mean_weight for stop in solution.stops]
    return Report(
        plan=best.plan,
        backend=solution.route.backend,
        passes=solution.passes,
        stops=solution.stops,
        rows=best.runs.labelled,
        alphas=alphas if request.method == "ridge" else None,
        used_unlabelled=best.used_unlabelled,
        discrepancies=rules.constants or None,
        unlabelled_needed=[constants.unlabeled_needed(len(data.y)) for constants in rules.constants] or None,
    )


def shortfalls(reports: list[Report], data: Data) -> list[str]:
    """What the user should be warned of."""
    found = [_shortfall(stop, is_ridge=report.alphas is not None) for report in reports for stop in report.stops]
    if left_out := [report for report in reports if report.plan.rows]:
        found.append(
            f"Only {left_out[0].rows:,} of {len(data.y):,} rows were fitted: {left_out[0].plan.reason}. "
            "Allow more time or memory to use them all."
        )
    found += [f"Little memory is free, so the plan is not the usual one: {r.plan}" for r in reports if r.plan.cramped]
    unlabelled = data.rows - len(data.y)
    if (needed := max(count for report in reports for count in report.unlabelled_needed or [0])) > unlabelled:
        found.append(f"The rate of Theorem 2.3 needs {needed:,} unlabelled rows, but X_unlabeled has {unlabelled:,}.")
    return list(dict.fromkeys(filter(None, found)))


def _shortfall(stop: Stop, is_ridge: bool) -> str | None:
    if stop.reason == StopReason.DISCREPANCY and stop.step == 0 and stop.residuals[0] > 0:
        return (
            f"Discrepancy stopped at step 0, so the model is a constant: its threshold {stop.threshold:.3g} is above "
            f"the first residual, {stop.residuals[0]:.3g}. Its constants are that cautious at this n. "
            "Use stopping='auto'."
        )
    limited = stop.reason in (StopReason.MAX_ITER, StopReason.MAX_MEMORY)
    if limited and (is_ridge or not stop.errors or still_improving(np.array(stop.errors), patience=2)):
        steps = len(stop.residuals) - 1
        return f"The fit reached {stop.reason} at step {steps}, before its stopping rule was met. Raise it."
    return None
