"""The system on all n rows: A = Sᵀ(D K D + shift·I) S and b = Sᵀ D y.

D holds the square roots of the weights, with zeros on a twin's held-out rows. S is a whitener, or the identity,
which gives the paper's own problem.
"""

from collections.abc import Callable

import numpy as np

from gpucg.operators.runs import Runs
from gpucg.operators.system import Image
from gpucg.operators.whitener import Whitener
from gpucg.runtime.communicator import Communicator
from gpucg_kernels.arrays import Array, to_host


class FullSystem:
    def __init__(
        self,
        product: Callable[[Array], Array],
        dtype: str,
        runs: Runs,
        team: Communicator,
        whitener: Whitener | None = None,
        shift: float = 0.0,
    ) -> None:
        """`product` gives this member's share of K times each row of an array."""
        self.product, self.team, self.whitener, self.shift = product, team, whitener, shift
        self.xp, self.rounding = runs.xp, float(np.finfo(dtype).eps)
        self.roots = self.xp.sqrt(runs.weights(slice(None)))
        variants, problems = runs.shape
        firsts = runs.rows * np.arange(variants * problems).reshape(variants, problems, 1)
        self.held = self.xp.asarray(firsts + np.maximum(runs.held, 0)[:, None, :])
        self.targets = self.roots * runs.targets(slice(None))
        self.rhs = whitener.contract(self.targets) if whitener else self.targets

    def apply(self, u: Array) -> Image:
        dual = self.whitener.expand(u) if self.whitener else u
        fitted = self.team.sum(self.product((self.roots * dual).reshape(-1, dual.shape[-1]))).reshape(dual.shape)
        predictions = fitted.ravel()[self.held]
        fitted *= self.roots
        if not self.whitener:
            return Image(fitted, predictions)
        agreement = (fitted * self.targets).sum(axis=-1, keepdims=True)
        return Image(self.whitener.contract(fitted + self.shift * dual), predictions, dual, fitted, agreement)

    def coefficients(self, u: Array) -> Array:
        return u[..., : self.roots.shape[-1]] * self.roots[0]

    def read(self, numbers: Array) -> Array:
        return self.team.agree(to_host(numbers))


class StoredKernel:
    """A precomputed kernel matrix in the role of a product."""

    def __init__(self, matrix: Array, team: Communicator) -> None:
        self.matrix, self.rows = matrix, team.shard.of(len(matrix))

    def __call__(self, v: Array) -> Array:
        return (v[:, self.rows].astype(self.matrix.dtype) @ self.matrix[self.rows]).astype(float)
