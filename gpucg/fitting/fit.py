"""The fit, from top to bottom."""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from gpucg.data.folds import Fold
from gpucg.data.rows import Data
from gpucg.data.runs import Runs, Targets
from gpucg.fitting.assembly import assemble
from gpucg.fitting.measuring import make_policy
from gpucg.fitting.plan import Plan
from gpucg.fitting.policy import Policy
from gpucg.fitting.refinement import Refinement
from gpucg.fitting.report import Report, make_report
from gpucg.fitting.rules import Rules, fill_in_discrepancy
from gpucg.fitting.settings import Settings
from gpucg.fitting.splitting import split
from gpucg.krylov.discrepancy import Discrepancy
from gpucg.metric.learning import learn_kernel
from gpucg.model.model import Model
from gpucg.runtime.records import Axes
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.problem import Problem
from gpucg.solvers.spectrum import Spectrum
from gpucg_kernels.arrays import Array


@dataclass(frozen=True)
class TargetGroup:
    """Targets that share a kernel and its passes."""

    targets: list[int]
    model: Model
    report: Report


@dataclass(frozen=True)
class Fit:
    groups: list[TargetGroup]
    places: Annotated[Array, Axes("n")] = None
    """If copies of rows were merged, each training row's place among the distinct ones."""


@dataclass(frozen=True)
class Planned:
    problem: Problem
    policy: Policy
    plan: Plan

    @property
    def memory(self) -> int:
        """The bytes that a usual number of passes would take."""
        return self.plan.memory(self.policy.shape).after(self.plan.solver.usual_passes)


def fit(data: Data, settings: Settings, runtime: Runtime) -> Fit:
    rows = split(data, settings, runtime)
    planned = _plan(rows.data, rows.folds, settings, runtime)
    model, report = _solve(planned, settings, runtime)
    if not report.plan.rows:  # copies count, although they were fitted as one
        report = replace(report, rows=len(data.y))
    return Fit([TargetGroup(list(range(data.y.shape[1])), model, report)], rows.places)


def plan_fit(data: Data, settings: Settings, runtime: Runtime) -> Planned:
    """Every stage before the first pass over the kernel."""
    rows = split(data, settings, runtime)
    return _plan(rows.data, rows.folds, settings, runtime)


def _plan(data: Data, folds: tuple[Fold, ...], settings: Settings, runtime: Runtime) -> Planned:
    given = settings.plan
    effort = None if given is None else given.effort
    learned, sample = learn_kernel(settings.kernel, data, folds, settings.seed, effort, runtime)
    spectrum = Spectrum(learned.kernel, data, sample, settings.seed)
    problem = Problem(learned.kernel, data, Runs.of(data, folds, runtime.xp), spectrum)
    policy = make_policy(problem, settings, learned.ridge, runtime)
    plan = runtime.decide("plan", Plan, lambda: policy.first() if given is None else policy.following(given))
    return Planned(problem, policy, replace(plan, effort=learned.effort))


def _solve(planned: Planned, settings: Settings, runtime: Runtime) -> tuple[Model, Report]:
    problem, data = planned.problem, planned.problem.data
    offset = data.mean_target(runtime.comm) if settings.kernel.standardize else np.zeros(data.y.shape[1])
    rules = _rules(settings, problem, offset, runtime)
    refinement = Refinement(problem, offset, rules, planned.policy, runtime)
    best = refinement.attempt(planned.plan)
    if settings.plan is None:
        best = refinement.refined(best)
    best = replace(best, plan=replace(best.plan, effort=planned.plan.effort))
    return assemble(problem, best, offset, settings), make_report(best, rules, data)


def _rules(settings: Settings, problem: Problem, offset: Array, runtime: Runtime) -> Rules:
    rule = settings.stopping.rule
    if not isinstance(rule, Discrepancy):
        return Rules(settings.stopping, [])
    return Rules(settings.stopping, fill_in_discrepancy(rule, problem, Targets(problem.data.y, offset), runtime))
