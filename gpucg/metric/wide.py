"""A geometry for any number of features: all of them, a few of them, or a few directions among them.

The last two are proposed from some of the rows, and are taken only if they predict the others better.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from gpucg.metric.contest import CONTEST_ROWS, beats, independent, left_out_squares, moved, residuals
from gpucg.metric.descent import Flexibility
from gpucg.metric.directions import Directions, find_directions
from gpucg.metric.exact import Exact, learn_if_exact
from gpucg.metric.overlap import Overlap
from gpucg.metric.sample import LearningSample
from gpucg.metric.screening import Wave, fast_waves, screen
from gpucg.metric.search import Found, Search, learn
from gpucg.operators.geometry import UNUSED, Geometry
from gpucg.operators.sums import weighted_sum
from gpucg_kernels.arrays import Array, namespace
from gpucg_kernels.formulas import Profile

FEW_FEATURES, MANY_FEATURES, FEWEST_ROWS = 10, 100, 40
SHARING_FEATURES = 256
"""Past this a shared scale is the usual choice, which a scale for each feature must beat."""
ROWS_PER_SCALE = 10
"""Among many features, a descent needs this many rows for each to beat a shared scale."""
SCREENED_ROWS, WAVE_ROWS, WAVE_VALUES = 8192, 4096, 2**19
UNSEEN_SHARE = 0.2
GLANCED_ROWS, GLANCED_PER_FEATURE, REFINED_ROWS = 1536, 40, 2**15
OUTLYING_SHARE = 0.02
CLEARLY_BETTER = 0.8
"""Of the squared error. More rows than a comparison uses would favour the kernel on all features."""
TRIAL_EFFORT = 0.4
LEAST_EFFORT = 0.1
"""Below this there is time for one search only."""
TARGET_SHARE, RESIDUAL_SHARE = 0.02, 0.15
"""Of those two variances, that a wave must explain to be worth a second search."""
UNRESOLVED = 3
"""A length scale this many times a wave's length cannot follow it."""


@dataclass(frozen=True)
class Task:
    """The arguments of `search.learn` that do not depend on the rows."""

    families: list[Profile]
    units: list[Array]
    most: Flexibility
    may_interpolate: bool = False
    overlap: Overlap | None = None


Learner = Callable[[Task, LearningSample, Search], Found]


class Proposal(NamedTuple):
    trial: Learner
    """It has seen only some of the rows, so that the others can judge it."""
    final: Callable[[], Learner]


def learn_any(task: Task, sample: LearningSample, search: Search) -> Found:
    """As `search.learn`. Held-out rows choose between all the features, a few of them, and a few directions."""
    if task.most == Flexibility.SHARED or search.effort < LEAST_EFFORT:
        return learn(task.families, sample, task.units, task.most, search)
    rows, features = independent(sample), sample.x.shape[1]
    if features <= FEW_FEATURES or len(rows) < FEWEST_ROWS:
        return _on_all(task, sample, search)
    if features <= MANY_FEATURES and len(rows) >= features**2 and not task.overlap:
        return _on_ample_rows(task, sample, search)
    rows, held = moved(rows, np), min(int(UNSEEN_SHARE * len(rows)), CONTEST_ROWS // 2)
    proposals = _proposals(task, rows, held, search)
    may_share = features > SHARING_FEATURES and task.most == Flexibility.FULL
    if not (proposals or may_share):
        return _on_all(task, sample, search)
    seen, quick = moved(rows[held:], namespace(sample.x)), search._replace(effort=TRIAL_EFFORT * search.effort)

    @cache
    def squares(learner: Learner) -> Array:
        return left_out_squares(learner(replace(task, may_interpolate=False), seen, quick), rows)[:held]

    def usual() -> Learner:
        shares = may_share and not beats(squares(_on_all), squares(_shared))
        return _shared if shares else _on_all

    if proposals:
        best = min(proposals, key=lambda proposal: squares(proposal.trial).mean())
        scarce = features > SHARING_FEATURES and len(seen) < ROWS_PER_SCALE * features
        if squares(best.trial).mean() < squares(_shared if scarce else usual()).mean():
            return best.final()(task, sample, search)
    return usual()(task, sample, search)


def _on_ample_rows(task: Task, sample: LearningSample, search: Search) -> Found:
    """The descent itself then finds the features that matter, though not directions. Most tables come this way.

    So no trials are spent, and directions are followed only if a first glance along them beats the descent.
    """
    usual, rows = _on_all(task, sample, search), independent(sample)
    if task.most != Flexibility.FULL or isinstance(usual, Exact):
        return usual
    some = moved(rows[: max(GLANCED_ROWS, GLANCED_PER_FEATURE * sample.x.shape[1])], np)
    held = int(UNSEEN_SHARE * len(some))

    def promising(error: float) -> bool:
        squares = left_out_squares(usual, some[: GLANCED_ROWS // 2])
        capped = np.minimum(squares, np.quantile(squares, 1 - OUTLYING_SHARE))  # or a few wild rows would decide
        return bool(error < capped.mean())

    if not (directions := find_directions(some[held:], some[:held], search.seed, search.effort, promising)):
        return usual
    along = _along(directions.refined(moved(rows[:REFINED_ROWS], np), search.effort), task, sample, search)
    return along if beats(left_out_squares(along, rows), CLEARLY_BETTER * left_out_squares(usual, rows)) else usual


def _proposals(task: Task, rows: LearningSample, held: int, search: Search) -> list[Proposal]:
    """The trials do not look at the first `held` rows."""
    seen, proposals = rows[held:], []
    if overlap := task.overlap:
        proposals.append(Proposal(partial(_by_overlap, overlap), lambda: partial(_by_overlap, overlap)))
    if (columns := screen(seen[:SCREENED_ROWS])) is not None:
        proposals.append(
            Proposal(partial(_on_columns, columns), lambda: partial(_on_columns, _screened_again(columns, rows)))
        )
    may_mix = task.most == Flexibility.FULL
    if may_mix and (directions := find_directions(seen, rows[:held], search.seed, search.effort)):
        refined = partial(directions.refined, rows[:REFINED_ROWS], search.effort)
        proposals.append(Proposal(partial(_along, directions), lambda: partial(_along, refined())))
    return proposals


def _screened_again(columns: Array, rows: LearningSample) -> Array:
    """The rows that were held out may show a weak feature too."""
    again = screen(rows) if len(rows) <= SCREENED_ROWS else None
    return columns if again is None else np.union1d(columns, again)


def _on_all(task: Task, sample: LearningSample, search: Search) -> Found:
    usual = partial(_with_waves, task, sample, search)
    if not task.may_interpolate:
        return usual()
    may_sum = len(task.families) > 1 and task.most == Flexibility.FULL
    return learn_if_exact(task.families, may_sum, sample, search.effort, usual)


def _by_overlap(overlap: Overlap, task: Task, sample: LearningSample, search: Search) -> Found:
    return overlap.found(independent(sample))


def _shared(task: Task, sample: LearningSample, search: Search) -> Found:
    return learn(task.families, sample, task.units, Flexibility.SHARED, search)


def _with_waves(task: Task, sample: LearningSample, search: Search) -> Found:
    """A descent that starts smooth takes a fast wave for noise. Where it did, one starts from the wave's length."""
    found = learn(task.families, sample, task.units, task.most, search)
    rows, features = independent(sample), sample.x.shape[1]
    if features == 1 or features * min(len(rows), WAVE_ROWS) > WAVE_VALUES:
        return found
    if not (waves := _missed_waves(found, moved(rows[:WAVE_ROWS], np))):
        return found
    unit = np.full(features, features**0.5)
    for wave in waves:
        unit[wave.feature] = wave.length
    again = learn(task.families, sample, [unit], task.most, search)
    return again if beats(left_out_squares(again, rows), left_out_squares(found, rows)) else found


def _missed_waves(found: Found, rows: LearningSample) -> list[Wave]:
    """Steps and codes pass for waves in the targets of many tables. So they must show in the residuals too."""
    lengthscale = weighted_sum(found.parts).lengthscale
    waves = [wave for wave in fast_waves(rows, TARGET_SHARE) if lengthscale[wave.feature] > UNRESOLVED * wave.length]
    fitted, others = rows[: len(rows) // 8], rows[len(rows) // 8 :]
    if not waves or not np.isfinite(left := residuals(found, fitted, others)).all():
        return []
    columns = [wave.feature for wave in waves]
    return [waves[wave.feature] for wave in fast_waves(replace(others, x=others.x[:, columns], y=left), RESIDUAL_SHARE)]


def _on_columns(columns: Array, task: Task, sample: LearningSample, search: Search) -> Found:
    narrow = replace(sample, x=sample.x[:, namespace(sample.x).asarray(columns)])
    found = _on_all(replace(task, units=[unit[columns] for unit in task.units]), narrow, search)
    return _mapped(found, lambda geometry: geometry.among(columns, sample.x.shape[1]))


def _along(directions: Directions, task: Task, sample: LearningSample, search: Search) -> Found:
    matrix = directions.matrix
    narrow = replace(sample, x=sample.x @ namespace(sample.x).asarray(matrix))
    found = learn(task.families, narrow, [np.ones(matrix.shape[1])], Flexibility.PER_FEATURE, search)

    def unprojected(geometry: Geometry) -> Geometry:
        mixing = matrix / geometry.feature_lengthscales
        lengths = np.maximum(np.linalg.norm(mixing, axis=1), 1 / UNUSED)
        return Geometry(np.zeros_like(lengths), np.ones_like(lengths), 1 / lengths, mixing=mixing / lengths[:, None])

    return _mapped(found, unprojected)


def _mapped(found: Found, change: Callable[[Geometry], Geometry]) -> Found:
    return found._replace(parts=tuple(part._replace(geometry=change(part.geometry)) for part in found.parts))
