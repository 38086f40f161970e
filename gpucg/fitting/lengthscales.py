"""Learn the geometry, and the kernel family if asked, with no more freedom than the data can support."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpucg.fitting.descent import STRETCHES, Descent, Freedom, Guess
from gpucg.fitting.neighbourhoods import (
    RIDGES,
    LeaveOneOut,
    Neighbours,
    Sample,
    best_ridge,
    least_learned_ridge,
    ridge_curve,
)
from gpucg.runtime.communicator import Communicator
from gpucg_kernels.arrays import Array, on_device, to_host
from gpucg_kernels.dense import squared_distances
from gpucg_kernels.formulas import Profile, matern32

FEWEST_ROWS = 16
AMPLE_ROWS_PER_PARAMETER = 40
"""With fewer, more freedom must prove itself on rows that the descent did not use."""


class Search(NamedTuple):
    rows: int
    """In the whole fit."""
    seed: int
    team: Communicator
    deadline: float


def learn(
    families: list[Profile], sample: Sample, units: list[Array], most: Freedom | None, search: Search
) -> tuple[Profile, Guess]:
    """`sample.x` is standardised. Each of `units` is a set of length scales that could be shared, up to a factor.

    With no freedom at all, the one set of `units` is kept as it is and only the family is chosen.
    """
    rows, seed, team, deadline = search
    profile = matern32 if len(families) > 1 else families[0]
    shares = [unit * _typical_distance(sample, unit) for unit in units] if most else units
    size, features = len(sample), sample.x.shape[1]
    if size < 256 and len(np.unique(to_host(sample.x), axis=0)) < FEWEST_ROWS:
        return profile, Guess.start(shares[0], 0.01)
    large = size >= 4000
    descent = Descent(
        rows=rows,
        size=256 if large else 160,
        steps=(160 if on_device(sample.x) else 240) if large else 50 + size // 20,
        parts=2 if large and not on_device(sample.x) else 1,
        seed=seed,
        team=team,
        deadline=deadline,
    )
    if not most:
        return _best_family(families, sample, Guess.start(shares[0], 1.0), np.ones(1), descent)
    starts = [_best_factor(profile, sample, Guess.start(share, 1.0), None, descent) for share in shares]
    guess, start = team.agree((min(starts, key=lambda pair: pair[0])[1], starts[0][1]))
    # In their own units, small features begin too weak for the descent to revive, unless they are many and alike.
    start = guess if features >= 50 else start
    allowed = [
        (freedom, parameters)
        for freedom, parameters, enough in (
            (Freedom.PER_FEATURE, features, features > 1 and size >= max(40, (3 if features < 200 else 20) * features)),
            (Freedom.FULL, features * (features + STRETCHES), features <= 100 and size >= max(400, 2 * features**2)),
        )
        if enough and freedom <= most
    ]
    ample = [pair for pair in allowed if large and size >= AMPLE_ROWS_PER_PARAMETER * pair[1]]
    allowed = allowed[max(len(ample) - 1, 0) :]
    descent = replace(descent, steps=descent.steps * 2 // (1 + len(allowed)) if allowed else descent.steps // 4)
    kept = Freedom.SHARED
    for freedom, parameters in allowed:
        start = start.with_warp(sample.x) if freedom == Freedom.FULL else start
        if (freedom, parameters) in ample:
            guess = start = descent(profile, sample, start, freedom)
            kept = freedom
            continue
        unseen = min(size // 4, 2000)
        start = descent(profile, sample[unseen:], start, freedom)
        if team.agree(_is_better(profile, sample, unseen, start, guess, seed)):
            guess, kept = start, freedom
    if len(families) > 1:
        profile, guess = _best_family(families, sample, guess, np.geomspace(0.25, 4, 5), descent)
    if len(families) > 1 or not ample:
        guess = replace(descent, steps=max(descent.steps // 2, 20), seed=seed + 1)(profile, sample, guess, kept)
    return profile, guess


def _typical_distance(sample: Sample, unit: Array) -> float:
    """The root mean square distance from the centre, in `unit`s."""
    squares = to_host(sample.weight @ sample.x**2) / float(sample.weight.sum())
    return float(np.sqrt((squares / unit**2).sum())) or 1.0


def _best_family(
    families: list[Profile], sample: Sample, guess: Guess, factors: Array, descent: Descent
) -> tuple[Profile, Guess]:
    trials = [_best_factor(family, sample, guess, factors, descent) for family in families]
    winner = int(np.argmin([error for error, _ in trials]))
    winner, guess = descent.team.agree((winner, trials[winner][1]))
    return families[winner], guess


def _best_factor(
    profile: Profile, sample: Sample, guess: Guess, factors: Array | None, descent: Descent
) -> tuple[float, Guess]:
    """Try factors on all length scales. Starting the descent too long would make a fast target look like noise."""
    points, size = guess.geometry()(sample.x), min(descent.size, 128 if factors is None else 192)
    count = min(-(-len(sample) // (3 * size)), 6)
    rows = Neighbours(points).blocks((descent.seed,), count, size, guess.spread)
    blocks = replace(sample, x=points)[rows]
    if factors is None:
        gaps = np.sqrt(to_host(squared_distances(blocks.x, blocks.x)))
        spacing = min(float(np.median(np.where(gaps > 0, gaps, 1).min(axis=2))), 0.5)
        factors = np.geomspace(2, spacing, min(3 + int(-np.log(spacing)), 16))
    curves = [ridge_curve(profile, replace(blocks, x=blocks.x / factor)) for factor in factors]
    ridges = [best_ridge(curve, least_learned_ridge(descent.rows, 0.9)) for curve in curves]
    errors = np.array([curve.error[ridge] for curve, ridge in zip(curves, ridges, strict=True)])
    near_best = np.flatnonzero(errors <= errors.min() * 1.01)
    best = near_best[np.abs(np.log(factors[near_best])).argmin()]
    values = {"shared": guess.values["shared"] - np.log(factors[best]), "ridge": np.log([min(RIDGES[ridges[best]], 1)])}
    return float(errors[best]), replace(guess, values=guess.values | values)


def _is_better(profile: Profile, sample: Sample, unseen: int, candidate: Guess, guess: Guess, seed: int) -> bool:
    """Whether `candidate` predicts the first `unseen` rows better than `guess`, by more than chance."""
    points = [option.geometry()(sample.x) for option in (candidate, guess)]
    count = 1 if len(sample) <= 512 else min(len(sample) // 256, 16)
    rows = Neighbours(points[0]).blocks((seed,), count, 512 if count == 1 else 256, candidate.spread)
    new, old = (
        to_host(LeaveOneOut(profile, replace(sample, x=x)[rows], option.ridge).squares[rows < unseen])
        for x, option in zip(points, (candidate, guess), strict=True)
    )
    return bool(len(new) > 1 and np.mean(old - new) > 0.5 * np.std(old - new) / len(new) ** 0.5)
