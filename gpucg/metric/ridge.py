"""The ridge: what is added to the diagonal of K, for rows whose weights have mean 1.

Every ridge that a solver is given comes from here, in that unit.
"""

from dataclasses import dataclass

import numpy as np

from gpucg.data.rows import Sample
from gpucg.metric.leave_one_out import RIDGES, RidgeCurve, ridge_curve
from gpucg.metric.lines import in_patches
from gpucg.metric.neighbours import LEAST_FREEDOM, Neighbours, least_spread
from gpucg.operators.protocols import Kernel
from gpucg_kernels.arrays import Array

BLOCK_ROWS = 192
USUAL_BLOCKS = 24
SMALL_RIDGE = 0.01
"""Below this fraction of k(x, x) the curve is flat and the solve long, so more blocks are both needed and cheap."""
WORTH_FLOAT64 = 1.05
"""The factor by which float32 must raise the squared error."""
CLEAR_OF_ROUNDING = 3
"""A learned ridge this many times the least allowed was not held up by it."""
RIVAL_FACTORS = np.array([1.0, 0.1, 0.3, 3.0, 10.0])
"""Multiples of the ridge that held-out rows may prefer to it."""


@dataclass(frozen=True)
class Ridge:
    value: float
    needs_float64: bool
    """Whether float32 products would swamp a ridge this small."""


def rounding_ridge(rows: int, freedom: Array | float = 0.0) -> Array:
    """The fraction of k(x, x) at which float32 rounding would add as much error again to the predictions.

    Rounding adds about 4e-7 times the coefficients' norm, and a coefficient is a residual · (1 − freedom) / ridge.
    """
    return 4e-7 * rows**0.5 * np.maximum(1 - freedom, 0.05)


def least_learned_ridge(rows: int, freedom: float) -> float:
    """Longer scales with a smaller ridge give almost the same model, but one that float32 cannot hold."""
    return float(25 * rounding_ridge(min(rows, 10**6), freedom))


def given_ridge(alpha: float, mean_weight: float, rows: int) -> Ridge:
    """`alpha` is `KernelRidge`'s, which goes with the weights as the user gave them."""
    value = alpha / mean_weight
    return Ridge(value, bool(value < 100 * rounding_ridge(rows)))


def ridge_path(kappa: float, mean_weight: float, rows: int) -> Array:
    """Four ridges to a decade, from K's trace downwards, each a round `alpha`."""
    top, bottom = np.ceil(np.log10(kappa * mean_weight * rows)), np.log10(kappa * mean_weight) - 7.1
    return 10 ** np.arange(top, bottom, -0.25) / mean_weight


def estimate_ridge(
    kernel: Kernel, sample: Sample, rows: int, precision: str, seed: int, learned: float | None, most_blocks: int
) -> Ridge:
    """The ridge that suits these points.

    One that was `learned` with the length scales, as a fraction of k(x, x), has seen far more blocks. It stands unless
    float32 held it up.
    """
    if learned and learned > CLEAR_OF_ROUNDING * least_learned_ridge(rows, 0.0):
        fraction, needs_float64 = learned, False
    else:
        curve = kernel_curve(kernel, sample, seed, most_blocks, thorough=not learned)
        fraction, needs_float64 = _fraction(curve, rows, precision, learned)
    return Ridge(fraction * (float(kernel.diagonal(sample.x).mean()) or 1.0), needs_float64)


def kernel_curve(
    kernel: Kernel, sample: Sample, seed: int, most_blocks: int = USUAL_BLOCKS, thorough: bool = False
) -> RidgeCurve:
    """The error for every candidate ridge, on blocks of the kernel's points that are wide enough to judge by."""
    sample = in_patches(sample)
    neighbours, spread = Neighbours(sample, sample.x), least_spread(sample, BLOCK_ROWS)
    most_blocks = min(-(-len(sample) // BLOCK_ROWS), most_blocks)

    def on_blocks(count: int) -> RidgeCurve:
        blocks = neighbours.blocks((seed,), count, BLOCK_ROWS, spread)
        return ridge_curve(kernel.block(blocks.x, blocks.x), blocks, blocks.held)

    curve = on_blocks(min(most_blocks, USUAL_BLOCKS))
    while curve.freedom[curve.best()] < LEAST_FREEDOM and spread * BLOCK_ROWS < len(sample):
        spread *= 8
        curve = on_blocks(min(most_blocks, USUAL_BLOCKS))
    if thorough and most_blocks > USUAL_BLOCKS and RIDGES[curve.best()] < SMALL_RIDGE:
        return on_blocks(most_blocks)
    return curve


def _fraction(curve: RidgeCurve, rows: int, precision: str, learned: float | None) -> tuple[float, bool]:
    freedom = curve.freedom[np.argmax((learned or 0) >= RIDGES)]
    if learned and learned > CLEAR_OF_ROUNDING * least_learned_ridge(rows, freedom):
        return learned, False
    rounded = curve._replace(error=curve.error * (1 + (rounding_ridge(rows, curve.freedom) / RIDGES) ** 2))
    single, double = rounded.best(rounding_ridge(rows) / 5), curve.best(1e-5 * rounding_ridge(rows))
    float32_harms = rounded.error[single] > WORTH_FLOAT64 * curve.error[double]
    if precision == "float64" or (precision == "auto" and float32_harms):
        return min(float(RIDGES[double]), learned or np.inf), True
    if not learned:
        return float(RIDGES[single]), False
    # A model that nearly interpolates has small coefficients, so rounding allows it a smaller ridge.
    return float(np.clip(0 if freedom > 0.7 else RIDGES[single], learned / 5, learned)), False
