"""One part of a kernel in the form in which it is learned: a geometry to start from, and changes to it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from gpucg.metric.warps import Quantiles
from gpucg.operators.geometry import Geometry
from gpucg_kernels.arrays import Array, namespace, to_host
from gpucg_kernels.dense import l1_distances, signed_sums, squared_distances
from gpucg_kernels.formulas import LINEAR, Profile, measure
from gpucg_kernels.slopes import Slope

Values = dict[str, Array]
STEEPEST = 20
"""Times its start. A linear part loses nothing by growing for ever, until it swamps the others in float32."""


@dataclass(frozen=True)
class Term:
    profile: Profile
    start: Geometry
    values: Values = field(default_factory=lambda: {"weight": np.zeros(1), "shared": np.zeros(1)})
    """Logarithms of the `weight`, and of factors on the inverse length scales, `shared` and per-feature `gains`.
    Amounts of the quantiles' `bends`, and what is added to the `mixing`. Those that are absent are not learned."""
    quantiles: Quantiles | None = None

    def with_values(self, **values: Array) -> "Term":
        return replace(self, values=self.values | values)

    def with_gains(self) -> "Term":
        return self.with_values(gains=np.zeros_like(self.start.lengthscale))

    def with_bends(self, quantiles: Quantiles) -> "Term":
        start = replace(self.start, warp=self.start.warp or quantiles.straight())
        bends = np.zeros((len(quantiles.bends), len(start.lengthscale)))
        return replace(self.with_values(bends=bends), start=start, quantiles=quantiles)

    def without_warp(self) -> "Term":
        values = {name: value for name, value in self.values.items() if name != "bends"}
        return Term(self.profile, replace(self.start, warp=None), values)

    def with_mixing(self) -> "Term":
        mixing = np.eye(len(self.start.lengthscale)) if self.start.mixing is None else self.start.mixing
        return replace(self.with_values(mixing=np.zeros_like(mixing)), start=replace(self.start, mixing=mixing))

    def bounded(self) -> "Term":
        if self.profile != LINEAR or "gains" not in self.values:
            return self
        return self.with_values(gains=np.minimum(self.values["gains"], np.log(STEEPEST) - self.values["shared"]))

    def longer(self, factor: float) -> "Term":
        return self.with_values(shared=self.values["shared"] - np.log(factor))

    @cached_property
    def geometry(self) -> Geometry:
        start, values = self.start, self.values
        warp, mixing = start.warp, start.mixing
        if warp and self.quantiles:
            slopes = warp.slopes * np.exp((self.quantiles.bends * values["bends"][:, None]).sum(axis=0))
            # A feature keeps its mean distance between rows, so that only the gains decide how much it counts.
            before, after = ((each * self.quantiles.reach).sum(axis=0) for each in (warp.slopes, slopes))
            warp = replace(warp, slopes=slopes * before / after)
        if "mixing" in values:
            mixing = mixing + values["mixing"]
        lengthscale = start.lengthscale * np.exp(-values.get("gains", 0) - values["shared"])
        return replace(start, lengthscale=lengthscale, warp=warp, mixing=mixing)

    def normalised_geometry(self) -> Geometry:
        """The same map, in which the length scales take over the typical slope and the lengths of the mixing's rows."""
        geometry = self.geometry
        if geometry.warp and self.quantiles:
            typical = np.average(geometry.warp.slopes, axis=0, weights=self.quantiles.reach)
            warp = self.quantiles.continued(replace(geometry.warp, slopes=geometry.warp.slopes / typical))
            geometry = replace(geometry, lengthscale=geometry.lengthscale / typical, warp=warp)
        if "mixing" in self.values:
            lengths = np.linalg.norm(geometry.mixing, axis=1)
            geometry = replace(
                geometry, lengthscale=geometry.lengthscale / lengths, mixing=geometry.mixing / lengths[:, None]
            )
        return geometry

    def gram(self, x: Array, dtype: str) -> tuple[Array, Callable[[Array], Values]]:
        """Each block's kernel matrix, and a function from a symmetric gradient by its entries to that by the values."""
        flat, through_geometry = self.geometry.with_gradient(x.reshape(-1, x.shape[-1]))
        gram, through_points = _gram(self.profile, flat.reshape(*x.shape[:-1], -1), dtype)

        def gradient(by_entry: Array) -> Values:
            by = through_geometry(through_points(by_entry).reshape(flat.shape).astype(float))
            by_gains = to_host(by.log_gains)
            found = {"shared": by_gains.sum(keepdims=True), "gains": by_gains}
            if "mixing" in self.values:
                found["mixing"] = to_host(by.mixing) * (1 - np.eye(len(by_gains)))  # the gains are the diagonal
            if (warp := self.geometry.warp) and self.quantiles:
                by_log, shares = to_host(by.slopes) * warp.slopes, warp.slopes * self.quantiles.reach
                by_log -= by_log.sum(axis=0) * shares / shares.sum(axis=0)
                found["bends"] = (self.quantiles.bends * by_log).sum(axis=1)
            return found

        return gram, gradient


def _gram(profile: Profile, points: Array, dtype: str) -> tuple[Array, Callable[[Array], Array]]:
    """The same, as far as the points."""
    xp = namespace(points)
    if profile == LINEAR:
        points = points.astype(dtype)
        return points @ points.swapaxes(1, 2), lambda by_entry: 2 * (by_entry @ points)
    near, manhattan = (points - points[:, :1]).astype(dtype), measure(profile) == "manhattan"
    distances = l1_distances(near, near) if manhattan else squared_distances(points, points).astype(dtype)

    def gradient(by_entry: Array) -> Array:
        by_distance = by_entry * Slope(profile)(distances, xp)
        if manhattan:
            return 2 * signed_sums(near, by_distance)
        by_distance *= distances > 0  # a cusp has no slope at 0
        return 4 * (by_distance.sum(axis=2, keepdims=True) * near - by_distance @ near)

    return profile(distances, xp), gradient
