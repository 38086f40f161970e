"""What each of many categories adds to the target, given the other columns.

The model is additive: each column is a factor with a random effect for each of its levels, and numbers are factors
through their quantile bins. A category's plain mean carries the other columns' effects as noise.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpucg_kernels.arrays import Array
from gpucg_kernels.threads import in_order

SWEEPS = 5
RIDGES = np.logspace(-3, 4, 29)
"""Candidates for the noise's variance over that of a factor's effects."""
EVIDENCE = 2.0
"""How far a factor must lower the deviance to have any effect: Akaike's price of one parameter."""
MOST_SUMMARIES = 6
MOST_BINS = 64
MOST_RANKED = 64
"""This many of the commonest levels are told apart even if their effects are equal, since they may interact."""


class Factor(NamedTuple):
    codes: Array
    levels: int


class Fold(NamedTuple):
    rows: Array
    informers: Array
    """The rows whose targets may go into the features of `rows`."""


class Effects(NamedTuple):
    of_levels: Array
    of_rows: Array
    """For the training rows, each from its own fold's informers."""


def binned(values: Array) -> Factor:
    """Quantile bins, as many as balance their width against their noise, and one for NaN."""
    bins = min(MOST_BINS, int(2 * len(values) ** (1 / 3)))
    sample = values[:: max(1, len(values) // MOST_BINS**3)]
    known = sample[~np.isnan(sample)]
    edges = np.unique(np.quantile(known, np.linspace(0, 1, bins + 1)[1:], method="lower")) if known.size else known
    codes = np.where(np.isnan(values), len(edges) + 1, np.searchsorted(edges, values))
    return Factor(codes.astype(np.uint8), len(edges) + 2)


def effect_width(targets: int) -> int:
    """The features that a factor of at most MOST_RANKED levels gets."""
    return min(max(targets, 2), MOST_SUMMARIES) + 1


def learn_effects(
    factors: Sequence[Factor], wanted: Sequence[int], y: Array, weight: Array, folds: Sequence[Fold], seed: int
) -> list[Effects]:
    """The features of the factors at the `wanted` positions. Rows of weight 0 inform nothing."""
    folds = [Fold(fold.rows, fold.informers[weight[fold.informers] > 0]) for fold in folds]
    weight = weight / weight[weight > 0].mean()
    features: list[list[Effects]] = [[] for _ in wanted]
    for target in _summaries(y, seed):
        for own, effects in zip(features, _cross_fitted(factors, wanted, target, weight, folds), strict=True):
            own.append(effects)
    for own, index in zip(features, wanted, strict=True):
        if y.shape[1] == 1:  # the plain mean says which levels are alike; with more targets it costs too many features
            own += _cross_fitted([factors[index]], [0], y[:, 0] / (y.std() or 1.0), weight, folds)
        own += _frequencies(factors[index], weight, folds)
    return [Effects(*map(np.column_stack, zip(*own, strict=True))) for own in features]


def _cross_fitted(
    factors: Sequence[Factor], wanted: Sequence[int], target: Array, weight: Array, folds: Sequence[Fold]
) -> list[Effects]:
    whole, ridges = _backfit(factors, target, weight, np.flatnonzero(weight))
    found = [Effects(whole[index], np.zeros(len(target))) for index in wanted]
    # The folds share the whole fit's ridges, which keeps their features on one scale with a new row's.
    fits = in_order(lambda fold: _backfit(factors, target, weight, fold.informers, ridges)[0], folds)
    for fold, effects in zip(folds, fits, strict=True):
        for own, index in zip(found, wanted, strict=True):
            own.of_rows[fold.rows] = effects[index][factors[index].codes[fold.rows]]
    return found


def _frequencies(factor: Factor, weight: Array, folds: Sequence[Fold]) -> list[Effects]:
    """Each level's rank by count and, if the ranks do not reach every level, the logarithm of its count."""
    counts = np.bincount(factor.codes[weight > 0], minlength=factor.levels)
    present = int(np.count_nonzero(counts))
    ranks = np.argsort(np.argsort(-counts, kind="stable"))
    ranks = np.minimum(ranks, min(MOST_RANKED, present)).astype(float)
    found = [Effects(ranks, ranks[factor.codes])]
    if present > MOST_RANKED:
        # A training row does not count itself, as a new one does not.
        others = np.zeros(len(weight))
        for fold in folds:
            seen = np.bincount(factor.codes[fold.informers], minlength=factor.levels)
            others[fold.rows] = seen[factor.codes[fold.rows]] * counts.sum() / max(1, len(fold.informers))
        found.append(Effects(np.log1p(counts), np.log1p(others)))
    return found


def _summaries(y: Array, seed: int) -> Iterator[Array]:
    """The standardised targets or, of many, random mixtures, which keep the distances between classes."""
    spread = np.array([target.std(dtype=float) or 1.0 for target in y.T])
    if y.shape[1] <= MOST_SUMMARIES:
        return (target / scale for target, scale in zip(y.T, spread, strict=True))
    mixtures = np.random.default_rng(seed).standard_normal((MOST_SUMMARIES, y.shape[1])) / spread
    mixed = (np.einsum("ij,j->i", y, mixture) for mixture in mixtures)
    return (target / (target.std() or 1.0) for target in mixed)


def _backfit(
    factors: Sequence[Factor], target: Array, weight: Array, rows: Array, ridges: Array | None = None
) -> tuple[list[Array], Array]:
    """Each factor's effects and ridge, from these rows. Ridges that are not given are estimated."""
    effects = [np.zeros(factor.levels) for factor in factors]
    estimating = ridges is None
    ridges = np.full(len(factors), np.inf) if ridges is None else ridges
    if not len(rows):
        return effects, ridges
    # Few levels first, so that a factor with a level for almost every row is left only what they cannot explain.
    order = sorted(range(len(factors)), key=lambda index: factors[index].levels)
    codes = {index: factors[index].codes[rows] for index in order if estimating or np.isfinite(ridges[index])}
    weight, residual = weight[rows], target[rows].astype(float)
    totals = {index: np.bincount(own, weight, factors[index].levels) for index, own in codes.items()}
    for _ in range(SWEEPS):
        residual -= np.average(residual, weights=weight)
        for index, own in codes.items():
            own, total, before = own.astype(np.intp, copy=False), totals[index], effects[index]
            sums = np.bincount(own, weight * residual, len(total)) + total * before
            if estimating:
                squares = weight @ (residual + before[own]) ** 2
                ridges[index] = _likeliest_ridge(sums, total, squares, len(rows))
            effects[index] = sums / (total + ridges[index])
            residual -= (effects[index] - before)[own]
    return effects, ridges


def _likeliest_ridge(sums: Array, totals: Array, squares: float, rows: int) -> float:
    """Empirical Bayes for one random effect, with the noise's variance profiled out. Infinite if there is no effect."""
    if not squares > 0:
        return np.inf
    best, least = np.inf, -EVIDENCE
    for ridge in RIDGES:
        unexplained = 1 - (sums**2 / (totals + ridge)).sum() / squares
        deviance = rows * np.log(max(unexplained, np.finfo(float).eps)) + np.log1p(totals / ridge).sum()
        if deviance < least:
            best, least = ridge, deviance
    return best
