"""Blocks of a kernel matrix, formed in full from float64 distances, on NumPy or CuPy arrays."""

import numpy as np
from scipy.spatial.distance import cdist

from gpucg_kernels.arrays import Array, namespace, on_device
from gpucg_kernels.formulas import Profile, is_radial
from gpucg_kernels.threads import in_order

SAFE_SQUARED_NORM = 1e5
"""Up to here, distances by a matrix product are good to about 1e-10."""
TILE_ENTRIES = 2**16


def exact_block(profile: Profile, x: Array, z: Array, weights: Array | None = None) -> Array:
    """k(w x_i, w z_j). It subtracts before it weights, so an offset in the points costs no digits."""
    squares = None if weights is None else weights**2
    if is_radial(profile):
        return profile(_by_differences(x, z, squares), namespace(x))
    return profile(-2 * ((x.astype(float) if squares is None else x * squares) @ z.T), namespace(x))


def block(profile: Profile, x: Array, z: Array, dtype: str = "float64") -> Array:
    """k(x_i, z_j), quickly, over any leading batch axes."""
    r2 = squared_distances(x, z) if is_radial(profile) else -2 * x @ z.swapaxes(-1, -2)
    return profile(r2.astype(dtype, copy=False), namespace(x))


def large_block(profile: Profile, x: Array, z: Array) -> Array:
    """`block` of two lists of points. On the host it goes by tiles, whose temporaries stay in cache."""
    if on_device(x):
        return block(profile, x, z)
    out, step = np.empty((len(x), len(z))), max(32, TILE_ENTRIES // len(z))

    def fill(start: int) -> None:
        out[start : start + step] = block(profile, x[start : start + step], z)

    list(in_order(fill, range(0, len(x), step)))
    return out


def diagonal(profile: Profile, x: Array) -> Array:
    """k(x_i, x_i)."""
    xp = namespace(x)
    return profile(xp.zeros(x.shape[:-1]) if is_radial(profile) else -2 * (x * x).sum(axis=-1), xp)


def squared_distances(x: Array, z: Array) -> Array:
    """|x_i − z_j|² over any leading batch axes, by one matrix product where that is accurate."""
    xp = namespace(x)
    near_x, near_z = x - x[..., :1, :], z - x[..., :1, :]
    # Norms a hair too small take the distance between equal points below zero, where it is cut to exactly zero.
    x_norms, z_norms = ((1 - 4e-15) * (near * near).sum(axis=-1, keepdims=True) for near in (near_x, near_z))
    if float(x_norms.max()) > SAFE_SQUARED_NORM:
        return _by_differences(x, z, None)
    left = xp.concatenate([near_x, x_norms, xp.ones_like(x_norms)], axis=-1)
    right = xp.concatenate([-2 * near_z, xp.ones_like(z_norms), z_norms], axis=-1)
    r2 = left @ right.swapaxes(-1, -2)
    return xp.maximum(r2, 0, out=r2)


def _by_differences(x: Array, z: Array, squares: Array | None) -> Array:
    if x.ndim == 2 and not on_device(x):
        return cdist(x, z, "sqeuclidean", w=squares)
    r2 = namespace(x).zeros((*x.shape[:-1], z.shape[-2]))
    for feature in range(x.shape[-1]):
        gaps = x[..., :, None, feature].astype(float) - z[..., None, :, feature]
        gaps *= gaps
        r2 += gaps if squares is None else gaps * squares[feature]
    return r2
