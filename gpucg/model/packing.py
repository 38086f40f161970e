"""A table's features take far less room than its points, where a metric has mixed its indicators into real numbers."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np

from gpucg.runtime.records import Axes
from gpucg_kernels.arrays import Array


@dataclass(frozen=True)
class PackedRows:
    """Rows with no loss, and with one byte for each value in a column of small integers."""

    is_small: Annotated[Array, Axes("d")]
    small: Annotated[Array, Axes("ns")]
    others: Annotated[Array, Axes("no")]
    dtype: Literal["float32", "float64"]
    """Of the points that they stand for."""

    @classmethod
    def of(cls, X: Array, dtype: Literal["float32", "float64"]) -> "PackedRows":
        with np.errstate(invalid="ignore"):
            as_bytes = X.astype(np.int8)
        is_small = (as_bytes == X).all(axis=0)
        return cls(is_small.astype(np.uint8), as_bytes[:, is_small], X[:, ~is_small], dtype)

    @property
    def nbytes(self) -> int:
        return int(self.small.nbytes + self.others.nbytes)

    def unpacked(self) -> Array:
        X, is_small = np.empty((len(self.small), len(self.is_small))), self.is_small > 0
        X[:, is_small], X[:, ~is_small] = self.small, self.others
        return X
