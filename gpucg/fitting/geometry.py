"""The map from the user's features to the points that the kernel sees."""

from dataclasses import dataclass

import numpy as np

from gpucg_kernels.arrays import Array, namespace, on_device, to_host
from gpucg_kernels.threads import in_order

GROSS = 10
"""A value is a gross outlier when it lies this many times the width of the others' range beyond that range."""


def fences(values: Array) -> tuple[Array, Array]:
    """Per column, the bounds outside which values are gross outliers."""
    xp, trim = namespace(values), 1 + len(values) // 1000
    if len(values) < 10:
        return xp.full(values.shape[1], -np.inf), xp.full(values.shape[1], np.inf)
    ordered = xp.sort(values.T, axis=1)
    low, high = ordered[:, trim], ordered[:, -1 - trim]
    reach = xp.where(high > low, GROSS * (high - low), np.inf)
    return low - reach, high + reach


def centre_and_scale(x: Array, weight: Array) -> tuple[Array, Array]:
    """Each column's mean and standard deviation without its gross outliers. A constant column has scale 1."""
    xp, (low, high) = namespace(x), fences(x)
    usual = (x >= low) & (x <= high)
    anchor = x[usual.argmax(axis=0), xp.arange(x.shape[1])]  # makes a constant column exactly zero
    x = xp.where(usual, x - anchor, 0.0)
    size = xp.maximum(xp.abs(x).max(axis=0), 1e-300)
    x /= size
    total = weight @ usual
    mean = weight @ x / total
    spread = xp.sqrt(weight @ (usual * (x - mean) ** 2) / total) * size
    return to_host(anchor + mean * size), to_host(xp.where(spread > 0, spread, 1.0))


def ramps(x: Array, knots: Array) -> Array:
    """[…, stretch, feature]: how far x has come along each stretch between knots. The outer two have no end."""
    xp = namespace(x)
    low, high = knots[:-1].copy(), knots[1:].copy()
    low[0], high[-1] = -np.inf, np.inf
    return xp.minimum(xp.maximum(x[..., None, :], xp.asarray(low)), xp.asarray(high)) - xp.asarray(knots[:-1])


@dataclass(frozen=True)
class Geometry:
    """x ↦ (warp((x − centre) / scale) / lengthscale) · mixing. All fields are on the host."""

    centre: Array
    scale: Array
    lengthscale: Array
    knots: Array | None = None
    slopes: Array | None = None
    """The warp is linear between knots, with these slopes."""
    mixing: Array | None = None
    """Its rows have length 1, so that `lengthscale` remains the distance along each feature that makes r = 1."""

    def __call__(self, x: Array) -> Array:
        """Float64 points, beside `x`."""
        xp = namespace(x)
        points, step = xp.empty(x.shape), max(1, (2**24 if on_device(x) else 2**15) // x.shape[1])

        def fill(start: int) -> None:
            part = (x[start : start + step] - xp.asarray(self.centre)) / xp.asarray(self.scale)
            part = (part if self.knots is None else self._warp(part)) / xp.asarray(self.lengthscale)
            points[start : start + step] = part if self.mixing is None else part @ xp.asarray(self.mixing)

        list(in_order(fill, range(0, len(x), step), not on_device(x) and len(x) > step))
        return points

    def _warp(self, x: Array) -> Array:
        """The sum of `ramps` times the slopes, as one bend at each inner knot."""
        assert self.knots is not None and self.slopes is not None
        xp, bends = namespace(x), np.diff(self.slopes, axis=0)
        start = self.knots[0] * self.slopes[0] + (bends * self.knots[1:-1]).sum(axis=0)
        x = xp.ascontiguousarray(x.T)  # NumPy is quick only along a long last axis
        warped = x * xp.asarray(self.slopes[0, :, None]) - xp.asarray(start[:, None])
        for knot, bend in zip(xp.asarray(self.knots[1:-1, :, None]), xp.asarray(bends[:, :, None]), strict=True):
            warped += bend * xp.maximum(x, knot)
        return warped.T
