"""Learn a kernel's geometry, and if asked its family and further parts."""

import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpucg.data.rows import Sample
from gpucg.metric.comparison import Comparison
from gpucg.metric.descent import Descent, Flexibility, Map
from gpucg.metric.hyperparameters import Hyperparameters, Trial
from gpucg.metric.lines import in_patches
from gpucg.metric.neighbours import Blocks
from gpucg.metric.starts import best_scale, linear_term, rough_term, scaled, typical_term
from gpucg.metric.terms import Term
from gpucg.metric.warps import KINK_ERROR, Quantiles
from gpucg.operators.sums import Part
from gpucg_kernels.arrays import Array, namespace, to_host
from gpucg_kernels.formulas import LINEAR, Profile, matern32, measure

FEWEST_ROWS = 16
"""Distinct ones. With fewer, nothing is learned."""
UNLEARNED_RIDGE = 0.01
MOST_MIXED, MOST_WARPED = 128, 256
"""Features. Past these, a mixing or the warps would cost a step more than its block does."""
FIRST_PART, ALL_PARTS, POLISH = 0.35, 0.5, 0.15
"""Shares of the steps, when the search may add parts."""
ONE_PART, ONE_SCALE = 0.7, 0.2
"""The same, when it may not."""
POLISH_PACE = 0.5
LEAST_GAIN, MOST_GAIN, GAIN_PER_ROW = 0.002, 0.1, 5e-7
"""The fraction of the squared error that a part must remove. It rises with the rows, as the cost of a pass does."""


class Search(NamedTuple):
    rows: int
    """In the whole fit."""
    seed: int
    map: Map
    effort: float = 1.0
    """The fraction of the usual steps to take."""

    def descent(self, sample: Sample) -> Descent:
        return Descent.suited_to(sample, self.rows, self.effort, self.seed, self.map)

    def affordable_effort(self, sample: Sample, allowed: float) -> float:
        """The effort at which the search takes about that many seconds."""
        descent, xp, features = self.descent(sample), namespace(sample.x), sample.x.shape[1]
        x = xp.asarray(np.random.default_rng(0).standard_normal((1, descent.block_rows, features)))
        block, seconds = Blocks(x, x[:, :, :1], xp.ones(x.shape[:2])), []
        for _ in range(2):  # the first call is cold
            began = time.perf_counter()
            Hyperparameters((Term(matern32, scaled(np.full(features, features**0.5))),), 1.0).evaluate(block)
            seconds.append(time.perf_counter() - began)
        whole_search = 3 * descent.steps * descent.batches * min(seconds)  # warps and further parts triple a step
        return float(np.clip(allowed / whole_search, 0, 1))


class Found(NamedTuple):
    parts: tuple[Part, ...]
    """Their geometries take standardised features, and their weights add up to 1."""
    ridge: float
    """As a fraction of the mean k(x, x)."""

    @classmethod
    def of(cls, learned: Hyperparameters, sample: Sample) -> "Found":
        return cls(learned.parts(), learned.ridge / learned.mean_diagonal(sample.x))


def learn(
    families: list[Profile], sample: Sample, units: list[Array], most: Flexibility | None, search: Search
) -> Found:
    """`sample.x` is standardised. Each of `units` is a set of length scales that could be shared, up to a factor.

    With no flexibility at all, the one set of `units` is kept as it is and only the family is chosen.
    """
    profile, features = matern32 if len(families) > 1 else families[0], sample.x.shape[1]
    starts = [Term(profile, scaled(unit)) if most is None else typical_term(profile, sample, unit) for unit in units]
    if not _has_distinct_rows(sample.x):
        return Found((Part(1.0, profile, starts[0].geometry),), UNLEARNED_RIDGE)
    sample = in_patches(sample)
    descent = search.descent(sample)
    if most is None:
        trials = [best_scale(replace(starts[0], profile=each), sample, descent, rescale=False) for each in families]
        return Found.of(_best(trials), sample)

    quantiles = Quantiles.of(sample.x) if most == Flexibility.FULL and features <= MOST_WARPED else None
    trials = [best_scale(start, sample, descent) for start in starts]
    if quantiles:
        ranked = best_scale(typical_term(profile, sample, np.ones(features), quantiles.ranks()), sample, descent)
        trials.append(ranked._replace(error=ranked.error + KINK_ERROR))
    current = _best(trials)
    current = current.with_first(_freed(current.terms[0], most, quantiles))
    if quantiles and len(families) > 1:
        current = descent(sample, current, FIRST_PART)
        further = rough_term(sample, quantiles, current.terms[0]), linear_term(sample)
        current = descent(sample, replace(current, terms=current.terms + further), ALL_PARTS)
    else:
        current = descent(sample, current, ONE_PART if "gains" in current.terms[0].values else ONE_SCALE)
    if (quantiles or len(families) > 1) and search.effort > 0:
        comparison = Comparison(sample, current, descent)
        current = _pruned(current, comparison, descent.rows, getattr(sample, "patched", False))
        current = descent(sample, _best_family(families, current, comparison, descent), POLISH, POLISH_PACE)
    return Found.of(current, sample)


def _has_distinct_rows(x: Array) -> bool:
    return len(x) > FEWEST_ROWS**2 or len(np.unique(to_host(x), axis=0)) >= FEWEST_ROWS


def _freed(term: Term, most: Flexibility, quantiles: Quantiles | None) -> Term:
    """With all that may be learned. However few the rows are, the descent's priors hold it in check."""
    features = len(term.start.lengthscale)
    if most >= Flexibility.PER_FEATURE and features > 1:
        term = term.with_gains()
    if quantiles and 1 < features <= MOST_MIXED and measure(term.profile) == "euclidean":
        term = term.with_mixing()
    return term.with_bends(quantiles) if quantiles else term


def _pruned(current: Hyperparameters, comparison: Comparison, rows: int, on_lines: bool) -> Hyperparameters:
    """Drop each part in turn, and then the warp, unless it gains enough to keep."""
    gain = min(LEAST_GAIN + GAIN_PER_ROW * rows, MOST_GAIN)
    best = comparison.trial(current)
    for term in reversed(current.terms):
        if fewer := best.hyperparameters.without(term.start):
            trial = comparison.trial(fewer) if term.profile == LINEAR else comparison.tuned(fewer)
            best = trial if trial.error < best.error * (1 + gain) + on_lines * KINK_ERROR else best
    trial = comparison.trial(best.hyperparameters.with_first(best.hyperparameters.terms[0].without_warp()))
    return (trial if trial.error < best.error + on_lines * KINK_ERROR else best).hyperparameters


def _best_family(
    families: list[Profile], current: Hyperparameters, comparison: Comparison, descent: Descent
) -> Hyperparameters:
    first = current.terms[0]
    if len(families) == 1 or first.profile not in families:
        return current
    return _best(descent.map(comparison.tuned, [current.with_first(replace(first, profile=each)) for each in families]))


def _best(trials: list[Trial]) -> Hyperparameters:
    return min(trials, key=lambda trial: trial.error).hyperparameters
