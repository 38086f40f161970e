"""The local solver's fit: a projected base, trials that choose among sizes of cell, and then every cell."""

import time
from dataclasses import replace

import numpy as np

from gpucg.data.folds import is_splitter
from gpucg.fitting.assembly import make_expansion, make_model
from gpucg.fitting.attempt import Attempt
from gpucg.fitting.cells import CellFit, CellFitter
from gpucg.fitting.plan import Plan
from gpucg.fitting.policy import Limits
from gpucg.fitting.refinement import Refinement
from gpucg.fitting.report import Report
from gpucg.fitting.settings import Settings
from gpucg.fitting.trials import Layout, Trials
from gpucg.krylov.stopping import StopReason
from gpucg.metric.learning import LearnedKernel
from gpucg.metric.ridge import Ridge
from gpucg.model.expansion import Expansion
from gpucg.model.model import Model
from gpucg.model.mosaic import Mosaic
from gpucg.operators.geometry import Geometry
from gpucg.operators.lazy import LazyKernel
from gpucg.operators.sums import SumKernel, parts_of
from gpucg.operators.tree import Tree
from gpucg.runtime.communicator import Communicator
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.local import ROWS_PER_CENTRE, Design, Local
from gpucg.solvers.problem import Problem
from gpucg.solvers.projected import Projected
from gpucg.solvers.solution import MOST_STAGE_BYTES, Stop
from gpucg_kernels.arrays import Array, to_host
from gpucg_kernels.formulas import LINEAR

PREDICTED_VALUES = 2**21
BATCH_VALUES = 2**24
"""Of X, for the cells that are fitted between two checkpoints."""
BATCHES = 12
"""A fit that may be interrupted saves, or looks at the clock, at least this often."""


def fit_locally(
    plan: Plan, planned: Local, refinement: Refinement, learned: LearnedKernel, settings: Settings
) -> Attempt | tuple[Model, Report]:
    """The projected fit alone, if cells were not asked for and gain nothing over it."""
    problem, offset, runtime = refinement.problem, refinement.offset, refinement.runtime
    projected = refinement.attempt(replace(plan, solver=Projected(planned.centres), last_step=None))
    base = make_expansion(problem, projected.solution, offset, settings)
    unexplained = _residuals(problem, base, offset, runtime)
    on_base = planned.on_base or runtime.timed or _cannot_leak(projected, problem, settings)
    targets = unexplained if on_base else _residuals(problem, None, offset, runtime)

    geometry = _main_geometry(learned)
    tree = runtime.decide("tree", Tree, lambda: planned.plant(geometry, problem, runtime))
    limits = Limits(runtime.budget, refinement.policy.limits.speed)
    ridge, most_rows = Ridge(plan.ridge, plan.precision == "float64"), planned.cell_rows << planned.halvings
    for_cells = replace(settings, solver=replace(settings.solver, precision=refinement.policy.request.precision))
    fitter = CellFitter(problem, learned, ridge, plan.effort, targets, for_cells, limits, most_rows)
    trials = Trials(planned, tree, geometry, fitter, _held_out(unexplained, projected), runtime)
    wanted = settings.solver.name == "local" or trials.small_cells_gain()
    if not wanted and planned.smooth:
        return refinement.refined(projected)
    trials = trials.adapted(on_base)
    design = planned.design or trials.best_design()
    if not (wanted or trials.beats_the_base(design)):
        return refinement.refined(projected)

    layout = trials.layout(design.doublings)
    fits = _fit_cells(trials.fitter, layout, design, trials.done(design), planned.fitted_cells, runtime)
    function = Mosaic(learned.kernel, geometry, layout.tree, [fit.cell for fit in fits], base if on_base else None)
    residuals = _whole_residuals(fits, projected, targets, on_base)
    model = make_model(function, problem.data, problem.runs, residuals, offset, settings)

    fitted_cells = len(fits) if len(fits) < len(layout.members) else None
    chosen = replace(planned, design=design, on_base=on_base, fitted_cells=fitted_cells)
    errors = problem.runs.held_weights[problem.runs.held_weights > 0] @ residuals**2
    stops = [_pooled(fits, target, float(error), bool(fitted_cells)) for target, error in enumerate(errors)]
    passes = projected.solution.passes + max(fit.passes for fit in fits)
    return model, Report(replace(plan, solver=chosen), fits[0].backend, passes, stops, problem.runs.labelled)


def _main_geometry(learned: LearnedKernel) -> Geometry:
    assert isinstance(learned.kernel, (LazyKernel, SumKernel))
    return max(parts_of(learned.kernel), key=lambda part: (part.profile != LINEAR, part.weight)).geometry


def _cannot_leak(projected: Attempt, problem: Problem, settings: Settings) -> bool:
    """Whether the base is too coarse to have learned anything of single rows, groups or stretches of time."""
    groups = problem.data.groups
    units = problem.runs.rows if groups is None else len(np.unique(groups))
    return not is_splitter(settings.cv) and units >= ROWS_PER_CENTRE * len(projected.solution.support)


def _residuals(problem: Problem, base: Expansion | None, offset: Array, runtime: Runtime) -> Array:
    """(rows, targets) on the host."""
    X, y, comm = problem.data.X, problem.data.y, runtime.comm
    # Float32 is ample for a residual, unless the products themselves need more.
    out = np.zeros(y.shape, np.float32 if base and base.dtype == "float32" else float)
    step = max(1024, min(PREDICTED_VALUES, runtime.memory_limit // 200) // (X.shape[1] + y.shape[1]))
    own = range(len(y))[comm.shard.of(len(y))]
    for start in own[::step]:
        rows = slice(start, min(start + step, own.stop))
        explained = to_host(base(X[rows], runtime.backend, Communicator())) if base else 0.0
        out[rows] = to_host(y[rows]) - offset - explained
    return comm.sum(out)


def _held_out(unexplained: Array, projected: Attempt) -> Array:
    """The base's residuals, held out where they can be."""
    honest = unexplained.copy()
    honest[projected.solution.held_rows] = projected.solution.residuals
    return honest


def _fit_cells(
    fitter: CellFitter, layout: Layout, design: Design, done: list[CellFit], most: int | None, runtime: Runtime
) -> list[CellFit]:
    """In batches, with the cells that the base explains worst first, in case time runs out."""
    known = {fit.cell.leaf: fit for fit in done}
    order = layout.worst_first[:most]
    rows = sum(len(members.rows) for members in layout.members.values())
    batches = max(rows * fitter.problem.data.X.shape[1] // min(BATCH_VALUES, runtime.memory_limit // 64), 1)
    if runtime.timed or runtime.journal:
        batches = max(batches, BATCHES)
    size = runtime.decide("batch", int, lambda: _whole_rounds(len(order) // batches, runtime))
    fits: list[CellFit] = []
    runtime.display.begin(len(order), 0.0)
    for start in range(0, len(order), size):
        began, batch = time.monotonic(), order[start : start + size]
        cells = {leaf: layout.members[leaf] for leaf in batch if leaf not in known}
        known |= {fit.cell.leaf: fit for fit in fitter.fit(f"cells from {start}", cells, design.refines, runtime)}
        fits += [_within_stage_limit(known.pop(leaf), len(order)) for leaf in batch]
        runtime.display.cells(len(fits), len(order))
        late = time.monotonic() - began > runtime.seconds_left
        if runtime.decide(f"late after {start}", bool, lambda late=late: late, urgent=False):  # type: ignore[misc]
            break
    runtime.display.end()
    return fits


def _whole_rounds(cells: int, runtime: Runtime) -> int:
    """About that many, and the same number for each thread of each rank."""
    workers = runtime.comm.shard.count * (1 if runtime.on_device else runtime.threads)
    return max(-(-cells // workers), 1) * workers


def _within_stage_limit(fit: CellFit, cells: int) -> CellFit:
    function = fit.cell.function
    if function.stages is None or cells * function.stages.nbytes <= MOST_STAGE_BYTES:
        return fit
    return replace(fit, cell=replace(fit.cell, function=function.without_stages()))


def _whole_residuals(fits: list[CellFit], projected: Attempt, targets: Array, on_base: bool) -> Array:
    """Of the whole fit's held-out rows, fold after fold. They are their own cells', where those have any."""
    rows, folds = projected.solution.held_rows, np.nonzero(projected.runs.held_weights)[0] - 1
    residuals = projected.solution.residuals.copy() if on_base else targets[rows].astype(float)
    keys = folds * len(targets) + rows  # they ascend
    for fit in fits:
        own = fit.held_folds * len(targets) + fit.held_rows
        places = np.searchsorted(keys, own).clip(max=len(keys) - 1)
        shared = keys[places] == own
        residuals[places[shared]] = fit.residuals[shared]
    return residuals


def _pooled(fits: list[CellFit], target: int, error: float, timed_out: bool) -> Stop:
    """One target's history, as the mean over the cells. A cell that has stopped keeps its last values."""
    stops = [fit.stops[target] for fit in fits]
    steps = max(len(stop.residuals) for stop in stops)

    def mean(series: list[list[float]]) -> list[float]:
        return list(np.mean([np.pad(own, (0, steps - len(own)), "edge") for own in series], axis=0).tolist())

    reasons = [stop.reason for stop in stops]
    return Stop(
        step=max(stop.step for stop in stops),
        reason=StopReason.MAX_TIME if timed_out else max(sorted(set(reasons)), key=reasons.count),
        threshold=None,
        ridge=float(np.median([stop.ridge for stop in stops])),
        residuals=mean([stop.residuals for stop in stops]),
        errors=mean([stop.errors for stop in stops]),
        error=error,
    )
