"""Carry out one plan: build its system and its rules, and run the loop."""

import time
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpucg.fitting.centres import Centres
from gpucg.fitting.journal import Journalled
from gpucg.fitting.plan import PASSES, Plan
from gpucg.fitting.rules import Stop
from gpucg.fitting.task import Task
from gpucg.krylov.solve import HeldOut, Solution, Watch, solve
from gpucg.krylov.stopping import StopReason
from gpucg.operators.full import FullSystem, StoredKernel
from gpucg.operators.projected import ProjectedSystem, Stream
from gpucg.operators.runs import Runs
from gpucg.operators.system import System
from gpucg.operators.whitener import Recipe, Whitener, split_into_leaves
from gpucg_kernels.arrays import Array, move

RESIDUAL_SHARE = 0.5
"""How much of the diagonal that the landmarks leave goes into the preconditioner's μ, beside the ridge."""
DETUNING, NEARLY_EXACT = 0.7, 30
"""A preconditioner that nearly inverts the operator gives a basis that serves no other ridge. So the operator's ridge
is detuned, unless the landmarks leave this many times the ridge unexplained."""


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    solution: Solution
    points: Array
    runs: Runs

    @property
    def errors(self) -> Array:
        """Each problem's held-out mean squared error, which is 0 if no rows were held out."""
        pairs = zip(self.solution.histories, self.solution.choices, strict=True)
        return np.array([history.error[choice.twin_step, choice.shift] for history, choice in pairs])

    @property
    def kept(self) -> Array:
        """For each target, the problem that does best on the held-out rows."""
        targets = self.runs.y.shape[1]
        return self.errors.reshape(-1, targets).argmin(axis=0) * targets + np.arange(targets)


def attempt(task: Task, plan: Plan, centres: Centres, stop: Stop) -> Outcome:
    task = task.sampled(plan.rows, task.team)
    runs = task.runs
    task.display.say(f"Plan: {plan}")
    system, points = _projected(task, plan, centres) if plan.n_centers else _full(task, plan, centres, stop)
    task.display.begin(PASSES[plan.solver], 2.0 * runs.rows * len(points) if plan.n_centers else float(runs.rows) ** 2)
    if task.journal:
        system = Journalled(system, task.journal)
    held = HeldOut(runs.held_targets, runs.held_weights)
    rules, watch = stop.rules(plan, runs.shape[1]), _watch(task, plan, stop.most_steps)
    try:
        solution = solve(system, stop.method(plan), rules, stop.scales(runs), held, watch)
    finally:
        task.display.end()
    if task.latest_product and not plan.n_centers:  # the engine may have given way to another
        plan = replace(plan, **vars(task.latest_product.route))
    return Outcome(plan, solution, points, runs)


def _full(task: Task, plan: Plan, centres: Centres, stop: Stop) -> tuple[System, Array]:
    team, runs = task.team, task.runs
    if task.profile is None:
        matrix = move(task.data.X, task.xp).astype(plan.dtype, copy=False)
        return FullSystem(StoredKernel(matrix, team), plan.dtype, runs, team), np.empty((runs.rows, 0))
    whitener, shift = None, plan.shift
    if plan.rank:
        jitter = min(max(plan.shift / 1000, 1e-10), 1e-4)  # what lies far below the ridge is not worth a pivot
        landmarks, leaves = team.decide(
            lambda: (centres.uniform(plan.rank, jitter), split_into_leaves(task.points, plan.leaf))
        )
        roots = task.xp.sqrt(runs.weights(slice(None))[:, 0])
        mu = max(plan.shift + RESIDUAL_SHARE * landmarks.residual, 1e-9)
        shift *= DETUNING if stop.tries_ridges and landmarks.residual < NEARLY_EXACT * shift else 1
        whitener = Whitener(Recipe(task.profile, task.points, landmarks, mu, plan.dtype), roots, leaves, team)
    product = partial(task.full_product(plan.dtype, plan.route), progress=task.display.within)
    return FullSystem(product, plan.dtype, runs, team, whitener, shift), task.points


def _projected(task: Task, plan: Plan, centres: Centres) -> tuple[System, Array]:
    size, precision = task.size, "float64" if plan.dtype == "float64" else "auto"
    landmarks, whitening = centres.whitened(plan)
    spare = task.budget - size.least(plan)
    working_bytes, packed_bytes = 8 * (6 * size.features + 8 * size.runs), 16 * (size.features + 4) * (1 + size.device)
    stream = Stream(
        points=lambda rows: task.geometry(move(task.data.X[rows], task.xp)),
        product=lambda x, z, route: task.product(x, z, precision, route),
        chunk_rows=max(1024, min(2**31 if size.device else 2**26, spare // 4) // working_bytes),
        kept_rows=spare // 2 // packed_bytes,
        progress=task.display.within,
    )
    return ProjectedSystem(stream, landmarks, whitening, plan.shift, plan.dtype, task.runs, task.team), landmarks.points


def _watch(task: Task, plan: Plan, most_steps: int) -> Watch:
    most_passes, last = task.size.steps_within(plan, task.budget), time.monotonic()

    def watch(step: int, passes: int, error: float) -> StopReason | None:
        nonlocal last
        task.display.step(step, passes, error)
        now = time.monotonic()
        next_ends, last = now + 1.2 * (now - last), now
        if step >= most_steps:
            return StopReason.MAX_ITER
        if passes >= most_passes:
            return StopReason.MAX_MEMORY
        if task.settings.max_time and step and task.team.agree(next_ends > task.deadline):
            return StopReason.MAX_TIME
        return None

    return watch
