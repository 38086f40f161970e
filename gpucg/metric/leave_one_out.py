"""Leave-one-out error of kernel ridge on blocks of rows, and its gradient."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import get_lapack_funcs

from gpucg.data.rows import Sample
from gpucg.metric.neighbours import Blocks
from gpucg.operators.linalg import add_to_diagonal, inverse_cholesky
from gpucg_kernels.arrays import Array, namespace, on_device, to_host
from gpucg_kernels.formulas import NEGLIGIBLE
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


def ridge_curve(grams: Array, blocks: Sample, held: int = 0) -> RidgeCurve:
    """The error for every candidate ridge, from one eigendecomposition of each block's kernel matrix."""
    # Small eigenproblems are faster on the host than on a GPU.
    grams, roots = to_host(grams), np.sqrt(to_host(blocks.weight))[:, :, None]
    kappa = float(np.diagonal(grams, axis1=1, axis2=2).mean()) or 1.0
    targets = to_host(blocks.y) * roots
    known = grams.shape[1] - held

    def curve(index: int) -> Array:
        gram, y = grams[index] * (roots[index] / kappa) * roots[index].T, targets[index]
        values, vectors = np.linalg.eigh(gram[:known, :known])
        inverse = 1 / (values.clip(0)[:, None] + RIDGES)
        dual = vectors @ (inverse * (vectors.T @ y[:known]).T[:, :, None])
        residuals, freedom = left_out(dual, vectors**2 @ inverse, RIDGES)
        if held:
            residuals = y[known:].T[:, :, None] - gram[known:, :known] @ dual
        return np.stack([(residuals**2).mean(axis=(0, 1)), freedom.mean(axis=0)])

    return RidgeCurve(*np.mean(list(in_order(curve, range(len(grams)))), axis=0))


class BlockFit:
    """Kernel ridge on blocks at one ridge, in the precision of their kernel matrices, which it overwrites.

    Its error is the mean squared residual or, for classes, the log loss at that `steepness`.
    """

    def __init__(self, grams: Array, blocks: Blocks, ridge: float, steepness: float = 1.0) -> None:
        known, self.held = grams.shape[1] - blocks.held, blocks.held
        y, weight = blocks.y.astype(grams.dtype), blocks.weight.astype(grams.dtype)
        self.ridges = ridge / blocks.weight
        factor = _inverse_factors(add_to_diagonal(grams, self.ridges)[:, :known, :known])
        self.inverse = factor.swapaxes(1, 2) @ factor
        self.precision = self.inverse.diagonal(0, 1, 2)[:, :, None]
        self.dual = self.inverse @ y[:, :known]
        residuals, freedom = left_out(self.dual, self.precision, self.ridges[:, :known, None])
        if self.held:
            self.cross, weight = grams[:, known:, :known], weight[:, known:]
            residuals = y[:, known:] - self.cross @ self.dual
        self.residuals = residuals
        self.losses, self.slopes, by_steepness = _losses(blocks, residuals, weight, steepness)
        means = [self.losses.mean(), (self.dual * y[:, :known]).mean(), freedom.mean(), by_steepness.mean()]
        *positive, self.by_steepness = to_host(namespace(grams).stack(means)).astype(float).tolist()
        self.error, self.variance, self.freedom = (max(mean, NEGLIGIBLE) for mean in positive)

    def gradient(self, error: float, variance: float, likelihood: float) -> Array:
        """By the matrices' entries, of a mix of half the error over a usual `error`, and a negative log likelihood.

        That is, for each row, of a Gaussian process whose covariance is `variance` times the matrix. Its share is
        `likelihood`, unless rows are held out together: it would judge them by the neighbours that they may not use.
        """
        xp, targets = namespace(self.dual), self.dual.shape[2]
        if self.held:
            pull = xp.concatenate([self.inverse @ (self.cross.swapaxes(1, 2) @ self.slopes), -self.slopes], axis=1)
            dual = xp.concatenate([self.dual, xp.zeros_like(self.slopes)], axis=1)
            return _symmetric(pull / (error * targets * self.losses.size), dual)
        of_error, of_likelihood = (1 - likelihood) / (error * self.losses.size), likelihood / (2 * self.losses.size)
        pull = of_error * (self.inverse @ (self.slopes / self.precision)) + of_likelihood / variance * self.dual
        push = of_error * (self.slopes * self.residuals).mean(axis=2, keepdims=True) / self.precision
        by_entry = self.inverse @ (push * self.inverse)
        by_entry += of_likelihood * self.inverse
        by_entry -= _symmetric(pull / targets, self.dual)
        return by_entry


def _losses(blocks: Blocks, residuals: Array, weight: Array, steepness: float) -> tuple[Array, Array, Array]:
    """Each row's loss, its slope by each residual times half the number of targets, and its slope by log steepness."""
    if blocks.classes is None:
        slopes = weight[:, :, None] * residuals
        return (slopes * residuals).mean(axis=2), slopes, 0 * weight
    y = blocks.y[:, -residuals.shape[1] :]
    loss = blocks.classes.log_loss(y, y - residuals, steepness)
    slopes = -y.shape[2] / 2 * weight[:, :, None] * loss.by_prediction
    return weight * loss.value, slopes.astype(residuals.dtype), weight * loss.by_steepness


def _inverse_factors(matrices: Array) -> Array:
    """`inverse_cholesky`, for which LAPACK is twice as quick at this size."""
    if on_device(matrices):
        return inverse_cholesky(matrices)
    factorise, invert = get_lapack_funcs(("potrf", "trtri"), (matrices,))
    factors, half = np.zeros_like(matrices), matrices.shape[-1] // 2
    for factor, matrix in zip(factors, matrices, strict=True):
        lower, failed = factorise(matrix.T, lower=True)  # the transpose is in Fortran's order
        if failed:
            raise np.linalg.LinAlgError("A block's kernel matrix is not positive definite")
        # By halves, since a product is several times as quick as trtri.
        for part in filter(lambda part: lower[part, part].size, (slice(half), slice(half, None))):
            factor[part, part] = invert(lower[part, part].T)[0].T
        factor[half:, :half] = -factor[half:, half:] @ (lower[half:, :half] @ factor[:half, :half])
    return factors


def _symmetric(a: Array, b: Array) -> Array:
    """(a bᵀ + b aᵀ) / 2"""
    xp = namespace(a)
    return xp.concatenate([a, b], axis=2) / 2 @ xp.concatenate([b, a], axis=2).swapaxes(1, 2)
