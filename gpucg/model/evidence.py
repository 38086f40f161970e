"""The rows that a model keeps to judge its own errors by. There are never many, however large the data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, TypeAlias

import numpy as np

from gpucg.model.expansion import Expansion
from gpucg.model.functions import Function
from gpucg.runtime.records import Axes
from gpucg.uncertainty import intervals, probabilities
from gpucg.uncertainty.intervals import Folding, Intervals
from gpucg.uncertainty.probabilities import Probabilities
from gpucg.uncertainty.shapes import Known, Sites
from gpucg_kernels.arrays import Array, is_sparse, namespace

MOST_FEATURES = 256
"""Among more, the second fit would not find those that set the noise."""
ROUNDING = 1e-9

Refit: TypeAlias = Callable[[Array, Array, Array, Array], Array]
"""From rows, their targets and their weights to predictions at other rows, by a fit that learns everything anew."""


@dataclass(frozen=True)
class Labels:
    """For a classifier. The rows are those of its residuals."""

    indicators: Annotated[Array, Axes("ht")]
    weights: Annotated[Array, Axes("h")]
    shares: Annotated[Array, Axes("c")]
    """Of each class among all the training rows."""

    def probabilities(self, residuals: Array) -> Probabilities:
        return probabilities.calibrate(self.indicators - residuals, self.indicators, self.weights, self.shares)


@dataclass(frozen=True)
class Examples:
    """For a regressor: the held-out rows of its residuals, and then some others of its training rows."""

    predictions: Annotated[Array, Axes("ht")]
    """Of the held-out rows, each by its own fold, less the offset."""
    folds: Annotated[Array, Axes("h")]
    unseen_fold: int
    """The one that the geometry was learned without."""
    others: Annotated[Array, Axes("o")]
    """Their numbers among the function's points."""
    weights: Annotated[Array, Axes("e")]
    parts: Annotated[Array, Axes("e")]
    """Rows that are related, by a group or by their order, are in the same one of a few parts."""
    tuned: float
    forward: bool
    """Both are as in `Folding`."""
    refitted: bool
    """Whether these are all the rows, and so few that the folds' residuals are better made anew."""
    X: Annotated[Array, Axes("ed")] = None
    """None under a precomputed kernel."""

    def intervals(self, function: Function, residuals: Array, backend: str, refit: Refit) -> list[Intervals]:
        """For each target."""
        predictions, variances = self.predictions, np.zeros(residuals.shape)
        noise = np.abs(residuals).max(axis=0) ** 2  # any unit will do where there is no variance
        overconfidence = np.ones(len(noise))
        if self.X is not None:
            noise, overconfidence = function.noise(backend), function.overconfidence(backend)
            for fold in np.unique(self.folds):
                rows = np.flatnonzero(self.folds == fold)
                variances[rows] = function.variance(self.X[rows], backend, int(fold), quick=True)
        if self.refitted:
            residuals = self._honest_residuals(predictions + residuals, refit)
        if len(self.others):
            assert isinstance(function, Expansion)
            pairs = zip((predictions, residuals, variances), function.left_out(self.others, backend), strict=True)
            predictions, residuals, variances = map(np.concatenate, pairs)
        # These predictions are targets less residuals. The rounding error of a flat fit's would betray the targets.
        predictions = predictions * (np.abs(predictions) > ROUNDING * np.abs(residuals).max(axis=0))
        sites = _by_target(self.X, predictions, variances)
        known = [Known(at, own, self.weights, self.parts) for at, own in zip(sites, residuals.T, strict=True)]
        folding = Folding(self.folds == self.unseen_fold, 0 if self.refitted else self.tuned, self.forward)
        return [intervals.calibrate(*own, folding) for own in zip(known, noise, overconfidence, strict=True)]

    def sites(self, function: Function, X: Array, predictions: Array, backend: str) -> list[Sites]:
        """New rows, as each target's intervals take them."""
        if self.X is None:
            return _by_target(None, predictions, namespace(X).zeros(predictions.shape))
        return _by_target(X, predictions, function.variance(X, backend, quick=True))

    def _honest_residuals(self, y: Array, refit: Refit) -> Array:
        """A geometry that was learned on a few rows fits them far better than it does new ones."""
        residuals = np.empty_like(y)
        for fold in np.unique(self.folds):
            held, rest = np.flatnonzero(self.folds == fold), np.flatnonzero(self.folds != fold)
            residuals[held] = y[held] - refit(self.X[rest], y[rest], self.weights[rest], self.X[held])
        return residuals


def _by_target(X: Array | None, predictions: Array, variances: Array) -> list[Sites]:
    features = None
    if X is not None and X.shape[1] <= MOST_FEATURES:
        features = (X.toarray() if is_sparse(X) else X).astype(float)
    return [Sites(*pair, features) for pair in zip(predictions.T, variances.T, strict=True)]
