"""The map from the user's features to the points that a kernel sees, and its derivatives."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import numpy as np

from gpucg.runtime.records import Axes
from gpucg_kernels.arrays import Array, is_sparse, namespace, on_device
from gpucg_kernels.threads import in_order

HOST_VALUES, DEVICE_VALUES = 2**15, 2**22
"""Mapped at once: what stays in cache, and what fills a device."""
UNUSED = 1e30
"""The length scale of a feature that has no effect. It is finite so that it can be given back as a setting."""


@dataclass(frozen=True)
class Warp:
    """A piecewise-linear map of each feature. Its outer slopes go on for ever."""

    knots: Annotated[Array, Axes("kd")]
    slopes: Annotated[Array, Axes("kd")]
    """From each knot on."""
    base: Annotated[Array, Axes("d")] = None
    """Its value at the first knot, if not zero."""

    def __call__(self, x: Array) -> Array:
        xp, stretch = namespace(x), self._stretches(x)
        rises = np.diff(self.knots, axis=0) * self.slopes[:-1]
        heights = np.vstack([np.zeros(x.shape[1]) if self.base is None else self.base, rises]).cumsum(axis=0)
        knot, slope, height = (xp.asarray(table).take(stretch) for table in (self.knots, self.slopes, heights))
        return height + slope * (x - knot)

    def stretched(self, factors: Array) -> "Warp":
        """The same warp in other units."""
        return Warp(self.knots * factors, self.slopes, None if self.base is None else self.base * factors)

    def slope_at(self, x: Array) -> Array:
        return namespace(x).asarray(self.slopes).take(self._stretches(x))

    def slope_gradient(self, x: Array, by_warped: Array) -> Array:
        """From a function's gradient with respect to the warped x, that with respect to `slopes`."""
        xp = namespace(x)
        moments = xp.stack([by_warped.T, (by_warped * x).T], axis=2)
        total, moment = (self._reached(x).swapaxes(0, 1).astype(float) @ moments).T
        by_slope = moment - xp.asarray(self.knots) * total  # so far, for a slope that went on for ever
        by_slope[:-1] = by_slope[:-1] - by_slope[1:]
        return by_slope

    def _stretches(self, x: Array) -> Array:
        """For each value, the flat index of its knot."""
        passed = self._reached(x)[1:].sum(axis=0, dtype=np.min_scalar_type(len(self.knots)))
        return passed.T.astype(int) * x.shape[1] + namespace(x).arange(x.shape[1])

    def _reached(self, x: Array) -> Array:
        """(knots, features, rows): whether x lies past the knot. The first counts as passed by all."""
        xp = namespace(x)
        reached = xp.ascontiguousarray(x.T) >= xp.asarray(self.knots[:, :, None])  # NumPy needs a long last axis
        reached[0] = True
        return reached


class GeometryGradient(NamedTuple):
    log_gains: Array
    """With respect to the logarithms of the inverse length scales."""
    slopes: Array | None
    mixing: Array | None


@dataclass(frozen=True)
class Geometry:
    """x ↦ (warp((x[columns] − centre) / scale) / lengthscale) · mixing. All fields are on the host."""

    centre: Annotated[Array, Axes("d")]
    scale: Annotated[Array, Axes("d")]
    lengthscale: Annotated[Array, Axes("d")]
    warp: Warp | None = None
    mixing: Annotated[Array, Axes("dp")] = None
    """Its rows have length 1, so that `lengthscale` remains the distance along each feature that makes r = 1."""
    columns: Annotated[Array, Axes("d")] = None
    """Those that are used, if not all, out of so many `features`."""
    features: int = 0

    def __post_init__(self) -> None:
        if not (np.all(self.scale > 0) and np.all(self.lengthscale > 0)):
            raise ValueError("its scales are not positive")
        if self.columns is not None and not np.all((self.columns >= 0) & (self.columns < self.features)):
            raise ValueError("its columns are not among its features")

    @property
    def width(self) -> int:
        """Of a point."""
        return len(self.lengthscale) if self.mixing is None else int(self.mixing.shape[1])

    @property
    def feature_lengthscales(self) -> Array:
        """One for every feature, used or not."""
        if self.columns is None:
            return self.lengthscale
        scales = np.full(self.features, UNUSED)
        scales[self.columns] = self.lengthscale
        return scales

    def among(self, columns: Array, features: int) -> "Geometry":
        """The same map, for rows of so many `features`, of which these `columns` are what it now takes."""
        used = columns if self.columns is None else columns[self.columns]
        if np.array_equal(used, np.arange(features)):
            return replace(self, columns=None, features=0)
        return replace(self, columns=used, features=features)

    def unstandardised(self, centre: Array, spread: Array, scale: Array) -> "Geometry":
        """From a map of (x − centre) / spread that does no scaling itself, that of x, with lengths in `scale`s."""
        used = slice(None) if self.columns is None else self.columns
        ratio = spread[used] / scale[used]
        warp = None if self.warp is None else self.warp.stretched(ratio)
        return replace(self, centre=centre[used], scale=scale[used], lengthscale=self.lengthscale * ratio, warp=warp)

    def __call__(self, x: Array) -> Array:
        """Float64 points, beside `x`, which may be a CSR matrix."""
        count, device = x.shape[0], on_device(x)
        points = namespace(x).empty((count, self.width))
        step = max(1, (DEVICE_VALUES if device else HOST_VALUES) // len(self.lengthscale))

        def fill(start: int) -> None:
            rows = slice(start, start + step)
            points[rows] = self._mixed(self._unmixed(self._standardised(x[rows])))

        list(in_order(fill, range(0, count, step), not device and count > step))
        return points

    def with_gradient(self, x: Array) -> tuple[Array, Callable[[Array], GeometryGradient]]:
        """The points, and a function from a gradient with respect to them to that with respect to this map."""
        xp, standard = namespace(x), self._standardised(x)
        unmixed = self._unmixed(standard)

        def gradient(by_point: Array) -> GeometryGradient:
            by_mixing = by_slopes = None
            if self.mixing is not None:
                by_mixing = unmixed.T @ by_point
                by_point = by_point @ xp.asarray(self.mixing.T)
            if self.warp is not None:
                by_slopes = self.warp.slope_gradient(standard, by_point / xp.asarray(self.lengthscale))
            return GeometryGradient((by_point * unmixed).sum(axis=0), by_slopes, by_mixing)

        return self._mixed(unmixed), gradient

    def feature_gradient(self, x: Array, by_point: Array) -> Array:
        """From gradients with respect to the points of `x`, as (rows, targets, width), those with respect to `x`."""
        xp = namespace(by_point)
        by_unmixed = by_point if self.mixing is None else by_point @ xp.asarray(self.mixing.T)
        by_used = by_unmixed / xp.asarray(self.lengthscale * self.scale)
        if self.warp is not None:
            by_used *= self.warp.slope_at(self._standardised(x))[:, None]
        if self.columns is None:
            return by_used
        by_feature = xp.zeros((*by_used.shape[:2], self.features))
        by_feature[:, :, xp.asarray(self.columns)] = by_used
        return by_feature

    def _standardised(self, x: Array) -> Array:
        xp = namespace(x)
        x = x if self.columns is None else x[:, xp.asarray(self.columns)]
        x = x.toarray() if is_sparse(x) else x
        return (x - xp.asarray(self.centre)) / xp.asarray(self.scale)

    def _unmixed(self, standard: Array) -> Array:
        warped = standard if self.warp is None else self.warp(standard)
        return warped / namespace(standard).asarray(self.lengthscale)

    def _mixed(self, unmixed: Array) -> Array:
        return unmixed if self.mixing is None else unmixed @ namespace(unmixed).asarray(self.mixing)
