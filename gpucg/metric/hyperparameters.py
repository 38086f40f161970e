"""The numbers that define a geometry and its ridge, in the form in which they are learned, with their gradient."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpucg.data.rows import Sample
from gpucg.metric.leave_one_out import LeaveOneOut
from gpucg.operators.geometry import Geometry, Warp
from gpucg_kernels.arrays import Array, to_host
from gpucg_kernels.formulas import Profile

STRETCHES = 8
"""Pieces in each feature's warp."""


class Evaluation(NamedTuple):
    error: float
    """The blocks' sum of squared leave-one-out residuals."""
    freedom: float
    """Their degrees of freedom per row."""
    gradient: dict[str, Array]
    """Of half that error."""


@dataclass(frozen=True)
class Hyperparameters:
    """They apply to standardised features."""

    values: dict[str, Array]
    """Logarithms of the `shared` and per-feature `gains`, which are inverse length scales, of the `ridge`, as a
    fraction of k(x, x), and of the warp's `slopes`; and the `mixing` less the identity."""
    quantiles: Array | None = None
    """The ends of the warp's stretches."""
    spread: float = 1.0
    """A block is drawn from this many times as many neighbours as it has rows."""

    @classmethod
    def start(cls, lengthscale: Array, ridge: float) -> "Hyperparameters":
        return cls({"shared": np.zeros(1), "ridge": np.log([ridge]), "gains": -np.log(lengthscale)})

    @property
    def ridge(self) -> float:
        return float(np.exp(self.values["ridge"][0]))

    def with_values(self, **values: Array) -> "Hyperparameters":
        return replace(self, values=self.values | values)

    def with_warp(self, x: Array) -> "Hyperparameters":
        """The same geometry, with a warp and a mixing that do nothing yet."""
        quantiles = np.quantile(to_host(x[:4096]), np.linspace(0, 1, STRETCHES + 1), axis=0)
        features = x.shape[1]
        flat = self.with_values(mixing=np.zeros((features, features)), slopes=np.zeros((STRETCHES, features)))
        return replace(flat, quantiles=quantiles)

    def geometry(self) -> Geometry:
        lengthscale = np.exp(-self.values["gains"] - self.values["shared"])
        plain = Geometry(np.zeros_like(lengthscale), np.ones_like(lengthscale), lengthscale)
        if self.quantiles is None:
            return plain
        warp = Warp(self.quantiles[:-1], np.exp(self.values["slopes"]))
        return replace(plain, warp=warp, mixing=np.eye(len(lengthscale)) + self.values["mixing"])

    def normalised_geometry(self) -> Geometry:
        """The same map, in which the length scales take over the typical slope and the lengths of the mixing's rows."""
        geometry = self.geometry()
        if geometry.warp is None or self.quantiles is None:
            return geometry
        in_use = (np.diff(self.quantiles, axis=0) > 0) + 1e-9
        typical = np.average(geometry.warp.slopes, axis=0, weights=in_use)
        lengths = np.linalg.norm(geometry.mixing, axis=1)
        return replace(
            geometry,
            lengthscale=geometry.lengthscale / (typical * lengths),
            warp=replace(geometry.warp, slopes=geometry.warp.slopes / typical),
            mixing=geometry.mixing / lengths[:, None],
        )

    def evaluate(self, profile: Profile, blocks: Sample) -> Evaluation:
        geometry, x = self.geometry(), blocks.x.reshape(-1, blocks.x.shape[-1])
        fit = LeaveOneOut(profile, replace(blocks, x=geometry(x).reshape(blocks.x.shape)), self.ridge)
        by_point, by_ridge = fit.gradient()
        by_geometry = geometry.gradient(x, by_point.reshape(x.shape))
        by_gains = to_host(by_geometry.log_gains)
        gradient = {"shared": by_gains.sum(keepdims=True), "ridge": to_host(by_ridge)[None], "gains": by_gains}
        if geometry.warp is not None:
            gradient["slopes"] = to_host(by_geometry.slopes) * geometry.warp.slopes
            gradient["mixing"] = to_host(by_geometry.mixing) * (1 - np.eye(x.shape[1]))  # the gains are the diagonal
        return Evaluation(float(fit.squares.sum()), float(fit.freedom.mean()), gradient)
