"""The variance of a Gaussian process, from a factor of its whole matrix."""

from contextlib import nullcontext

import numpy as np
import scipy.linalg

from gpucg.operators.leaves import split_into_leaves
from gpucg.operators.linalg import add_to_diagonal
from gpucg.operators.protocols import Kernel
from gpucg.uncertainty.pieces import in_pieces, pieces
from gpucg_kernels.arrays import Array, namespace, squared_norms, to_host
from gpucg_kernels.threads import threaded_blas

LEAST_NOISE = 1e-12
"""As a fraction of k(x, x). Below it, float64 cannot factor the matrix."""
BAND_ROWS = 2048
"""Of the triangular factor. With more than one band, it is also worth BLAS's threads."""
QUERY_ENTRIES = 2**10
"""Queries go in pieces as if each had this many entries, so that the factor is not read for every few."""


def resolvable(kernel: Kernel, points: Array, noise: Array, least: float) -> Array:
    return noise.clip(least * (float(kernel.diagonal(points).mean()) or 1.0))


class ExactVariance:
    def __init__(self, kernel: Kernel, points: Array, noise: Array) -> None:
        self.kernel, self.points, self.noise = kernel, points, resolvable(kernel, points, noise, LEAST_NOISE)
        gram = to_host(add_to_diagonal(self._towards(points), self.noise))
        # LAPACK's substitution stays accurate at the least noise, which `inverse_cholesky` does not.
        with threaded_blas() if len(gram) > BAND_ROWS else nullcontext():
            factor = scipy.linalg.cholesky(gram.T, overwrite_a=True, check_finite=False)
            inverse, _ = scipy.linalg.lapack.dtrtri(factor, overwrite_c=True)
        self.inverse_factor = namespace(points).asarray(inverse.T)

    def at(self, x: Array) -> Array:
        def unexplained(part: slice) -> Array:
            left, towards = self.kernel.diagonal(x[part]), self._towards(x[part])
            for start in range(0, len(self.noise), BAND_ROWS):
                stop = start + BAND_ROWS
                left = left - squared_norms(towards[:, :stop] @ self.inverse_factor[start:stop, :stop].T)
            return left

        return in_pieces(unexplained, x, QUERY_ENTRIES).clip(0)

    def left_out(self, rows: Array) -> Array:
        return (1 / squared_norms(self.inverse_factor[:, rows].T) - self.noise[rows]).clip(0)

    def left_out_residuals(self, y: Array) -> Array:
        """Of the process's own mean."""
        return (self.inverse_factor @ y) @ self.inverse_factor / squared_norms(self.inverse_factor.T)

    def gap_residuals(self, y: Array, regions: int) -> Array:
        """Each row's residual were its whole region left out, in standard deviations, on the host."""
        factor, y, residuals = to_host(self.inverse_factor), to_host(y), np.zeros(len(y))
        dual = (factor @ y) @ factor
        for leaf in to_host(split_into_leaves(self.points, -(-len(y) // regions))):
            rows = leaf[leaf < len(y)]
            # The covariance is the inverse of these columns' Gram matrix, which is too ill-conditioned to form.
            root = np.linalg.inv(np.linalg.qr(factor[:, rows], mode="r"))
            residuals[rows] = root @ (dual[rows] @ root) / np.sqrt(squared_norms(root))
        return residuals

    def _towards(self, x: Array) -> Array:
        block = namespace(x).empty((x.shape[0], len(self.noise)))
        for part in pieces(x, len(self.noise)):
            block[part] = self.kernel.exact_block(x[part], self.points)
        return block
