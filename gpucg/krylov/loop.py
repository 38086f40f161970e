"""The one loop, for every method, solver and stopping rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from gpucg.krylov.iterates import Method
from gpucg.krylov.lanczos import BLOCK, Lanczos
from gpucg.krylov.stopping import Choice, History, Rule, StopReason
from gpucg_kernels.arrays import Array, to_host

DEFAULT_MAX_ITER = 1000

Validate = Callable[[Array], Array]
"""From an iterate's coefficients to each run's part of the held-out error, of shape (runs, targets, ridges)."""
Supervise = Callable[[list[History], list[Choice], int], list[Choice]]
"""Sees each step's choices and the passes so far, and returns the choices that stand."""


@dataclass(frozen=True)
class Stopped:
    """Each target's choice and history."""

    choices: list[Choice]
    histories: list[History]


def iterate(
    lanczos: Lanczos,
    method: Method,
    rules: Sequence[Rule],
    most_steps: int,
    unit: Array | float = 1.0,
    validate: Validate | None = None,
    supervise: Supervise | None = None,
) -> Stopped:
    """Step until each target's rule is content. The rules see residuals in this `unit`."""
    xp = lanczos.xp
    choices = [Choice(0, None)] * len(rules)
    for step, latest in enumerate(method(lanczos)):
        errors = validate(latest.coefficients) if validate else xp.zeros_like(latest.residual)
        numbers = to_host(xp.stack([latest.residual / unit, errors, latest.fresh.astype(float)]))
        if not np.isfinite(numbers).all():
            raise FloatingPointError("The products overflowed. Rescale X and y, or use standardize=True.")
        if step == 0:
            log = np.empty((BLOCK, *numbers.shape))
        elif step == len(log):
            log = np.concatenate([log, log])
        log[step] = numbers
        histories = [_history(log[: step + 1, :, :, target]) for target in range(len(rules))]
        choices = [
            choice if choice.reason else _choose(rule, history)
            for choice, rule, history in zip(choices, rules, histories, strict=True)
        ]
        if step >= most_steps:
            choices = cut_short(choices, StopReason.MAX_ITER)
        if supervise:
            choices = supervise(histories, choices, lanczos.passes)
        if all(choice.reason for choice in choices):
            break
    return Stopped(choices, histories)


def cut_short(choices: list[Choice], limit: StopReason | None) -> list[Choice]:
    """Targets that have not stopped yet stop for this reason."""
    return [replace(choice, reason=choice.reason or limit) for choice in choices]


def chosen_coefficients(lanczos: Lanczos, method: Method, choices: Sequence[Choice]) -> tuple[Array, Array]:
    """Run the small recurrences again, now that the stops are known. It costs no product.

    Returns the first run's coefficients after steps 1, 2, …, each target's up to its own stop, with shape
    (1, targets, steps, basis), and every run's at the step that was validated, with shape (runs, targets, 1, basis).
    """
    xp, targets = lanczos.xp, len(choices)
    last = max(choice.step for choice in choices)
    last_validated = max(choice.validated_step for choice in choices)
    stages = xp.zeros((1, targets, max(last, 1), last))
    validated = xp.zeros((len(lanczos.norm), targets, 1, last_validated))
    for step, latest in enumerate(islice(method(lanczos), max(last, last_validated) + 1)):
        for target, choice in enumerate(choices):
            coefficients = latest.coefficients[:, target, choice.ridge]
            if 0 < step <= choice.step:
                stands_until = step if step < choice.step else last
                stages[0, target, step - 1 : stands_until, :step] = coefficients[0]
            if step == choice.validated_step:
                validated[:, target, 0, :step] = coefficients
    return stages, validated


def _history(log: Array) -> History:
    residual, error, fresh = np.moveaxis(log, 1, 0)
    return History(residual, error.sum(axis=1), fresh > 0)


def _choose(rule: Rule, history: History) -> Choice:
    choice = rule(history)
    if choice.reason is None and not history.fresh[-1, :, choice.ridge].any():
        return replace(choice, reason=StopReason.BREAKDOWN)
    return choice
