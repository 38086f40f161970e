"""A function f(x) = Σ_j coefficient_j · k(x, point_j), and its evaluation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np

from gpucg.backends.devices import array_module, obstacle
from gpucg.operators.kinds import AnyKernel
from gpucg.runtime.communicator import Communicator
from gpucg.runtime.records import Axes
from gpucg_kernels.arrays import Array, move, namespace, on_device
from gpucg_kernels.sparse import width

FEW_ROWS = 4
"""Checking an engine's accuracy costs more than computing this many rows exactly."""
SHARED_ENTRIES = 2**26
"""A smaller prediction is not worth dividing among ranks."""
STAGES_AT_ONCE = 16


@dataclass(frozen=True)
class Expansion:
    """All arrays are on the host, so a model fitted on a GPU loads anywhere."""

    kernel: AnyKernel
    points: Annotated[Array, Axes("mp")]
    coefficients: Annotated[Array, Axes("tm")]
    dtype: Literal["float32", "float64"]
    """Of the products that it was fitted with."""
    stages: Annotated[Array, Axes("stm")] = None
    """The coefficients after each step, if they were kept."""

    def __call__(self, X: Array, backend: str, comm: Communicator) -> Array:
        """(rows, targets), beside X."""
        return self._sums(X, self.coefficients, backend, comm)

    def staged(self, X: Array, backend: str, comm: Communicator) -> Iterator[Array]:
        if self.stages is None:
            raise ValueError("This model does not hold its steps. A file keeps them with save(path, stages=True).")
        step = max(1, STAGES_AT_ONCE // len(self.coefficients))
        for start in range(0, len(self.stages), step):
            group = self.stages[start : start + step].astype(float, copy=False)
            sums = self._sums(X, group.reshape(-1, self.points.shape[0]), backend, comm)
            yield from sums.reshape(X.shape[0], len(group), -1).swapaxes(0, 1)

    def without_stages(self) -> "Expansion":
        return replace(self, stages=None)

    def _sums(self, X: Array, coefficients: Array, backend: str, comm: Communicator) -> Array:
        kernel, home = self.kernel, namespace(X)
        if X.shape[0] <= FEW_ROWS and X.shape[0] * self.points.size < 2**23 and not on_device(X):
            return kernel.exact_block(kernel.points(X), self.points) @ coefficients.T
        backend = "auto" if backend != "auto" and obstacle(backend) else backend
        xp, comm = array_module(backend), comm if X.shape[0] * self.points.shape[0] > SHARED_ENTRIES else Communicator()
        points, coefficients = move(self.points, xp), xp.asarray(coefficients)
        out, precision = home.zeros((X.shape[0], len(coefficients))), "auto" if self.dtype == "float32" else "float64"
        rows = range(X.shape[0])[comm.shard.of(X.shape[0])]
        step = max((2**21 if xp is np else 2**25) // (width(X) + len(coefficients)), min(points.shape[0], 2**14))
        with comm.working():
            for start in rows[::step]:
                part = slice(start, min(start + step, rows.stop))
                operator = kernel.operator(kernel.points(move(X[part], xp)), points, backend, precision)
                out[part] = move(operator(coefficients).T, home)
            return comm.sum(out)
