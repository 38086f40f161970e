"""All rows on M centres, for many targets: form the M × M normal equations once, and solve them for every target.

An iteration would carry each target through each pass. This reads the rows once.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from gpucg.data.rows import take
from gpucg.data.runs import Targets
from gpucg.operators.landmarks import large_block
from gpucg.operators.linalg import add_to_diagonal, inverse_cholesky
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.problem import Memory, Problem, Shape, Stopping
from gpucg.solvers.solution import Solution, in_one_step
from gpucg_kernels.arrays import Array, move, to_host
from gpucg_kernels.threads import threaded_blas

CHUNK_ROWS = 2048
JITTER = 1e-7
"""Of k(x, x). It bounds the inverse factor of the centres' own matrix."""
RIDGE_FACTORS = np.logspace(1, -4, 6)
"""Few centres regularise by themselves, so a far smaller ridge than the full kernel's may suit them."""


@dataclass(frozen=True)
class Factorised:
    centres: int
    class_means: bool = False
    """Whether each class's mean is among the centres. A class of a few rows may otherwise have none near it."""
    name: Literal["factorised"] = "factorised"
    usual_passes: ClassVar[int] = 1
    serves_other_ridges: ClassVar[bool] = False

    def __str__(self) -> str:
        return f"{self.name} ({self.centres:,} centres)"

    def memory(self, shape: Shape) -> Memory:
        centres, targets = self.centres, shape.targets
        equations = 8 * centres * (centres + targets) * (shape.runs + 5)  # each run's, and what solving one takes
        chunk = 8 * CHUNK_ROWS * 3 * (centres + targets)
        return Memory(equations + chunk + 3 * 8 * shape.held * shape.columns)

    def work(self, shape: Shape) -> float:
        # In float64, which takes three times as long.
        equations = shape.rows * self.centres * (self.centres / 2 + shape.targets + 30 * shape.row_bytes / 32)
        return 3 * (equations / shape.ranks + 6 * shape.runs * self.centres**2 * (self.centres + shape.targets))

    def prepare(self, problem: Problem, ridge: float, precision: str, runtime: Runtime) -> "PreparedFactorised":
        points = [_class_means(problem, runtime)] if self.class_means else []
        if (pivots := self.centres - sum(map(len, points))) > 0:
            points.append(runtime.comm.broadcast(lambda: problem.spectrum.landmarks(pivots, JITTER).points))
        centres = runtime.xp.concatenate(points)
        gram = large_block(problem.kernel, centres, centres)
        with threaded_blas():
            inverse_factor = inverse_cholesky(add_to_diagonal(gram, JITTER * float(gram.diagonal().mean())))
        return PreparedFactorised(problem, centres, inverse_factor, ridge)


@dataclass(frozen=True)
class PreparedFactorised:
    problem: Problem
    centres: Array
    inverse_factor: Array
    ridge: float
    dtype: ClassVar[str] = "float64"

    def solve(self, targets: Targets, stopping: Stopping, runtime: Runtime) -> Solution:
        runs = self.problem.runs
        everything = self._equations(np.arange(runs.rows), targets, runtime)
        folds = [self._path(everything - self._equations(fold.excluded, targets, runtime)) for fold in runs.folds]
        ridges = self.ridge * (RIDGE_FACTORS if folds else np.ones(1))

        def residuals(ridge: float, most_rows: int | None = None) -> Array:
            pairs = zip(runs.folds, folds, strict=True)
            each = [self._residuals(fold.held[:most_rows], path.at(ridge), targets, runtime) for fold, path in pairs]
            return np.concatenate([np.zeros((0, len(targets))), *each])

        def best_ridge() -> float:
            return float(min(ridges, key=lambda ridge: (residuals(ridge, CHUNK_ROWS) ** 2).sum()))

        ridge = runtime.decide("ridge", float, best_ridge)
        coefficients = to_host(self._path(everything).at(ridge)).T
        return in_one_step(to_host(self.centres), coefficients, residuals(ridge), ridge, runs, targets)

    def _equations(self, rows: Array, targets: Targets, runtime: Runtime) -> Array:
        """K_Mn W K_nM beside K_Mn W y, over these rows."""
        xp, size, weight = runtime.xp, len(self.centres), self.problem.runs.weight
        total = xp.zeros((size, size + len(targets)))
        for start in runtime.comm.mine(range(0, len(rows), CHUNK_ROWS)):
            part = rows[start : start + CHUNK_ROWS]
            roots = xp.ones(len(part)) if weight is None else xp.asarray(np.sqrt(weight[part]))
            block = self._block(part, runtime).T * roots
            with threaded_blas():
                total[:, :size] += block @ block.T
                total[:, size:] += block @ (targets.at(part, xp) * roots).T
        return runtime.comm.sum(total)

    def _path(self, equations: Array) -> "_RidgePath":
        xp, size, factor = self.problem.runs.xp, len(self.centres), self.inverse_factor
        with threaded_blas():
            values, vectors = xp.linalg.eigh(factor @ equations[:, :size] @ factor.T)
            basis = factor.T @ vectors
            return _RidgePath(basis, xp.maximum(values, 0), basis.T @ equations[:, size:])

    def _residuals(self, rows: Array, coefficients: Array, targets: Targets, runtime: Runtime) -> Array:
        pieces = []
        for start in range(0, len(rows), CHUNK_ROWS):
            block = self._block(part := rows[start : start + CHUNK_ROWS], runtime)
            with threaded_blas():
                pieces.append(to_host(targets.at(part, runtime.xp).T - block @ coefficients))
        return np.concatenate(pieces)

    def _block(self, rows: Array, runtime: Runtime) -> Array:
        return large_block(self.problem.kernel, self.problem.points_at(rows), self.centres)


@dataclass(frozen=True)
class _RidgePath:
    """One run's equations, in the basis that makes them diagonal."""

    basis: Array
    eigenvalues: Array
    moments: Array

    def at(self, ridge: float) -> Array:
        """(centres, targets)"""
        with threaded_blas():
            return self.basis @ (self.moments / (self.eigenvalues + ridge)[:, None])


def _class_means(problem: Problem, runtime: Runtime) -> Array:
    """Of the last run's rows, so that a held-out row has no part in its own class's."""
    xp, y = runtime.xp, problem.data.y
    sums = xp.zeros((y.shape[1], problem.spectrum.sample.x.shape[1] + 1))
    for start in runtime.comm.mine(range(0, len(y), CHUNK_ROWS)):
        rows = np.arange(start, min(start + CHUNK_ROWS, len(y)))
        members = (move(take(y, rows), xp) > 0).T * problem.runs.weights(slice(start, start + CHUNK_ROWS))[-1]
        sums += members @ xp.concatenate([problem.points_at(rows), xp.ones((len(rows), 1))], axis=1)
    sums = runtime.comm.sum(sums)
    sums = sums[sums[:, -1] > 0]
    return sums[:, :-1] / sums[:, -1:]
