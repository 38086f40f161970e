"""What a solver finds. All of it is on the host."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpucg.backends.routes import Route
from gpucg.data.runs import Runs, Targets
from gpucg.krylov.stopping import StopReason
from gpucg_kernels.arrays import Array, to_host

MOST_STAGE_BYTES = 2**28
"""Where a fit goes by batches of targets or by cells, it drops its stages if they would take more."""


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
    """(steps, targets, support): the coefficients after steps 1, 2, …, each target's up to its own stop; or None."""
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
            stages=None if self.stages is None else self.stages[: self.stops[target].step, own],
            residuals=self.residuals[:, own],
            stops=self.stops[own],
        )

    def among(self, targets: list[int], unexplained: Array) -> "Solution":
        """As those `targets` of a longer list, whose others get no function. `unexplained` is (held-out rows, all)."""
        count = unexplained.shape[1]
        if len(targets) == count:
            return self

        def spread(values: Array) -> Array:
            out = np.zeros((*values.shape[:-2], count, values.shape[-1]), values.dtype)
            out[..., targets, :] = values
            return out

        residuals = unexplained.astype(float)
        residuals[:, targets] = self.residuals
        own = dict(zip(targets, self.stops, strict=True))
        errors = ((residuals**2).sum(axis=0) / max(len(residuals), 1)).tolist()
        idle = replace(self.stops[0], step=0, threshold=None, residuals=[0.0], cut_by_rounding=False)
        return replace(
            self,
            coefficients=spread(self.coefficients),
            stages=None if self.stages is None else spread(self.stages),
            residuals=residuals,
            stops=[own.get(t) or replace(idle, errors=[errors[t]], error=errors[t]) for t in range(count)],
        )

    def padded(self, support: Array) -> "Solution":
        """The same functions on a longer list of points that begins with this one's."""
        more = (0, support.shape[0] - self.support.shape[0])
        stages = None if self.stages is None else np.pad(self.stages, ((0, 0), (0, 0), more))
        return replace(self, support=support, coefficients=np.pad(self.coefficients, ((0, 0), more)), stages=stages)


def in_one_step(
    support: Array, coefficients: Array, residuals: Array, ridge: float, runs: Runs, targets: Targets
) -> Solution:
    """That of a factorisation, told as an iteration would be. `residuals` are those of every fold's rows in turn."""
    weights = runs.held_weights[runs.held >= 0]
    residuals, weights = residuals[weights > 0], weights[weights > 0]
    errors = np.stack([weights @ to_host(targets.at(runs.held_rows, runs.xp)).T ** 2, weights @ residuals**2], axis=1)
    stops = [
        Stop(1, StopReason.TOLERANCE, None, float(ridge), [1.0, 0.0], own, own[-1] if own else None)
        for own in (errors.tolist() if runs.folds else [[]] * len(targets))
    ]
    route = Route(runs.xp.__name__, "float64", "dot")
    return Solution(support, coefficients, coefficients[None], residuals, runs.held_rows, stops, 1, route, "by tiles")


def side_by_side(solutions: Sequence[Solution], passes: int) -> Solution:
    """The targets of several solutions that share their support and their folds."""
    staged = all(solution.stages is not None for solution in solutions)

    def stages(solution: Solution) -> Array:
        steps = max(len(solution.stages) for solution in solutions)
        stopped = np.repeat(solution.coefficients[None], steps - len(solution.stages), axis=0)
        return np.concatenate([solution.stages, stopped], dtype=solution.stages.dtype)

    return replace(
        solutions[0],
        coefficients=np.concatenate([solution.coefficients for solution in solutions]),
        stages=np.concatenate([stages(solution) for solution in solutions], axis=1) if staged else None,
        residuals=np.concatenate([solution.residuals for solution in solutions], axis=1),
        stops=[stop for solution in solutions for stop in solution.stops],
        passes=passes,
    )
