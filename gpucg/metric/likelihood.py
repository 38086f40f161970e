"""A Gaussian process's marginal likelihood, for kernels whose ridge only float64 can hold. Samples are on the host.

Leave-one-out gradients are lost in rounding at such a ridge, and this one's are not.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from gpucg.data.rows import Sample
from gpucg.metric.contest import Inverted
from gpucg.operators.geometry import Geometry
from gpucg.operators.linalg import add_to_diagonal
from gpucg.operators.sums import Part
from gpucg_kernels.arrays import Array
from gpucg_kernels.dense import squared_distances
from gpucg_kernels.formulas import Profile
from gpucg_kernels.slopes import Slope

LOG_SCALES, LOG_WEIGHTS, LOG_RIDGES = np.log([1e-2, 1e4]), np.log([1e-12, 1.0]), np.log([1e-13, 1.0])


@dataclass(frozen=True)
class Process:
    """A sum of radial kernels, and a ridge. The first kernel's weight is 1."""

    profiles: tuple[Profile, ...]
    lengthscales: Array
    """(parts, features)"""
    weights: Array
    ridge: float

    @classmethod
    def of(cls, profile: Profile, lengthscale: Array, ridge: float) -> "Process":
        return cls((profile,), lengthscale[None], np.ones(1), ridge)

    def plus(self, profile: Profile, lengthscale: Array, weight: float, ridge: float) -> "Process":
        lengthscales = np.vstack([self.lengthscales, lengthscale])
        return Process((*self.profiles, profile), lengthscales, np.append(self.weights, weight), ridge)

    @property
    def parts(self) -> tuple[Part, ...]:
        geometries = [Geometry(np.zeros_like(own), np.ones_like(own), own) for own in self.lengthscales]
        return tuple(map(Part, (self.weights / self.weights.sum()).tolist(), self.profiles, geometries))

    @property
    def logarithms(self) -> Array:
        return np.log(np.r_[self.lengthscales.ravel(), self.weights[1:], self.ridge])

    @property
    def bounds(self) -> list[Array]:
        return [LOG_SCALES] * self.lengthscales.size + [LOG_WEIGHTS] * (len(self.weights) - 1) + [LOG_RIDGES]

    def at(self, logarithms: Array) -> "Process":
        lengthscales, weights, ridge = np.split(np.exp(logarithms), [self.lengthscales.size, -1])
        return Process(self.profiles, lengthscales.reshape(len(self.profiles), -1), np.r_[1, weights], float(ridge[0]))


class Likelihood(NamedTuple):
    process: Process
    loss: float
    """The negative log likelihood for each value of y, at the best amplitude and up to a constant."""
    gradient: Array
    """With respect to the process's logarithms."""
    error: float
    """The mean squared leave-one-out residual."""
    noise: float
    """The variance that the ridge stands for."""


def likelihood(process: Process, sample: Sample) -> Likelihood:
    y, ridges = sample.y, process.ridge / sample.weight
    points = [sample.x / lengthscale for lengthscale in process.lengthscales]
    distances = [squared_distances(own, own) for own in points]
    grams = [profile(r2, np) for profile, r2 in zip(process.profiles, distances, strict=True)]
    total = sum((weight * gram for weight, gram in zip(process.weights[1:], grams[1:], strict=True)), grams[0])
    try:
        inverted = Inverted.of(add_to_diagonal(total, ridges), y)
    except np.linalg.LinAlgError:
        return Likelihood(process, np.inf, np.zeros_like(process.logarithms), np.inf, np.inf)
    inverse, dual, log_determinant = inverted
    amplitude = max(float((dual * y).mean()), 1e-300)
    by_entry = inverse - dual / (amplitude * y.shape[1]) @ dual.T
    by_scales = []
    for profile, weight, own, r2 in zip(process.profiles, process.weights, points, distances, strict=True):
        pulls = by_entry * Slope(profile)(r2, np)
        by_scales.append(-4 * weight * (own * (pulls.sum(axis=1, keepdims=True) * own - pulls @ own)).sum(axis=0))
    by_weights = process.weights[1:] * [np.vdot(by_entry, gram) for gram in grams[1:]]
    gradient = np.r_[np.ravel(by_scales), by_weights, by_entry.diagonal() @ ridges] / (2 * len(y))
    loss = (np.log(amplitude) + log_determinant / len(y)) / 2
    return Likelihood(process, loss, gradient, float(inverted.squares(sample.weight).mean()), amplitude * process.ridge)


def most_likely(start: Process, sample: Sample, steps: int) -> Likelihood:
    tried = []

    def objective(logarithms: Array) -> tuple[float, Array]:
        tried.append(likelihood(start.at(logarithms), sample))
        return min(tried[-1].loss, tried[0].loss + 1), tried[-1].gradient  # a line search cannot use infinity

    options = {"maxfun": steps, "ftol": 3e-6, "maxls": 5, "maxcor": 20}
    minimize(objective, start.logarithms, jac=True, method="L-BFGS-B", bounds=start.bounds, options=options)
    return min(tried, key=lambda each: each.loss)
