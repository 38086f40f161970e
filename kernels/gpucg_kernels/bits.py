"""Binary features, such as molecular fingerprints, packed so that one instruction compares hundreds of them."""

from collections.abc import Iterator

import numpy as np

from gpucg_kernels.arrays import Array, is_sparse, on_device, round_up
from gpucg_kernels.sparse import width

WORD_BITS = 32
CHUNK_VALUES = 2**18


def common_level(x: Array, z: Array, lengthscale: Array) -> float | None:
    """The one value besides 0 that the points hold. None if there are more, or if packing would not serve.

    It serves host points under one length scale that fill a word and, if sparse, have a non-zero for each word.
    """
    wide_enough = WORD_BITS <= z.shape[1] <= WORD_BITS * width(z)
    if not wide_enough or on_device(x) or (lengthscale != lengthscale[0]).any():
        return None
    level = 0.0
    for points in (x,) if z is x else (x, z):
        for _, chunk in _chunks(points):
            nonzero = chunk != 0
            level = level or float(chunk.flat[nonzero.argmax()])
            if level and np.count_nonzero(chunk == np.float64(level)) != np.count_nonzero(nonzero):
                return None
    return level


def pack(points: Array, word_bytes: int) -> Array:
    """One row of unsigned words for each point, with a bit set for each feature that is not zero."""
    used = -(-points.shape[1] // 8)
    packed = np.zeros((points.shape[0], round_up(used, word_bytes)), np.uint8)
    for rows, chunk in _chunks(points):
        packed[rows, :used] = np.packbits(chunk != 0, axis=1)
    return packed.view(f"u{word_bytes}")


def _chunks(points: Array) -> Iterator[tuple[slice, Array]]:
    step = max(1, CHUNK_VALUES // points.shape[1])
    for start in range(0, points.shape[0], step):
        rows = slice(start, start + step)
        yield rows, points[rows].toarray() if is_sparse(points) else points[rows]
