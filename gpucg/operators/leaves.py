"""Group points into leaves of near neighbours."""

import numpy as np

from gpucg_kernels.arrays import Array, is_sparse, move, namespace, to_host

SKETCH_COLUMNS = 32


def split_into_leaves(x: Array, leaf: int) -> Array:
    """(leaves, at most `leaf`) row numbers, by halving along principal axes. Those past len(x) are fillers."""
    x = _sketched(x) if is_sparse(x) else x
    xp, levels = namespace(x), max(0, -(-len(x) // leaf) - 1).bit_length()
    order = xp.arange(-(-len(x) >> levels) << levels)[None]
    for _ in range(levels):
        sample = x[order[:, :: max(1, order.shape[1] // 256)] % len(x)]
        sample -= sample.mean(axis=1, keepdims=True)
        axis = sample[:, :1] - sample[:, -1:]
        for _ in range(6):
            axis = (axis @ sample.swapaxes(1, 2)) @ sample
            axis /= xp.maximum(xp.abs(axis).max(axis=2, keepdims=True), 1e-300)
        halves = xp.argsort((x[order % len(x)] * axis).sum(axis=2), axis=1)
        order = xp.take_along_axis(order, halves, axis=1).reshape(2 * len(order), -1)
    return order


def _sketched(x: Array) -> Array:
    """Dense points with about the same distances, from only the columns that are used."""
    host = to_host(x)
    used = np.unique(host.indices)
    directions = np.random.default_rng(0).standard_normal((len(used), SKETCH_COLUMNS), np.float32)
    return move(host[:, used] @ directions, namespace(x))
