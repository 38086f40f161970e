"""Kernels on rows that are scaled but never centred, so that zeros stay zeros."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

import numpy as np

from gpucg.backends.gradient import gradient_product
from gpucg.operators.lazy import LazyKernel
from gpucg.operators.stored import STREAMED_WORK
from gpucg.runtime.records import Axes
from gpucg_kernels.arrays import Array, csr_type, is_sparse, namespace, squared_norms, with_values
from gpucg_kernels.formulas import LINEAR

SCATTERED_WORK = 3
"""What a non-zero of a sparse point costs, in time and in memory, beside a feature of a dense one."""
DENSE_VALUES = 2**22
"""Of sparse points, made dense at once."""


def densified(x: Array) -> Array:
    return x.toarray() if is_sparse(x) else x


def sparsified(x: Array) -> Array:
    return x if is_sparse(x) else csr_type(namespace(x))(x.astype(np.result_type(x.dtype, np.float32), copy=False))


@dataclass(frozen=True)
class Scaling:
    """x ↦ x / (scale · lengthscale), and then perhaps to a fixed length. It holds nothing for unlisted columns."""

    features: int
    nonzeros: int | None = None
    """In a typical row, if the points are sparse."""
    shared: float = 1.0
    """The length scale of the unlisted columns, whose scale is 1."""
    columns: Annotated[Array, Axes("c")] = field(default_factory=lambda: np.zeros(0, int))
    """In rising order."""
    scale: Annotated[Array, Axes("c")] = field(default_factory=lambda: np.ones(0))
    lengthscale: Annotated[Array, Axes("c")] = field(default_factory=lambda: np.ones(0))
    radius: float | None = None
    """The length of every point but the origin."""

    def __post_init__(self) -> None:
        if not (self.shared > 0 and np.all(self.scale > 0) and np.all(self.lengthscale > 0)):
            raise ValueError("its scales are not positive")
        if not np.all(np.diff(self.columns, prepend=-1, append=self.features) > 0):
            raise ValueError("its columns are not among its features")

    @property
    def width(self) -> int:
        """Of a dense point that would cost as much."""
        return self.features if self.nonzeros is None else SCATTERED_WORK * self.nonzeros

    @property
    def feature_lengthscales(self) -> Array:
        scales = np.full(self.features, self.shared)
        scales[self.columns] = self.lengthscale
        return scales

    def __call__(self, x: Array) -> Array:
        """Float64 points beside `x`. They are sparse or dense as they were in the fit, whichever `x` is."""
        if self.nonzeros is None:
            points = self._scaled(densified(x))
            return points if self.radius is None else points * self._stretches(points)[:, None]
        x, xp = sparsified(x), namespace(x)
        points = with_values(x, x.data / self._divisors(x.indices))
        if self.radius is not None:
            rows = xp.searchsorted(x.indptr, xp.arange(x.nnz), side="right") - 1
            points.data = points.data * self._stretches(points)[rows]
        return points

    def feature_gradient(self, x: Array, by_point: Array) -> Array:
        """From gradients with respect to the points of a dense `x`, as (rows, targets, features), those to `x`."""
        if self.radius is not None:
            scaled = self._scaled(x)
            stretches = self._stretches(scaled)[:, None, None]
            direction = scaled[:, None] * stretches / self.radius
            by_point = stretches * (by_point - direction * (by_point * direction).sum(axis=2, keepdims=True))
        return self._scaled(by_point)

    def _scaled(self, x: Array) -> Array:
        return x / self._divisors(namespace(x).arange(self.features))

    def _divisors(self, columns: Array) -> Array:
        xp = namespace(columns)
        listed = xp.asarray(np.append(self.columns, self.features))
        own = xp.asarray(np.append(self.scale * self.lengthscale, self.shared))
        places = xp.searchsorted(listed, columns)
        return xp.where(listed[places] == columns, own[places], self.shared)

    def _stretches(self, scaled: Array) -> Array:
        squares = squared_norms(scaled)
        return self.radius / namespace(squares).where(squares > 0, squares, np.inf) ** 0.5


@dataclass(frozen=True)
class UncentredKernel(LazyKernel):
    geometry: Scaling  # type: ignore[assignment]
    kind: Literal["uncentred"] = "uncentred"  # type: ignore[assignment]

    def gradient(self, X: Array, support: Array, coefficients: Array, backend: str, precision: str) -> Array:
        if is_sparse(points := self.points(X)):
            by_point = self._sparse_gradient(points, support, coefficients, precision)
        else:
            by_point = gradient_product(points, support, self.profile, coefficients, 1.0, backend, precision)
        return self.geometry.feature_gradient(densified(X), by_point.swapaxes(0, 1))

    def _sparse_gradient(self, points: Array, support: Array, coefficients: Array, precision: str) -> Array:
        """It is zero in a column where both points are, so some of the support at a time needs few columns."""
        xp, features = namespace(points), self.geometry.features
        step = max(DENSE_VALUES // features, int((DENSE_VALUES / self.geometry.width) ** 0.5), 1)
        by_point = xp.zeros((len(coefficients), *points.shape))
        for start in range(0, support.shape[0], step):
            own, weights = support[start : start + step], coefficients[:, start : start + step]
            if len(used := xp.unique(xp.concatenate([points.indices, own.indices]))):
                x, z = densified(points[:, used]), densified(own[:, used])
                # By tiles, since a fused engine would be compiled again for each width.
                by_point[:, :, used] += gradient_product(x, z, self.profile, weights, 1.0, xp.__name__, precision)
        return by_point

    def entry_work(self, rows: int, columns: int) -> float:
        if self.profile == LINEAR:
            return STREAMED_WORK * self.geometry.width / rows
        return super().entry_work(rows, columns)
