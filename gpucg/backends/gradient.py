"""Exact gradients of a sum of kernels, from the derivative of the kernel's one formula."""

import warnings
from typing import cast

import numpy as np

from gpucg.backends.devices import BackendWarning, obstacle
from gpucg.backends.guard import Product
from gpucg.backends.routes import Route, Workload
from gpucg_kernels.arrays import Array, is_sparse, namespace
from gpucg_kernels.formulas import LINEAR, Profile, is_radial, measure
from gpucg_kernels.problem import EngineError, GapEngine, Problem, median_point
from gpucg_kernels.slopes import Slope
from gpucg_kernels.tiles_engine import TilesEngine


def gradient_product(
    x: Array,
    z: Array,
    profile: Profile,
    v: Array,
    lengthscale: Array | float = 1.0,
    backend: str = "auto",
    precision: str = "auto",
) -> Array:
    """Σ_j v_j ∇k(x_i, z_j) with respect to x_i, in float64, as [row of v, i, feature].

    Where k has a cusp, because x_i and z_j are equal or for the laplacian share a value, that term counts as 0.
    """
    if is_sparse(x) or is_sparse(z):
        raise ValueError("Gradients need dense points, but these are sparse.")
    if measure(profile) == "block":
        raise ValueError("Gradients need the kernel's formula, but this kernel gives only blocks k(X, Z).")
    scales = np.broadcast_to(np.asarray(lengthscale, float), x.shape[1])
    sums = (_of_distances if is_radial(profile) else _of_inner_products)(x, z, profile, v, scales, backend, precision)
    factors = 1 / scales if measure(profile) == "manhattan" else 2 / scales**2
    return sums.swapaxes(1, 2) * namespace(x).asarray(factors)


def _of_distances(x: Array, z: Array, profile: Profile, v: Array, scales: Array, backend: str, precision: str) -> Array:
    """Σ_j v_j k′ (x_i − z_j). Each gap is taken before it is summed, so no digits cancel far from the centre."""
    plain, centre = Product(x, z, profile, scales, backend, precision), median_point(x)
    if plain.route.form == "dot":  # its precision was found to be enough for centred points
        x, z = x - centre, z - centre
    problem = Problem(x, z, Slope(profile), scales, centre, np.dtype(plain.route.dtype), "difference")
    largest = abs(v).max(axis=1, keepdims=True)
    largest = largest + (largest == 0)
    return _gap_product(problem, v / largest, backend, plain.workload) * largest[:, :, None]


def _gap_product(problem: Problem, v: Array, backend: str, workload: Workload) -> Array:
    """On the fused engine of this device. Triton has no gap product, so KeOps stands in for it."""
    fused = Route(workload.fused, problem.dtype.name, "difference")
    if backend != workload.tiles and not obstacle(fused.backend):
        try:
            return cast(GapEngine, fused.engine(problem)).gap_product(v)
        except EngineError as error:
            warnings.warn(f"{fused} failed, so gradients use a slower engine. {error}", BackendWarning, stacklevel=2)
    return TilesEngine(problem).gap_product(v)


def _of_inner_products(
    x: Array, z: Array, profile: Profile, v: Array, scales: Array, backend: str, precision: str
) -> Array:
    """Σ_j v_j (x_i ∂k/∂norms − z_j ∂k/∂cross), which are ordinary products."""
    xp = namespace(x)
    if profile == LINEAR:
        return xp.broadcast_to(0.5 * (v @ z)[:, :, None], (len(v), *x.T.shape))
    by_cross = Product(x, z, Slope(profile), scales, backend, precision)
    sums = xp.stack([-by_cross(z.T * coefficients) for coefficients in v])
    if measure(profile) == "overlap":
        by_norms = Product(x, z, Slope(profile, by_norms=True), scales, backend, precision)
        sums += by_norms(v)[:, None, :] * x.T
    return sums
