"""The effective dimension N(λ) = tr K_n (K_n + λ)⁻¹, without forming K."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from gpucg.backends.devices import Backend, array_module
from gpucg.krylov.iterates import ridge_regression
from gpucg.krylov.lanczos import Lanczos
from gpucg.operators.geometry import Geometry
from gpucg.operators.inputs import checked_lengthscale, find_profile, numbers, require_finite
from gpucg.operators.landmarks import PivotedCholesky
from gpucg.operators.lazy import LazyKernel
from gpucg.operators.protocols import Kernel
from gpucg_kernels.arrays import Array, beside, move, namespace, to_host
from gpucg_kernels.formulas import Profile, is_radial
from gpucg_kernels.threads import serial_blas

MAX_ROWS = 10_000
PROBES = 24
RANK = 256
MAX_STEPS = 400


@dataclass(frozen=True)
class EffectiveDimension:
    """N(λ) at each of `lambdas`, with constants that make N(λ) ≤ D² (λ/κ)^(−s) there."""

    lambdas: Array
    values: Array
    kappa: float

    @property
    def s(self) -> float:
        return self.bound()[0]

    @property
    def D(self) -> float:
        return self.bound()[1]

    def bound(self, s: float | None = None) -> tuple[float, float]:
        """s, fitted to the smaller half of the λ unless it is given, and the least D ≥ 1 that goes with it."""
        relative, values = self.lambdas / self.kappa, np.maximum(self.values, 1e-12)
        if s is None:
            small = relative <= np.median(relative)
            slope = np.polyfit(np.log(relative[small]), np.log(values[small]), 1)[0] if small.sum() > 1 else -1.0
            s = float(np.clip(-slope, 0.01, 1))
        return s, max(1.0, float(np.sqrt(values * relative**s).max()))


def effective_dimension(
    X: Any,
    *,
    kernel: str | Profile = "gaussian",
    lengthscale: Any = 1.0,
    lambdas: Any = None,
    backend: Backend = "auto",
    random_state: int = 0,
) -> EffectiveDimension:
    """Estimate N(λ) for K_n = K/n on X as it is given, from at most 10,000 sampled rows.

    By default λ runs from κ down to κ/n, where κ is the largest k(x, x).
    """
    points, profile = numbers(X, "X", (2,)), find_profile(kernel)
    require_finite(points, "X")
    if lambdas is not None:
        lambdas = to_host(numbers(lambdas, "lambdas", (0, 1))).astype(float).ravel()
        if not (np.isfinite(lambdas) & (lambdas > 0)).all():
            raise ValueError("lambdas must be positive")
    features = points.shape[1]
    centre = to_host(points[0]).astype(float) * is_radial(profile)
    lazy = LazyKernel(profile, Geometry(centre, np.ones(features), checked_lengthscale(lengthscale, features)))
    with beside(points), serial_blas():
        return estimate_dimension(
            lazy.points(move(points, array_module(backend))), lazy, lambdas, backend, random_state
        )


def estimate_dimension(
    points: Array, kernel: Kernel, lambdas: Array | None, backend: str, seed: int
) -> EffectiveDimension:
    """The exact N of a low-rank approximation, plus random probes of what that leaves out."""
    xp, random = namespace(points), np.random.default_rng(seed)
    kappa = float(kernel.diagonal(points).max()) or 1.0
    points = points[xp.asarray(random.permutation(len(points))[:MAX_ROWS])]
    rows = len(points)
    lambdas = kappa * np.geomspace(1, 1 / rows, 16) if lambdas is None else lambdas
    ridges, probes = rows * lambdas, random.choice([-1.0, 1.0], (rows, PROBES))

    pivoting = PivotedCholesky(kernel, points, 1e-10, seed)
    pivoting.extend(RANK)
    values, vectors = np.linalg.eigh(to_host(pivoting.factor @ pivoting.factor.T))
    inverse = 1 / (values.clip(0)[:, None] + ridges)
    probed = ((vectors.T @ to_host(pivoting.factor @ xp.asarray(probes[pivoting.order]))) ** 2).mean(axis=1)
    correction = (values.clip(0) - probed) @ inverse

    product = kernel.operator(points, None, backend, "auto" if ridges.min() > 0.01 * kappa else "float64")
    lanczos = Lanczos(lambda v: product(v[0])[None], xp.asarray(probes.T.copy())[None], product.route.dtype)
    for iterate in islice(ridge_regression(lanczos, xp.asarray(ridges)), 1, MAX_STEPS):
        # zᵀK(K + ridge)⁻¹z = ‖z‖² − ridge · zᵀu, with an error of at most the squared residual.
        estimate = rows - ridges * rows**0.5 * to_host(iterate.coefficients[0, :, :, 0].mean(axis=0)) + correction
        if (to_host((iterate.residual[0] ** 2).mean(axis=0)) <= 0.005 * estimate).all() or not iterate.fresh.any():
            break
    return EffectiveDimension(lambdas, estimate, kappa)
