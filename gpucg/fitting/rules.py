"""What `method`, `stopping` and `alpha` mean for the loop."""

from dataclasses import dataclass, replace

import numpy as np

from gpucg.data.runs import Targets
from gpucg.fitting.dimension import estimate_dimension
from gpucg.fitting.plan import Plan
from gpucg.fitting.settings import StoppingRequest
from gpucg.krylov.discrepancy import Discrepancy
from gpucg.krylov.loop import DEFAULT_MAX_ITER
from gpucg.krylov.stopping import Converged, FixedSteps, Rule, Threshold
from gpucg.metric.ridge import RIVAL_FACTORS, given_ridge, ridge_path
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.problem import Problem, Stopping
from gpucg_kernels.arrays import Array, to_host

DEFAULT_TOLERANCE = {"float32": 1e-7, "float64": 1e-11}


def fill_in_discrepancy(given: Discrepancy, problem: Problem, targets: Targets, runtime: Runtime) -> list[Discrepancy]:
    """For each target, the user's constants with those that were left open estimated."""
    labelled, unlabelled = problem.runs.labelled, bool(problem.runs.unlabelled)
    given.check(labelled, unlabelled)
    if given.s is None or given.D is None:

        def estimate() -> tuple[float, float]:
            found = estimate_dimension(problem.points, problem.kernel, None, runtime.backend, problem.spectrum.seed)
            return found.bound(exponent)

        exponent = given.s
        s, D = runtime.decide("dimension", tuple[float, float], estimate)
        given = replace(given, s=s, D=given.D or D)
        given.check(labelled, unlabelled)
    highest, lowest = to_host(targets.y.max(axis=0)), to_host(targets.y.min(axis=0))
    bounds = np.maximum(highest - targets.offset, targets.offset - lowest)
    return [replace(given, M=given.M or float(bound) or 1.0) for bound in bounds]


@dataclass(frozen=True)
class Rules:
    request: StoppingRequest
    constants: list[Discrepancy]
    """One for each target under a `Discrepancy`, and otherwise none."""
    telling_rows: list[int] | None = None

    def under(self, plan: Plan, problem: Problem, dtype: str) -> Stopping:
        request, rule = self.request, self.request.rule
        most_steps = request.most_steps or max(DEFAULT_MAX_ITER, rule if isinstance(rule, int) else 0)
        rules, ridges = self._rules(problem, dtype), self._ridges(plan, problem)
        return Stopping(request.method, rules, ridges, most_steps, plan.last_step, self.telling_rows)

    def _rules(self, problem: Problem, dtype: str) -> list[Rule] | None:
        request, targets = self.request, problem.data.y.shape[1]
        if self.constants:
            kappa = _largest_diagonal(problem)
            return [Threshold(constants.threshold(problem.runs.labelled, kappa)) for constants in self.constants]
        if isinstance(request.rule, int):
            return [FixedSteps(request.rule)] * targets
        if request.method == "ridge":
            return [Converged(request.tolerance or DEFAULT_TOLERANCE[dtype])] * targets
        return None if problem.runs.folds else [FixedSteps(1)] * targets  # a single row has no folds

    def _ridges(self, plan: Plan, problem: Problem) -> Array:
        request, mean_weight, rows = self.request, problem.data.mean_weight, problem.runs.rows
        if request.alpha is not None:
            return np.array([given_ridge(request.alpha, mean_weight, rows).value])
        if request.method == "ridge":
            return ridge_path(_largest_diagonal(problem), mean_weight, rows)
        rivals = plan.solver.serves_other_ridges and request.validates and problem.runs.folds
        return plan.ridge * (RIVAL_FACTORS if rivals else np.ones(1))


def _largest_diagonal(problem: Problem) -> float:
    """κ"""
    return float(problem.kernel.diagonal(problem.points).max()) or 1.0
