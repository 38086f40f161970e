"""Compare kernels that different searches have found, by one exact leave-one-out fit of each."""

from types import ModuleType
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve, cholesky, lapack

from gpucg.data.rows import Sample
from gpucg.metric.sample import LearningSample
from gpucg.metric.search import Found
from gpucg.operators.landmarks import large_block
from gpucg.operators.linalg import add_to_diagonal
from gpucg.operators.sums import weighted_sum
from gpucg_kernels.arrays import Array, move, namespace, to_host

CONTEST_ROWS = 1500
FEWEST_GROUPS = 40


def independent(sample: LearningSample) -> LearningSample:
    """One row of each group, since rows of one group would vouch for each other. A few groups keep all their rows."""
    if sample.group is None:
        return sample
    firsts = np.sort(np.unique(to_host(sample.group), return_index=True)[1])
    return sample[namespace(sample.y).asarray(firsts)] if len(firsts) >= FEWEST_GROUPS else sample


def moved(sample: LearningSample, xp: ModuleType) -> LearningSample:
    group, time = (None if values is None else move(values, xp) for values in (sample.group, sample.time))
    return LearningSample(move(sample.x, xp), move(sample.y, xp), move(sample.weight, xp), group, time)


class Inverted(NamedTuple):
    inverse: Array
    dual: Array
    """The inverse times y, by substitution. The product itself would lose every digit at a tiny ridge."""
    log_determinant: float

    @classmethod
    def of(cls, matrix: Array, y: Array) -> "Inverted":
        """Overwrites the matrix, which is on the host. Raises `LinAlgError` unless it is positive definite."""
        factor = cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
        dual = cho_solve((factor, True), y, check_finite=False)
        log_determinant = 2 * float(np.log(factor.diagonal()).sum())
        lower = lapack.dpotri(factor, lower=True, overwrite_c=True)[0]
        return cls(add_to_diagonal(lower + lower.T, -lower.diagonal()), dual, log_determinant)

    def squares(self, weight: Array) -> Array:
        """Each row's weighted squared residual, were it left out."""
        return weight * ((self.dual / self.inverse.diagonal()[:, None]) ** 2).mean(axis=1)


def left_out_squares(found: Found, sample: LearningSample) -> Array:
    """The weighted squared residual of each of the first rows, were it left out of a fit to the others."""
    rows, kernel = moved(sample[:CONTEST_ROWS], np), weighted_sum(found.parts)
    points = kernel.points(rows.x)
    gram = large_block(kernel, points, points)
    ridges = found.ridge * gram.diagonal().mean() / rows.weight
    try:
        return Inverted.of(add_to_diagonal(gram, ridges), rows.y).squares(rows.weight)
    except np.linalg.LinAlgError:
        return np.full(len(rows), np.inf)


def residuals(found: Found, fitted: Sample, others: Sample) -> Array:
    """Of `others`, from a fit to `fitted`. Both are on the host. They are infinite if rounding defeats that fit."""
    kernel = weighted_sum(found.parts)
    points = kernel.points(fitted.x)
    gram = large_block(kernel, points, points)
    add_to_diagonal(gram, found.ridge * gram.diagonal().mean() / fitted.weight)
    try:
        dual = cho_solve(cho_factor(gram.T, overwrite_a=True, check_finite=False), fitted.y)
    except np.linalg.LinAlgError:
        return np.full_like(others.y, np.inf)
    return others.y - large_block(kernel, kernel.points(others.x), points) @ dual


def beats(challenger: Array, holder: Array) -> bool:
    """Whether the first squares are the smaller on the same rows, by more than their standard error."""
    if not np.isfinite(challenger).all():
        return False
    gains = holder - challenger
    return bool(not np.isfinite(gains).all() or gains.mean() > gains.std() / len(gains) ** 0.5)
