"""Where the descent starts."""

from dataclasses import replace

import numpy as np

from gpucg.data.rows import Sample
from gpucg.metric.descent import Descent, Flexibility
from gpucg.metric.hyperparameters import Hyperparameters, Trial
from gpucg.metric.leave_one_out import RIDGES, ridge_curve
from gpucg.metric.neighbours import Neighbours
from gpucg.metric.ridge import least_learned_ridge
from gpucg.metric.terms import Term
from gpucg.metric.warps import KINK_ERROR, QUANTILE_ROWS, Quantiles
from gpucg.operators.geometry import Geometry, Warp
from gpucg_kernels.arrays import Array, to_host
from gpucg_kernels.dense import block, l1_distances, squared_distances
from gpucg_kernels.formulas import LINEAR, Profile, laplacian, matern12, measure

BLOCK_ROWS, MOST_BLOCKS = 128, 6
LONGEST_FACTOR = 2.0
MOST_FACTORS = 16
AS_GOOD = 1.01
"""Among scales whose errors are within this factor of the least, the most typical is taken."""
DOMINANT, WEAKEST = 0.1, 2.0
"""Beside a feature with this share of the variance, no length scale starts at more than so many standard ones."""
RANKS_MARGIN = 1.15
"""Ranks must beat the features as they are by this factor, since a sum gains most from parts that differ."""
SHORT_TAIL = 5.0
"""Standard deviations. A normal feature stays within them in any sample that is learned from."""
ROUGH_DETAIL = 3.0
"""Its length scales start so many times shorter than is typical."""
INHERITING = 4.0
"""With √rows / this many features, it takes over half of what the first part has learned about them."""
ROUGH_WEIGHT, LINEAR_WEIGHT = -1.0, -2.0
"""Logarithms of a new part's weight, over the first part's."""


def scaled(lengthscale: Array, warp: Warp | None = None) -> Geometry:
    return Geometry(np.zeros_like(lengthscale), np.ones_like(lengthscale), lengthscale, warp)


def typical_term(profile: Profile, sample: Sample, unit: Array, warp: Warp | None = None) -> Term:
    """With that multiple of `unit` at which two random rows are about one length scale apart."""
    points = to_host(scaled(unit, warp)(sample.x[:QUANTILE_ROWS]))
    gaps = abs(points - np.roll(points, 1, axis=0))
    distance = gaps.sum(axis=1).mean() if measure(profile) == "manhattan" else np.sqrt(points.var(axis=0).sum())
    return Term(profile, scaled(unit * (float(distance) or 1.0), warp))


def rough_term(sample: Sample, quantiles: Quantiles, first: Term) -> Term:
    """A laplacian kernel on ranks.

    Given many rows it starts short in every feature, to find detail that `first` has smoothed over. Given few for so
    many features, each starts out as important as `first` has found it.
    """
    x = sample.x[:QUANTILE_ROWS]
    profile = laplacian if x.shape[1] > 1 else matern12  # the same kernel, on one feature
    term = typical_term(profile, sample, np.ones(x.shape[1]), quantiles.ranks()).with_bends(quantiles)
    unmixed = replace(first.normalised_geometry(), mixing=None)
    wanted, own = (to_host(geometry(x).std(axis=0)).clip(1e-9) for geometry in (unmixed, term.geometry))
    inherited = 1 / (1 + len(sample) ** 0.5 / (INHERITING * x.shape[1]))
    wanted = wanted**inherited
    # Detail along a line says nothing of the space between the lines.
    detail = 1.0 if getattr(sample, "patched", False) else ROUGH_DETAIL ** (1 - inherited)
    gains = np.log(detail * wanted / wanted.sum()) - np.log(own / own.sum())
    return term.with_values(gains=gains, weight=np.array([ROUGH_WEIGHT]))


def linear_terms(sample: Sample) -> tuple[Term, ...]:
    """A linear kernel, if any feature has short tails. It carries a trend as far again as the rows' own range.

    Without those two limits, one wild value in a new row would give a wild prediction.
    """
    low, high = to_host(sample.x.min(axis=0)), to_host(sample.x.max(axis=0))
    columns = np.flatnonzero(np.maximum(-low, high) < SHORT_TAIL)
    if not len(columns):
        return ()
    first, last = (2 * low - high)[columns], (2 * high - low)[columns]
    levelling = Warp(np.stack([first, first, last]), np.outer([0.0, 1.0, 0.0], np.ones(len(columns))), first)
    geometry = scaled(np.full(len(columns), len(columns) ** 0.5), levelling).among(columns, len(low))
    return (Term(LINEAR, geometry).with_gains().with_values(weight=np.array([LINEAR_WEIGHT])),)


def best_start(
    profile: Profile,
    sample: Sample,
    units: list[Array],
    most: Flexibility,
    quantiles: Quantiles | None,
    descent: Descent,
) -> Hyperparameters:
    """One length scale, shared in whichever of the `units` does best, or among ranks if there are `quantiles`."""
    trials = [_best_scale(typical_term(profile, sample, unit), sample, descent) for unit in units]
    if most > Flexibility.SHARED:
        trials[1:] = [_revived(trial, trials[0], sample, descent) for trial in trials[1:]]
    if quantiles:
        trial = _best_scale(typical_term(profile, sample, np.ones_like(units[0]), quantiles.ranks()), sample, descent)
        trials.append(trial._replace(error=RANKS_MARGIN * trial.error + KINK_ERROR))
    return min(trials, key=lambda trial: trial.error).hyperparameters


def _revived(own: Trial, standard: Trial, sample: Sample, descent: Descent) -> Trial:
    """Features that another's unit dwarfs would begin too weak for the descent to revive, so they get a floor."""
    term, usual = own.hyperparameters.terms[0], standard.hyperparameters.terms[0].geometry.lengthscale
    variances = term.geometry.lengthscale**-2
    if variances.max() < DOMINANT * variances.sum():
        return own
    floored = Term(term.profile, scaled(np.minimum(term.geometry.lengthscale, WEAKEST * usual)))
    return _best_scale(floored, sample, descent, rescale=False)


def _best_scale(term: Term, sample: Sample, descent: Descent, rescale: bool = True) -> Trial:
    """Try factors on all length scales, down to the spacing of the rows, each with every ridge.

    Starting the descent too long would make a fast target look like noise.
    """
    sample = replace(sample, x=term.geometry(sample.x))
    count = min(-(-len(sample) // (3 * BLOCK_ROWS)), MOST_BLOCKS)
    blocks = Neighbours(sample, sample.x).blocks((descent.seed,), count, BLOCK_ROWS, descent.spreads[0])
    factors = _factors(term.profile, blocks.x) if rescale else np.ones(1)

    def error_and_ridge(factor: float) -> tuple[float, float]:
        curve = ridge_curve(block(term.profile, blocks.x / factor, blocks.x / factor), blocks, blocks.held)
        best = curve.best(least_learned_ridge(descent.rows, 1.0))
        return curve.error[best], min(RIDGES[best], 1)

    errors, ridges = np.transpose(descent.map(error_and_ridge, list(factors)))
    near_best = np.flatnonzero(errors <= errors.min() * AS_GOOD)
    best = near_best[np.abs(np.log(factors[near_best])).argmin()]
    return Trial(float(errors[best]), Hyperparameters((term.longer(factors[best]),), float(ridges[best])))


def _factors(profile: Profile, points: Array) -> Array:
    manhattan = measure(profile) == "manhattan"
    gaps = to_host(l1_distances(points, points) if manhattan else squared_distances(points, points) ** 0.5)
    spacing = min(float(np.median(np.where(gaps > 0, gaps, 1).min(axis=2))), 1 / LONGEST_FACTOR)
    return np.geomspace(LONGEST_FACTOR, spacing, min(3 + int(-np.log(spacing)), MOST_FACTORS))
