"""A precomputed kernel. A point is a row of the matrix: its values against the training rows."""

from dataclasses import dataclass
from types import ModuleType
from typing import Literal

import numpy as np

from gpucg.backends.routes import Route
from gpucg_kernels.arrays import Array, namespace
from gpucg_kernels.problem import Progress, Shard

STREAMED_WORK = 250
"""What a number that must come from main memory costs, in multiply-adds."""
CONVERTED_AT_ONCE = 2**18


class StoredOperator:
    reason = "the matrix is given"
    nbytes = 0

    def __init__(self, matrix: Array, dtype: str, shard: Shard) -> None:
        self.matrix, self.rows = matrix, range(len(matrix))[shard.of(len(matrix))]
        self.route = Route(namespace(matrix).__name__, dtype, "dot")

    def __call__(self, v: Array, progress: Progress | None = None) -> Array:
        dtype, out = self.route.dtype, namespace(v).zeros((len(v), len(self.matrix)))
        v = v.astype(dtype)
        # A matrix of another type is converted a few rows at a time, since a copy of it might not fit.
        step = len(self.matrix) if self.matrix.dtype == dtype else max(1, CONVERTED_AT_ONCE // self.matrix.shape[1])
        for start in self.rows[::step]:
            rows = slice(start, min(start + step, self.rows.stop))
            out[:, rows] = v @ self.matrix[rows].astype(dtype, copy=False).T
        return out

    def prepare(self, columns: int) -> None:
        """It needs no compiling."""

    def settle(self) -> None:
        """It has one route, and holds nothing of its own."""


@dataclass(frozen=True)
class StoredKernel:
    kind: Literal["stored"] = "stored"

    @property
    def name(self) -> str:
        return "precomputed"

    @property
    def lengthscale(self) -> Array:
        return np.ones(0)

    @property
    def stationary(self) -> bool:
        return False

    def points(self, X: Array) -> Array:
        return X

    def support(self, points: Array) -> Array:
        return np.empty((len(points), 0))

    def operator(
        self,
        x: Array,
        z: Array | None,
        backend: str,
        precision: str,
        route: Route | None = None,
        shard: Shard = Shard(),
    ) -> StoredOperator:
        return StoredOperator(x, "float32" if precision == "float32" else "float64", shard)

    def block(self, x: Array, z: Array, dtype: str = "float64") -> Array:
        raise ValueError("This needs the kernel between any two rows, which kernel='precomputed' cannot give")

    def exact_block(self, x: Array, z: Array) -> Array:
        return x.astype(float)

    def diagonal(self, x: Array) -> Array:
        return x.diagonal()

    def gradient(self, X: Array, support: Array, coefficients: Array, backend: str, precision: str) -> Array:
        raise ValueError("Gradients need the kernel's formula, which kernel='precomputed' cannot give")

    def row_bytes(self, X: Array, xp: ModuleType) -> int:
        return 0 if namespace(X) is xp else int(X.shape[1] * X.itemsize)

    def entry_work(self, rows: int, columns: int) -> float:
        return STREAMED_WORK
