"""Learn the geometry, and the kernel family if asked, with no more flexibility than the data can support."""

import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpucg.data.rows import Sample
from gpucg.metric.descent import Descent, Flexibility, Map
from gpucg.metric.hyperparameters import STRETCHES, Hyperparameters
from gpucg.metric.leave_one_out import RIDGES, LeaveOneOut, ridge_curve
from gpucg.metric.neighbours import Neighbours
from gpucg.metric.ridge import least_learned_ridge
from gpucg.metric.sample import LearningSample
from gpucg.operators.sums import Part
from gpucg_kernels.arrays import Array, namespace, on_device, to_host
from gpucg_kernels.dense import block, squared_distances
from gpucg_kernels.formulas import Profile, matern32

FEWEST_ROWS = 16
LARGE_ROWS = 4000
AMPLE_ROWS_PER_PARAMETER = 40
"""With fewer, more flexibility must prove itself on rows that the descent did not use."""


class Search(NamedTuple):
    rows: int
    """In the whole fit."""
    seed: int
    map: Map
    effort: float = 1.0
    """The fraction of the usual steps to take."""

    def descent(self, sample: Sample) -> Descent:
        device = on_device(sample.x)
        if len(sample) < LARGE_ROWS:
            block_rows, steps, batches = 160, 50 + len(sample) // 20, 1
        else:
            block_rows, steps, batches = (256, 160, 1) if device else (256, 240, 2)
        return Descent(self.rows, block_rows, round(self.effort * steps), batches, self.seed, self.map)

    def affordable_effort(self, sample: Sample, allowed: float) -> float:
        """The effort at which the search takes about that many seconds."""
        descent, features = self.descent(sample), sample.x.shape[1]
        xp, seconds = namespace(sample.x), []
        rows = min(descent.block_rows, len(sample))
        x = xp.asarray(np.random.default_rng(0).standard_normal((1, rows, features)))
        block = replace(sample[xp.arange(rows)[None]], x=x)
        for _ in range(2):  # the first call is cold
            began = time.perf_counter()
            Hyperparameters.start(np.full(features, features**0.5), 1.0).evaluate(matern32, block)
            seconds.append(time.perf_counter() - began)
        whole_search = 2 * descent.steps * descent.batches * min(seconds)
        return float(np.clip(allowed / whole_search, 0, 1))


class Trial(NamedTuple):
    error: float
    profile: Profile
    hyperparameters: Hyperparameters


class Found(NamedTuple):
    parts: tuple[Part, ...]
    """Their geometries take standardised features, and their weights add up to 1."""
    ridge: float
    """As a fraction of k(x, x)."""
    error: float
    """The mean squared leave-one-out residual, for each row and target."""


def learn(
    families: list[Profile], sample: LearningSample, units: list[Array], most: Flexibility | None, search: Search
) -> Found:
    profile, found = _learn(families, sample, units, most, search)
    error = _best_factor(profile, sample, found, np.ones(1), search.descent(sample)).error
    return Found((Part(1.0, profile, found.normalised_geometry()),), found.ridge, error)


def _learn(
    families: list[Profile], sample: Sample, units: list[Array], most: Flexibility | None, search: Search
) -> tuple[Profile, Hyperparameters]:
    """`sample.x` is standardised. Each of `units` is a set of length scales that could be shared, up to a factor.

    With no flexibility at all, the one set of `units` is kept as it is and only the family is chosen.
    """
    profile, descent = matern32 if len(families) > 1 else families[0], search.descent(sample)
    scales = units if most is None else [unit * _typical_distance(sample, unit) for unit in units]
    rows, features = sample.x.shape
    if rows < 256 and len(np.unique(to_host(sample.x), axis=0)) < FEWEST_ROWS:
        return profile, Hyperparameters.start(scales[0], 0.01)
    if most is None:
        return _best_family(families, sample, Hyperparameters.start(scales[0], 1.0), np.ones(1), descent)[1:]

    starts = [_best_factor(profile, sample, Hyperparameters.start(scale, 1.0), None, descent) for scale in scales]
    best = min(starts, key=lambda trial: trial.error).hyperparameters
    # In their own units, small features begin too weak for the descent to revive, unless they are many and alike.
    latest = best if features >= 50 else starts[0].hyperparameters
    stages = _stages(rows, features, most)
    descent = replace(descent, steps=descent.steps * 2 // (1 + len(stages)) if stages else descent.steps // 4)
    kept = Flexibility.SHARED
    for flexibility, ample in stages.items():
        latest = latest.with_warp(sample.x) if flexibility == Flexibility.FULL else latest
        unseen = 0 if ample else min(rows // 4, 2000)
        latest = descent(profile, sample[unseen:], latest, flexibility)
        if ample or _is_better(profile, sample, unseen, latest, best, descent):
            best, kept = latest, flexibility
    if len(families) > 1:
        _, profile, best = _best_family(families, sample, best, np.geomspace(0.25, 4, 5), descent)
    if len(families) > 1 or not any(stages.values()):
        steps = max(descent.steps // 2, round(20 * search.effort))
        best = replace(descent, steps=steps, seed=search.seed + 1)(profile, sample, best, kept)
    return profile, best


def _stages(rows: int, features: int, most: Flexibility) -> dict[Flexibility, bool]:
    """The flexibilities to try in turn, and for each whether the rows are ample for it."""
    parameters = {}
    if features > 1 and rows >= max(40, (3 if features < 200 else 20) * features):
        parameters[Flexibility.PER_FEATURE] = features
    if features <= 100 and rows >= max(400, 2 * features**2):
        parameters[Flexibility.FULL] = features * (features + STRETCHES)
    stages = {
        flexibility: rows >= max(LARGE_ROWS, AMPLE_ROWS_PER_PARAMETER * count)
        for flexibility, count in parameters.items()
        if flexibility <= most
    }
    return {Flexibility.FULL: True} if stages.get(Flexibility.FULL) else stages


def _typical_distance(sample: Sample, unit: Array) -> float:
    """The root mean square distance from the centre, in `unit`s."""
    squares = to_host(sample.weight @ sample.x**2) / float(sample.weight.sum())
    return float(np.sqrt((squares / unit**2).sum())) or 1.0


def _best_family(
    families: list[Profile], sample: Sample, current: Hyperparameters, factors: Array, descent: Descent
) -> Trial:
    trials = [_best_factor(family, sample, current, factors, descent) for family in families]
    return min(trials, key=lambda trial: trial.error)


def _best_factor(
    profile: Profile, sample: Sample, current: Hyperparameters, factors: Array | None, descent: Descent
) -> Trial:
    """Try factors on all length scales. Starting the descent too long would make a fast target look like noise."""
    points, size = current.geometry()(sample.x), min(descent.block_rows, 128 if factors is None else 192)
    count = min(-(-len(sample) // (3 * size)), 6)
    blocks = replace(sample, x=points)[Neighbours(points).blocks((descent.seed,), count, size, current.spread)]
    if factors is None:
        gaps = np.sqrt(to_host(squared_distances(blocks.x, blocks.x)))
        spacing = min(float(np.median(np.where(gaps > 0, gaps, 1).min(axis=2))), 0.5)
        factors = np.geomspace(2, spacing, min(3 + int(-np.log(spacing)), 16))

    def error_and_ridge(factor: float) -> tuple[float, float]:
        curve = ridge_curve(block(profile, blocks.x / factor, blocks.x / factor), blocks)
        best = curve.best(least_learned_ridge(descent.rows, 0.9))
        return curve.error[best], min(RIDGES[best], 1)

    errors, ridges = np.transpose(descent.map(error_and_ridge, list(factors)))
    near_best = np.flatnonzero(errors <= errors.min() * 1.01)
    best = near_best[np.abs(np.log(factors[near_best])).argmin()]
    shared = current.values["shared"] - np.log(factors[best])
    return Trial(float(errors[best]), profile, current.with_values(shared=shared, ridge=np.log([ridges[best]])))


def _is_better(
    profile: Profile, sample: Sample, unseen: int, new: Hyperparameters, old: Hyperparameters, descent: Descent
) -> bool:
    """Whether `new` predicts the first `unseen` rows better than `old`, by more than chance."""
    count = 1 if len(sample) <= 512 else min(len(sample) // 256, 16)
    size = 512 if count == 1 else 256
    rows = Neighbours(new.geometry()(sample.x)).blocks((descent.seed,), count, size, new.spread)

    def squares(option: Hyperparameters) -> Array:
        blocks = replace(sample, x=option.geometry()(sample.x))[rows]
        return to_host(LeaveOneOut(profile, blocks, option.ridge).squares[rows < unseen])

    after, before = descent.map(squares, (new, old))
    gains = before - after
    return bool(len(gains) > 1 and gains.mean() > 0.5 * gains.std() / len(gains) ** 0.5)
