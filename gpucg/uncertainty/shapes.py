"""How far an interval reaches below and above the prediction, up to one multiple for all rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpucg.data.weights import effective_count
from gpucg.uncertainty.scales import Scale, by_rank, by_size
from gpucg.uncertainty.spread import COVERAGE, PARTS, Spread, interval_scores, learn_spread, sides
from gpucg.uncertainty.weighting import conformal_quantile
from gpucg_kernels.arrays import Array, namespace

FEWEST_TO_LEARN = 100
TRUSTS = (0.25, 0.5, 0.75, 1.0)
"""Powers of the second fit's reach, among which rows that it has not seen choose."""
LEAST_LOG_SPREAD = 0.25
"""Held-out rows have slightly larger deviations than others. On a finer scale, the second fit could tell them apart."""
WIDTH_BANDS = np.array([0.2, 0.4, 0.6, 0.8, 0.9, 0.95])
"""Quantiles that divide the rows by width. The widest few are often a world of their own."""
BAND_DOUBT = 50
"""A band with this many rows gets half of the correction that it asks for."""


class Sites(NamedTuple):
    """What is known of rows before their targets are."""

    predictions: Array
    variances: Array
    """Of the function."""
    features: Array | None
    """The rows themselves, where the second fit can take them."""


class Known(NamedTuple):
    """Rows whose residuals come from a fit that did not train on them."""

    sites: Sites
    residuals: Array
    weights: Array
    parts: Array
    """Rows that are related have the same number, below `PARTS`."""


@dataclass(frozen=True)
class Shape:
    spread: Spread
    with_features: bool
    trust: float
    log_widths: Array = None
    corrections: Array = None
    """Logarithms of the factors that give intervals of those widths the same coverage."""

    def reach(self, sites: Sites, deviations: Array) -> Array:
        """(rows, 2), beside the sites."""
        outputs = self.spread(_inputs(sites, deviations, self.with_features))
        return self.corrected(deviations[:, None] * namespace(outputs).exp(self.trust * outputs))

    def corrected(self, reach: Array) -> Array:
        xp = namespace(reach)
        logs = xp.interp(xp.log(reach.sum(axis=1)), xp.asarray(self.log_widths), xp.asarray(self.corrections))
        return reach * xp.exp(logs)[:, None]


def best_shape(known: Known, deviations: Array, independence: float) -> tuple[Shape | None, Array]:
    """The second fit with the best interval score, if any helps, and each row's reach by a fit that did not see it."""
    residuals, weights, plain = known.residuals, known.weights, np.stack([deviations] * 2, axis=1)
    candidates: list[tuple[Shape | None, Array]] = [(None, plain)]
    usual = conformal_quantile(np.abs(residuals) / deviations, weights, COVERAGE)
    enough = independence * len(residuals) >= FEWEST_TO_LEARN and len(np.unique(known.parts)) == PARTS
    if enough and usual > 0:
        for with_features in (False,) if known.sites.features is None else (False, True):
            inputs = _inputs(known.sites, deviations, with_features)
            spread = learn_spread(inputs, _scales(inputs), residuals / (usual * deviations), weights, known.parts)
            unseen = spread.unseen(inputs, known.parts)
            candidates += [(Shape(spread, with_features, trust), plain * np.exp(trust * unseen)) for trust in TRUSTS]

    def mean_score(reach: Array) -> float:
        multiple = conformal_quantile(needed(residuals, reach), weights, COVERAGE)
        return float(weights @ interval_scores(multiple * reach, residuals))

    shape, reach = min(candidates, key=lambda candidate: mean_score(candidate[1]))
    if shape is None:
        return None, reach
    shape = _evened(shape, reach, known)
    return shape, shape.corrected(reach)


def needed(residuals: Array, reach: Array) -> Array:
    """The multiple of its reach that just covers each residual."""
    return (sides(residuals) / reach).max(axis=1)


def _inputs(sites: Sites, deviations: Array, with_features: bool) -> Array:
    xp = namespace(deviations)
    fitted = xp.stack([sites.predictions, xp.log(deviations)], axis=1)
    return xp.concatenate([fitted, sites.features], axis=1) if with_features else fitted


def _scales(inputs: Array) -> list[Scale]:
    """Ranks squeeze a tail together, so the prediction is taken by its size too."""
    ranks = [by_rank(inputs, column) for column in (0, *range(2, inputs.shape[1]))]
    return [by_size(inputs, 0), by_size(inputs, 1, LEAST_LOG_SPREAD), *ranks]


def _evened(shape: Shape, reach: Array, known: Known) -> Shape:
    """The interval score gives up some coverage where intervals are wide. This takes it back."""
    multiples, weights, log_widths = needed(known.residuals, reach), known.weights, np.log(reach.sum(axis=1))
    overall = conformal_quantile(multiples, weights, COVERAGE)
    bands = np.split(np.argsort(log_widths), (WIDTH_BANDS * len(reach)).astype(int))

    def correction(rows: Array) -> float:
        own, count = conformal_quantile(multiples[rows], weights[rows], COVERAGE), effective_count(weights[rows])
        return float(np.log(own / overall) * count / (count + BAND_DOUBT)) if own > 0 else 0.0

    middles = np.array([np.median(log_widths[rows]) for rows in bands])
    return replace(shape, log_widths=middles, corrections=np.array(list(map(correction, bands))))
