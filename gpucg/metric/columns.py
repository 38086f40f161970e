"""Statistics of the columns of a CSR matrix on the host. None of them grows with the number of empty columns."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse

from gpucg_kernels.arrays import Array, with_values
from gpucg_kernels.sparse import FREQUENT

NARROW, NARROW_TABLE = 100, 500
"""Up to so many columns, dense points are cheap and their geometry is learned in full. For a table that has
measurements among its indicators, that is worth more columns."""
MEASURED = 0.9
"""A column that is non-zero in more than this share of the rows is a measurement, in a unit of its own."""
ROUNDING = 1e-12


@dataclass(frozen=True)
class Columns:
    used: Array
    """Their numbers in the whole matrix, in rising order."""
    x: Array
    """Those columns alone."""

    @classmethod
    def of(cls, x: Array) -> "Columns":
        used, places = np.unique(x.indices, return_inverse=True)
        return cls(used, scipy.sparse.csr_array((x.data, places, x.indptr), shape=(x.shape[0], len(used))))

    def only(self, kept: Array) -> "Columns":
        return Columns(self.used[kept], self.x[:, np.flatnonzero(kept)])

    @cached_property
    def counts(self) -> Array:
        return np.bincount(self.x.indices, minlength=len(self.used))

    def deviations(self, weight: Array) -> Array:
        """Standard deviations, with 1 for a constant column."""
        x, share = self.x, weight / weight.sum()
        mean = share @ x
        share_of_zeros = 1 - share @ with_values(x, np.ones(x.nnz))
        of_zeros = np.where(share_of_zeros > ROUNDING, share_of_zeros * mean**2, 0)
        spread = np.sqrt(share @ with_values(x, (x.data - mean[x.indices]) ** 2) + of_zeros)
        return np.where(spread > ROUNDING * abs(mean), spread, 1.0)

    def measured(self) -> Array:
        """Whether each is nearly always non-zero, and takes more than one value there."""
        x = self.x
        some_value = np.zeros(len(self.used))
        some_value[x.indices] = x.data
        varied = np.bincount(x.indices, x.data != some_value[x.indices], len(self.used)) > 0
        return varied & (self.counts > MEASURED * x.shape[0])

    def association(self, y: Array, weight: Array) -> Array:
        """The effective number of rows times each squared correlation with y: about 1 where there is no bearing."""
        share = weight / weight.sum()
        y = y - share @ y
        covariances = (share[:, None] * y).T @ self.x / self.deviations(weight)
        return (covariances**2).sum(axis=0) / ((share @ y**2).sum() or 1.0) / (share @ share)


def looks_sparse(x: Array) -> bool:
    """Whether rows like these are better kept as they are than standardised."""
    rows, features = x.shape
    if features <= NARROW or x.nnz > FREQUENT * rows * features:
        return False
    return features > NARROW_TABLE or not Columns.of(x).measured().any()


def holds_counts(x: Array) -> bool:
    return bool(((x.data >= 0) & (x.data % 1 == 0)).all())
