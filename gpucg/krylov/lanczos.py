"""One orthonormal basis per right-hand side, with A V_m = V_(m+1) T̄_m. It serves every method.

Vectors are float64, with shape (runs, targets, length), and all share each product. A target's first run is the one
that is wanted. Any others are variations on it, by which a stopping rule can judge it.
"""

from collections.abc import Callable, Iterator
from itertools import count, product
from typing import NamedTuple

import numpy as np

from gpucg_kernels.arrays import Array, namespace

BLOCK = 16
"""Vectors are stored in blocks of this many, so that the basis grows without being copied."""
LONG = 2**14
"""Longer vectors go one run at a time, since a batched product gives each run only a small part of a GPU."""


class Column(NamedTuple):
    """Column j of T̄. Each field has shape (runs, targets, 1)."""

    diagonal: Array
    below: Array
    noise: Array
    """Eigenvalues of T smaller than this are rounding error."""


class Stack:
    """A growing list of (runs, targets, length) arrays."""

    def __init__(self) -> None:
        self.blocks: list[Array] = []
        self.size = 0

    def append(self, vector: Array) -> None:
        if self.size % BLOCK == 0:
            self.blocks.append(namespace(vector).empty((*vector.shape[:2], BLOCK, vector.shape[2])))
        self.blocks[-1][:, :, self.size % BLOCK] = vector
        self.size += 1

    def combine(self, weights: Array) -> Array:
        """Σ_j weights[r, t, k, j] · vector_j[r, t], for as many leading runs as `weights` has."""
        runs, used = len(weights), weights.shape[-1]
        total = weights[..., :BLOCK] @ self.blocks[0][:runs, :, :used]
        for start in range(BLOCK, used, BLOCK):
            total += weights[..., start : start + BLOCK] @ self.blocks[start // BLOCK][:runs, :, : used - start]
        return total

    def dots(self, w: Array) -> Array:
        """Each vector's inner product with `w`, along the last axis."""
        out = namespace(w).empty((*w.shape[:2], self.size))
        for start, run in product(range(0, self.size, BLOCK), np.ndindex(w.shape[:2])):
            out[run][start : start + BLOCK] = self.blocks[start // BLOCK][run][: self.size - start] @ w[run]
        return out

    def project_out(self, w: Array) -> None:
        for index, block in enumerate(self.blocks):
            block = block[:, :, : self.size - index * BLOCK]
            if w.shape[-1] < LONG:
                w -= ((block @ w[..., None]).swapaxes(2, 3) @ block)[:, :, 0]
                continue
            for run in np.ndindex(w.shape[:2]):
                w[run] -= (block[run] @ w[run]) @ block[run]


class Lanczos:
    def __init__(self, multiply: Callable[[Array], Array], rhs: Array, dtype: str) -> None:
        """`multiply` gives A v as a new array, for a positive semi-definite A whose entries are rounded to `dtype`."""
        self.multiply, self.xp = multiply, namespace(rhs)
        self.basis = Stack()
        self.norm = self._length(rhs)
        self._columns: list[Column] = []
        self._previous, self._next = 0.0, rhs / self.xp.where(self.norm > 0, self.norm, 1.0)
        self._size = self.xp.zeros_like(self.norm)
        # Independent errors in the entries add up to about 1/√n of their size, relative to ‖A‖.
        rounding = float(np.finfo(dtype).eps) / rhs.shape[-1] ** 0.5
        self._relative_noise = max(rounding, 8 * float(np.finfo(float).eps))

    @property
    def passes(self) -> int:
        return len(self._columns)

    def columns(self) -> Iterator[Column]:
        """T̄ from its first column on. Each one not yet known costs one product."""
        for j in count():
            if j == self.passes:
                self._extend()
            yield self._columns[j]

    def _extend(self) -> None:
        xp, v = self.xp, self._next
        w = self.multiply(v)
        self.basis.append(v)
        if self._columns:
            w -= self._columns[-1].below * self._previous
        diagonal = (v * w).sum(axis=-1, keepdims=True)
        w -= diagonal * v
        self.basis.project_out(w)  # what rounding left along earlier vectors
        below = self._length(w)
        self._size = xp.maximum(self._size, xp.abs(diagonal) + below)
        noise = self._relative_noise * self._size
        grows = below > noise  # otherwise the space is invariant, and the basis goes on with zeros
        self._previous, self._next = v, w * (grows / xp.where(grows, below, 1.0))
        self._columns.append(Column(diagonal, below * grows, noise))

    def _length(self, w: Array) -> Array:
        return self.xp.sqrt((w * w).sum(axis=-1, keepdims=True))
