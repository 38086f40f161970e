"""The variance of a Gaussian process with covariance k, given noisy rows: k(x, x) − kᵀ(K + noise)⁻¹k.

It comes in three grades of cost and accuracy, each made when it is first asked for.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from gpucg.operators.protocols import Kernel
from gpucg.uncertainty.exact import ExactVariance
from gpucg.uncertainty.local import LocalVariance, Split
from gpucg_kernels.arrays import Array, namespace, to_host


class Effort(NamedTuple):
    exact_rows: int
    most_exact_rows: int
    """Where neighbours prove too few."""
    landmarks: int
    neighbours: int
    probed_rows: int
    """For the amplitude."""


FEW_ROWS = Effort(2048, 8192, 512, 128, 512)
MANY_ROWS = Effort(0, 0, 256, 80, 512)
MANY_CELLS = Effort(512, 512, 128, 64, 128)
QUICK_NEIGHBOURS = 48
STANDARD_ERRORS, LEAST_SHARE = 2, 0.02
TRIAL_ROWS, SETTLED = 128, 1.12
"""Neighbours are enough if, at 95% of some rows, the quick variance is within this factor of the one with more."""


class Variance(Protocol):
    def at(self, x: Array) -> Array: ...

    def left_out(self, rows: Array) -> Array:
        """At each of these of its own rows, given all the others."""


class Moves(NamedTuple):
    """Leaving a row out moves its prediction by its coefficient times the true variance, as held-out rows show."""

    rows: Array
    """Beside the points."""
    coefficients: Array
    moves: Array
    """Both are (rows, targets), on the host."""


@dataclass(frozen=True)
class Variances:
    kernel: Kernel
    points: Array
    noise: Array
    """Each row's variance, beside the points."""
    effort: Effort
    moves: Moves | None = None
    whole: "Variances | None" = None
    """If these are only a fold's rows, the variances given all rows."""

    def graded(self, quick: bool) -> Variance:
        return self.quick if quick else self.best

    @cached_property
    def quick(self) -> Variance:
        return self._with(QUICK_NEIGHBOURS)

    @cached_property
    def careful(self) -> Variance:
        return self._with(self.effort.neighbours)

    @cached_property
    def best(self) -> Variance:
        rows, effort = len(self.noise), self.effort
        if not effort.exact_rows < rows <= effort.most_exact_rows:
            return self.careful
        trial = namespace(self.noise).arange(0, rows, -(-rows // TRIAL_ROWS))
        fewer, more = (
            to_host(LocalVariance(self._split, n).left_out(trial)) for n in (QUICK_NEIGHBOURS, effort.neighbours)
        )
        return self.careful if np.mean(fewer <= SETTLED * more) >= 0.95 else self._exact

    def _with(self, neighbours: int) -> Variance:
        if len(self.noise) <= max(self.effort.exact_rows, self.effort.neighbours):
            return self._exact
        return LocalVariance(self._split, neighbours, (self.whole or self)._share(neighbours))

    def _share(self, neighbours: int) -> float:
        """The true variance over the one with that many neighbours, as far as held-out rows prove it to be less."""
        if self.moves is None:
            return 1.0
        rows, coefficients, moves = self.moves
        expected = coefficients * to_host(LocalVariance(self._split, neighbours).left_out(rows))[:, None]
        sizes, signed = np.abs(expected).sum(axis=1), (moves * np.sign(expected)).sum(axis=1)
        if not sizes.any():
            return 1.0
        share = signed.sum() / sizes.sum()
        error = np.linalg.norm(signed - share * sizes) / sizes.sum()
        return float(np.clip(share + STANDARD_ERRORS * error, LEAST_SHARE, 1))

    @cached_property
    def _exact(self) -> ExactVariance:
        return ExactVariance(self.kernel, self.points, self.noise)

    @cached_property
    def _split(self) -> Split:
        return Split(self.kernel, self.points, self.noise, self.effort.landmarks)
