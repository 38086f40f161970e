"""The effective dimension N(λ) = tr K_n (K_n + λ)⁻¹, without forming K."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from gpucg.backends.devices import Backend, array_module
from gpucg.backends.guard import Product
from gpucg.krylov.iterates import ridge
from gpucg.krylov.lanczos import Lanczos
from gpucg.operators.full import FullSystem
from gpucg.operators.inputs import checked_lengthscale, find_profile, numbers, require_finite
from gpucg.operators.linalg import PivotedCholesky
from gpucg.operators.runs import Runs
from gpucg.runtime.communicator import Communicator
from gpucg_kernels.arrays import Array, move, namespace, to_host
from gpucg_kernels.dense import diagonal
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
    xp = array_module(backend)
    points = move(points, xp).astype(float)
    points -= points[0] * is_radial(profile)
    points /= xp.asarray(checked_lengthscale(lengthscale, points.shape[1]))
    with serial_blas():
        return estimate_dimension(points, profile, lambdas, backend, random_state)


def estimate_dimension(
    points: Array, profile: Profile, lambdas: Array | None, backend: str, seed: int
) -> EffectiveDimension:
    """The exact N of a low-rank approximation, plus random probes of what that leaves out."""
    xp, random = namespace(points), np.random.default_rng(seed)
    kappa = float(diagonal(profile, points).max()) or 1.0
    points = points[xp.asarray(random.permutation(len(points))[:MAX_ROWS])]
    rows = len(points)
    lambdas = kappa * np.geomspace(1, 1 / rows, 16) if lambdas is None else lambdas
    shifts, probes = rows * lambdas, random.choice([-1.0, 1.0], (rows, PROBES))

    pivoting = PivotedCholesky(profile, points, 1e-10, seed)
    pivoting.extend(RANK)
    values, vectors = np.linalg.eigh(to_host(pivoting.factor @ pivoting.factor.T))
    inverse = 1 / (values.clip(0)[:, None] + shifts)
    probed = ((vectors.T @ to_host(pivoting.factor @ xp.asarray(probes))) ** 2).mean(axis=1)
    correction = (values.clip(0) - probed) @ inverse

    product = Product(points, None, profile, 1.0, backend, "auto" if shifts.min() > 0.01 * kappa else "float64")
    lanczos = Lanczos(
        FullSystem(product, product.route.dtype, Runs(xp, probes, np.zeros(PROBES), None, ()), Communicator())
    )
    for iterate in islice(ridge(lanczos, xp.asarray(shifts)), 1, MAX_STEPS):
        # zᵀK(K + shift)⁻¹z = ‖z‖² − shift · zᵀu, with an error of at most the squared residual.
        estimate = rows - shifts * rows**0.5 * to_host(iterate.coefficients[0, :, :, 0].mean(axis=0)) + correction
        if (to_host((iterate.residual[0] ** 2).mean(axis=0)) <= 0.005 * estimate).all() or not iterate.fresh.any():
            break
    return EffectiveDimension(lambdas, estimate, kappa)
