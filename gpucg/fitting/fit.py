"""The fit, from top to bottom."""

from dataclasses import dataclass, replace

import numpy as np

from gpucg.data.folds import Fold, draw_folds
from gpucg.data.rows import Data
from gpucg.data.runs import Runs, Targets
from gpucg.fitting.attempt import Attempt
from gpucg.fitting.measuring import make_policy
from gpucg.fitting.plan import Plan
from gpucg.fitting.policy import Policy
from gpucg.fitting.refinement import Refinement
from gpucg.fitting.report import Report, make_report
from gpucg.fitting.rules import Rules, fill_in_discrepancy
from gpucg.fitting.settings import Settings
from gpucg.krylov.discrepancy import Discrepancy
from gpucg.metric.learning import learn_kernel
from gpucg.model.expansion import Expansion
from gpucg.model.model import Model
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.problem import Problem
from gpucg.solvers.spectrum import Spectrum
from gpucg_kernels.arrays import Array

FEWEST_RESIDUALS = 20
"""Only the first fold is unseen by the length scales, so it alone gives intervals if it has this many rows."""


@dataclass(frozen=True)
class Planned:
    problem: Problem
    policy: Policy
    plan: Plan

    @property
    def memory(self) -> int:
        """The bytes that a usual number of passes would take."""
        return self.plan.memory(self.policy.shape).after(self.plan.solver.usual_passes)


def fit(data: Data, settings: Settings, runtime: Runtime) -> tuple[Model, Report]:
    planned = plan_fit(data, settings, runtime)
    problem = planned.problem
    offset = data.mean_target(runtime.comm) if settings.kernel.standardize else np.zeros(data.y.shape[1])
    rules = _rules(settings, problem, offset, runtime)
    refinement = Refinement(problem, offset, rules, planned.policy, runtime)
    best = refinement.attempt(planned.plan)
    if settings.plan is None:
        best = refinement.refined(best)
    best = replace(best, plan=replace(best.plan, effort=planned.plan.effort))
    return _model(problem, best, offset, settings), make_report(best, rules, data)


def plan_fit(data: Data, settings: Settings, runtime: Runtime) -> Planned:
    """Every stage before the first pass over the kernel."""
    given = settings.plan
    folds = _folds(data, settings, runtime)
    effort = None if given is None else given.effort
    learned, sample = learn_kernel(settings.kernel, data, folds, settings.seed, effort, runtime)
    spectrum = Spectrum(learned.kernel, data, sample, settings.seed)
    problem = Problem(learned.kernel, data, Runs.of(data, folds, runtime.xp), spectrum)
    policy = make_policy(problem, settings, learned.ridge, runtime)
    plan = runtime.decide("plan", Plan, lambda: policy.first() if given is None else policy.following(given))
    return Planned(problem, policy, replace(plan, effort=learned.effort))


def _folds(data: Data, settings: Settings, runtime: Runtime) -> tuple[Fold, ...]:
    if settings.cv is None and not settings.stopping.validates:
        return ()
    return runtime.decide(
        "folds", tuple[Fold, ...], lambda: draw_folds(settings.cv, data, settings.seed, settings.classes)
    )


def _rules(settings: Settings, problem: Problem, offset: Array, runtime: Runtime) -> Rules:
    rule = settings.stopping.rule
    if not isinstance(rule, Discrepancy):
        return Rules(settings.stopping, [])
    return Rules(settings.stopping, fill_in_discrepancy(rule, problem, Targets(problem.data.y, offset), runtime))


def _model(problem: Problem, best: Attempt, offset: Array, settings: Settings) -> Model:
    solution, residuals = best.solution, best.solution.residuals
    first_fold = int((best.runs.held_weights[:2] > 0).sum())
    if settings.kernel.learns_scales and first_fold >= FEWEST_RESIDUALS:
        residuals = residuals[:first_fold]
    function = Expansion(problem.kernel, solution.support, solution.coefficients, solution.route.dtype, solution.stages)  # type: ignore[arg-type]
    return Model(function, offset, residuals)
