"""Make a model from a finished attempt."""

from gpucg.fitting.attempt import Attempt
from gpucg.fitting.settings import Settings
from gpucg.model.expansion import Expansion
from gpucg.model.model import Model
from gpucg.solvers.problem import Problem
from gpucg_kernels.arrays import Array

FEWEST_RESIDUALS = 20
"""Only the first fold is unseen by the length scales, so it alone gives intervals if it has this many rows."""


def assemble(problem: Problem, best: Attempt, offset: Array, settings: Settings) -> Model:
    solution, residuals = best.solution, best.solution.residuals
    first_fold = int((best.runs.held_weights[:2] > 0).sum())
    if settings.kernel.learns_scales and first_fold >= FEWEST_RESIDUALS:
        residuals = residuals[:first_fold]
    function = Expansion(problem.kernel, solution.support, solution.coefficients, solution.route.dtype, solution.stages)  # type: ignore[arg-type]
    return Model(function, offset, residuals)
