"""The fit, from top to bottom."""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from gpucg.data.folds import Fold
from gpucg.data.rows import Data, Sample
from gpucg.data.runs import Runs, Targets
from gpucg.fitting.assembly import assemble
from gpucg.fitting.attempt import Attempt
from gpucg.fitting.grouping import group_targets
from gpucg.fitting.local import fit_locally
from gpucg.fitting.measuring import make_policy
from gpucg.fitting.plan import Plan
from gpucg.fitting.policy import Policy
from gpucg.fitting.refinement import Refinement
from gpucg.fitting.report import Report, make_report
from gpucg.fitting.rules import Rules, fill_in_discrepancy
from gpucg.fitting.settings import Settings
from gpucg.fitting.splitting import Split, split
from gpucg.krylov.discrepancy import Discrepancy
from gpucg.metric.learning import LearnedKernel, learn_kernel
from gpucg.model.model import Model
from gpucg.runtime.records import Axes
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.local import Local
from gpucg.solvers.problem import Problem
from gpucg.solvers.spectrum import Spectrum
from gpucg_kernels.arrays import Array

Learned = tuple[LearnedKernel, Sample]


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
    learned: LearnedKernel
    problem: Problem
    policy: Policy
    plan: Plan

    @property
    def memory(self) -> int:
        """The bytes that a usual number of passes would take."""
        return self.plan.memory(self.policy.shape).after(self.plan.solver.usual_passes)


def fit(data: Data, settings: Settings, runtime: Runtime) -> Fit:
    rows, groups = split(data, settings, runtime), []
    kernels = _kernels(rows, settings, runtime)
    for index, (targets, learned) in enumerate(kernels):
        own_runtime = runtime.within(f"group {index}").hurried(1 / (len(kernels) - index))
        own_settings = settings.for_group(index)
        own_data = rows.data.with_targets(targets)
        learned = learned or _learn(own_data, rows.folds, own_settings, own_runtime)
        planned = _plan(own_data, rows.folds, learned, own_settings, own_runtime)
        model, report = _solve(planned, own_settings, own_runtime)
        if not report.plan.rows:  # copies count, although they were fitted as one
            report = replace(report, rows=len(data.y))
        groups.append(TargetGroup(targets, model, report))
    return Fit(groups, rows.places)


def plan_fit(data: Data, settings: Settings, runtime: Runtime) -> Planned:
    """Every stage before the first pass over the kernel, for all targets together."""
    rows = split(data, settings, runtime)
    return _plan(rows.data, rows.folds, _learn(rows.data, rows.folds, settings, runtime), settings, runtime)


def _kernels(rows: Split, settings: Settings, runtime: Runtime) -> list[tuple[list[int], Learned | None]]:
    """The groups of targets, with their kernel if they all share one."""
    shared = _learn(rows.data, rows.folds, settings, runtime)
    groups = group_targets(shared[0], rows.data, rows.folds, settings, runtime)
    return [(targets, shared if len(groups) == 1 else None) for targets in groups]


def _learn(data: Data, folds: tuple[Fold, ...], settings: Settings, runtime: Runtime) -> Learned:
    effort = None if settings.plan is None else settings.plan.effort
    return learn_kernel(settings.kernel, data, folds, settings.seed, effort, runtime)


def _plan(data: Data, folds: tuple[Fold, ...], found: Learned, settings: Settings, runtime: Runtime) -> Planned:
    (learned, sample), given = found, settings.plan
    spectrum = Spectrum(learned.kernel, data, sample, settings.seed)
    problem = Problem(learned.kernel, data, Runs.of(data, folds, runtime.xp), spectrum)
    policy = make_policy(problem, settings, learned, runtime)
    plan = runtime.decide("plan", Plan, lambda: policy.first() if given is None else policy.following(given))
    return Planned(learned, problem, policy, replace(plan, effort=learned.effort))


def _solve(planned: Planned, settings: Settings, runtime: Runtime) -> tuple[Model, Report]:
    problem, data = planned.problem, planned.problem.data
    offset = data.mean_target(runtime.comm) if settings.kernel.standardize else np.zeros(data.y.shape[1])
    rules = _rules(settings, problem, offset, runtime)
    refinement = Refinement(problem, offset, rules, planned.policy, runtime)
    if isinstance(planned.plan.solver, Local):
        best = fit_locally(planned.plan, planned.plan.solver, refinement, planned.learned, settings)
        if not isinstance(best, Attempt):
            return best
    else:
        best = refinement.attempt(planned.plan)
        best = refinement.refined(best) if settings.plan is None else best
    best = replace(best, plan=replace(best.plan, effort=planned.plan.effort))
    return assemble(problem, best, offset, settings), make_report(best, rules, data)


def _rules(settings: Settings, problem: Problem, offset: Array, runtime: Runtime) -> Rules:
    rule = settings.stopping.rule
    if not isinstance(rule, Discrepancy):
        return Rules(settings.stopping, [])
    return Rules(settings.stopping, fill_in_discrepancy(rule, problem, Targets(problem.data.y, offset), runtime))
