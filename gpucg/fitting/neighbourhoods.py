"""Leave-one-out error of kernel ridge on small blocks of neighbouring rows.

A block of neighbours is as dense as the data, so it shows the fine structure that the full fit will see and a
uniform subsample of the same size would not. Its error stands in for the full fit's at a tiny fraction of the cost.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpucg.operators.linalg import add_to_diagonal, inverse_cholesky
from gpucg_kernels.arrays import Array, namespace, on_device, squared_norms, to_host
from gpucg_kernels.dense import block, diagonal, squared_distances
from gpucg_kernels.formulas import Profile
from gpucg_kernels.threads import in_order

RIDGES = np.logspace(2, -10, 49)
"""Candidates for the ridge, relative to k(x, x)."""
LEAST_FREEDOM = 1 / 16
"""A block that uses fewer degrees of freedom per row spans too little of the target to judge a length scale by."""


@dataclass(frozen=True)
class Sample:
    x: Array
    y: Array
    """(rows, targets), each with mean 0 and variance 1."""
    weight: Array

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Array) -> "Sample":
        return Sample(self.x[rows], self.y[rows], self.weight[rows])


class Neighbours:
    def __init__(self, points: Array) -> None:
        self.xp = namespace(points)
        self.points = points - points.mean(axis=0)
        self.half_norms = squared_norms(self.points) / 2

    def blocks(self, seed: tuple[int, ...], count: int, size: int, spread: float = 1.0) -> Array:
        """(count, size) row numbers: each block is drawn from the `spread` · `size` rows nearest a random one."""
        xp, random, rows = self.xp, np.random.default_rng(seed), len(self.points)
        size, reach = min(size, rows), min(int(size * spread), rows)
        if reach == rows:
            return xp.asarray(np.stack([random.choice(rows, size, replace=False) for _ in range(count)]))
        distances = self.half_norms - self.points[xp.asarray(random.integers(rows, size=count))] @ self.points.T
        # CuPy's partition is made for a handful of neighbours, and its sort is quick.
        order = xp.argsort(distances, axis=1) if on_device(distances) else np.argpartition(distances, reach, axis=1)
        nearest = xp.sort(order[:, :reach], axis=1)
        return nearest[:, xp.asarray(random.choice(reach, size, replace=False))]


class RidgeCurve(NamedTuple):
    """Means over the blocks' rows, for each of `RIDGES`."""

    error: Array
    freedom: Array


def ridge_curve(profile: Profile, blocks: Sample) -> RidgeCurve:
    """Leave-one-out error for every candidate ridge, from one eigendecomposition a block."""
    kappa = float(diagonal(profile, blocks.x).mean()) or 1.0
    # Small eigenproblems are faster on the host than on a GPU.
    x, roots = to_host(blocks.x), np.sqrt(to_host(blocks.weight))[:, :, None]
    targets = to_host(blocks.y) * roots

    def curve(index: int) -> Array:
        values, vectors = np.linalg.eigh(block(profile, x[index], x[index]) * (roots[index] / kappa) * roots[index].T)
        inverse = 1 / (values.clip(0)[:, None] + RIDGES)
        precision = vectors**2 @ inverse
        dual = vectors @ (inverse * (vectors.T @ targets[index]).T[:, :, None])
        return np.stack([((dual / precision) ** 2).mean(axis=(0, 1)), 1 - (RIDGES * precision).mean(axis=0)])

    return RidgeCurve(*np.mean(list(in_order(curve, range(len(x)))), axis=0))


def best_ridge(curve: RidgeCurve, floor: float = 0.0, slack: float = 1e-3) -> int:
    """The index of the largest ridge that does about as well as any above `floor`."""
    error = curve.error[floor <= RIDGES]
    return int(np.argmax(error <= error.min() * (1 + slack)))


class LeaveOneOut:
    """The residuals of blocks at one ridge, and the gradient of their squares."""

    def __init__(self, profile: Profile, blocks: Sample, ridge: float) -> None:
        xp = namespace(blocks.x)
        self.profile, self.blocks = profile, blocks
        self.ridges = ridge * float(profile(np.zeros(1), np)[0]) / blocks.weight
        self.r2 = squared_distances(blocks.x, blocks.x)
        self.gram = profile(self.r2, xp)
        factor = inverse_cholesky(add_to_diagonal(self.gram.copy(), self.ridges))
        self.inverse = factor.swapaxes(1, 2) @ factor
        self.precision = xp.diagonal(self.inverse, axis1=1, axis2=2)[:, :, None]
        self.dual = self.inverse @ blocks.y
        self.residuals = self.dual / self.precision
        self.squares = blocks.weight * (self.residuals**2).sum(axis=2)
        self.freedom = 1 - self.ridges * self.precision[:, :, 0]

    def gradient(self) -> tuple[Array, Array]:
        """Of half the sum of `squares`, with respect to the points and to the logarithm of the ridge."""
        xp, points = namespace(self.r2), self.blocks.x - self.blocks.x[:, :1]
        pull = self.inverse @ (self.blocks.weight[:, :, None] * self.residuals / self.precision)
        push = self.inverse * xp.sqrt(self.squares[:, :, None] / self.precision).swapaxes(1, 2)
        by_entry = push @ push.swapaxes(1, 2)
        by_entry -= (
            xp.concatenate([pull, self.dual], axis=2) @ xp.concatenate([self.dual, pull], axis=2).swapaxes(1, 2) / 2
        )
        by_ridge = (xp.diagonal(by_entry, axis1=1, axis2=2) * self.ridges).sum()
        step = self.r2 * 1e-4 + 1e-9  # a difference quotient serves every profile, the user's too
        by_entry *= (self.profile(self.r2 + step, xp) - self.gram) / step
        return 4 * (by_entry.sum(axis=2, keepdims=True) * points - by_entry @ points), by_ridge


def float32_blur(rows: int, freedom: Array | float = 0.0) -> Array:
    """The ridge, relative to k(x, x), at which float32 rounding would add as much error again to the predictions.

    Rounding adds about 4e-7 times the coefficients' norm, and a coefficient is a residual · (1 − freedom) / ridge.
    """
    return 4e-7 * rows**0.5 * np.maximum(1 - freedom, 0.05)


def least_learned_ridge(rows: int, freedom: float) -> float:
    """Longer scales with a smaller ridge give almost the same model, but one that float32 cannot hold."""
    return float(25 * float32_blur(min(rows, 10**6), freedom))


def estimate_ridge(
    profile: Profile, sample: Sample, rows: int, precision: str, seed: int, learned: float | None, blocks: int
) -> tuple[float, bool]:
    """The ridge that suits these points, and whether it needs float64 products.

    One that was `learned` with the length scales has seen far more blocks, so it stands unless float32 held it up.
    """
    kappa = float(diagonal(profile, sample.x).mean()) or 1.0
    neighbours, spread = Neighbours(sample.x), 1.0
    size = 192
    most = min(-(-len(sample) // size), blocks)
    while True:
        curve = ridge_curve(profile, sample[neighbours.blocks((seed,), min(most, 24), size, spread)])
        if curve.freedom[best_ridge(curve)] >= LEAST_FREEDOM or spread * size >= len(sample):
            break
        spread *= 8
    # Near a small ridge the curve is flat, and the solve will be long, so more blocks are both needed and cheap.
    if most > 24 and not learned and RIDGES[best_ridge(curve)] < 0.01:
        curve = ridge_curve(profile, sample[neighbours.blocks((seed,), most, size, spread)])
    blurred = curve._replace(error=curve.error * (1 + (float32_blur(rows, curve.freedom) / RIDGES) ** 2))
    single, double = best_ridge(blurred, float32_blur(rows) / 5), best_ridge(curve, 1e-5 * float32_blur(rows))
    freedom = curve.freedom[np.argmax((learned or 0) >= RIDGES)]
    if learned and learned > 3 * least_learned_ridge(rows, freedom):
        return kappa * learned, precision == "float64"
    if precision == "float64" or (precision == "auto" and blurred.error[single] > 1.05 * curve.error[double]):
        return kappa * min(float(RIDGES[double]), learned or np.inf), True
    if learned:  # a model that nearly interpolates has small coefficients, so rounding allows it a smaller ridge
        return kappa * float(np.clip(0 if freedom > 0.7 else RIDGES[single], learned / 5, learned)), False
    return kappa * float(RIDGES[single]), False
