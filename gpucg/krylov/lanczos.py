"""One orthonormal basis per run, with A V_m = V_(m+1) T̄_m. It serves every method."""

from collections.abc import Iterator
from itertools import count, product
from typing import NamedTuple

import numpy as np

from gpucg.operators.system import System
from gpucg_kernels.arrays import Array, namespace

BLOCK = 16
"""Vectors are stored in blocks of this many, so that the basis grows without being copied."""
LONG = 2**14
"""Longer vectors go one run at a time, since a batched product gives each run only a small part of a GPU."""


class Column(NamedTuple):
    """Column j of T̄. Each field has shape (variants, problems, 1)."""

    diagonal: Array
    below: Array
    noise: Array
    """Eigenvalues of T smaller than this are rounding error."""


class Overlaps(NamedTuple):
    """Inner products of basis vector j's values K α_j, on the training rows. The last axis is i ≤ j."""

    fitted: Array
    """With K α_i."""
    dual: Array
    """With α_i."""
    targets: Array
    """With y."""


class Stack:
    """A growing list of (variants, problems, length) arrays."""

    def __init__(self) -> None:
        self.blocks: list[Array] = []
        self.size = 0

    def append(self, vector: Array) -> None:
        if self.size % BLOCK == 0:
            self.blocks.append(namespace(vector).empty((*vector.shape[:2], BLOCK, vector.shape[2])))
        self.blocks[-1][:, :, self.size % BLOCK] = vector
        self.size += 1

    def combine(self, weights: Array) -> Array:
        """Σ_j weights[v, p, k, j] · vector_j[v, p], for as many leading variants as `weights` has."""
        variants, used = len(weights), weights.shape[-1]
        total = weights[..., :BLOCK] @ self.blocks[0][:variants, :, :used]
        for start in range(BLOCK, used, BLOCK):
            total += weights[..., start : start + BLOCK] @ self.blocks[start // BLOCK][:variants, :, : used - start]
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
    def __init__(self, system: System) -> None:
        self.system, self.xp = system, namespace(system.rhs)
        self.basis, self.predictions, self._duals, self._fitted = Stack(), Stack(), Stack(), Stack()
        self.overlaps: list[Overlaps] = []
        self.norm = self._length(system.rhs)
        self._columns: list[Column] = []
        self._previous, self._next = 0.0, system.rhs / self.xp.where(self.norm > 0, self.norm, 1.0)
        self._size = self.xp.zeros_like(self.norm)
        # Independent errors in the entries add up to about 1/√n of their size, relative to ‖A‖.
        self._relative_noise = max(system.rounding / system.rhs.shape[-1] ** 0.5, 8 * float(np.finfo(float).eps))

    @property
    def passes(self) -> int:
        return len(self._columns)

    @property
    def models(self) -> Stack:
        """Variant 0's basis for `System.coefficients`. Applying a whitener anew would round it differently."""
        return self._duals if self._duals.size else self.basis

    def columns(self) -> Iterator[Column]:
        """T̄ from its first column on. Each one not yet known costs one product."""
        for j in count():
            if j == self.passes:
                self._extend()
            yield self._columns[j]

    def _extend(self) -> None:
        xp, v = self.xp, self._next
        w, predictions, dual, fitted, agreement = self.system.apply(v)
        self.basis.append(v)
        self.predictions.append(predictions)
        if fitted is not None:
            self._duals.append(dual[:1])
            self._fitted.append(fitted)
            self.overlaps.append(Overlaps(self._fitted.dots(fitted), self._fitted.dots(dual), agreement))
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
