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
from gpucg.metric.starts import best_start, linear_terms, rough_term, scaled, typical_term
from gpucg.metric.terms import Term
from gpucg.metric.warps import KINK_ERROR, Quantiles
from gpucg.operators.sums import Part
from gpucg_kernels.arrays import Array, namespace, to_host
from gpucg_kernels.formulas import Profile, cauchy, gaussian, laplacian, matern32, matern52, measure

FEWEST_ROWS = 16
"""Distinct ones. With fewer, nothing is learned."""
UNLEARNED_RIDGE = 0.01
MOST_MIXED, MOST_WARPED = 128, 256
"""Features. Past these, a mixing or the warps would cost a step more than its block does."""
ALONE, TOGETHER, SETTLING = 0.3, 0.55, 0.15
"""Shares of the steps: for the first part, for all the candidates, and for those that are kept."""
ONE_SCALE = 0.2
"""The share that a shared length scale needs."""
SETTLING_PACE = 0.25
FAMILY_BLOCKS, PRUNING_BLOCKS = 8, 24
"""Each family is tried at several scales and ridges, and each removal only once."""
COST_PER_ROW, MOST_GAIN = 1e-7, 0.015
"""A part must remove a fraction of the error that rises with the cost of the solve, up to this."""
DOUBT = 1.0
"""Parts are judged on rows whose noise the first has fitted. So the others are forgiven this times features / rows."""
SMOOTHNESS: dict[Profile, int] = {matern52: 1, cauchy: 2, gaussian: 3}
"""Smoother families take more passes, and blocks flatter them. Each step up must gain the cost of the solve."""
MOST_PRICE = 0.15
SMOOTH_ON_LINES = 50 * KINK_ERROR
"""Of the targets' variance, left in patches that are far wider than the gaps between the lines."""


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


def learn(families: list[Profile], sample: Sample, units: list[Array], most: Flexibility, search: Search) -> Found:
    """`sample.x` is standardised. Each of `units` is a set of length scales that could be shared, up to a factor.

    With several families and full flexibility, the kernel may be a sum.
    """
    profile, features = matern32 if len(families) > 1 else families[0], sample.x.shape[1]
    if not _has_distinct_rows(sample.x):
        return Found((Part(1.0, profile, typical_term(profile, sample, units[0]).geometry),), UNLEARNED_RIDGE)
    sample = in_patches(sample)
    descent = search.descent(sample)
    quantiles = Quantiles.of(sample.x) if most == Flexibility.FULL and features <= MOST_WARPED else None
    current = best_start(profile, sample, units, most, quantiles, descent)
    current = current.with_first(_freed(current.terms[0], most, quantiles))
    if most == Flexibility.SHARED:
        descent = replace(descent, steps=ONE_SCALE * descent.steps)
    current = descent.among_nearest()(sample, current, ALONE)
    if len(families) > 1:
        current = best_family(families, sample, current, descent)
        further = (rough_term(sample, quantiles, current.terms[0]), *linear_terms(sample)) if quantiles else ()
        current = replace(current, terms=current.terms + further)
    current = descent(sample, current, TOGETHER)
    if quantiles and _is_smooth_on_lines(sample, current, descent):
        current = descent(sample, replace(current, terms=(current.terms[0].without_warp(),)), TOGETHER)
    elif quantiles:
        current = _pruned(sample, current, descent)
    return Found.of(descent(sample, current, SETTLING, SETTLING_PACE), sample)


def _is_smooth_on_lines(sample: Sample, current: Hyperparameters, descent: Descent) -> bool:
    """Between lines no row shows the kinks of a warp or of a further part, which would then be most of the error."""
    if not getattr(sample, "patched", False):
        return False
    return Comparison(sample, current, descent, FAMILY_BLOCKS).trial(current).error < SMOOTH_ON_LINES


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


def best_family(families: list[Profile], sample: Sample, current: Hyperparameters, descent: Descent) -> Hyperparameters:
    comparison, first = Comparison(sample, current, descent, FAMILY_BLOCKS), current.terms[0]
    trials = descent.map(comparison.tuned, [current.with_first(replace(first, profile=each)) for each in families])
    price = min(_solving_cost(descent.rows, current), MOST_PRICE)

    def charged(trial: Trial) -> float:
        return trial.error * (1 + price) ** SMOOTHNESS.get(trial.hyperparameters.terms[0].profile, 0)

    best: Trial = min(trials, key=charged)
    return best.hyperparameters


def _pruned(sample: Sample, whole: Hyperparameters, descent: Descent) -> Hyperparameters:
    """Drop each part in turn, and then the warp, unless it gains enough to keep."""
    gain = min(_solving_cost(descent.rows, whole), MOST_GAIN) - DOUBT * sample.x.shape[1] / len(sample)
    comparison = Comparison(sample, whole, descent, PRUNING_BLOCKS)
    best = comparison.trial(whole)
    for term in reversed(whole.terms):
        if fewer := best.hyperparameters.without(term.start):
            trial = comparison.tuned(fewer) if term.profile == laplacian and gain > 0 else comparison.trial(fewer)
            best = trial if trial.error < best.error * (1 + gain) else best
    trial = comparison.trial(best.hyperparameters.with_first(best.hyperparameters.terms[0].without_warp()))
    return (trial if trial.error < best.error else best).hyperparameters


def _solving_cost(rows: int, current: Hyperparameters) -> float:
    """As a fraction of the error. A row's share of a pass grows with the rows, and a small ridge needs more passes."""
    return float(COST_PER_ROW * rows / current.ridge**0.5)
