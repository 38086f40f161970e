"""A fitted function, f(x) = offset + Σ coefficient_j · k(geometry(x), point_j), and its evaluation."""

from dataclasses import dataclass

import numpy as np

from gpucg.backends.devices import array_module, obstacle
from gpucg.backends.guard import Product
from gpucg.fitting.geometry import Geometry
from gpucg.runtime.communicator import Communicator
from gpucg_kernels.arrays import Array, move, namespace, on_device
from gpucg_kernels.dense import exact_block
from gpucg_kernels.formulas import Profile

FEW_ROWS = 4
"""Checking an engine's accuracy costs more than computing this many rows exactly."""
SHARED_ENTRIES = 2**26
"""A smaller prediction is not worth dividing among ranks."""


@dataclass(frozen=True)
class Model:
    """All arrays are on the host, so a model fitted on a GPU loads anywhere."""

    profile: Profile | None
    """None for a precomputed kernel, which has no points."""
    geometry: Geometry
    points: Array
    coefficients: Array
    """(targets, points)"""
    offset: Array
    stages: Array
    """(steps, targets, points): the coefficients after each step."""
    residuals: Array
    """(held-out rows, targets)"""
    dtype: str

    def evaluate(self, X: Array, coefficients: Array, backend: str, team: Communicator) -> Array:
        """(rows, len(coefficients)) sums without the offset, beside X."""
        home = namespace(X)
        if self.profile is None:
            return X @ home.asarray(coefficients.T)
        if len(X) <= FEW_ROWS and len(X) * self.points.size < 2**23 and not on_device(X):
            return exact_block(self.profile, self.geometry(X), self.points) @ coefficients.T
        backend = "auto" if backend != "auto" and obstacle(backend) else backend
        xp, team = array_module(backend), team if len(X) * len(self.points) > SHARED_ENTRIES else Communicator()
        points, coefficients = xp.asarray(self.points), xp.asarray(coefficients)
        out, precision = home.zeros((len(X), len(coefficients))), "auto" if self.dtype == "float32" else "float64"
        rows = range(len(X))[team.shard.of(len(X))]
        step = max((2**21 if xp is np else 2**25) // (X.shape[1] + len(coefficients)), min(len(points), 2**14))
        with team.working():
            for start in rows[::step]:
                part = slice(start, min(start + step, rows.stop))
                product = Product(self.geometry(move(X[part], xp)), points, self.profile, 1.0, backend, precision)
                out[part] = move(product(coefficients).T, home)
            return team.sum(out)

    def half_width(self, coverage: float) -> Array:
        """Per target, the split-conformal quantile of the held-out residuals."""
        count = len(self.residuals)
        if not 0 < coverage < 1:
            raise ValueError(f"coverage={coverage!r} must lie between 0 and 1")
        if not count:
            raise ValueError("Intervals need held-out rows. Fit with stopping='auto', or set cv=.")
        rank = int(np.ceil((count + 1) * coverage - 1e-9))
        if rank > count:
            raise ValueError(f"{count} held-out rows support a coverage of at most {count / (count + 1):.4g}")
        return np.sort(np.abs(self.residuals), axis=0)[rank - 1]
