"""Run the Krylov loop on a solver's system: score held-out rows, keep to the limits, and journal the passes."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpucg.backends.routes import Route
from gpucg.data.runs import Runs, Targets
from gpucg.krylov.iterates import Method, residual_unit
from gpucg.krylov.lanczos import BLOCK, Lanczos, Stack
from gpucg.krylov.loop import chosen_coefficients, cut_short, iterate
from gpucg.krylov.stopping import Choice, History, Rule, StopReason, doubting, last_gain, still_improving
from gpucg.operators.protocols import Operator
from gpucg.runtime.journal import Entry, ReplayError
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.problem import Memory, Shape, Stopping
from gpucg.solvers.solution import Solution, Stop
from gpucg_kernels.arrays import Array, to_host

PASS_MARGIN = 1.2
"""The next pass may take this many times as long as the last."""


class Cost(NamedTuple):
    """For the progress display."""

    usual_passes: int
    entries_per_pass: float


@dataclass(frozen=True)
class System:
    """Positive semi-definite systems A u = b, one for each run and target, that share their passes."""

    rhs: Array
    apply: Callable[[Array], Entry]
    """One pass. It gives the `product` A u, the `predictions` of u on each run's held-out rows, and maybe more."""
    method: Method
    validated: Rule
    """The rule by which held-out rows stop it."""
    support: Array
    coefficients: Callable[[Lanczos, Array], Array]
    """From the first run's (1, targets, stages, basis) weights to (targets, stages, support) coefficients of k."""
    operator: Operator
    """Its route is the one reported."""
    dtype: str
    memory: Memory
    cost: Cost
    observe: Callable[[Entry], None] = lambda _: None
    """Sees what each pass gave, whether it was computed or replayed."""


def iteration_memory(shape: Shape, length: int) -> Memory:
    """For vectors of that length."""
    basis, predictions = 8 * shape.columns * length, 8 * shape.columns * min(shape.held, shape.rows)
    stages = 2 * shape.itemsize * shape.targets * length  # in pieces, and then joined
    return Memory(0, basis + predictions + stages)


def solve_system(system: System, runs: Runs, targets: Targets, stopping: Stopping, runtime: Runtime) -> Solution:
    xp, dtype = runs.xp, system.dtype
    held_out = _HeldOut(runs, targets)

    def multiply(u: Array) -> Array:
        image = runtime.recall(f"pass {held_out.predictions.size}", lambda: system.apply(u))
        image = {name: xp.asarray(part, float) for name, part in image.items()}
        held_out.predictions.append(image["predictions"])
        system.observe(image)
        return image["product"]

    lanczos = Lanczos(multiply, _recalled_rhs(system.rhs, runtime), dtype)
    telling_rows = stopping.telling_rows or [len(runs.held_rows)] * len(targets)
    rules = stopping.rules or [doubting(system.validated, count) for count in telling_rows]
    unit = xp.asarray(residual_unit(stopping.method, runs.counts))[:, None, None]
    supervisor = _Supervisor(system.memory.passes_within(runtime.budget), stopping.last_step, runtime)
    runtime.display.begin(*system.cost)
    try:
        stopped = iterate(lanczos, system.method, rules, stopping.most_steps, unit, held_out.errors, supervisor)
    finally:
        runtime.display.end()
    weights, validated = chosen_coefficients(lanczos, system.method, stopped.choices)
    stages, coefficients = _stages(system, lanczos, weights, dtype)
    real = runs.held_weights > 0
    residuals = to_host(held_out.residuals(validated)[:, :, 0]).swapaxes(1, 2)[real]
    stops = [_stop(*pair, stopping) for pair in zip(stopped.choices, stopped.histories, strict=True)]
    passes, route = lanczos.passes, Route(system.operator.route.backend, dtype, system.operator.route.form)
    return Solution(
        system.support, coefficients, stages, residuals, runs.held_rows, stops, passes, route, system.operator.reason
    )


class _HeldOut:
    """Predictions are linear in an iterate's coefficients, so they need no product."""

    def __init__(self, runs: Runs, targets: Targets) -> None:
        self.predictions = Stack()
        self.xp, self.targets = runs.xp, targets.held_out(runs)[:, :, None, :]
        self.weights = runs.xp.asarray(runs.held_weights)[:, None, None, :]

    def residuals(self, coefficients: Array) -> Array:
        """(runs, targets, ridges, rows)"""
        if not coefficients.shape[-1] or not self.targets.size:
            return self.targets + self.xp.zeros((*coefficients.shape[:-1], 1))
        return self.targets - self.predictions.combine(coefficients)

    def errors(self, coefficients: Array) -> Array:
        return (self.weights * self.residuals(coefficients) ** 2).sum(axis=-1)


class _Supervisor:
    """Shows each step, applies the limits on memory and time, and has all ranks make the same choices."""

    def __init__(self, most_passes: int, last_step: int | None, runtime: Runtime) -> None:
        self.most_passes, self.last_step, self.runtime = most_passes, last_step, runtime
        self._clock = time.monotonic()

    def __call__(self, histories: list[History], choices: list[Choice], passes: int) -> list[Choice]:
        step = len(histories[0].error) - 1
        self.runtime.display.step(step, passes, float(np.mean([history.error.min() for history in histories])))
        limit = self._limit(step, passes)
        return self.runtime.decide(f"step {step}", list[Choice], lambda: cut_short(choices, limit), urgent=False)

    def _limit(self, step: int, passes: int) -> StopReason | None:
        previous, self._clock = self._clock, time.monotonic()
        if passes >= self.most_passes:
            return StopReason.MAX_MEMORY
        out_of_time = step and PASS_MARGIN * (self._clock - previous) > self.runtime.seconds_left
        return StopReason.MAX_TIME if out_of_time or step == self.last_step else None


def _recalled_rhs(rhs: Array, runtime: Runtime) -> Array:
    """Other hardware rounds the set-up differently. If that changed the system, its recorded passes are useless."""
    recorded = runtime.xp.asarray(runtime.recall("rhs", lambda: {"rhs": rhs})["rhs"])
    if recorded is not rhs:
        alike = recorded.shape == rhs.shape and bool(((recorded - rhs) ** 2).sum() <= 1e-6 * (recorded**2).sum())
        if not all(runtime.comm.gather(alike)):
            raise ReplayError("its passes are of another system")
    return recorded


def _stages(system: System, lanczos: Lanczos, weights: Array, dtype: str) -> tuple[Array, Array]:
    """The coefficients after each step, in the products' precision, and the last of them in float64."""
    _, targets, _, steps = weights.shape
    if not steps:
        return np.zeros((0, targets, system.support.shape[0]), dtype), np.zeros((targets, system.support.shape[0]))
    pieces = []
    for start in range(0, steps, BLOCK):
        coefficients = system.coefficients(lanczos, weights[:, :, start : start + BLOCK]).swapaxes(0, 1)
        pieces.append(to_host(coefficients.astype(dtype)))
    return np.concatenate(pieces), to_host(coefficients[-1]).copy()


def _stop(choice: Choice, history: History, stopping: Stopping) -> Stop:
    assert choice.reason is not None
    errors = history.error[:, choice.ridge] if history.residual.shape[1] > 1 else np.zeros(0)
    ridge = float(stopping.ridges[choice.ridge])
    return Stop(
        step=choice.step,
        reason=choice.reason,
        threshold=choice.threshold,
        ridge=ridge,
        residuals=history.residual[:, 0, choice.ridge].tolist(),
        errors=errors.tolist(),
        error=float(errors[choice.validated_step]) if len(errors) else None,
        cut_by_rounding=_cut_by_rounding(choice, history, errors, stopping),
    )


def _cut_by_rounding(choice: Choice, history: History, errors: Array, stopping: Stopping) -> bool:
    alive = history.fresh[:, :, choice.ridge].all(axis=1)
    if alive[-1] or not history.residual[0].any():
        return False
    # With a ridge the system is definite, so only rounding can end it before it has converged.
    if stopping.ridges[-1] > 0 and history.residual[-1, :, choice.ridge].max() > 1e-4 * history.residual[0].max():
        return True
    if stopping.rules is not None:
        return choice.reason == StopReason.BREAKDOWN
    return last_gain(errors) > 0 and still_improving(errors[: alive.sum()], patience=3)
