"""Turn a finished fit into a model and the attributes that describe it, and warn where it fell short."""

import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from gpucg.fitting.attempt import Outcome
from gpucg.fitting.fit import Result
from gpucg.fitting.model import Model
from gpucg.fitting.task import Task
from gpucg.krylov.stopping import StopReason, last_gain
from gpucg_kernels.arrays import Array, to_host

FEWEST_RESIDUALS = 20
"""Only the first fold is unseen by the length scales, so it alone gives intervals if it has this many rows."""


def summarise(task: Task, result: Result) -> tuple[Model, dict[str, Any]]:
    """Attributes that differ by target are lists, with the targets last where they are arrays."""
    outcome, runs, stop = result.outcome, task.runs, result.stop
    solution, targets = outcome.solution, task.data.y.shape[1]
    kept = outcome.kept
    choices, histories = [solution.choices[p] for p in kept], [solution.histories[p] for p in kept]
    steps = [choice.step for choice in choices]
    model = Model(
        task.profile,
        task.geometry,
        to_host(outcome.points),
        solution.coefficients[kept],
        runs.offset,
        solution.stages[: max(steps), kept],
        _unseen_residuals(task, outcome),
        outcome.plan.dtype,
    )
    pairs = list(zip(histories, choices, strict=True))
    history = {
        "residual": np.stack([h.residual[:, 0, c.shift] for h, c in pairs], axis=-1),
        "validation_rmse": np.stack(
            [np.sqrt(h.error[:, c.shift]) if runs.folds else h.error[:, 0] * np.nan for h, c in pairs], axis=-1
        ),
        "threshold": np.array([choice.threshold for choice in choices]),
    }
    facts: dict[str, Any] = {
        "n_iter": steps,
        "stop_reason": [str(choice.reason) for choice in choices],
        "validation_rmse": np.sqrt(outcome.errors[kept]).tolist() if runs.folds else [None] * targets,
        "history": history,
        "n_passes": result.passes,
        "plan": outcome.plan,
        "kernel": task.kernel,
    }
    if task.settings.method == "ridge":
        facts["alpha"] = [float(stop.alphas[choice.shift]) for choice in choices]
    if runs.unlabelled:
        facts["used_unlabeled"] = [runs.padded[problem // targets] for problem in kept]
    if stop.constants:
        facts["stopping"] = stop.constants
        facts["n_unlabeled_needed"] = [constants.unlabeled_needed(len(runs.y)) for constants in stop.constants]
    if task.team.leads:
        for message in {_shortfall(task, result, p, facts) for p in kept} - {""}:
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
    return model, facts


def _unseen_residuals(task: Task, outcome: Outcome) -> Array:
    real = outcome.runs.held_weights > 0
    if isinstance(task.settings.lengthscale, str) and real[:2].sum() >= FEWEST_RESIDUALS:
        real[2:] = False
    return outcome.solution.residuals[:, outcome.kept].swapaxes(1, 2)[real]


def _shortfall(task: Task, result: Result, problem: int, facts: dict[str, Any]) -> str:
    choice, history = result.outcome.solution.choices[problem], result.outcome.solution.histories[problem]
    start, steps = history.residual[0, 0, 0], len(history.residual) - 1
    if choice.reason == StopReason.DISCREPANCY and choice.step == 0 and start > 0:
        return (
            f"Discrepancy stopped at step 0, so the model is a constant: its threshold {choice.threshold:.3g} is "
            f"above the first residual, {start:.3g}. Its constants are that cautious at this n. Use stopping='auto'."
        )
    needed = max(facts.get("n_unlabeled_needed", [0]))
    if needed > task.runs.unlabelled:
        return (
            f"The rate of Theorem 2.3 needs {needed:,} unlabelled rows, but X_unlabeled has {task.runs.unlabelled:,}."
        )
    if choice.reason in (StopReason.MAX_ITER, StopReason.MAX_MEMORY):
        levelled = (
            task.settings.method != "ridge" and task.runs.folds and last_gain(history.error[:, 0]) < 0.9 * steps - 1
        )
        if not levelled:
            return f"The fit reached {choice.reason} at step {steps}, before its stopping rule was met. Raise it."
    return ""
