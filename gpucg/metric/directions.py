"""Find the few directions along which the target varies, among many features. Samples here are on the host.

New directions come from the first and second moments of the residuals. Gauss-Newton steps on a pilot fit then turn
all of them at once, and those that held-out rows do not need are dropped.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.sparse.linalg import LinearOperator, lsqr

from gpucg.data.rows import Sample
from gpucg.metric.contest import beats
from gpucg.metric.pilot import CENTRES, Pilot, leading_signals
from gpucg.metric.screening import SURE
from gpucg.operators.linalg import add_to_diagonal
from gpucg_kernels.arrays import Array

MOST_RANK, MOST_TARGETS, ROUNDS, STEPS, INNER_STEPS = 8, 8, 4, 12, 4
ROWS_PER_FEATURE = 4
"""With fewer, even one direction cannot be estimated."""
SHRINKAGE = 0.01
"""Added to the features' correlation matrix, so that whitening does not blow up what hardly varies."""
ABOVE_CHANCE = 1.15
"""How far an eigenvalue must exceed the largest that shuffled residuals give."""
LEAST_SLOPE = 0.02
"""Of the mean squared slope. It damps the turning of a direction along which the fit is flat."""
WORTH_A_STEP = 0.995
FINE_CENTRES = 512
OUTLYING = 30
"""A squared residual this many times the median one has half the weight."""


class Fit(NamedTuple):
    basis: Array
    """Orthonormal directions among the whitened features, as columns, the steepest first."""
    pilot: Pilot

    def squares(self, sample: Sample) -> Array:
        return self.pilot.squares(_projected(sample, self.basis))


@dataclass(frozen=True)
class Directions:
    whitening: Array
    basis: Array

    @property
    def matrix(self) -> Array:
        """(features, directions)"""
        return self.whitening @ self.basis

    def refined(self, sample: Sample, effort: float) -> "Directions":
        """With a finer pilot, and less weight on the rows that it cannot follow, which would only add noise."""
        sample = _whitened(sample, self.whitening)
        squares = (Pilot.tuned(_projected(sample, self.basis)).residuals ** 2).mean(axis=1)
        weight = sample.weight / (1 + (squares / (OUTLYING * np.median(squares) + 1e-300)) ** 2)
        return replace(self, basis=_turned(replace(sample, weight=weight), self.basis, effort, FINE_CENTRES).basis)


def find_directions(
    seen: Sample, unseen: Sample, seed: int, effort: float, promising: Callable[[float], bool] = lambda error: True
) -> Directions | None:
    """None if there are no such directions, they are not few, or the error along the first is not `promising`."""
    rows, features = seen.x.shape
    if rows < ROWS_PER_FEATURE * features or seen.y.shape[1] > MOST_TARGETS:
        return None
    factor = np.linalg.cholesky(add_to_diagonal(seen.x.T @ seen.x / rows, SHRINKAGE))
    whitening = scipy.linalg.solve_triangular(factor, np.eye(features), lower=True).T
    seen, unseen = _whitened(seen, whitening), _whitened(unseen, whitening)
    random, basis, residuals = np.random.default_rng((seed, 5)), np.zeros((features, 0)), seen.y
    squares = unseen.weight * (unseen.y**2).mean(axis=1)
    for _ in range(ROUNDS):
        new = _new_directions(seen, residuals, basis, random)
        if new.shape[1] > MOST_RANK:
            return None
        if not new.shape[1] or basis.shape[1] == MOST_RANK:
            break
        if not (basis.shape[1] or promising(Pilot.tuned(_projected(seen, np.linalg.qr(new)[0])).error)):
            return None
        fit = _pruned(_turned(seen, np.hstack([basis, new])[:, :MOST_RANK], effort), seen, unseen, effort)
        if not beats(fit.squares(unseen), squares):
            break
        basis, residuals, squares = fit.basis, fit.pilot.residuals, fit.squares(unseen)
    return Directions(whitening, basis) if basis.shape[1] else None


def _whitened(sample: Sample, whitening: Array) -> Sample:
    return replace(sample, x=sample.x.astype(np.float32) @ whitening.astype(np.float32))


def _projected(sample: Sample, basis: Array) -> Sample:
    return replace(sample, x=(sample.x @ basis.astype(np.float32)).astype(float))


def _new_directions(sample: Sample, residuals: Array, basis: Array, random: np.random.Generator) -> Array:
    """Those across `basis` in which the residuals, or else their sizes, have more slope or curvature than chance."""
    x, features = sample.x, sample.x.shape[1]
    signals = np.tanh(leading_signals(residuals, sample.weight, MOST_RANK) / 2).astype(np.float32)
    across, found = np.eye(features) - basis @ basis.T, [basis[:, :0]]
    for values in (signals, abs(signals)):
        values = values - values.mean(axis=0)
        slopes = across @ (x.T @ values)
        chance = (values**2).sum(axis=0) * (features + SURE * (2 * features) ** 0.5)
        found.append(slopes[:, (slopes**2).sum(axis=0) > chance])
        for signal in values.T[:1]:
            real, shuffled = (
                across @ (x.T @ (x * each[:, None])) @ across for each in (signal, random.permutation(signal))
            )
            curvatures, vectors = np.linalg.eigh(real)
            order = np.argsort(-abs(curvatures))
            found.append(
                vectors[:, order[abs(curvatures[order]) > ABOVE_CHANCE * abs(np.linalg.eigvalsh(shuffled)).max()]]
            )
        if any(each.size for each in found):
            break
    return np.hstack(found)


def _turned(sample: Sample, basis: Array, effort: float, centres: int = CENTRES) -> Fit:
    basis = np.linalg.qr(basis)[0]
    pilot = Pilot.tuned(_projected(sample, basis), centres)
    for _ in range(round(effort * STEPS)):
        turned = np.linalg.qr(basis + _gauss_newton_step(sample, basis, pilot))[0]
        trial = Pilot.fit(_projected(sample, turned), pilot.length, centres)
        gained = trial.error < WORTH_A_STEP * pilot.error
        if trial.error < pilot.error:
            basis, pilot = turned, trial
        if not gained:
            break
    basis = basis @ np.linalg.svd(_slopes(sample, basis, pilot).reshape(-1, basis.shape[1]), full_matrices=False)[2].T
    return Fit(basis, Pilot.fit(_projected(sample, basis), pilot.length, centres))


def _slopes(sample: Sample, basis: Array, pilot: Pilot) -> Array:
    return pilot.slopes(_projected(sample, basis).x) * sample.weight[:, None, None] ** 0.5


def _gauss_newton_step(sample: Sample, basis: Array, pilot: Pilot) -> Array:
    """With whitened features and slopes its least-squares problem is nearly orthogonal, so a few steps solve it."""
    x, slopes = sample.x, _slopes(sample, basis, pilot)
    flat = slopes.reshape(-1, basis.shape[1])
    values, vectors = np.linalg.eigh(flat.T @ flat)
    whitening = vectors / np.sqrt(values + LEAST_SLOPE * values.mean() + np.finfo(float).tiny)
    slopes = (slopes @ whitening).astype(np.float32)

    def forward(step: Array) -> Array:
        return (slopes * (x @ step.reshape(basis.shape).astype(np.float32))[:, None]).sum(axis=2).ravel()

    def backward(residuals: Array) -> Array:
        return (x.T @ (slopes * residuals.reshape(len(x), -1, 1).astype(np.float32)).sum(axis=1)).ravel()

    jacobian = LinearOperator((len(flat), basis.size), forward, backward, dtype=float)
    residuals = pilot.residuals * sample.weight[:, None] ** 0.5
    return lsqr(jacobian, residuals.ravel(), iter_lim=INNER_STEPS)[0].reshape(basis.shape) @ whitening.T


def _pruned(fit: Fit, seen: Sample, unseen: Sample, effort: float) -> Fit:
    while fit.basis.shape[1] > 1:
        fewer = _turned(seen, fit.basis[:, :-1], effort)
        if beats(fit.squares(unseen), fewer.squares(unseen)):
            break
        fit = fewer
    return fit
