"""A fitted kernel expansion, read as the mean of a Gaussian process.

Its covariance is amplitude · k and its noise has the variance amplitude · ridge. The mean depends only on the ridge.
The amplitude is the one at which leave-one-out residuals are as large as the process expects.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np

from gpucg.data.rows import Sample
from gpucg.data.weights import priority_sample
from gpucg.metric.ridge import USUAL_BLOCKS, estimate_ridge
from gpucg.metric.sparse import sparse_ridge
from gpucg.operators.protocols import Kernel
from gpucg.runtime.records import Axes
from gpucg.uncertainty.exact import ExactVariance
from gpucg.uncertainty.spread import COVERAGE
from gpucg.uncertainty.variance import FEW_ROWS, MANY_CELLS, MANY_ROWS, Moves, Variances
from gpucg.uncertainty.weighting import conformal_quantile, counted, normal_reach
from gpucg_kernels.arrays import Array, is_sparse, namespace, to_host

MOST_FEW_ROWS = 2**14
SMALLEST_RIDGE = 1e-8
GAP_REGIONS = 8
LEAST_IMPORTANCE = 0.25
"""Of a row with no residual, beside the mean."""


@dataclass(frozen=True)
class Observations:
    """The rows that an expansion was fitted to, on the host."""

    targets: Annotated[Array, Axes("rt")]
    """Less their offset."""
    ridges: Annotated[Array, Axes("t")]
    """0 for a fit that had none."""
    excluded: Annotated[Array, Axes("fr")]
    """1 where a fold did not train on a row."""
    weights: Annotated[Array, Axes("r")] = None
    """They add up to the number of rows that were fitted."""
    points: Annotated[Array, Axes("rp")] = None
    """Only if the expansion's points are not its rows. These are then a sample of the rows."""
    held: Annotated[Array, Axes("h")] = None
    """Some of the rows, if they were held out at random."""
    residuals: Annotated[Array, Axes("ht")] = None
    """Theirs."""
    in_cell: bool = False
    """Whether the expansion is one of many, so that each may cost only a little."""

    @property
    def interpolates(self) -> bool:
        """Whether a ridge is so small that an approximate variance cannot give leave-one-out residuals."""
        return bool(((self.ridges > 0) & (self.ridges < SMALLEST_RIDGE)).any())


class LeftOut(NamedTuple):
    """What a fit without a row would make of it. Each is (rows, targets), on the host."""

    predictions: Array
    residuals: Array
    variances: Array


class Posterior:
    def __init__(
        self, kernel: Kernel, seen: Observations, points: Array, coefficients: Array, mean: Callable[[Array], Array]
    ) -> None:
        """`points` are those of the rows `seen`, on the device that is to compute. `mean` maps points to values."""
        self.kernel, self.seen, self.points, self.coefficients, self.mean = kernel, seen, points, coefficients, mean
        self.xp = namespace(points)
        self.weights = np.ones(len(seen.targets)) if seen.weights is None else seen.weights
        self.rows = counted(self.weights)
        self.effort = MANY_CELLS if seen.in_cell else FEW_ROWS if len(self.rows) <= MOST_FEW_ROWS else MANY_ROWS
        if is_sparse(points):  # their neighbourhoods go one at a time, which is slower than a whole factor
            self.effort = self.effort._replace(exact_rows=self.effort.most_exact_rows)
        self.ridges = np.array([ridge or self._suitable_ridge(target) for target, ridge in enumerate(seen.ridges)])

    @cached_property
    def noise(self) -> Array:
        """Each target's variance, on the host."""
        return self._amplitudes * self._usual_ridges

    def variance(self, x: Array, fold: int | None, quick: bool) -> Array:
        """(rows, targets). With a `fold`, it is given only the rows that the fold trained on."""
        if fold is None:
            unit = self._by_ridge(lambda ridge: self._variances[ridge].graded(quick).at(x))
        elif len(rows := self.rows[self.seen.excluded[fold, self.rows] == 0]):
            unit = self._by_ridge(lambda ridge: self._of_fold(rows, ridge).graded(quick).at(x))
        else:
            return self.prior_variance(x)
        return unit * self.xp.asarray(self._amplitudes)

    def prior_variance(self, x: Array) -> Array:
        return self.kernel.diagonal(x)[:, None] * self.xp.asarray(self._amplitudes)

    def left_out(self, rows: Array) -> LeftOut:
        residuals, variances = self._left_out(rows, quick=True)
        return LeftOut(self.seen.targets[rows] - residuals, residuals, variances * self._amplitudes)

    def overconfidence(self, target: int) -> float:
        """By what factor the deviation is too small when whole regions are left out. The amplitude saw no such gaps."""
        exact, y, weights = self._on_sample(target, 2 * self.effort.probed_rows)
        reach = conformal_quantile(np.abs(exact.gap_residuals(y, GAP_REGIONS)), weights, COVERAGE)
        return reach / (normal_reach(COVERAGE) * float(self._amplitudes[target]) ** 0.5 or 1.0)

    @cached_property
    def _usual_ridges(self) -> Array:
        """For a row of the usual weight. The ridges go with weights whose mean is 1 with the absent rows."""
        return self.ridges * len(self.rows) / len(self.weights)

    @cached_property
    def _amplitudes(self) -> Array:
        if self.seen.interpolates or not self.seen.ridges.all():
            return np.array([self._own_amplitude(target) for target in range(len(self.ridges))])
        # Rows with large residuals make most of the mean, so they are the likeliest to be probed.
        weights = self.weights[self.rows]
        if self.seen.points is None:
            sizes = np.abs(self.coefficients.T[self.rows] / weights[:, None])
        else:
            sizes = np.abs(self._misfits(self.rows))
        squares = (sizes / np.maximum(sizes.max(axis=0), np.finfo(float).tiny)) ** 2
        shares = (squares / np.maximum(squares.mean(axis=0), 1 / len(squares))).mean(axis=1)
        probed, repeats = priority_sample(weights * (shares + LEAST_IMPORTANCE), self.effort.probed_rows)
        residuals, variances = self._left_out(self.rows[probed], quick=False)
        return (repeats * weights[probed] / weights.sum()) @ (residuals**2 / (variances + self._usual_ridges))

    def _own_amplitude(self, target: int) -> float:
        """From the process's own residuals, on a sample. A fit without a ridge is not quite the process's mean."""
        exact, y, weights = self._on_sample(target, 4 * self.effort.probed_rows)
        variances = to_host(exact.left_out(self.xp.arange(len(y)))) + self._usual_ridges[target]
        return float(np.average(to_host(exact.left_out_residuals(y)) ** 2 / variances, weights=weights))

    def _on_sample(self, target: int, count: int) -> tuple[ExactVariance, Array, Array]:
        """The process on at most `count` rows, their targets, and the weight that each stands for."""
        drawn, repeats = priority_sample(self.weights[self.rows], count)
        rows = self.rows[drawn]
        exact = ExactVariance(*self._given(rows, self.ridges[target] * self.weights.mean()))
        return exact, self.xp.asarray(self.seen.targets[rows, target]), self.weights[rows] * repeats

    def _left_out(self, rows: Array, quick: bool) -> tuple[Array, Array]:
        """Residuals, and variances at amplitude 1."""
        grades = {ridge: own.quick if quick else own.careful for ridge, own in self._variances.items()}
        variances = to_host(self._by_ridge(lambda ridge: grades[ridge].left_out(self._places(rows))))
        if self.seen.points is None:  # a row moves its own prediction by its coefficient times that variance
            return self._misfits(rows) + self.coefficients.T[rows] * variances, variances
        leverage = np.median(variances / (variances + self._usual_ridges), axis=0)
        most_leverage = self.coefficients.shape[1] / self.weights.sum()  # each centre is one degree of freedom at most
        return self._misfits(rows) / (1 - np.minimum(leverage, most_leverage)), variances

    def _misfits(self, rows: Array) -> Array:
        return self.seen.targets[rows] - to_host(self.mean(self.points[self.xp.asarray(rows)]))

    def _places(self, rows: Array) -> Array:
        """Among the rows that are not absent."""
        return self.xp.asarray(np.searchsorted(self.rows, rows))

    def _by_ridge(self, function: Callable[[float], Array]) -> Array:
        """A column for each target. Those with one ridge share the work."""
        ridges, places = np.unique(self.ridges, return_inverse=True)
        return self.xp.stack(list(map(function, ridges)), axis=1)[:, self.xp.asarray(places)]

    @cached_property
    def _variances(self) -> dict[float, Variances]:
        """By ridge. The exact ones share the memory that one would have."""
        ridges = np.unique(self.ridges)
        effort = self.effort._replace(most_exact_rows=int(self.effort.most_exact_rows / len(ridges) ** 0.5))
        return {ridge: Variances(*self._given(self.rows, ridge), effort, self._moves(ridge)) for ridge in ridges}

    def _of_fold(self, rows: Array, ridge: float) -> Variances:
        return Variances(*self._given(rows, ridge), self.effort, whole=self._variances[ridge])

    def _given(self, rows: Array, ridge: float) -> tuple[Kernel, Array, Array]:
        """The kernel, and these rows' points and noise."""
        points = self.points if len(rows) == len(self.weights) else self.points[self.xp.asarray(rows)]
        return self.kernel, points, self.xp.asarray(ridge / self.weights[rows])

    def _moves(self, ridge: float) -> Moves | None:
        rows, targets = self.seen.held, self.ridges == ridge
        if rows is None:
            return None
        moves = self.seen.residuals - self._misfits(rows)
        return Moves(self._places(rows), self.coefficients.T[rows][:, targets], moves[:, targets])

    def _suitable_ridge(self, target: int) -> float:
        """Stopping early stands in for a ridge. This is the one that the other solvers would take."""
        rows, xp = self.rows, self.xp
        y, weights = self.seen.targets[rows, target, None], self.weights[rows]
        sample = Sample(self.points[xp.asarray(rows)], xp.asarray(y / (np.abs(y).max() or 1)), xp.asarray(weights))
        if is_sparse(sample.x):
            return sparse_ridge(self.kernel, sample)
        blocks = USUAL_BLOCKS * self.effort.probed_rows // FEW_ROWS.probed_rows
        return estimate_ridge(self.kernel, sample, len(rows), "float64", 0, None, blocks).value
