"""A user's general kernel, which is known only through the blocks that it gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpucg_kernels import sparse
from gpucg_kernels.arrays import Array, is_sparse, move, namespace, on_device

DIAGONAL_ROWS = 64
"""The diagonal is read off square blocks of this size, which balances wasted entries against calls."""
CONVENTIONS = (
    "A kernel is a function (X, Z), or an object with a method block(X, Z), that gives the matrix k(x_i, z_j). "
    "Or it is a function (r2, m), which may use only arithmetic, constant powers, m.exp, m.log and m.sqrt."
)


@dataclass(frozen=True, eq=False)
class BlockKernel:
    """Stands where a profile does, but is called on two sets of points, over any leading batch axes.

    `function` gets them in float64, dense or sparse as they were given, and may be called from several threads.
    """

    function: Callable[[Any, Any], Any]
    on_device: bool = False
    """Whether `function` takes CuPy arrays. Otherwise the points are copied to the host for it."""
    measure = "block"

    def __call__(self, x: Array, z: Array) -> Array:
        xp = namespace(x)
        if x.ndim > 2:
            return xp.stack([self(*pair) for pair in zip(x, z, strict=True)])
        try:
            values = self.function(self._handed(x), self._handed(z))
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(f"{CONVENTIONS} This one raised {type(error).__name__}: {error}") from error
        return move(_checked(values, (x.shape[0], z.shape[0])), xp)

    def diagonal(self, x: Array) -> Array:
        xp = namespace(x)
        if x.ndim > 2:
            return xp.stack([self.diagonal(points) for points in x])
        groups = (x[start : start + DIAGONAL_ROWS] for start in range(0, x.shape[0], DIAGONAL_ROWS))
        return xp.concatenate([self(points, points).diagonal() for points in groups])

    def _handed(self, points: Array) -> Array:
        """A copy, so that a function which works in place cannot change the data."""
        if not self.on_device:
            points = move(points, np)
        return sparse.weighted(points, None)


def _checked(values: Any, shape: tuple[int, int]) -> Array:
    if is_sparse(values):
        values = values.toarray()
    block = values if on_device(values) else np.asarray(values)
    if block.shape != shape or block.dtype.kind not in "fiub":
        raise ValueError(
            f"{CONVENTIONS} For {shape[0]} and {shape[1]} points this one gave {block.dtype} of shape {block.shape}."
        )
    if not namespace(block).isfinite(block).all():
        raise ValueError("The kernel function gave NaN or infinity for some pair of points.")
    return block.astype(float)
