"""Noise-free, smooth targets, such as a simulator's.

Their best kernel is smooth and long, with a ridge that only float64 can hold. It is found by marginal likelihood on a
few hundred rows. A probe on fewer still shows whether that is worth trying, so that noisy data lose little time.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpucg.data.rows import Sample
from gpucg.metric.contest import independent, left_out_squares, moved, residuals
from gpucg.metric.likelihood import LOG_SCALES, Likelihood, Process, likelihood, most_likely
from gpucg.metric.lines import in_patches
from gpucg.metric.sample import LearningSample
from gpucg.metric.search import Found
from gpucg.operators.sums import weighted_sum
from gpucg_kernels.arrays import Array, to_host
from gpucg_kernels.formulas import Profile, gaussian, matern52

SMOOTH = (gaussian, matern52)
MOST_FEATURES, FEWEST_ROWS = 32, 16
PROBE_ROWS, FULL_ROWS, STEPS = 128, 512, 32
SCANNED_ROWS, HARD_ROWS, HARD_ROUNDS = 16_384, 128, 2
FIRST_RIDGE = 1e-9
"""From a larger one, the descent takes a weak feature or a slight curve for noise, and stays there."""
EXACT_RIDGE = 1e-6
"""Above this, the usual search and float32 serve as well."""
PROMISING_ERROR, PROMISING_NOISE, PROMISING_RIDGE, DECISIVE_ERROR = 0.02, 1e-3, 1e-3, 1e-4
"""The first three make a closer look worth its time. Errors and noise are fractions of the targets' variance."""
WORTH_FLOAT64 = 0.5
"""Of the usual search's squared error."""
ROUGHER_SCALE = 4.0
"""Matérn 5/2 needs length scales about this many times the Gaussian's."""
DETAIL = 100
"""A second part starts at this many times the ridge, which starts as many times smaller."""
SHORTENED_ROWS, SHORTENINGS, SHORTENING = 2048, 4, 0.7
PATCH_FOLDS, LINES_RIDGE = 8, 1e-10
"""Rows on a line are so close that no smaller ridge can be factorised."""
LEAST_RIDGE = 1e-12
"""With a smaller one, a few thousand rows cannot be factorised."""
WORTH_DETAIL = 0.95
"""Of the squared error without it."""


class Exact(Found):
    """Its ridge is to be used as it is, in float64."""

    @classmethod
    def like(cls, process: Process) -> "Exact":
        return cls(process.parts, process.ridge / process.weights.sum())


def learn_if_exact(
    families: list[Profile], may_sum: bool, sample: LearningSample, effort: float, otherwise: Callable[[], Found]
) -> Found:
    """An `Exact` kernel if that suits the standardised sample best. If not, what `otherwise` finds."""
    smooth, rows = [profile for profile in SMOOTH if profile in families], independent(sample)
    features, steps = sample.x.shape[1], round(effort * STEPS)
    if not (smooth and steps and features <= MOST_FEATURES and len(rows) >= FEWEST_ROWS):
        return otherwise()
    some, usual = moved(rows[:FULL_ROWS], np), None
    start = Process.of(smooth[0], np.full(features, 2 * features**0.5), FIRST_RIDGE)
    probe = most_likely(start, some[:PROBE_ROWS], steps)
    if probe.error < PROMISING_ERROR and probe.noise < PROMISING_NOISE:
        start = probe.process
    else:  # the probe's rows may be too few to resolve the target
        usual = otherwise()
        unresolved = len(rows) > PROBE_ROWS and usual.ridge < PROMISING_RIDGE
        if not (unresolved and left_out_squares(usual, some).mean() < PROMISING_ERROR):
            return usual
        start = Process.of(smooth[0], weighted_sum(usual.parts).lengthscale.clip(*np.exp(LOG_SCALES)), FIRST_RIDGE)
    best = _likeliest_family(smooth, some, start, steps)
    if best.process.ridge > EXACT_RIDGE:
        return usual or otherwise()
    if getattr(lines := in_patches(sample), "patched", False):
        # Further rows add detail only along the lines, and rounding then shortens the scales across them.
        process = probe.process if usual is None else best.process
        rivals = Exact.like(replace(process, ridge=max(process.ridge, LINES_RIDGE))), usual or otherwise()
        return min(rivals, key=lambda found: _between_patches(found, lines))
    process, error = best.process, best.error
    many = moved(rows[:SCANNED_ROWS], np)
    if may_sum and len(rows) >= FULL_ROWS + 2 * HARD_ROWS:
        process, error = _with_detail(process, many, steps)
    if len(rows) >= 2 * FULL_ROWS:
        process, error = _shortened(process, many)
    # More rows may resolve what looks like noise to these few.
    if usual is None and error < DECISIVE_ERROR * len(some) / len(rows):
        return Exact.like(process)
    usual = usual or otherwise()
    exact_error, usual_error = (left_out_squares(found, rows).mean() for found in (Exact.like(process), usual))
    return Exact.like(process) if exact_error < WORTH_FLOAT64 * usual_error else usual


def _between_patches(found: Found, lines: Sample) -> float:
    """The squared error where whole patches are left out. Neighbours on a row's own line would flatter any kernel."""
    assert isinstance(lines, LearningSample) and lines.group is not None
    some = moved(lines[: 2 * FULL_ROWS], np)
    parts = to_host(lines.group[: 2 * FULL_ROWS]) % PATCH_FOLDS
    folds = (residuals(found, some[parts != part], some[parts == part]) for part in np.unique(parts))
    return float(np.mean(np.concatenate(list(folds)) ** 2))


def _likeliest_family(smooth: list[Profile], sample: Sample, start: Process, steps: int) -> Likelihood:
    best = most_likely(start, sample, steps)
    for profile in smooth[1:]:
        rougher = Process.of(profile, ROUGHER_SCALE * best.process.lengthscales[0], FIRST_RIDGE)
        if likelihood(rougher, sample).error < best.error:
            best = min(best, most_likely(rougher, sample, steps), key=lambda each: each.loss)
    return best


def _with_detail(process: Process, sample: Sample, steps: int) -> tuple[Process, float]:
    """With a second, shorter part if that predicts other rows better. And the mean squared error on those.

    What the ridge takes for noise on a few hundred rows is detail that more rows resolve. It lies in a few corners,
    which a random sample misses, so the rows that are predicted worst are added.
    """
    chosen = np.arange(FULL_ROWS)
    for _ in range(min(HARD_ROUNDS, (len(sample) - FULL_ROWS) // (2 * HARD_ROWS))):
        chosen = _with_hard_rows(process, sample, chosen, HARD_ROWS)
    others = np.setdiff1d(np.arange(len(sample)), chosen)
    shorter = np.minimum(process.lengthscales[0] / 4, 2 * sample.x.shape[1] ** 0.5)
    start = process.plus(matern52, shorter, DETAIL * process.ridge, max(process.ridge / DETAIL, LEAST_RIDGE))
    detailed = most_likely(start, sample[chosen], steps).process
    before, after = (float(_squares(each, sample[chosen], sample[others]).mean()) for each in (process, detailed))
    return (detailed, after) if after < WORTH_DETAIL * before else (process, before)


def _shortened(process: Process, sample: Sample) -> tuple[Process, float]:
    """With the length scales that predict other rows best from many, and the mean squared error of that.

    The longer they are, the less of the kernel's spectrum lies above rounding. More rows need more of it.
    """
    held = len(sample) // 5
    process, others, pool = replace(process, ridge=max(process.ridge, LEAST_RIDGE)), sample[:held], sample[held:]
    half = SHORTENED_ROWS // 2
    fitted = pool if len(pool) <= SHORTENED_ROWS else pool[_with_hard_rows(process, pool, np.arange(half), half)]
    error = float(_squares(process, fitted, others).mean())
    for _ in range(SHORTENINGS):
        shorter = replace(process, lengthscales=SHORTENING * process.lengthscales)
        if not (trial := float(_squares(shorter, fitted, others).mean())) < error:
            break
        process, error = shorter, trial
    return process, error


def _with_hard_rows(process: Process, sample: Sample, chosen: Array, count: int) -> Array:
    """Those row numbers, and so many of the rows that a fit to them predicts worst."""
    others = np.setdiff1d(np.arange(len(sample)), chosen)
    return np.append(chosen, others[np.argsort(-_squares(process, sample[chosen], sample[others]))[:count]])


def _squares(process: Process, fitted: Sample, sample: Sample) -> Array:
    """Of the residuals of a fit to other rows."""
    return sample.weight * (residuals(Exact.like(process), fitted, sample) ** 2).mean(axis=1)
