"""Blocks of a kernel matrix, formed in full from float64 distances.

The points are NumPy or CuPy arrays, or CSR matrices, which have no batch axes. The blocks are always dense.
"""

from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from gpucg_kernels import sparse
from gpucg_kernels.arrays import Array, is_sparse, namespace, on_device, squared_norms
from gpucg_kernels.blocks import BlockKernel
from gpucg_kernels.compiling import loops_for
from gpucg_kernels.formulas import Profile, is_radial, measure

SAFE_SQUARED_NORM = 1e5
"""Up to here, distances by a matrix product are good to about 1e-10."""


def exact_block(profile: Profile, x: Array, z: Array, weights: Array | None = None) -> Array:
    """k(w x_i, w z_j). It subtracts before it weights, so an offset in the points costs no digits."""
    if is_radial(profile) and not (is_sparse(x) or is_sparse(z)):
        power = 1 if measure(profile) == "manhattan" else 2
        return profile(_by_differences(x, z, weights, power), namespace(x))
    return block(profile, sparse.weighted(x, weights), sparse.weighted(z, weights))


def block(profile: Profile, x: Array, z: Array, dtype: str = "float64") -> Array:
    """k(x_i, z_j), quickly, over any leading batch axes."""
    if isinstance(profile, BlockKernel):
        return profile(x, z).astype(dtype, copy=False)
    kind, xp = measure(profile), namespace(x)
    if is_radial(profile):
        distances = l1_distances(x, z) if kind == "manhattan" else squared_distances(x, z)
        return profile(distances.astype(dtype, copy=False), xp)
    x, z = (sparse.cast(points, np.result_type(points.dtype, dtype)) for points in (x, z))
    cross = -2 * _inner_products(x, z).astype(dtype, copy=False)
    if kind == "inner":
        return profile(cross, xp)
    x_norms, z_norms = (squared_norms(points).astype(dtype) for points in (x, z))
    return profile(cross, xp, x_norms[..., :, None] + z_norms[..., None, :])


def diagonal(profile: Profile, x: Array) -> Array:
    """k(x_i, x_i)."""
    if isinstance(profile, BlockKernel):
        return profile.diagonal(x)
    xp = namespace(x)
    if is_radial(profile):
        return profile(xp.zeros(x.shape[:-1]), xp)
    norms = squared_norms(sparse.cast(x, np.result_type(x.dtype, np.float32)))
    return profile(-2 * norms, xp) if measure(profile) == "inner" else profile(-2 * norms, xp, 2 * norms)


def l1_distances(x: Array, z: Array) -> Array:
    """Σ|x_i − z_j| over any leading batch axes. Float32 points stay in float32."""
    if is_sparse(x) or is_sparse(z):
        raise ValueError(sparse.NO_MANHATTAN)
    loops = loops_for(x)
    if not loops:
        return _by_differences(x, z, None, 1)
    batch, dtype = np.broadcast_shapes(x.shape[:-2], z.shape[:-2]), np.result_type(x, z, np.float32)
    distances = loops.l1_distances(_stacked(x, batch, dtype), _stacked(z.swapaxes(-1, -2), batch, dtype))
    return distances.reshape(*batch, *distances.shape[1:])


def signed_sums(x: Array, weights: Array) -> Array:
    """Σ_j weights_ij sign(x_i − x_j) for each feature, over any leading batch axes.

    For symmetric weights this is half the gradient of Σ weights · `l1_distances(x, x)`.
    """
    xp, loops = namespace(x), loops_for(x)
    if not loops:
        signs = (xp.sign(x[..., :, None, feature] - x[..., None, :, feature]) for feature in range(x.shape[-1]))
        return xp.stack([(weights * sign).sum(axis=-1) for sign in signs], axis=-1)
    batch, dtype = x.shape[:-2], np.result_type(x, weights, np.float32)
    sums = loops.signed_sums(_stacked(x.swapaxes(-1, -2), batch, dtype), _stacked(weights, batch, dtype))
    return sums.reshape(x.shape)


def squared_distances(x: Array, z: Array) -> Array:
    """|x_i − z_j|² over any leading batch axes, by one matrix product where that is accurate."""
    if is_sparse(x) or is_sparse(z):
        x_parts, z_parts = sparse.split(*sparse.compacted(x, z))
        r2 = sparse.squared_distances(x_parts.rare, z_parts.rare)
        r2 += squared_distances(x_parts.frequent, z_parts.frequent)
        return r2
    xp = namespace(x)
    near_x, near_z = x - x[..., :1, :], z - x[..., :1, :]
    x_norms, z_norms = (sparse.SHRINK * (near * near).sum(axis=-1, keepdims=True) for near in (near_x, near_z))
    if float(x_norms.max()) > SAFE_SQUARED_NORM:
        return _by_differences(x, z, None, 2)
    left = xp.concatenate([near_x, x_norms, xp.ones_like(x_norms)], axis=-1)
    right = xp.concatenate([-2 * near_z, xp.ones_like(z_norms), z_norms], axis=-1)
    r2 = left @ right.swapaxes(-1, -2)
    return xp.maximum(r2, 0, out=r2)


def _inner_products(x: Array, z: Array) -> Array:
    if not (is_sparse(x) or is_sparse(z)):
        return x @ z.swapaxes(-1, -2)
    x_parts, z_parts = sparse.split(*sparse.compacted(x, z))
    products = sparse.inner_products(x_parts.rare, z_parts.rare)
    products += x_parts.frequent @ z_parts.frequent.T
    return products


def _by_differences(x: Array, z: Array, weights: Array | None, power: int) -> Array:
    """Σ |w (x − z)|^power, for a power of 1 or 2."""
    factors = None if weights is None else weights**power
    if x.ndim == 2 and not on_device(x):
        return cdist(x, z, "cityblock" if power == 1 else "sqeuclidean", w=factors)
    total = namespace(x).zeros((*x.shape[:-1], z.shape[-2]))
    for feature in range(x.shape[-1]):
        gaps = x[..., :, None, feature].astype(float) - z[..., None, :, feature]
        terms = abs(gaps) if power == 1 else gaps * gaps
        total += terms if factors is None else terms * factors[feature]
    return total


def _stacked(matrices: Array, batch: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """C-ordered, with exactly one batch axis, so that one compiled loop serves every caller."""
    shape = matrices.shape[-2:]
    if matrices.shape[:-2] != batch:
        matrices = np.broadcast_to(matrices, (*batch, *shape))
    return np.require(matrices, dtype, ["C", "W"]).reshape(-1, *shape)
