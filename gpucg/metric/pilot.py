"""A quick regression on a few coordinates, for the searches that need its residuals or its slopes. On the host."""

from dataclasses import dataclass

import numpy as np

from gpucg.data.rows import Sample
from gpucg.metric.leave_one_out import RIDGES
from gpucg_kernels.arrays import Array
from gpucg_kernels.dense import block
from gpucg_kernels.formulas import gaussian

CENTRES = 192
TUNING_ROWS, POOLED_ROWS = 10, 16
"""For each centre."""
LENGTHS = (0.35, 0.7, 1.4, 2.8)
"""Over the root of the number of coordinates."""
JITTER = 1e-10


@dataclass(frozen=True)
class Pilot:
    """Ridge regression on Gaussian bumps about some of the rows, with the ridge by generalised cross-validation."""

    length: float
    centres: Array
    coefficients: Array
    bumps: Array
    """At the rows that it was fitted to."""
    residuals: Array
    error: float
    """The estimate for new rows."""

    @classmethod
    def tuned(cls, sample: Sample, count: int = CENTRES) -> "Pilot":
        """`sample.x` is standardised."""
        root, rows = sample.x.shape[1] ** 0.5, TUNING_ROWS * count
        trials = [cls.fit(sample[:rows], length * root, count) for length in LENGTHS]
        best = min(trials, key=lambda pilot: pilot.error)
        return best if len(sample) <= rows else cls.fit(sample, best.length, count)

    @classmethod
    def fit(cls, sample: Sample, length: float, count: int) -> "Pilot":
        chosen = _spread(sample.x[: POOLED_ROWS * count], count)
        centres, y, weight = sample.x[chosen] / length, sample.y, sample.weight[:, None]
        bumps = block(gaussian, sample.x / length, centres)
        own_values, own_vectors = np.linalg.eigh(bumps[chosen])
        kept = own_values > JITTER * own_values[-1]
        whitening = own_vectors[:, kept] / own_values[kept] ** 0.5
        features = bumps @ whitening * weight**0.5
        values, vectors = np.linalg.eigh(features.T @ features)
        basis, values = whitening @ vectors, values.clip(0)[:, None]
        moments, ridges = basis.T @ (bumps.T @ (weight * y)), RIDGES[RIDGES > 1e4 * JITTER]
        explained = (moments**2).sum(axis=1) @ ((values + 2 * ridges) / (values + ridges) ** 2)
        unspent = 1 - (values / (values + ridges)).sum(axis=0) / (0.9 * len(y))  # a margin against interpolating
        errors = abs((weight * y**2).sum() - explained) / y.size / unspent.clip(JITTER) ** 2
        coefficients = basis @ (moments / (values + ridges[errors.argmin()]))
        return cls(length, centres, coefficients, bumps, y - bumps @ coefficients, float(errors.min()))

    def squares(self, sample: Sample) -> Array:
        """The weighted squared residuals of other rows."""
        predictions = block(gaussian, sample.x / self.length, self.centres) @ self.coefficients
        return sample.weight * ((sample.y - predictions) ** 2).mean(axis=1)

    def slopes(self, x: Array) -> Array:
        """(rows, targets, coordinates) at `x`, the rows that it was fitted to."""
        pulls = np.tensordot(self.bumps, self.coefficients[:, :, None] * self.centres[:, None], 1)
        return (pulls - (self.bumps @ self.coefficients)[:, :, None] * x[:, None] / self.length) / self.length


def _spread(x: Array, count: int) -> Array:
    """Rows that are each the farthest from those before. Random ones would leave the tails bare."""
    chosen, gaps, norms = [0], np.full(len(x), np.inf), (x**2).sum(axis=1)
    for _ in range(min(count, len(x)) - 1):
        gaps = np.minimum(gaps, norms + norms[chosen[-1]] - 2 * (x @ x[chosen[-1]]))
        chosen.append(int(gaps.argmax()))
    return np.array(chosen)


def leading_signals(values: Array, weight: Array, most: int) -> Array:
    """The weighted principal components of the targets or residuals, each with mean 0 and variance 1."""
    values = weight[:, None] * (values - weight @ values / weight.sum())
    left, sizes, _ = np.linalg.svd(values, full_matrices=False)
    return left[:, :most][:, sizes[:most] > 1e-6 * sizes[0]] * len(values) ** 0.5
