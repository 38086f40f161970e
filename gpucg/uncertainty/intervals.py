"""Conformal intervals for one target, whose width follows the noise and the distance from the data.

An interval reaches below and above the prediction by a product of three things: the Gaussian process's deviation of a
new target, what a second fit makes of the residuals in that unit, and the multiple that covers the held-out rows.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpucg.uncertainty.spread import COVERAGE, PARTS, Spread, interval_scores, learn_spread, sides
from gpucg.uncertainty.weighting import conformal_quantile, normal_reach
from gpucg_kernels.arrays import Array, namespace

FEWEST_TO_LEARN = 100
TRUSTS = (0.25, 0.5, 0.75, 1.0)
"""Powers of the second fit's reach, among which rows that it has not seen choose."""
FAMILIAR_SHARE = 0.99
"""Past this quantile of the known rows' variances, residuals say too little, and the Gaussian process takes over."""
UNFAMILIAR_MARGIN = 1.2
"""Its overconfidence there is measured on a few regions, so only to about this factor."""
OPTIMISM_PER_TUNED, MOST_USUAL_OPTIMISM = 3.0, 0.15
"""As logarithms. They were measured on fits of 20 to 600 rows."""


class Sites(NamedTuple):
    """What is known of rows before their targets are."""

    predictions: Array
    variances: Array
    """Of the function."""
    features: Array | None
    """The rows themselves, where the second fit can take them."""

    def inputs(self, with_features: bool) -> Array:
        xp = namespace(self.predictions)
        fitted = xp.stack([self.predictions, self.variances], axis=1)
        return xp.concatenate([fitted, self.features], axis=1) if with_features else fitted


class Known(NamedTuple):
    """Rows whose residuals come from a fit that did not train on them. The held-out ones are first."""

    sites: Sites
    residuals: Array
    weights: Array
    parts: Array
    """Rows that are related have the same number, below `PARTS`."""
    folds: Array
    """Of the held-out ones."""


class Shape(NamedTuple):
    """A second fit, and how it is used."""

    spread: Spread
    with_features: bool
    trust: float


@dataclass(frozen=True)
class Intervals:
    noise: float
    familiar_variance: float
    caution: float
    """The factor on the Gaussian process's deviation beyond that variance."""
    shape: Shape | None
    scores: Array
    """The multiple of its reach that each held-out row needed."""
    plain_scores: Array
    """And the multiple of its deviation."""
    weights: Array

    def reach(self, sites: Sites, coverage: float) -> Array:
        """(rows, 2): how far the interval goes below and above the prediction."""
        xp = namespace(sites.predictions)
        deviations = xp.sqrt(sites.variances.clip(0, self.familiar_variance) + self.noise)
        reach = conformal_quantile(self.scores, self.weights, coverage) * xp.stack([deviations] * 2, axis=1)
        if self.shape is not None:
            spread, with_features, trust = self.shape
            reach *= xp.exp(trust * spread(sites.inputs(with_features)))
        multiple = max(self.caution * normal_reach(coverage), conformal_quantile(self.plain_scores, self.weights, coverage))
        unfamiliar = multiple * xp.sqrt((sites.variances - self.familiar_variance).clip(0))
        return xp.hypot(reach, unfamiliar[:, None])


def calibrate(known: Known, noise: float, overconfidence: float, tuned: float) -> Intervals:
    """`noise` is the variance that a new target adds to the function's. `tuned` is as in `_without_optimism`."""
    variances, held = known.sites.variances, slice(len(known.folds))
    noise, familiar = noise or 1.0, float(np.quantile(variances, FAMILIAR_SHARE))
    deviations = np.sqrt(variances.clip(0, familiar) + noise)
    shape, reach = _best_shape(known, deviations)
    plain_scores = np.abs(known.residuals) / np.sqrt(variances + noise)
    scores, weights = _scores(known.residuals, reach)[held], known.weights[held]
    scores = _without_optimism(scores, weights, known.folds, tuned)
    caution = UNFAMILIAR_MARGIN * max(overconfidence, 1)
    return Intervals(noise, familiar, caution, shape, scores, plain_scores[held], weights)


def _without_optimism(scores: Array, weights: Array, folds: Array, tuned: float) -> Array:
    """The geometry has seen every fold but the first, so the others' scores are too small by some factor.

    The first fold measures that factor, roughly. It is weighed against what is usual when `tuned` numbers were fitted
    for each row, which is nothing once rows are many.
    """
    unseen, usual = folds == 0, min(OPTIMISM_PER_TUNED * tuned, MOST_USUAL_OPTIMISM)
    if not (scores[unseen].any() and scores[~unseen].any()):
        return scores * np.exp(usual * ~unseen)
    first, later = (np.average(scores[rows], weights=weights[rows]) for rows in (unseen, ~unseen))
    relative_variance = np.average((scores / np.where(unseen, first, later) - 1) ** 2, weights=weights)
    doubt = relative_variance * sum((own @ own) / own.sum() ** 2 for own in (weights[unseen], weights[~unseen]))
    optimism = usual + (np.log(first / later) - usual) * usual**2 / (usual**2 + doubt)
    return scores * np.exp(max(optimism, 0) * ~unseen)


def _best_shape(known: Known, deviations: Array) -> tuple[Shape | None, Array]:
    """The second fit with the best interval score, if any helps, and each row's reach by a fit that did not see it."""
    residuals, weights, plain = known.residuals, known.weights, np.stack([deviations] * 2, axis=1)
    candidates: list[tuple[Shape | None, Array]] = [(None, plain)]
    usual = conformal_quantile(np.abs(residuals) / deviations, weights, COVERAGE)
    if len(residuals) >= FEWEST_TO_LEARN and usual > 0 and len(np.unique(known.parts)) == PARTS:
        for with_features in (False,) if known.sites.features is None else (False, True):
            inputs = known.sites.inputs(with_features)
            spread = learn_spread(inputs, residuals / (usual * deviations), weights, known.parts)
            unseen = spread.unseen(inputs, known.parts)
            candidates += [(Shape(spread, with_features, trust), plain * np.exp(trust * unseen)) for trust in TRUSTS]

    def mean_score(reach: Array) -> float:
        multiple = conformal_quantile(_scores(residuals, reach), weights, COVERAGE)
        return float(weights @ interval_scores(multiple * reach, residuals))

    return min(candidates, key=lambda candidate: mean_score(candidate[1]))


def _scores(residuals: Array, reach: Array) -> Array:
    return (sides(residuals) / reach).max(axis=1)
