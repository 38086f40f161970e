"""What a solver finds. All of it is on the host."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpucg.backends.routes import Route
from gpucg.krylov.stopping import StopReason
from gpucg_kernels.arrays import Array


@dataclass(frozen=True)
class Stop:
    """How one target's iteration went."""

    step: int
    reason: StopReason
    threshold: float | None
    ridge: float
    residuals: list[float]
    """The discrepancy, from step 0 on."""
    errors: list[float]
    """The held-out mean squared error, from step 0 on. It is empty if no rows were held out."""
    error: float | None
    """That of the chosen model."""
    cut_by_rounding: bool = False
    """Whether rounding error ended a recursion that had more to give."""


@dataclass(frozen=True)
class Solution:
    support: Array
    """The points that the coefficients belong to."""
    coefficients: Array
    """(targets, support)"""
    stages: Array
    """(steps, targets, support): the coefficients after steps 1, 2, …, each target's up to its own stop."""
    residuals: Array
    """(held-out rows, targets), fold after fold."""
    held_rows: Array
    stops: list[Stop]
    passes: int
    route: Route
    route_reason: str

    def only(self, target: int) -> "Solution":
        own = slice(target, target + 1)
        return replace(
            self,
            coefficients=self.coefficients[own],
            stages=self.stages[: self.stops[target].step, own],
            residuals=self.residuals[:, own],
            stops=self.stops[own],
        )

    def padded(self, support: Array) -> "Solution":
        """The same functions on a longer list of points that begins with this one's."""
        more = support.shape[0] - self.support.shape[0]
        coefficients, stages = (
            np.pad(self.coefficients, ((0, 0), (0, more))),
            np.pad(self.stages, ((0, 0),) * 2 + ((0, more),)),
        )
        return replace(self, support=support, coefficients=coefficients, stages=stages)


def side_by_side(solutions: Sequence[Solution], passes: int) -> Solution:
    """The targets of several solutions that share their support and their folds."""
    steps = max(len(solution.stages) for solution in solutions)

    def stages(solution: Solution) -> Array:
        stopped = np.repeat(solution.coefficients[None], steps - len(solution.stages), axis=0)
        return np.concatenate([solution.stages, stopped], dtype=solution.stages.dtype)

    return replace(
        solutions[0],
        coefficients=np.concatenate([solution.coefficients for solution in solutions]),
        stages=np.concatenate([stages(solution) for solution in solutions], axis=1),
        residuals=np.concatenate([solution.residuals for solution in solutions], axis=1),
        stops=[stop for solution in solutions for stop in solution.stops],
        passes=passes,
    )
