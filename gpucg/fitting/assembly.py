"""Make a model from a finished solve. It only sets rows aside: the work on them waits until a user asks."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpucg.data.rows import Data, take
from gpucg.data.runs import Runs
from gpucg.data.weights import effective_count, priority_sample
from gpucg.fitting.attempt import Attempt
from gpucg.fitting.settings import Settings
from gpucg.model.evidence import Examples, Labels
from gpucg.model.expansion import Expansion
from gpucg.model.functions import Function
from gpucg.model.model import Model
from gpucg.model.packing import PackedRows
from gpucg.operators.stored import StoredKernel
from gpucg.operators.sums import SumKernel
from gpucg.runtime.communicator import Communicator
from gpucg.solvers.problem import Problem
from gpucg.solvers.solution import Solution
from gpucg.uncertainty.posterior import Observations
from gpucg.uncertainty.spread import PARTS
from gpucg.uncertainty.weighting import NEGLIGIBLE, counted
from gpucg_kernels.arrays import Array, is_sparse, to_host
from gpucg_kernels.sparse import cast, width

MOST_ROWS, FEWEST_ROWS = 2**14, 2**10
"""In each sample that a model keeps."""
EXAMPLE_VALUES, OBSERVED_VALUES, LABEL_VALUES = 2**18, 2**20, 2**20
"""The numbers in each kind of sample, unless that would leave too few rows."""
REFITTED_ROWS = 64
PACKED_BYTES, PACKED_SHARE = 2**20, 0.75
COMPARED_ROWS = 512
"""Held-out rows on which an approximate variance is checked."""
SPREAD_ROWS = 64
MOST_OFFSET = 2
"""From the origin, in ranges of the points or in length scales."""


class Held(NamedTuple):
    rows: Array
    folds: Array
    weights: Array
    residuals: Array


def assemble(problem: Problem, best: Attempt, offset: Array, settings: Settings) -> Model:
    problem = replace(problem, data=best.data, runs=best.runs)
    function = make_expansion(problem, best.solution, offset, settings, in_cell=False)
    return make_model(function, best.data, best.runs, best.solution.residuals, offset, settings)


def make_expansion(
    problem: Problem, solution: Solution, offset: Array, settings: Settings, in_cell: bool = True
) -> Expansion:
    kernel, dtype = problem.kernel, solution.route.dtype
    function = Expansion(kernel, _rounded(solution.support, dtype), solution.coefficients, dtype, solution.stages)  # type: ignore[arg-type]
    if isinstance(kernel, StoredKernel):
        return function
    on_rows = _is_on_rows(problem, solution.support)
    observations = None
    if not problem.data.classes:
        observations = replace(_observations(problem, solution, offset, on_rows), in_cell=in_cell)
        if on_rows and not in_cell and _holds_out_at_random(problem.data, settings):
            observations = _with_held_rows(observations, problem.runs, solution.residuals)
    rows = _packed(problem.data.X, function.points) if on_rows else None
    return replace(function, observations=observations, rows=rows)


def make_model(
    function: Function, data: Data, runs: Runs, residuals: Array, offset: Array, settings: Settings
) -> Model:
    """`residuals` are those of `runs`' held-out rows of non-zero weight, fold after fold."""
    targets = len(offset)
    if data.classes:
        held = _held(runs, residuals, _affordable_rows(LABEL_VALUES, targets))
        labels = Labels(to_host(take(data.y, held.rows)), held.weights, _class_shares(data, offset, settings))
        return Model(function, offset, held.residuals, labels=labels)
    stored = isinstance(function.kernel, StoredKernel)
    features = 0 if stored else width(data.X)
    room = _affordable_rows(EXAMPLE_VALUES, targets + features)
    if isinstance(function, Expansion) and is_sparse(function.points):  # their variances go a row at a time
        room = FEWEST_ROWS
    held = _held(runs, residuals, room)
    if not len(held.rows):
        return Model(function, offset, held.residuals)
    others, other_weights = _others(function, data, runs, settings, room - len(held.rows))
    rows = np.concatenate([held.rows, others])
    examples = Examples(
        predictions=to_host(take(data.y, held.rows)) - offset - held.residuals,
        folds=held.folds,
        unseen_fold=_unseen_fold(runs, settings),
        others=others,
        weights=np.concatenate([held.weights, other_weights]),
        parts=_parts(rows, data, settings),
        tuned=_tuned_per_row(function, features, runs, settings),
        forward=settings.kernel.forward or _are_forecasts(runs),
        refitted=not stored and _is_worth_refitting(data, held, settings),
        X=None if stored else to_host(take(data.X, rows)),
    )
    return Model(function, offset, held.residuals, examples)


def _rounded(points: Array, dtype: str) -> Array:
    """Products centre the points before they round them, so points that lie far from the origin keep their digits."""
    if not is_sparse(points) and points.size:
        some = points[_spread_rows(points)]
        if (np.abs(some).max(axis=0) > MOST_OFFSET * np.maximum(np.ptp(some, axis=0), 1)).any():
            return points
    return cast(points, dtype)


def _packed(X: Array, points: Array) -> PackedRows | None:
    """The rows, if they would make the model's file much smaller than their points do."""
    if is_sparse(points) or is_sparse(X) or points.nbytes < PACKED_BYTES:
        return None
    some, dtype = _spread_rows(points), points.dtype.name
    worth_it = PackedRows.of(to_host(X[some]), dtype).nbytes < PACKED_SHARE * points[some].nbytes
    return PackedRows.of(to_host(X), dtype) if worth_it else None


def _spread_rows(points: Array) -> slice:
    return slice(None, None, -(-points.shape[0] // SPREAD_ROWS))


def _affordable_rows(values: int, values_per_row: int) -> int:
    return int(np.clip(values // values_per_row, FEWEST_ROWS, MOST_ROWS))


def _observations(problem: Problem, solution: Solution, offset: Array, on_rows: bool) -> Observations:
    data, runs, support, count = problem.data, problem.runs, solution.support, len(problem.data.y)
    rows, weights, points = np.arange(count), runs.weight, None
    if not on_rows:
        size = max(_affordable_rows(OBSERVED_VALUES, width(support) + len(offset)), support.shape[0])
        rows = np.sort(data.draw(problem.spectrum.seed, size))
        weights = np.ones(len(rows)) if weights is None else weights[rows]
        weights = weights * count / weights.sum()
        points = _rounded(to_host(problem.kernel.points(take(data.X, rows))), solution.route.dtype)
    excluded = np.array([np.isin(rows, fold.excluded) for fold in runs.folds], np.uint8).reshape(-1, len(rows))
    ridges = np.array([stop.ridge for stop in solution.stops])
    return Observations(to_host(take(data.y, rows)) - offset, ridges, excluded, weights, points)


def _with_held_rows(observations: Observations, runs: Runs, residuals: Array) -> Observations:
    held = _held(runs, residuals, COMPARED_ROWS)
    return replace(observations, held=held.rows, residuals=held.residuals) if len(held.rows) else observations


def _is_on_rows(problem: Problem, support: Array) -> bool:
    """Whether the support is the labelled rows. Centres may be as many, but are then in another order."""
    if support.shape[0] != len(problem.data.y):
        return False
    some = _spread_rows(support)
    gaps = to_host(problem.kernel.points(problem.data.X[some])) - support[some]
    return bool(abs(gaps).max() <= 1e-6 * abs(support[some]).max())


def _held(runs: Runs, residuals: Array, most: int) -> Held:
    """The held-out rows of every fold, or a sample of them."""
    runs_of, places = np.nonzero(runs.held_weights)
    weights = np.ones(len(places)) if runs.weight is None else runs.weight[runs.held[runs_of, places]]
    kept = np.flatnonzero(weights > NEGLIGIBLE)
    drawn, repeats = priority_sample(weights[kept], most)
    kept = kept[drawn]
    folds = (runs_of[kept] - 1).astype(np.uint8)
    return Held(runs.held[runs_of[kept], places[kept]], folds, weights[kept] * repeats, residuals[kept])


def _others(function: Function, data: Data, runs: Runs, settings: Settings, most: int) -> tuple[Array, Array]:
    """Rows in no fold, and their weights. Leaving one out must be as hard as a fold is, so it may have no relatives."""
    seen = function.observations if isinstance(function, Expansion) else None
    if seen is None or seen.points is not None or seen.interpolates or not settings.draws_folds or not most:
        return np.zeros(0, np.int32), np.zeros(0)
    weights = np.ones(len(data.y)) if runs.weight is None else runs.weight
    eligible = ~seen.excluded.any(axis=0)
    if data.groups is not None:
        _, groups, sizes = np.unique(data.groups, return_inverse=True, return_counts=True)
        eligible &= sizes[groups] == 1
    rows = counted(weights)
    rows = np.sort(np.random.default_rng(settings.seed).permutation(rows[eligible[rows]])[:most])
    return rows.astype(np.int32), weights[rows]


def _parts(rows: Array, data: Data, settings: Settings) -> Array:
    """A group is in one part. The user's own folds may mean that the rows are in order, so stretches stay together."""
    distinct, units = np.unique(rows if data.groups is None else data.groups[rows], return_inverse=True)
    if data.groups is not None or settings.draws_folds:
        units = np.random.default_rng(settings.seed).permutation(len(distinct))[units]
    return (units * PARTS // len(distinct)).astype(np.uint8)


def _tuned_per_row(function: Function, features: int, runs: Runs, settings: Settings) -> float:
    """A scale for each feature, and half as many again for each further part, which is held more tightly."""
    parts = len(function.kernel.parts) if isinstance(function.kernel, SumKernel) else 1
    rows = runs.labelled if runs.weight is None else effective_count(runs.weight)
    return (1 + settings.kernel.learns_scales * features * (1 + parts) / 2) / rows


def _unseen_fold(runs: Runs, settings: Settings) -> int:
    """The one that the geometry was learned without: the first, or the latest of a series."""
    return int(np.argmin([len(fold.excluded) for fold in runs.folds])) if settings.kernel.forward else 0


def _are_forecasts(runs: Runs) -> bool:
    """Whether every fold trains on the rows up to some point, and on no later one."""
    return all(len(fold.excluded) and fold.excluded[0] + len(fold.excluded) == runs.labelled for fold in runs.folds)


def _is_worth_refitting(data: Data, held: Held, settings: Settings) -> bool:
    """A refit repeats the fit only if that had neither folds nor groups of the user's, nor unlabelled rows."""
    ordinary = _holds_out_at_random(data, settings) and data.unlabelled is None
    return ordinary and settings.kernel.learns_scales and len(held.rows) > 2 and len(data.y) <= REFITTED_ROWS


def _holds_out_at_random(data: Data, settings: Settings) -> bool:
    return settings.draws_folds and data.groups is None


def _class_shares(data: Data, offset: Array, settings: Settings) -> Array:
    mean = offset if settings.kernel.standardize else data.mean_target(Communicator())
    shares = ((mean + 1) / 2).clip(0, 1)
    return shares if len(shares) > 1 else np.r_[1 - shares, shares]
