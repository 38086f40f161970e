"""Take a full-kernel solution on to more rows.

With A = K + ridge·I on all rows, the earlier coefficients already solve the earlier rows' equations. What they lack
is A⁻¹ r, where r is their residual on the new rows and zero on the others, unless
their weights have changed. That is small, so a rough solve will do.
"""

from dataclasses import replace

import numpy as np

from gpucg.data.runs import Targets
from gpucg.fitting.attempt import Attempt
from gpucg.fitting.restart import Earlier, Restart
from gpucg.krylov.loop import DEFAULT_MAX_ITER
from gpucg.krylov.stopping import Converged
from gpucg.model.expansion import Expansion
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.preconditioned import Preconditioned
from gpucg.solvers.problem import Problem, Stopping
from gpucg_kernels.arrays import Array, is_sparse, to_host

TOLERANCE = 0.3
ROUNDING = 1e-6


def can_update(earlier: Earlier, problem: Problem, runtime: Runtime) -> bool:
    """Whether the solution is on every earlier row, and those rows' points, folds and zero weights are as they were."""
    function, restart = earlier.model.function, earlier.restart
    if restart.residuals is None or not isinstance(function, Expansion) or is_sparse(function.points):
        return False
    held, needed = problem.runs.held_rows, _solver(earlier).memory(problem.shape(runtime, function.dtype)).after()
    if needed > runtime.budget or not np.array_equal(held[held < restart.rows], restart.held_rows):
        return False
    if not np.array_equal(*(weights > 0 for weights in _weights(restart, problem))):
        return False
    gaps = np.abs(to_host(problem.points[: restart.rows]) - function.points)
    return bool(gaps.max() <= ROUNDING * np.abs(function.points).max())


def update(earlier: Earlier, problem: Problem, runtime: Runtime) -> Attempt:
    (model, report, restart), data, runs = earlier, problem.data, problem.runs
    ridge, rules = max(stop.ridge for stop in report.stops), [Converged(TOLERANCE)] * len(report.stops)
    prepared = _solver(earlier).prepare(problem, ridge, report.plan.precision, runtime)
    stopping = Stopping("cg", list(rules), np.array([ridge]), DEFAULT_MAX_ITER)
    change = prepared.solve(Targets(_unexplained(earlier, problem, runtime), np.zeros(len(rules))), stopping, runtime)

    before = np.pad(model.function.coefficients, ((0, 0), (0, runs.rows - restart.rows)))
    residuals = change.residuals.copy()  # they are linear in the targets too
    residuals[change.held_rows < restart.rows] += restart.residuals
    errors = runs.held_weights[runs.held_weights > 0] @ residuals**2
    stops = [
        replace(stop, ridge=old.ridge, errors=[], error=float(error))
        for stop, old, error in zip(change.stops, report.stops, errors, strict=True)
    ]
    solution = replace(
        change,
        coefficients=before + change.coefficients,
        stages=(before + change.stages).astype(change.stages.dtype),
        residuals=residuals,
        stops=stops,
    )
    return Attempt(replace(report.plan, last_step=None, reason="updated from the last solution"), solution, data, runs)


def _unexplained(earlier: Earlier, problem: Problem, runtime: Runtime) -> Array:
    """r, as (rows, targets). A row's equation is f(x) + ridge · coefficient / weight = y."""
    (model, report, restart), data = earlier, problem.data
    before, after = (1 / np.where(weights > 0, weights, 1) for weights in _weights(restart, problem))
    penalties = np.array([stop.ridge for stop in report.stops]) * model.function.coefficients.T
    new = slice(restart.rows, None)
    predicted = model.values(data.X[new], runtime.backend, runtime.comm)
    return np.concatenate([penalties * (before - after)[:, None], to_host(data.y[new]) - to_host(predicted)])


def _weights(restart: Restart, problem: Problem) -> list[Array]:
    """Of the earlier rows, then and now. A new copy of a row adds to its weight."""
    both = (restart.weights, problem.runs.weight)
    return [np.ones(restart.rows) if weights is None else weights[: restart.rows] for weights in both]


def _solver(earlier: Earlier) -> Preconditioned:
    """Few passes are needed, so a quarter of the usual set-up is enough."""
    usual = earlier.report.plan.solver
    assert isinstance(usual, Preconditioned)
    return usual.halved()
