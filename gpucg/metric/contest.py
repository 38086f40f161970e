"""Compare kernels that different searches have found, by one exact leave-one-out fit of each."""

from types import ModuleType

import numpy as np
from scipy.linalg import lapack

from gpucg.metric.leave_one_out import left_out
from gpucg.metric.sample import LearningSample
from gpucg.metric.search import Found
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


def inverse_and_log_determinant(matrix: Array) -> tuple[Array, float]:
    """Of a positive definite matrix on the host, which is overwritten."""
    factor, failed = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
    if failed:
        raise np.linalg.LinAlgError("the matrix is not positive definite")
    log_determinant = 2 * float(np.log(factor.diagonal()).sum())
    lower = lapack.dpotri(factor, lower=True, overwrite_c=True)[0]
    return add_to_diagonal(lower + lower.T, -lower.diagonal()), log_determinant


def left_out_squares(found: Found, sample: LearningSample) -> Array:
    """The weighted squared residual of each of the first rows, were it left out of a fit to the others."""
    rows, kernel = moved(sample[:CONTEST_ROWS], np), weighted_sum(found.parts)
    points = kernel.points(rows.x)
    gram = kernel.block(points, points)
    ridges = found.ridge * gram.diagonal().mean() / rows.weight
    try:
        inverse, _ = inverse_and_log_determinant(add_to_diagonal(gram, ridges))
    except np.linalg.LinAlgError:
        return np.full(len(rows), np.inf)
    residuals, _ = left_out(inverse @ rows.y, inverse.diagonal()[:, None], ridges[:, None])
    return rows.weight * (residuals**2).mean(axis=1)


def beats(challenger: Array, holder: Array) -> bool:
    """Whether the first squares are the smaller on the same rows, by more than their standard error."""
    if not np.isfinite(challenger).all():
        return False
    gains = holder - challenger
    return bool(not np.isfinite(gains).all() or gains.mean() > gains.std() / len(gains) ** 0.5)
