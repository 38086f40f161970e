"""The fit, from top to bottom."""

from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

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
from gpucg.fitting.restart import Earlier, Restart, Solved, extended_folds, has_grown_from, leave_restart
from gpucg.fitting.rules import Rules, fill_in_discrepancy
from gpucg.fitting.settings import Settings
from gpucg.fitting.splitting import Split, split
from gpucg.fitting.update import can_update, update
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
    restart: Restart | None = None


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


class Start(NamedTuple):
    """What is known of a group of targets before its fit."""

    targets: list[int]
    learned: Learned | None = None
    earlier: Earlier | None = None


def fit(data: Data, settings: Settings, runtime: Runtime, last: Fit | None = None) -> Fit:
    """It starts from the `last` fit, if `data` have grown from that one's."""
    rows, groups = split(data, settings, runtime), []
    starts = _warm_starts(last, rows.data, settings, runtime) or _cold_starts(rows, settings, runtime)
    for index, start in enumerate(starts):
        own_runtime = runtime.within(f"group {index}").hurried(1 / (len(starts) - index))
        group = _fit_group(start, rows, settings.for_group(index), own_runtime)
        if not group.report.plan.rows:  # copies count, although they were fitted as one
            group = replace(group, report=replace(group.report, rows=len(data.y)))
        groups.append(group)
    return Fit(groups, rows.places)


def plan_fit(data: Data, settings: Settings, runtime: Runtime) -> Planned:
    """Every stage before the first pass over the kernel, for all targets together."""
    rows = split(data, settings, runtime)
    found = _learn(rows.data, rows.folds, settings, runtime)
    return _plan(_problem(rows.data, rows.folds, found, settings, runtime), found[0], settings, runtime)


def _cold_starts(rows: Split, settings: Settings, runtime: Runtime) -> list[Start]:
    """The groups of targets, with their kernel if they all share one."""
    shared = _learn(rows.data, rows.folds, settings, runtime)
    groups = group_targets(shared[0], rows.data, rows.folds, settings, runtime)
    return [Start(targets, shared if len(groups) == 1 else None) for targets in groups]


def _warm_starts(last: Fit | None, data: Data, settings: Settings, runtime: Runtime) -> list[Start]:
    if last is None or sum(len(group.targets) for group in last.groups) != data.y.shape[1]:
        return []
    starts = []
    for index, group in enumerate(last.groups):
        if group.restart is None:
            return []
        earlier, own_data = Earlier(group.model, group.report, group.restart), data.with_targets(group.targets)
        grown = has_grown_from(earlier, own_data, settings.for_group(index), runtime.backend)
        if not all(runtime.comm.gather(grown)):
            return []
        starts.append(Start(group.targets, earlier=earlier))
    return starts


def _fit_group(start: Start, rows: Split, settings: Settings, runtime: Runtime) -> TargetGroup:
    data, earlier = rows.data.with_targets(start.targets), start.earlier
    folds = extended_folds(earlier.restart, data, settings.seed) if earlier and earlier.restart.folds else rows.folds
    found = start.learned or _learn(data, folds, settings, runtime, earlier and earlier.restart.learned)
    learned, problem = found[0], _problem(data, folds, found, settings, runtime)
    if earlier and all(runtime.comm.gather(can_update(earlier, problem, runtime))):
        updated, rules = update(earlier, problem, runtime), Rules(settings.stopping, [])
        solved = _finished(updated, problem, earlier.model.offset, rules, settings)
    else:
        solved = _solve(_plan(problem, learned, settings, runtime), settings, runtime)
    restart = leave_restart(problem, learned, solved, settings, earlier)
    return TargetGroup(start.targets, solved.model, solved.report, restart)


def _learn(
    data: Data, folds: tuple[Fold, ...], settings: Settings, runtime: Runtime, known: LearnedKernel | None = None
) -> Learned:
    effort = None if settings.plan is None else settings.plan.effort
    return learn_kernel(settings.kernel, data, folds, settings.seed, effort, runtime, known)


def _problem(data: Data, folds: tuple[Fold, ...], found: Learned, settings: Settings, runtime: Runtime) -> Problem:
    kernel, sample = found[0].kernel, found[1]
    return Problem(kernel, data, Runs.of(data, folds, runtime.xp), Spectrum(kernel, data, sample, settings.seed))


def _plan(problem: Problem, learned: LearnedKernel, settings: Settings, runtime: Runtime) -> Planned:
    policy, given = make_policy(problem, settings, learned, runtime), settings.plan
    plan = runtime.decide("plan", Plan, lambda: policy.first() if given is None else policy.following(given))
    return Planned(learned, problem, policy, replace(plan, effort=learned.effort))


def _solve(planned: Planned, settings: Settings, runtime: Runtime) -> Solved:
    problem, data = planned.problem, planned.problem.data
    offset = data.mean_target(runtime.comm) if settings.kernel.standardize else np.zeros(data.y.shape[1])
    rules = _rules(settings, problem, offset, runtime)
    refinement = Refinement(problem, offset, rules, planned.policy, runtime)
    if isinstance(planned.plan.solver, Local):
        best = fit_locally(planned.plan, planned.plan.solver, refinement, planned.learned, settings)
        if not isinstance(best, Attempt):
            return Solved(*best)
    else:
        best = refinement.attempt(planned.plan)
        best = refinement.refined(best) if settings.plan is None else best
    best = replace(best, plan=replace(best.plan, effort=planned.plan.effort))
    return _finished(best, problem, offset, rules, settings)


def _finished(best: Attempt, problem: Problem, offset: Array, rules: Rules, settings: Settings) -> Solved:
    return Solved(assemble(problem, best, offset, settings), make_report(best, rules, problem.data), best.solution)


def _rules(settings: Settings, problem: Problem, offset: Array, runtime: Runtime) -> Rules:
    rule = settings.stopping.rule
    if not isinstance(rule, Discrepancy):
        return Rules(settings.stopping, [])
    return Rules(settings.stopping, fill_in_discrepancy(rule, problem, Targets(problem.data.y, offset), runtime))
