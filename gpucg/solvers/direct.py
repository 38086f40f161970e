"""Kernel ridge by one Cholesky factorisation. It reaches ridges far too small to iterate on.

Where the rows are too many to factorise, it takes those that a fit to fewer predicts worst. That suits noise-free
targets, to which a row that is already predicted adds nothing.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from gpucg.data.folds import Fold
from gpucg.data.runs import Targets
from gpucg.data.weights import priority_sample
from gpucg.operators.landmarks import large_block
from gpucg.operators.linalg import add_to_diagonal, inverse_cholesky
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.problem import Memory, Problem, Shape, Stopping
from gpucg.solvers.solution import Solution, in_one_step
from gpucg_kernels.arrays import Array, to_host
from gpucg_kernels.threads import threaded_blas

RAISINGS = 12
"""How often the ridge may be raised tenfold while rounding leaves the matrix indefinite."""
FIRST_ROWS, GROWTH, CANDIDATES_PER_ROW = 512, 1.6, 16
CHUNK_ROWS = 256
RESOLVED = 1e-14
"""Of the targets' variance. Rounding leaves about this squared error, whatever rows are added."""


@dataclass(frozen=True)
class Direct:
    most_rows: int = 0
    """If not 0, it chooses at most so many."""
    name: Literal["direct"] = "direct"
    usual_passes: ClassVar[int] = 1
    serves_other_ridges: ClassVar[bool] = False

    def __str__(self) -> str:
        return f"{self.name} (up to {self.most_rows:,} chosen rows)" if self.most_rows else self.name

    def memory(self, shape: Shape) -> Memory:
        rows = self.most_rows or shape.rows
        read = min(shape.rows, CANDIDATES_PER_ROW * rows + shape.held)
        matrices, vectors = 4 * 8 * rows**2, 4 * 8 * read * shape.targets  # K, L⁻¹ and their halves
        return Memory(read * shape.row_bytes + matrices + vectors)

    def work(self, shape: Shape) -> float:
        rows = self.most_rows or shape.rows
        return rows**2 * (rows + 2 * shape.targets) * (2 if self.most_rows else 1)

    def prepare(self, problem: Problem, ridge: float, precision: str, runtime: Runtime) -> "OnAllRows | OnChosenRows":
        if 0 < self.most_rows < problem.runs.rows:
            return OnChosenRows(problem, ridge, self.most_rows)
        return OnAllRows(Factor.of(problem, np.arange(problem.runs.rows), problem.points, ridge))


@dataclass(frozen=True)
class Factor:
    """Of A = D K D + ridge·I on some rows."""

    problem: Problem
    rows: Array
    points: Array
    roots: Array
    """D, the square roots of the weights."""
    inverse: Array
    """L⁻¹, with L Lᵀ = A."""
    ridge: float

    @classmethod
    def of(cls, problem: Problem, rows: Array, points: Array, ridge: float) -> "Factor":
        roots = problem.runs.xp.asarray(_weights(problem, rows) ** 0.5)
        gram = problem.runs.xp.empty((len(rows), len(rows)))
        for start in range(0, len(rows), CHUNK_ROWS):  # a whole sparse block would need several more such matrices
            part = slice(start, start + CHUNK_ROWS)
            gram[part] = large_block(problem.kernel, points[part], points) * roots * roots[part, None]
        added = 0.0
        for raised in ridge * 10.0 ** np.arange(RAISINGS):
            gram, added = add_to_diagonal(gram, raised - added), raised
            with suppress(np.linalg.LinAlgError), threaded_blas():
                return cls(problem, rows, points, roots, inverse_cholesky(gram), raised)
        raise ValueError("The kernel is not positive definite on these rows")

    def coefficients(self, targets: Targets, without: Fold | None = None) -> Array:
        """(targets, rows). Leaving out a fold takes no new factorisation."""
        xp = self.problem.runs.xp
        whitened = (self.roots * targets.at(self.rows, xp)) @ self.inverse.T
        if without is not None and len(excluded := np.flatnonzero(np.isin(self.rows, without.excluded))):
            # Their targets are left free, which removes their columns' span. Its Gram matrix would lose every digit.
            with threaded_blas():
                span = xp.linalg.qr(self.inverse[:, xp.asarray(excluded)])[0]
            whitened = whitened - (whitened @ span) @ span.T
        return (whitened @ self.inverse) * self.roots

    def residuals(self, coefficients: Array, rows: Array, targets: Targets) -> Array:
        """(rows, targets), on the host."""
        problem, pieces = self.problem, []
        for part in np.split(rows, range(CHUNK_ROWS, len(rows), CHUNK_ROWS)):
            block = large_block(problem.kernel, problem.points_at(part), self.points)
            pieces.append(to_host(targets.at(part, problem.runs.xp).T - block @ coefficients.T))
        return np.concatenate(pieces)

    def solution(self, targets: Targets) -> Solution:
        runs, support = self.problem.runs, self.problem.kernel.support(self.points)
        held = [self.residuals(self.coefficients(targets, fold), fold.held, targets) for fold in runs.folds]
        residuals = np.concatenate([np.zeros((0, len(targets))), *held])
        return in_one_step(support, to_host(self.coefficients(targets)), residuals, self.ridge, runs, targets)


@dataclass(frozen=True)
class OnAllRows:
    factor: Factor
    dtype: ClassVar[str] = "float64"

    def solve(self, targets: Targets, stopping: Stopping, runtime: Runtime) -> Solution:
        return self.factor.solution(targets)


@dataclass(frozen=True)
class OnChosenRows:
    problem: Problem
    ridge: float
    most_rows: int
    dtype: ClassVar[str] = "float64"

    def solve(self, targets: Targets, stopping: Stopping, runtime: Runtime) -> Solution:
        rows = runtime.comm.broadcast(lambda: self._choose(targets, runtime))
        return self._factor(rows).solution(targets)

    def _choose(self, targets: Targets, runtime: Runtime) -> Array:
        """None is in the first fold, whose residuals would otherwise be those of rows known to be easy."""
        problem, seed = self.problem, self.problem.spectrum.seed
        drawn = problem.data.draw(seed, CANDIDATES_PER_ROW * self.most_rows)
        drawn = drawn[~np.isin(drawn, problem.runs.folds[0].held if problem.runs.folds else [])]
        rounds = int(np.log(max(self.most_rows / FIRST_ROWS, 1)) / np.log(GROWTH))
        first, *sizes = (round(self.most_rows / GROWTH**left) for left in range(rounds, -1, -1))
        (chosen, others), random = np.split(drawn, [first]), np.random.default_rng((seed, 6))
        variances = (to_host(targets.at(chosen, runtime.xp)) ** 2).mean(axis=1) + 1e-300
        for size in sizes:
            if len(others) <= size - len(chosen):
                return np.sort(drawn)
            factor = self._factor(chosen)
            residuals = factor.residuals(factor.coefficients(targets), others, targets)
            squares = _weights(problem, others) * (residuals**2 / variances).mean(axis=1)
            if squares.mean() < RESOLVED:
                break
            # A draw spreads over all the bad regions, where the very worst rows would crowd into one.
            taken = priority_sample(squares + 1e-300, size - len(chosen), random)[0]
            chosen, others = np.append(chosen, others[taken]), np.delete(others, taken)
        return np.sort(chosen)

    def _factor(self, rows: Array) -> Factor:
        return Factor.of(self.problem, rows, self.problem.points_at(rows), self.ridge)


def _weights(problem: Problem, rows: Array) -> Array:
    return np.ones(len(rows)) if problem.runs.weight is None else problem.runs.weight[rows]
