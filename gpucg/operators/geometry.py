"""The map from the user's features to the points that a kernel sees, and its derivatives."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import numpy as np

from gpucg.runtime.records import Axes
from gpucg_kernels.arrays import Array, namespace, on_device
from gpucg_kernels.threads import in_order

HOST_VALUES, DEVICE_VALUES = 2**15, 2**24
"""Mapped at once: what stays in cache, and what fills a device."""
UNUSED = 1e30
"""The length scale of a feature that has no effect. It is finite so that it can be given back as a setting."""


@dataclass(frozen=True)
class Warp:
    """A piecewise-linear map of each feature. It is zero at the first knot, and its outer slopes go on for ever."""

    knots: Annotated[Array, Axes("kd")]
    slopes: Annotated[Array, Axes("kd")]
    """From each knot on."""

    def __call__(self, x: Array) -> Array:
        xp = namespace(x)
        bends = xp.asarray(np.diff(self.slopes, axis=0, prepend=0)[:, :, None])
        warped = xp.zeros(x.shape[::-1])
        for bend, hinge in zip(bends, self._hinges(x), strict=True):
            warped += bend * hinge
        return warped.T

    def slope_at(self, x: Array) -> Array:
        xp = namespace(x)
        stretch = xp.zeros(x.shape, int)
        for knot in xp.asarray(self.knots[1:]):
            stretch += x >= knot
        return xp.take_along_axis(xp.asarray(self.slopes), stretch, axis=0)

    def slope_gradient(self, x: Array, by_warped: Array) -> Array:
        """From a function's gradient with respect to the warped x, that with respect to `slopes`."""
        xp = namespace(x)
        by_warped = xp.ascontiguousarray(by_warped.T)
        by_slope = xp.stack([(hinge * by_warped).sum(axis=1) for hinge in self._hinges(x)])
        by_slope[:-1] = by_slope[:-1] - by_slope[1:]  # a slope adds to its own bend, and takes from the next
        return by_slope

    def _hinges(self, x: Array) -> Iterator[Array]:
        """(features, rows) for each knot: how far x lies past it."""
        xp = namespace(x)
        x = xp.ascontiguousarray(x.T)  # NumPy is quick only along a long last axis
        knots = xp.asarray(self.knots[:, :, None])
        yield x - knots[0]
        for knot in knots[1:]:
            yield xp.maximum(x - knot, 0)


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
        warp = None if self.warp is None else replace(self.warp, knots=self.warp.knots * ratio)
        return replace(self, centre=centre[used], scale=scale[used], lengthscale=self.lengthscale * ratio, warp=warp)

    def __call__(self, x: Array) -> Array:
        """Float64 points, beside `x`."""
        xp = namespace(x)
        points = xp.empty((len(x), self.width))
        step = max(1, (DEVICE_VALUES if on_device(x) else HOST_VALUES) // len(self.lengthscale))

        def fill(start: int) -> None:
            unmixed = self._unmixed(self._standardised(x[start : start + step]))
            points[start : start + step] = unmixed if self.mixing is None else unmixed @ xp.asarray(self.mixing)

        list(in_order(fill, range(0, len(x), step), not on_device(x) and len(x) > step))
        return points

    def gradient(self, x: Array, by_point: Array) -> GeometryGradient:
        """From a function's gradient with respect to the points of `x`, that with respect to this map."""
        xp, standard = namespace(x), self._standardised(x)
        unmixed, by_mixing, by_slopes = self._unmixed(standard), None, None
        if self.mixing is not None:
            by_mixing = unmixed.T @ by_point
            by_point = by_point @ xp.asarray(self.mixing.T)
        if self.warp is not None:
            by_slopes = self.warp.slope_gradient(standard, by_point / xp.asarray(self.lengthscale))
        return GeometryGradient((by_point * unmixed).sum(axis=0), by_slopes, by_mixing)

    def feature_gradient(self, x: Array, by_point: Array) -> Array:
        """From gradients with respect to the points of `x`, as (rows, targets, width), those with respect to `x`."""
        xp = namespace(x)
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
        return (x - xp.asarray(self.centre)) / xp.asarray(self.scale)

    def _unmixed(self, standard: Array) -> Array:
        warped = standard if self.warp is None else self.warp(standard)
        return warped / namespace(standard).asarray(self.lengthscale)
