"""Binary features, such as molecular fingerprints, packed so that one instruction compares hundreds of them."""

import numpy as np

from gpucg_kernels.arrays import Array, round_up

LEAST_FEATURES = 32
"""Fewer do not repay the compilation of one more kernel."""
CHUNK_VALUES = 2**18


def common_level(x: Array, z: Array) -> float | None:
    """The one value besides 0 that these host arrays hold, or None if there are more or they are too narrow."""
    if x.shape[1] < LEAST_FEATURES:
        return None
    level = 0.0
    for points in (x,) if z is x else (x, z):
        for rows in _chunks(points):
            chunk = points[rows]
            nonzero = chunk != 0
            level = level or float(chunk.flat[nonzero.argmax()])
            if level and np.count_nonzero(chunk == np.float64(level)) != np.count_nonzero(nonzero):
                return None
    return level


def pack(points: Array, word_bytes: int) -> Array:
    """One row of unsigned words for each point, with a bit set for each feature that is not zero."""
    used = -(-points.shape[1] // 8)
    packed = np.zeros((len(points), round_up(used, word_bytes)), np.uint8)
    for rows in _chunks(points):
        packed[rows, :used] = np.packbits(points[rows] != 0, axis=1)
    return packed.view(f"u{word_bytes}")


def _chunks(points: Array) -> list[slice]:
    step = max(1, CHUNK_VALUES // points.shape[1])
    return [slice(start, start + step) for start in range(0, len(points), step)]
