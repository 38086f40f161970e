"""What a request means for rows that are not centred: mostly zeros, or the input of Tanimoto's or a user's kernel."""

from dataclasses import replace

import numpy as np
import scipy.sparse

from gpucg.data.rows import Data, Sample, take
from gpucg.metric.columns import NARROW, Columns, holds_counts, looks_sparse
from gpucg.metric.contest import independent
from gpucg.metric.request import KernelRequest, LearnedKernel
from gpucg.metric.sample import LearningSample
from gpucg.metric.sparse import POWERS, best_family, learn_sparse
from gpucg.operators.inputs import checked_lengthscale
from gpucg.operators.uncentred import DENSE_VALUES, Scaling, UncentredKernel, sparsified
from gpucg_kernels.arrays import Array, is_sparse, squared_norms, to_host
from gpucg_kernels.formulas import LINEAR, gaussian, matern32, measure, tanimoto
from gpucg_kernels.sparse import cast, width

PROBED_ROWS = 512
UNITLESS = ("overlap", "block")
"""The measures of kernels that are defined on the features as they are."""


def plain_scaling(request: KernelRequest, data: Data, seed: int) -> Scaling | None:
    """The map that leaves X as it is, or None if X is to be centred. The values decide, not how they are stored."""
    features, kind, given_sparse = data.X.shape[1], measure(request.families[0]), is_sparse(data.X)
    sparse_kernel = given_sparse or kind == "overlap" or (kind == "euclidean" and request.learns_scales)
    if kind == "block":
        return Scaling(features, width(data.X) if given_sparse else None)
    if sparse_kernel and features > NARROW and looks_sparse(x := sparse_sample(data, data.draw(seed, PROBED_ROWS)).x):
        return Scaling(features, width(x) if given_sparse or not request.dense_points else None)
    return Scaling(features) if kind in UNITLESS else None


def sparse_sample(data: Data, rows: Array) -> Sample:
    """On the host. A dense X is converted a few rows at a time."""
    step = max(1, DENSE_VALUES // width(data.X))
    pieces = [sparsified(to_host(take(data.X, rows[start : start + step]))) for start in range(0, len(rows), step)]
    x = cast(scipy.sparse.csr_array(scipy.sparse.vstack(pieces)), float)
    x.eliminate_zeros()
    weight = np.ones(len(rows)) if data.weight is None else data.weight[rows]
    return Sample(x, to_host(take(data.y, rows)).astype(float), weight)


def learn_uncentred(
    request: KernelRequest, plain: Scaling, drawn: Sample, learning: LearningSample, effort: float
) -> LearnedKernel:
    """`drawn` holds random rows, and `learning` those of them whose targets may be looked at."""
    families, sample, kind = request.families, independent(learning), measure(request.families[0])
    per_feature = request.learns_scales and request.lengthscale == "per_feature"
    if request.learns_scales and (kind == "euclidean" or (kind == "overlap" and per_feature)):
        if request.family == "auto":
            families = [tanimoto, gaussian] if holds_counts(sample.x) else [gaussian, matern32]
        powers = {"shared": POWERS[:1], "per_feature": POWERS[1:], "auto": POWERS}[request.lengthscale]
        unit_rows = request.lengthscale == "auto" and request.standardize
        return LearnedKernel(*learn_sparse(families, plain, sample, powers, unit_rows, effort), effort)
    scaling = _fixed_scaling(request, plain, drawn)
    if scaling.nonzeros is None:
        return LearnedKernel(UncentredKernel(families[0], scaling))
    return LearnedKernel(*best_family(families, scaling, sample, effort), effort)


def _fixed_scaling(request: KernelRequest, plain: Scaling, drawn: Sample) -> Scaling:
    """Length scales that are given mean what they do for a dense X: they are in standard deviations, if asked."""
    profile = request.families[0]
    if request.learns_scales:
        polynomial = measure(profile) == "inner" and profile != LINEAR
        return replace(plain, shared=float(np.sqrt(squared_norms(drawn.x).mean())) or 1.0) if polynomial else plain
    given = checked_lengthscale(request.lengthscale, plain.features)
    listed = np.flatnonzero(given != given[0])
    scale = np.ones(len(listed))
    if request.standardize and measure(profile) not in UNITLESS:
        columns = Columns.of(drawn.x)
        listed = np.union1d(listed, columns.used)
        scale = np.ones(len(listed))
        scale[np.searchsorted(listed, columns.used)] = columns.deviations(drawn.weight)
    return replace(plain, shared=float(given[0]), columns=listed, scale=scale, lengthscale=given[listed])
