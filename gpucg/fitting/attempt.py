"""Carry out one plan."""

from dataclasses import dataclass, replace

import numpy as np

from gpucg.data.folds import Fold
from gpucg.data.rows import Data, take
from gpucg.data.runs import Runs, Targets
from gpucg.data.sampling import CANDIDATES_PER_ROW, choose_rows
from gpucg.fitting.plan import Plan
from gpucg.fitting.rules import Rules
from gpucg.krylov.stopping import StopReason
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.problem import Problem
from gpucg.solvers.solution import Solution, side_by_side
from gpucg_kernels.arrays import Array, move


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
    prepared = plan.solver.prepare(problem, plan.ridge, plan.precision, runtime)
    stopping = rules.under(plan, problem, prepared.dtype)
    return prepared.solve(Targets(problem.data.y, offset), stopping, runtime)


def _sampled(problem: Problem, count: int, runtime: Runtime) -> Problem:
    """The same problem on a sample of `count` rows."""
    data, seed = problem.data, problem.spectrum.seed

    def points(rows: Array) -> Array:
        return problem.kernel.points(move(take(data.X, rows), runtime.xp))

    def choose() -> tuple[Array, tuple[Fold, ...]]:
        candidates = data.draw(seed, max(count, min(CANDIDATES_PER_ROW * count, runtime.most_drawn)))
        return choose_rows(candidates, count, points, problem.runs.folds, seed)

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
