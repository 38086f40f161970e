"""Dense factorisations that NumPy and CuPy both lack."""

from importlib import import_module

import numpy as np

from gpucg_kernels.arrays import Array, cholesky, namespace, on_device
from gpucg_kernels.threads import in_order

PIECE_FLOPS = 3e10
DEVICE_ORDER = 4096
"""Up to here a device factorises in one call, to save launches. Past it, that call's copies would take much memory."""


def times(a: Array, b: Array) -> Array:
    """a @ b. BLAS does not answer Ctrl-C, so on the host a large product goes in pieces."""
    step = max(256, int(PIECE_FLOPS / (2 * a.size + 1)))
    if on_device(a) or b.shape[-1] <= step:
        return a @ b
    return np.concatenate([a @ b[..., start : start + step] for start in range(0, b.shape[-1], step)], axis=-1)


def lower_gram(rows: Array) -> Array:
    """The lower triangle of rows rowsᵀ, in float64. OpenBLAS's own threads can crash on this from 16,000 rows."""
    xp, size = namespace(rows), len(rows)
    out, step = xp.zeros((size, size)), 4096 if on_device(rows) else 512

    def fill(corner: tuple[int, int]) -> None:
        top, left = (slice(start, start + step) for start in corner)
        out[top, left] = rows[top] @ rows[left].T

    corners = [(top, left) for top in range(0, size, step) for left in range(0, top + 1, step)]
    list(in_order(fill, corners, not on_device(rows)))
    return out


def inverse_cholesky(matrices: Array) -> Array:
    """L⁻¹ with L Lᵀ = matrix, from its lower triangle, over any batch axes. By halves, so that products do the work."""
    xp, size = namespace(matrices), matrices.shape[-1]
    if on_device(matrices) and size <= DEVICE_ORDER:
        identity = xp.broadcast_to(xp.eye(size, dtype=matrices.dtype), matrices.shape)
        return import_module("cupyx.scipy.linalg").solve_triangular(cholesky(matrices), identity, lower=True)
    if size <= 24:
        return np.linalg.inv(cholesky(matrices)) * np.tri(size, dtype=matrices.dtype)
    half, out = size // 2, xp.zeros_like(matrices)
    first = out[..., :half, :half] = inverse_cholesky(matrices[..., :half, :half])
    below = times(matrices[..., half:, :half], first.swapaxes(-1, -2))
    second = inverse_cholesky(matrices[..., half:, half:] - times(below, below.swapaxes(-1, -2)))
    out[..., half:, half:], out[..., half:, :half] = second, -times(second, times(below, first))
    return out


def add_to_diagonal(matrices: Array, values: Array | float) -> Array:
    index = namespace(matrices).arange(matrices.shape[-1])
    matrices[..., index, index] += values
    return matrices
