"""Dense factorisations that NumPy and CuPy both lack."""

from importlib import import_module

import numpy as np

from gpucg_kernels.arrays import Array, cholesky, namespace, on_device
from gpucg_kernels.threads import in_order

HOST_ORDER, DEVICE_ORDER = 512, 4096
"""The side of a block. BLAS does not answer Ctrl-C during one, and a device wants few launches."""
SMALLEST_ORDER = 24


def lower_gram(rows: Array) -> Array:
    """The lower triangle of rows rowsᵀ, where `rows` is zero below its diagonal.

    It goes by blocks, which skips those zeros. OpenBLAS's own threads can also crash on the whole, from 16,000 rows.
    """
    xp, size = namespace(rows), len(rows)
    out, step = xp.zeros((size, size), rows.dtype), DEVICE_ORDER if on_device(rows) else HOST_ORDER

    def fill(corner: tuple[int, int]) -> None:
        top, left = (slice(start, start + step) for start in corner)
        out[top, left] = rows[top, top.start :] @ rows[left, top.start :].T

    corners = [(top, left) for top in range(0, size, step) for left in range(0, top + 1, step)]
    list(in_order(fill, corners, not on_device(rows)))
    return out


def inverse_cholesky(matrices: Array) -> Array:
    """L⁻¹ with L Lᵀ = matrix, from its lower triangle, over any batch axes. By blocks, so that products do the work."""
    xp, size = namespace(matrices), matrices.shape[-1]
    if on_device(matrices) and size <= DEVICE_ORDER:
        identity = xp.broadcast_to(xp.eye(size, dtype=matrices.dtype), matrices.shape)
        return import_module("cupyx.scipy.linalg").solve_triangular(cholesky(matrices), identity, lower=True)
    if size <= SMALLEST_ORDER:
        return np.linalg.inv(cholesky(matrices)) * np.tri(size, dtype=matrices.dtype)
    step = min(DEVICE_ORDER if on_device(matrices) else HOST_ORDER, (size + 1) // 2)
    blocks, out = [slice(start, start + step) for start in range(0, size, step)], xp.zeros_like(matrices)
    out[..., :step, :step] = inverse_cholesky(matrices[..., :step, :step])
    for done, rows in enumerate(blocks[1:], 1):
        # These rows of L, and then of L⁻¹. Each product stops at the diagonal of what is known of L⁻¹.
        pieces = [matrices[..., rows, : b.stop] @ out[..., b, : b.stop].swapaxes(-1, -2) for b in blocks[:done]]
        below = xp.concatenate(pieces, axis=-1)
        corner = inverse_cholesky(matrices[..., rows, rows] - below @ below.swapaxes(-1, -2))
        out[..., rows, rows], scaled = corner, -corner @ below
        for b in blocks[:done]:
            out[..., rows, b] = scaled[..., b.start :] @ out[..., b.start : rows.start, b]
    return out


def add_to_diagonal(matrices: Array, values: Array | float) -> Array:
    index = namespace(matrices).arange(matrices.shape[-1])
    matrices[..., index, index] += values
    return matrices
