"""Kernel ridge on all rows by one Cholesky factorisation. It reaches ridges far too small to iterate on."""

from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from gpucg.data.runs import Targets
from gpucg.operators.landmarks import large_block
from gpucg.operators.linalg import add_to_diagonal, inverse_cholesky
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.problem import Memory, Problem, Shape, Stopping
from gpucg.solvers.solution import Solution, in_one_step
from gpucg_kernels.arrays import Array, to_host
from gpucg_kernels.threads import threaded_blas

RAISINGS = 12
"""How often the ridge may be raised tenfold while rounding leaves the matrix indefinite."""


@dataclass(frozen=True)
class Direct:
    name: Literal["direct"] = "direct"
    usual_passes: ClassVar[int] = 1
    serves_other_ridges: ClassVar[bool] = False

    def __str__(self) -> str:
        return self.name

    def memory(self, shape: Shape) -> Memory:
        matrices, vectors = 4 * 8 * shape.rows**2, 4 * 8 * shape.rows * shape.targets  # K, L⁻¹ and their halves
        return Memory(shape.rows * shape.row_bytes + matrices + vectors)

    def work(self, shape: Shape) -> float:
        return shape.rows**2 * (shape.rows + 2 * shape.targets)

    def prepare(self, problem: Problem, ridge: float, precision: str, runtime: Runtime) -> "PreparedDirect":
        roots = runtime.xp.sqrt(problem.runs.weights(slice(None))[0, 0])
        gram = large_block(problem.kernel, problem.points, problem.points)
        gram *= roots
        gram *= roots[:, None]
        for raised in ridge * 10.0 ** np.arange(RAISINGS):
            with suppress(np.linalg.LinAlgError), threaded_blas():
                return PreparedDirect(problem, roots, inverse_cholesky(add_to_diagonal(gram.copy(), raised)), raised)
        raise ValueError("The kernel is not positive definite on these rows")


@dataclass(frozen=True)
class PreparedDirect:
    problem: Problem
    roots: Array
    """D, the square roots of the weights."""
    inverse_factor: Array
    """Of A = D K D + ridge·I."""
    ridge: float
    dtype: ClassVar[str] = "float64"

    def solve(self, targets: Targets, stopping: Stopping, runtime: Runtime) -> Solution:
        problem, factor, xp = self.problem, self.inverse_factor, runtime.xp
        dual = ((self.roots * targets.values(problem.runs, slice(None))[0]) @ factor.T) @ factor
        residuals = [np.zeros((0, len(targets)))]
        for fold in problem.runs.folds:
            # Leaving out the rows E gives them the residuals ((A⁻¹)_EE)⁻¹ (A⁻¹ y)_E, with no new factorisation.
            excluded, held = xp.asarray(fold.excluded), xp.asarray(np.searchsorted(fold.excluded, fold.held))
            columns = factor[:, excluded]
            weighted = xp.linalg.solve(columns.T @ columns, dual[:, excluded].T)[held]
            residuals.append(to_host(weighted / xp.maximum(self.roots[excluded][held], 1e-300)[:, None]))
        support, coefficients = problem.kernel.support(problem.points), to_host(dual * self.roots)
        return in_one_step(support, coefficients, np.concatenate(residuals), self.ridge, problem.runs, targets)
