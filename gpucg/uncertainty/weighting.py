"""Quantiles of weighted rows. A weight says how often such a row occurs."""

import numpy as np
from scipy.special import ndtri

from gpucg.data.weights import effective_count
from gpucg_kernels.arrays import Array

NEGLIGIBLE = 1e-6
"""A row with less than this fraction of the mean weight counts as absent."""


def counted(weights: Array) -> Array:
    """The positions of the rows that are not absent."""
    return np.flatnonzero(weights > NEGLIGIBLE * weights.mean())


def independent_share(residuals: Array) -> float:
    """The share of a row that each is worth, where residuals follow those before them, as a forecast's do."""
    signs = np.sign(residuals - np.median(residuals))
    if not signs.any():
        return 1.0
    covariances = np.fft.irfft(np.abs(np.fft.rfft(signs, 2 * len(signs))) ** 2)[: len(signs)]
    correlations = covariances[1:] / covariances[0]
    beyond_chance = np.logical_and.accumulate(correlations > 2 / len(signs) ** 0.5)
    return float(1 / (1 + 2 * correlations[beyond_chance].sum()))


def check_coverage(coverage: float, rows: int) -> None:
    if not 0 < coverage < 1:
        raise ValueError(f"coverage={coverage!r} must lie between 0 and 1")
    if not rows:
        raise ValueError("Intervals need held-out rows. Fit with stopping='auto', or set cv=.")
    if (rows + 1) * coverage > rows + 1e-9:
        raise ValueError(f"{rows} held-out rows support a coverage of at most {rows / (rows + 1):.4g}")


def conformal_quantile(scores: Array, weights: Array, coverage: float, independence: float = 1.0) -> float:
    """The score that a new row stays within with that probability. With equal weights, the ⌈(n + 1)·coverage⌉-th."""
    order = np.argsort(scores)
    shares = np.cumsum(weights[order]) / weights.sum()
    new_row = 1 / (independence * effective_count(weights))  # its expected share, were it one of them
    return float(scores[order[np.searchsorted(shares, min(coverage * (1 + new_row), 1) - 1e-9)]])


def normal_reach(coverage: float) -> float:
    """The same for the size of a standard normal variable."""
    return float(ndtri((1 + coverage) / 2))
