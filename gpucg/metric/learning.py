"""What `kernel`, `lengthscale` and `standardize` mean: from the user's request and the rows to a kernel."""

import time
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpucg.data.folds import Fold
from gpucg.data.outliers import centre_and_scale, fences
from gpucg.data.rows import Data, Sample
from gpucg.metric.descent import Flexibility
from gpucg.metric.hyperparameters import Hyperparameters
from gpucg.metric.search import Search, learn
from gpucg.operators.geometry import Geometry
from gpucg.operators.inputs import checked_lengthscale, find_profile
from gpucg.operators.kinds import AnyKernel
from gpucg.operators.lazy import USERS_OWN, LazyKernel, LinearKernel
from gpucg.operators.stored import StoredKernel
from gpucg.runtime.runtime import Runtime
from gpucg_kernels.arrays import Array, namespace
from gpucg_kernels.formulas import LINEAR, PROFILES, Profile, is_radial, matern32

SAMPLE_VALUES, SAMPLE_ROWS, FEWEST_SAMPLE_ROWS = 2**23, 2**17, 4096
FEWEST_GROUPS = 100
TIME_SHARE = 0.25
"""Of `max_time`, for the search."""


@dataclass(frozen=True)
class KernelRequest:
    family: str | Profile = "auto"
    lengthscale: Any = "auto"
    standardize: bool = True
    degree: int = 3
    coef0: float = 1.0

    @property
    def learns_scales(self) -> bool:
        return isinstance(self.lengthscale, str)


@dataclass(frozen=True)
class LearnedKernel:
    kernel: AnyKernel
    ridge: float | None = None
    """The one learned with the length scales, as a fraction of k(x, x)."""
    effort: float = 1.0


class Samples(NamedTuple):
    scaling: Sample
    """Random rows, for means and deviations."""
    learning: Sample
    """Those of them whose targets may be looked at, with the targets standardised and the weights of mean 1."""


def learn_kernel(
    request: KernelRequest, data: Data, folds: tuple[Fold, ...], seed: int, effort: float | None, runtime: Runtime
) -> tuple[LearnedKernel, Sample]:
    """The kernel, and random rows outside the first fold as it sees them. With no `effort`, the time left sets it."""
    if request.family == "precomputed":
        return LearnedKernel(StoredKernel()), data.sample(np.arange(1), runtime.xp)
    samples = _draw_samples(data, folds, request.standardize, seed, runtime)
    search = Search(data.rows, seed, runtime.map)
    if effort is None and runtime.timed and request.learns_scales:
        effort = runtime.decide("effort", float, lambda: _affordable_effort(samples.learning, search, runtime))
    search = search._replace(effort=1.0 if effort is None else effort)
    learned = runtime.decide(
        "kernel", LearnedKernel, lambda: _learn(request, samples, search), {USERS_OWN: request.family}
    )
    return learned, replace(samples.learning, x=learned.kernel.points(samples.learning.x))


def _draw_samples(data: Data, folds: tuple[Fold, ...], centred: bool, seed: int, runtime: Runtime) -> Samples:
    xp, values = runtime.xp, min(SAMPLE_VALUES, runtime.memory_limit // 160)
    rows = data.draw(seed, min(SAMPLE_ROWS, max(values // data.X.shape[1], FEWEST_SAMPLE_ROWS)))
    scaling = data.sample(rows, xp)
    own = scaling[xp.asarray(_learnable(rows, folds, data.groups))]
    centre, scale = map(xp.asarray, centre_and_scale(own.y, own.weight))
    y = (xp.clip(own.y, *fences(own.y)) - (centre if centred else 0)) / scale
    return Samples(scaling, Sample(own.x, y, own.weight / own.weight.mean()))


def _learnable(rows: Array, folds: tuple[Fold, ...], groups: Array | None) -> Array:
    """Positions in `rows` that may shape the geometry: not the first fold's, and one from each group."""
    kept = np.flatnonzero(~np.isin(rows, folds[0].excluded)) if folds else np.arange(len(rows))
    if groups is None:
        return kept
    # Rows of one group predict each other too well, which would make leave-one-out error favour overfitting.
    firsts = np.sort(np.unique(groups[rows[kept]], return_index=True)[1])
    return kept[firsts] if len(firsts) >= FEWEST_GROUPS else kept


def _affordable_effort(sample: Sample, search: Search, runtime: Runtime) -> float:
    descent, features = search.descent(sample), sample.x.shape[1]
    xp, seconds = runtime.xp, []
    rows = min(descent.block_rows, len(sample))
    x = xp.asarray(np.random.default_rng(0).standard_normal((1, rows, features)))
    block = replace(sample[xp.arange(rows)[None]], x=x)
    for _ in range(2):  # the first call is cold
        began = time.perf_counter()
        Hyperparameters.start(np.full(features, features**0.5), 1.0).evaluate(matern32, block)
        seconds.append(time.perf_counter() - began)
    whole_search = 2 * descent.steps * descent.batches * min(seconds)
    return float(np.clip(TIME_SHARE * runtime.seconds_left / whole_search, 0, 1))


def _learn(request: KernelRequest, samples: Samples, search: Search) -> LearnedKernel:
    sample, features = samples.learning, samples.learning.x.shape[1]
    if request.family == "auto":
        families = list(PROFILES.values())
    else:
        families = [find_profile(request.family, request.degree, request.coef0)]
    given = None if request.learns_scales else checked_lengthscale(request.lengthscale, features)
    centre, spread = centre_and_scale(samples.scaling.x, samples.scaling.weight)
    scale = spread if request.standardize else np.ones(features)
    if not is_radial(profile := families[0]):
        typical = np.full(features, 1.0 if profile == LINEAR else np.linalg.norm(spread / scale))
        geometry = Geometry(centre * request.standardize, scale, typical if given is None else given)
        return LearnedKernel((LinearKernel if profile == LINEAR else LazyKernel)(profile, geometry))
    # A radial kernel does not notice the centring, but float32 does.
    if given is not None and len(families) == 1:
        return LearnedKernel(LazyKernel(profile, Geometry(centre, scale, given)))

    xp = namespace(sample.x)
    standard = (xp.clip(sample.x, *fences(sample.x)) - xp.asarray(centre)) / xp.asarray(spread)
    units, most = _starting_points(request, given, scale, spread)
    profile, found = learn(families, replace(sample, x=standard), units, most, search)
    geometry = found.normalised_geometry()
    lengthscale = geometry.lengthscale * spread / scale if given is None else given
    kernel = LazyKernel(profile, replace(geometry, centre=centre, scale=scale, lengthscale=lengthscale))
    return LearnedKernel(kernel, found.ridge if given is None else None, search.effort)


def _starting_points(
    request: KernelRequest, given: Array | None, scale: Array, spread: Array
) -> tuple[list[Array], Flexibility | None]:
    """Length scales for standardised features that could be shared up to a factor, and how much may be learned."""
    if given is not None:
        return [given * scale / spread], None
    if request.lengthscale == "shared":
        return [scale / spread], Flexibility.SHARED
    units = [np.ones(len(spread))]
    if np.ptp(np.log(spread)) > 1:  # standardising is not always right: pixels are best left in their common unit
        units.append(1 / spread)
    full = request.lengthscale == "auto" and request.standardize
    return units, Flexibility.FULL if full else Flexibility.PER_FEATURE
