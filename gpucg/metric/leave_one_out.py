"""Leave-one-out error of kernel ridge on blocks of rows, and its gradient."""

from typing import NamedTuple

import numpy as np

from gpucg.data.rows import Sample
from gpucg.operators.linalg import add_to_diagonal, inverse_cholesky
from gpucg_kernels.arrays import Array, namespace, to_host
from gpucg_kernels.dense import squared_distances
from gpucg_kernels.formulas import Profile
from gpucg_kernels.slopes import Slope
from gpucg_kernels.threads import in_order

RIDGES = np.logspace(2, -10, 49)
"""Candidates for the ridge, as fractions of k(x, x)."""


def left_out(dual: Array, precision: Array, ridge: Array) -> tuple[Array, Array]:
    """Each row's residual were it left out, and its degree of freedom.

    With A = K + ridge·I, `dual` is A⁻¹y and `precision` is the diagonal of A⁻¹.
    """
    return dual / precision, 1 - ridge * precision


class RidgeCurve(NamedTuple):
    """Means over the blocks' rows, for each of `RIDGES`."""

    error: Array
    freedom: Array

    def best(self, floor: float = 0.0) -> int:
        """The index of the largest ridge that does about as well as any above `floor`."""
        error = self.error[floor <= RIDGES]
        return int(np.argmax(error <= error.min() * 1.001))


def ridge_curve(grams: Array, blocks: Sample) -> RidgeCurve:
    """The error for every candidate ridge, from one eigendecomposition of each block's kernel matrix."""
    # Small eigenproblems are faster on the host than on a GPU.
    grams, roots = to_host(grams), np.sqrt(to_host(blocks.weight))[:, :, None]
    kappa = float(np.diagonal(grams, axis1=1, axis2=2).mean()) or 1.0
    targets = to_host(blocks.y) * roots

    def curve(index: int) -> Array:
        values, vectors = np.linalg.eigh(grams[index] * (roots[index] / kappa) * roots[index].T)
        inverse = 1 / (values.clip(0)[:, None] + RIDGES)
        dual = vectors @ (inverse * (vectors.T @ targets[index]).T[:, :, None])
        residuals, freedom = left_out(dual, vectors**2 @ inverse, RIDGES)
        return np.stack([(residuals**2).mean(axis=(0, 1)), freedom.mean(axis=0)])

    return RidgeCurve(*np.mean(list(in_order(curve, range(len(grams)))), axis=0))


class LeaveOneOut:
    """The residuals of blocks at one ridge, and the gradient of their squares."""

    def __init__(self, profile: Profile, blocks: Sample, ridge: float) -> None:
        xp = namespace(blocks.x)
        self.profile, self.blocks = profile, blocks
        self.ridges = ridge * float(profile(np.zeros(1), np)[0]) / blocks.weight
        self.r2 = squared_distances(blocks.x, blocks.x)
        self.gram = profile(self.r2, xp)
        factor = inverse_cholesky(add_to_diagonal(self.gram.copy(), self.ridges))
        self.inverse = factor.swapaxes(1, 2) @ factor
        self.precision = xp.diagonal(self.inverse, axis1=1, axis2=2)[:, :, None]
        self.dual = self.inverse @ blocks.y
        self.residuals, self.freedom = left_out(self.dual, self.precision, self.ridges[:, :, None])
        self.squares = blocks.weight * (self.residuals**2).sum(axis=2)

    def gradient(self) -> tuple[Array, Array]:
        """Of half the sum of `squares`, with respect to the points and to the logarithm of the ridge."""
        xp, points = namespace(self.r2), self.blocks.x - self.blocks.x[:, :1]
        pull = self.inverse @ (self.blocks.weight[:, :, None] * self.residuals / self.precision)
        push = self.inverse * xp.sqrt(self.squares[:, :, None] / self.precision).swapaxes(1, 2)
        left, right = xp.concatenate([pull, self.dual], axis=2), xp.concatenate([self.dual, pull], axis=2)
        by_entry = push @ push.swapaxes(1, 2)
        by_entry -= left @ right.swapaxes(1, 2) / 2
        by_ridge = (xp.diagonal(by_entry, axis1=1, axis2=2) * self.ridges).sum()
        by_entry *= Slope(self.profile)(self.r2, xp) * (self.r2 > 0)  # a cusp has no slope at 0
        return 4 * (by_entry.sum(axis=2, keepdims=True) * points - by_entry @ points), by_ridge
