"""The one loop, for every method, solver and stopping rule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from gpucg.krylov.iterates import Iterate
from gpucg.krylov.lanczos import BLOCK, Lanczos
from gpucg.krylov.stopping import Choice, History, Rule, StopReason
from gpucg.operators.system import System
from gpucg_kernels.arrays import Array, to_host

Method = Callable[[Lanczos], Iterator[Iterate]]
Watch = Callable[[int, int, float], StopReason | None]
"""Told the step, the passes so far and the best held-out error. It gives a reason if the loop must end there."""


class HeldOut(NamedTuple):
    targets: Array
    """(variants, problems, rows)"""
    weights: Array
    """(variants, rows), adding up to 1."""


@dataclass(frozen=True)
class Solution:
    choices: list[Choice]
    histories: list[History]
    passes: int
    stages: Array
    """(steps, problems, coefficients) on the host: the model after steps 1, 2, …, each problem up to its own stop."""
    coefficients: Array
    """(problems, coefficients) on the host: the chosen model, in float64."""
    residuals: Array
    """(variants, problems, rows) on the host: the twins' held-out residuals."""


def solve(
    system: System, method: Method, rules: Sequence[Rule], scales: Array, held: HeldOut, watch: Watch
) -> Solution:
    """Step until each problem's rule is content. Residuals are divided by `scales` before the rules see them."""
    lanczos = Lanczos(system)
    xp, choices = lanczos.xp, [Choice(0, None)] * len(rules)
    scales, weights = xp.asarray(scales)[..., None], xp.asarray(held.weights)[:, None, None, :]
    for step, iterate in enumerate(method(lanczos)):
        errors = (weights * _held_residuals(lanczos, held, iterate.coefficients) ** 2).sum(axis=-1)
        numbers = system.read(xp.stack([iterate.residual / scales, errors, iterate.fresh.astype(float)]))
        if not np.isfinite(numbers).all():
            raise FloatingPointError("The products overflowed. Rescale X and y, or use standardize=True.")
        if step == 0:
            log = np.empty((BLOCK, *numbers.shape))
        elif step == len(log):
            log = np.concatenate([log, log])
        log[step] = numbers
        residual, error, fresh = np.moveaxis(log[: step + 1], 1, 0)
        histories = [History(residual[:, :, p], error[:, :, p].sum(1), fresh[:, :, p] > 0) for p in range(len(rules))]
        limit = watch(step, lanczos.passes, float(error.sum(1).min(axis=(0, 2)).mean()))
        for p, (rule, history) in enumerate(zip(rules, histories, strict=True)):
            if choices[p].reason is None:
                choice = rule(history)
                ended = not history.fresh[-1, :, choice.shift].any()
                choices[p] = replace(choice, reason=choice.reason or (StopReason.BREAKDOWN if ended else limit))
        if all(choice.reason for choice in choices):
            break
    return Solution(choices, histories, lanczos.passes, *_models(lanczos, method, choices, held))


def _held_residuals(lanczos: Lanczos, held: HeldOut, coefficients: Array) -> Array:
    """(variants, problems, shifts, rows). Predictions are linear in the coefficients, so they need no product."""
    if not coefficients.shape[-1] or not held.targets.size:
        return held.targets[:, :, None, :] + lanczos.xp.zeros((*coefficients.shape[:-1], 1))
    return held.targets[:, :, None, :] - lanczos.predictions.combine(coefficients)


def _models(lanczos: Lanczos, method: Method, choices: list[Choice], held: HeldOut) -> tuple[Array, Array, Array]:
    """Run the small recurrences again, now that the stops are known. It costs no product."""
    xp, system = lanczos.xp, lanczos.system
    last, last_twin = max(c.step for c in choices), max(c.twin_step for c in choices)
    real = xp.zeros((1, len(choices), max(last, 1), last))
    twins = xp.zeros((*held.targets.shape[:2], 1, last_twin))
    for step, iterate in enumerate(islice(method(lanczos), max(last, last_twin) + 1)):
        for p, choice in enumerate(choices):
            if 0 < step <= choice.step:
                real[0, p, step - 1 : step if step < choice.step else last, :step] = iterate.coefficients[
                    0, p, choice.shift
                ]
            if step == choice.twin_step:
                twins[:, p, 0, :step] = iterate.coefficients[:, p, choice.shift]
    dtype, stages = np.float32 if system.rounding > 1e-10 else np.float64, []
    for start in range(0, max(last, 1), BLOCK):
        u = lanczos.models.combine(real[:, :, start : start + BLOCK]) if last else 0 * system.rhs[:1, :, None]
        coefficients = system.coefficients(u[0].swapaxes(0, 1))
        stages.append(to_host(coefficients.astype(dtype)))
    residuals = _held_residuals(lanczos, held, twins)[:, :, 0]
    return np.concatenate(stages)[:last], to_host(coefficients[-1]).copy(), to_host(residuals)
