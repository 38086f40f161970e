"""What `kernel`, `lengthscale` and `standardize` mean: from the user's request and the rows to a kernel."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpucg.data.folds import Fold
from gpucg.data.outliers import centre_and_scale, fences
from gpucg.data.rows import Data, Sample
from gpucg.metric.constants import varies
from gpucg.metric.contest import moved
from gpucg.metric.descent import Flexibility
from gpucg.metric.exact import Exact
from gpucg.metric.overlap import Overlap
from gpucg.metric.request import KernelRequest as KernelRequest
from gpucg.metric.request import LearnedKernel as LearnedKernel
from gpucg.metric.sample import LearningSample, learning_sample
from gpucg.metric.search import Found, Search
from gpucg.metric.uncentred import learn_uncentred, plain_scaling, sparse_sample
from gpucg.metric.wide import Task, learn_any
from gpucg.operators.geometry import UNUSED, Geometry
from gpucg.operators.inputs import checked_lengthscale
from gpucg.operators.lazy import USERS_OWN
from gpucg.operators.stored import StoredKernel
from gpucg.operators.sums import Part, weighted_sum
from gpucg.operators.uncentred import Scaling, densified
from gpucg.runtime.runtime import Runtime
from gpucg_kernels.arrays import Array, namespace
from gpucg_kernels.formulas import LINEAR, Profile, is_radial, tanimoto

SAMPLE_VALUES, SAMPLE_ROWS, FEWEST_SAMPLE_ROWS = 2**23, 2**17, 4096
TIME_SHARE = 0.25
"""Of `max_time`, for the search."""


class Samples(NamedTuple):
    scaling: Sample
    """Random rows, for means and deviations."""
    learning: LearningSample
    """Those of them whose targets may be looked at, with the targets standardised and the weights of mean 1."""


def learn_kernel(
    request: KernelRequest,
    data: Data,
    folds: tuple[Fold, ...],
    seed: int,
    effort: float | None,
    runtime: Runtime,
    known: LearnedKernel | None = None,
) -> tuple[LearnedKernel, Sample]:
    """The kernel, and random rows outside the first fold as it sees them.

    With no `effort`, the time left sets it. A kernel that is `known` is not learned again.
    """
    if request.family == "precomputed":
        return LearnedKernel(StoredKernel()), data.sample(np.arange(1), runtime.xp)
    request = replace(request, may_interpolate=request.may_interpolate and not (data.classes or request.forward))
    search = Search(data.rows, seed, runtime.map)
    plain = plain_scaling(request, data, seed)
    samples = draw_samples(request, data, folds, seed, runtime, plain)
    if effort is None and runtime.timed and request.learns_scales:
        seconds, timed = TIME_SHARE * runtime.seconds_left, samples.learning
        if plain:  # that search takes about as long as one on few features
            timed = replace(timed, x=np.zeros((len(timed), 1)))
        effort = runtime.decide("effort", float, lambda: search.affordable_effort(timed, seconds))
    search = search._replace(effort=1.0 if effort is None else effort)

    def learn_it() -> LearnedKernel:
        return learn_uncentred(request, plain, *samples, search.effort) if plain else _learn(request, samples, search)

    learned = known or runtime.decide("kernel", LearnedKernel, learn_it, {USERS_OWN: request.family})
    sample = moved(samples.learning, runtime.xp)
    return learned, replace(sample, x=learned.kernel.points(sample.x))


def draw_samples(
    request: KernelRequest,
    data: Data,
    folds: tuple[Fold, ...],
    seed: int,
    runtime: Runtime,
    plain: Scaling | None = None,
) -> Samples:
    """They are dense, unless they are for a `plain` scaling. Then they are CSR matrices on the host."""
    values = min(SAMPLE_VALUES, runtime.memory_limit // 160)
    rows = data.draw(
        seed, min(SAMPLE_ROWS, max(values // (plain.width if plain else data.X.shape[1]), FEWEST_SAMPLE_ROWS))
    )
    drawn = sparse_sample(data, rows) if plain else data.sample(rows, runtime.xp)
    drawn = drawn if plain else replace(drawn, x=densified(drawn.x))
    return Samples(drawn, learning_sample(drawn, rows, data.groups, folds, request.standardize, request.forward))


def _learn(request: KernelRequest, samples: Samples, search: Search) -> LearnedKernel:
    features, families = samples.learning.x.shape[1], request.families
    given = None if request.learns_scales else checked_lengthscale(request.lengthscale, features)
    # Without centring, a constant column is an inner product's intercept.
    keeps_constants = given is not None or not (request.standardize or is_radial(families[0]))
    columns = np.arange(features) if keeps_constants else np.flatnonzero(varies(samples.scaling.x))
    if not len(columns):
        nothing = Geometry(np.zeros(1), np.ones(1), np.array([UNUSED])).among(np.zeros(1, int), features)
        return LearnedKernel(weighted_sum([Part(1.0, families[0], nothing)]))
    chosen = namespace(samples.scaling.x).asarray(columns)
    samples = Samples(*(replace(sample, x=sample.x[:, chosen]) for sample in samples))  # type: ignore[arg-type]
    parts, found = _learn_parts(request, families, given, samples, search)
    kernel = weighted_sum([part._replace(geometry=part.geometry.among(columns, features)) for part in parts])
    return LearnedKernel(kernel, found.ridge if found else None, search.effort, isinstance(found, Exact))


def _learn_parts(
    request: KernelRequest, families: list[Profile], given: Array | None, samples: Samples, search: Search
) -> tuple[list[Part], Found | None]:
    """The parts, and the search's result if it learned their length scales."""
    sample, features = samples.learning, samples.learning.x.shape[1]
    centre, spread = centre_and_scale(samples.scaling.x, samples.scaling.weight)
    scale = spread if request.standardize else np.ones(features)
    if not is_radial(profile := families[0]):
        typical = np.full(features, 1.0 if profile == LINEAR else np.linalg.norm(spread / scale))
        geometry = Geometry(centre * request.standardize, scale, typical if given is None else given)
        return [Part(1.0, profile, geometry)], None
    # A radial kernel does not notice the centring, but float32 does.
    if given is not None:
        return [Part(1.0, profile, Geometry(centre, scale, given))], None

    xp = namespace(sample.x)
    standard = (xp.clip(sample.x, *fences(sample.x)) - xp.asarray(centre)) / xp.asarray(spread)
    units, most = _starting_points(request, scale, spread)
    chooses = request.family == "auto" and most == Flexibility.FULL
    task = Task(
        families, units, most, request.may_interpolate, Overlap.of(sample.x, centre, spread) if chooses else None
    )
    found = learn_any(task, replace(sample, x=standard), search)
    if found.parts[0].profile is tanimoto:
        return [Part(1.0, tanimoto, Geometry(np.zeros(features), np.ones(features), np.ones(features)))], found
    parts = [part._replace(geometry=part.geometry.unstandardised(centre, spread, scale)) for part in found.parts]
    return parts, found


def _starting_points(request: KernelRequest, scale: Array, spread: Array) -> tuple[list[Array], Flexibility]:
    """Length scales for standardised features that could be shared up to a factor, and how much may be learned."""
    if request.lengthscale == "shared":
        return [scale / spread], Flexibility.SHARED
    units = [np.ones(len(spread))]
    if np.ptp(np.log(spread)) > 1:  # standardising is not always right: pixels are best left in their common unit
        units.append(1 / spread)
    full = request.lengthscale == "auto" and request.standardize
    return units, Flexibility.FULL if full else Flexibility.PER_FEATURE
