"""The weighted kernel on all rows, D K D, which the plain and the preconditioned solvers both iterate on.

D holds the square roots of each run's weights, with zeros on the rows that it leaves out.
"""

from dataclasses import replace

import numpy as np

from gpucg.backends.devices import capability
from gpucg.backends.routes import Route
from gpucg.data.runs import Targets
from gpucg.krylov.lanczos import BLOCK
from gpucg.operators.protocols import Operator
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.iteration import iteration_memory
from gpucg.solvers.problem import Memory, Problem, Shape
from gpucg_kernels.arrays import Array

WORKING_VECTORS = 14


class FullKernel:
    def __init__(self, problem: Problem, precision: str, runtime: Runtime) -> None:
        self.runs, self.comm, self.display = problem.runs, runtime.comm, runtime.display
        self.support = problem.kernel.support(problem.points)
        self.operator = _agreed_operator(problem, precision, runtime)
        self.dtype = runtime.decide("dtype", str, lambda: self.operator.route.dtype)
        self.roots = runtime.xp.sqrt(self.runs.weights(slice(None)))
        self._held = runtime.xp.asarray(np.maximum(self.runs.held, 0)[:, None, :])

    @staticmethod
    def memory(shape: Shape) -> Memory:
        working = 8 * (WORKING_VECTORS * shape.columns + 3 * BLOCK * shape.targets)  # and a block of stages
        return Memory(shape.rows * (shape.row_bytes + working)).plus(iteration_memory(shape, shape.rows))

    def weighted(self, targets: Targets) -> Array:
        """D y"""
        return self.roots * targets.values(self.runs, slice(None))

    def __call__(self, dual: Array) -> tuple[Array, Array]:
        """D K D `dual`, and K D `dual` on each run's held-out rows."""
        columns = (self.roots * dual).reshape(-1, dual.shape[-1])
        values = self.comm.sum(self.operator(columns, self.display.within)).reshape(dual.shape)
        predictions = self.runs.xp.take_along_axis(values, self._held, axis=2)
        values *= self.roots
        return values, predictions

    def coefficients(self, dual: Array) -> Array:
        """Of k, from the first run's (1, targets, stages, rows) vectors."""
        return dual[0] * self.roots[0]


def _agreed_operator(problem: Problem, precision: str, runtime: Runtime) -> Operator:
    """This rank's shard of K. Shards add up only if all ranks cut them alike, which takes the same engine and tile."""
    comm = runtime.comm

    def prepared(route: Route | None) -> Operator:
        operator = problem.kernel.operator(problem.points, None, runtime.backend, precision, route, comm.shard)
        operator.prepare(len(problem.runs) * problem.data.y.shape[1])
        return operator

    operator = prepared(None)
    if comm.shard.count == 1:
        return operator
    routes = comm.gather(operator.route)
    tiled_for = comm.gather(capability() if operator.route.backend == "triton" else None)
    if len(set(routes)) > 1 or len(set(tiled_for)) > 1:
        fallbacks = (route for route in routes if route.backend != "triton")
        operator = prepared(next(fallbacks, replace(routes[0], backend="keops")))
    operator.settle()
    return operator
