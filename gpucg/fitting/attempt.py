"""Carry out one plan."""

from dataclasses import dataclass, replace

import numpy as np

from gpucg.data.folds import Fold
from gpucg.data.rows import Data
from gpucg.data.runs import Runs, Targets
from gpucg.data.sampling import CANDIDATES_PER_ROW, choose_rows, from_each_class
from gpucg.fitting.plan import Plan
from gpucg.fitting.rules import Rules
from gpucg.krylov.stopping import StopReason
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.local import Local
from gpucg.solvers.problem import Problem
from gpucg.solvers.solution import MOST_STAGE_BYTES, Solution, side_by_side
from gpucg_kernels.arrays import Array


@dataclass(frozen=True)
class Attempt:
    plan: Plan
    solution: Solution
    data: Data
    """The rows that were fitted."""
    runs: Runs
    used_unlabelled: list[bool] | None = None


def attempt(plan: Plan, problem: Problem, offset: Array, rules: Rules, runtime: Runtime) -> Attempt:
    runtime.display.say(f"Plan: {plan}")
    if plan.rows:
        problem = _sampled(problem, plan.rows, runtime)
    solution, used_unlabelled = _solve(plan, problem, offset, rules, runtime), None
    if problem.runs.unlabelled:
        used_unlabelled = [True] * len(offset)
        if rules.request.validates and problem.runs.folds:
            data = replace(problem.data, unlabelled=None)
            labelled = replace(problem, data=data, runs=Runs.of(data, problem.runs.folds, runtime.xp))
            alone = _solve(plan, labelled, offset, rules, runtime.within("labelled"))
            solution, used_unlabelled = _better_of(solution, alone, runtime)
    timed_out = [len(stop.residuals) - 1 for stop in solution.stops if stop.reason == StopReason.MAX_TIME]
    return Attempt(
        replace(plan, last_step=min(timed_out, default=None)), solution, problem.data, problem.runs, used_unlabelled
    )


def _solve(plan: Plan, problem: Problem, offset: Array, rules: Rules, runtime: Runtime) -> Solution:
    assert not isinstance(plan.solver, Local)
    targets, batch = Targets(problem.data.y, offset).with_own_means(problem.runs), plan.batch or len(offset)
    first = problem if batch == len(targets) else replace(problem, data=replace(problem.data, y=targets[:batch].y))
    prepared = plan.solver.prepare(first, plan.ridge, plan.precision, runtime)
    stopping = rules.under(plan, problem, prepared.dtype)
    if batch == len(targets):
        return prepared.solve(targets, stopping, runtime)
    solutions = []
    for start in range(0, len(targets), batch):
        own, share = slice(start, start + batch), batch / (len(targets) - start)
        rules_of_batch, telling_rows = stopping.rules and stopping.rules[own], stopping.telling_rows
        batch_stopping = replace(stopping, rules=rules_of_batch, telling_rows=telling_rows and telling_rows[own])
        solution = prepared.solve(targets[own], batch_stopping, runtime.within(f"targets from {start}").hurried(share))
        too_large = solution.stages.nbytes * len(targets) / batch > min(MOST_STAGE_BYTES, runtime.memory_limit // 8)
        solutions.append(replace(solution, stages=None) if too_large else solution)
    return side_by_side(solutions, sum(solution.passes for solution in solutions))


def _sampled(problem: Problem, count: int, runtime: Runtime) -> Problem:
    """The same problem on a sample of `count` rows."""
    data, seed = problem.data, problem.spectrum.seed

    def choose() -> tuple[Array, tuple[Fold, ...]]:
        candidates = data.draw(seed, max(count, min(CANDIDATES_PER_ROW * count, runtime.most_drawn)))
        required = from_each_class(data, count, seed) if data.classes else candidates[:0]
        return choose_rows(candidates, count, problem.points_at, problem.runs.folds, seed, required)

    rows, folds = runtime.comm.broadcast(choose)
    data = data.subset(rows)
    return replace(problem, data=data, runs=Runs.of(data, folds, runtime.xp))


def _better_of(padded: Solution, alone: Solution, runtime: Runtime) -> tuple[Solution, list[bool]]:
    """For each target, the solution with or without the unlabelled rows, and whether it is the one with them."""
    errors = np.array([[stop.error for stop in solution.stops] for solution in (padded, alone)])
    helped = runtime.decide("unlabelled", list[bool], lambda: (errors[0] < errors[1]).tolist())
    alone = alone.padded(padded.support)
    kept = [(padded if used else alone).only(target) for target, used in enumerate(helped)]
    return side_by_side(kept, padded.passes + alone.passes), helped
