"""Conformal intervals for one target, whose width follows the noise and the distance from the data.

An interval reaches below and above the prediction by a product of three things: the Gaussian process's deviation of a
new target, what a second fit makes of the residuals in that unit, and the multiple that covers the held-out rows.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpucg.data.weights import effective_count
from gpucg.uncertainty.shapes import Known, Shape, Sites, best_shape, needed
from gpucg.uncertainty.weighting import conformal_quantile, independent_share, normal_reach
from gpucg_kernels.arrays import Array, namespace

FAMILIAR_SHARE = 0.99
"""Past this quantile of the known rows' variances, residuals say too little, and the Gaussian process takes over."""
UNFAMILIAR_MARGIN = 1.2
"""Its overconfidence there is measured on a few regions, so only to about this factor."""
OPTIMISM_PER_TUNED, MOST_USUAL_OPTIMISM = 2.0, 0.15
"""As logarithms. They were measured on fits of 20 to 600 rows."""
OPTIMISM_SPREAD = 0.5
"""Its deviation from fit to fit, as a fraction of the usual value."""


class Folding(NamedTuple):
    """How the first of the known rows were held out."""

    unseen: Array
    """For each, whether the geometry was learned without it."""
    tuned: float
    """How many numbers were tuned on the folds, for each training row."""
    forward: bool
    """Whether each fold is a forecast of the next rows."""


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
    independence: float

    def reach(self, sites: Sites, coverage: float) -> Array:
        """(rows, 2): how far the interval goes below and above the prediction."""
        xp = namespace(sites.predictions)
        deviations = xp.sqrt(sites.variances.clip(0, self.familiar_variance) + self.noise)
        shaped = xp.stack([deviations] * 2, axis=1) if self.shape is None else self.shape.reach(sites, deviations)
        multiple = conformal_quantile(self.scores, self.weights, coverage, self.independence)
        plain_multiple = conformal_quantile(self.plain_scores, self.weights, coverage)
        unfamiliar = xp.sqrt((sites.variances - self.familiar_variance).clip(0))
        unfamiliar *= max(self.caution * normal_reach(coverage), plain_multiple)
        return xp.hypot(multiple * shaped, unfamiliar[:, None])


def calibrate(known: Known, noise: float, overconfidence: float, folding: Folding) -> Intervals:
    """`noise` is what a new target adds to the function's variance."""
    variances, held = known.sites.variances, slice(len(folding.unseen))
    noise, familiar = noise or 1.0, float(np.quantile(variances, FAMILIAR_SHARE))
    independence = independent_share(known.residuals[held]) if folding.forward else 1.0
    shape, reach = best_shape(known, np.sqrt(variances.clip(0, familiar) + noise), independence)
    plain_scores, weights = np.abs(known.residuals) / np.sqrt(variances + noise), known.weights[held]
    scores = _without_optimism(needed(known.residuals, reach)[held], weights, folding, independence)
    caution = UNFAMILIAR_MARGIN * max(overconfidence, 1)
    return Intervals(noise, familiar, caution, shape, scores, plain_scores[held], weights, independence)


def _without_optimism(scores: Array, weights: Array, folding: Folding, independence: float) -> Array:
    """The geometry has seen every fold but one, so the others' scores are too small by some factor.

    That one fold measures the factor, roughly. It is weighed against the usual one, which is 1 once rows are many.
    """
    unseen, usual = folding.unseen, min(OPTIMISM_PER_TUNED * folding.tuned / independence, MOST_USUAL_OPTIMISM)
    if not (scores[unseen].any() and scores[~unseen].any()):
        return scores * np.exp(usual * ~unseen)
    honest, flattered = (np.average(scores[rows], weights=weights[rows]) for rows in (unseen, ~unseen))
    relative_variance = np.average((scores / np.where(unseen, honest, flattered) - 1) ** 2, weights=weights)
    doubt = relative_variance * (1 / effective_count(weights[unseen]) + 1 / effective_count(weights[~unseen]))
    variety = (OPTIMISM_SPREAD * usual) ** 2
    optimism = usual + (np.log(honest / flattered) - usual) * variety / (variety + doubt / independence)
    return scores * np.exp(max(optimism, 0) * ~unseen)
