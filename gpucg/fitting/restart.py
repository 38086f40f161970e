"""What a fit leaves for a later one on more rows, and whether that one may start from it."""

import zlib
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import numpy as np

from gpucg.data.folds import Fold
from gpucg.data.rows import Data, take
from gpucg.fitting.report import Report
from gpucg.fitting.settings import Settings
from gpucg.metric.learning import LearnedKernel
from gpucg.model.model import Model
from gpucg.runtime.communicator import Communicator
from gpucg.runtime.records import Axes
from gpucg.solvers.preconditioned import Preconditioned
from gpucg.solvers.problem import Problem
from gpucg.solvers.solution import Solution
from gpucg_kernels.arrays import Array, to_host

MOST_GROWTH = 1.12
"""Past this many times the rows that a kernel was learned on, more detail shows, and it is learned anew."""
MOST_ERROR = 1.5
"""Times its held-out squared error. A model that does worse on the present rows was fitted to something else."""
FINGERPRINTED_ROWS, CHECKED_ROWS = 2**21, 256


@dataclass(frozen=True)
class Restart:
    learned: LearnedKernel
    learned_rows: int
    rows: int
    fingerprint: int
    folds: tuple[Fold, ...]
    """Empty if `cv` set them, and so sets the next ones too."""
    held_rows: Annotated[Array, Axes("h")] = None
    residuals: Annotated[Array, Axes("ht")] = None
    """Of every held-out row, if the solution is one that can be updated."""
    weights: Annotated[Array, Axes("n")] = None
    """Its rows', with mean 1."""


class Earlier(NamedTuple):
    model: Model
    report: Report
    restart: Restart


class Solved(NamedTuple):
    model: Model
    report: Report
    solution: Solution | None = None
    """The local solver has one for each cell."""


def leave_restart(
    problem: Problem, learned: LearnedKernel, solved: Solved, settings: Settings, earlier: Earlier | None
) -> Restart:
    rows, plan = len(problem.data.y), solved.report.plan
    learned_rows = earlier.restart.learned_rows if earlier else rows
    folds = problem.runs.folds if settings.draws_folds else ()
    restart = Restart(learned, learned_rows, rows, _fingerprint(problem.data, rows, settings), folds)
    whole = isinstance(plan.solver, Preconditioned) and not (plan.rows or plan.batch or plan.last_step)
    if solved.solution and whole and folds and settings.stopping.is_default:
        held_rows, residuals = solved.solution.held_rows, solved.solution.residuals
        return replace(restart, held_rows=held_rows, residuals=residuals, weights=problem.runs.weight)
    return restart


def _fingerprint(data: Data, rows: int, settings: Settings) -> int:
    """Of the settings, and of the targets of the first `rows`."""
    asked = (settings.kernel, settings.solver, settings.stopping, settings.cv, settings.plan)
    some, checksum = slice(0, rows, -(-rows // FINGERPRINTED_ROWS)), zlib.crc32(repr(asked).encode())
    scales = [] if settings.kernel.learns_scales else [settings.kernel.lengthscale]
    for values in (data.y[some], *scales):
        checksum = zlib.crc32(to_host(values).tobytes(), checksum)
    return checksum


def has_grown_from(earlier: Earlier, data: Data, settings: Settings, backend: str) -> bool:
    """Whether `data` are the earlier rows and then a few more. Features may have been encoded a little differently."""
    restart, rows = earlier.restart, len(data.y)
    errors = [stop.error for stop in earlier.report.stops]
    if not restart.rows <= rows <= MOST_GROWTH * restart.learned_rows or None in errors or data.unlabelled is not None:
        return False
    if _fingerprint(data, restart.rows, settings) != restart.fingerprint:
        return False
    some = np.sort(data.draw(settings.seed, CHECKED_ROWS))
    residuals = to_host(take(data.y, some)) - to_host(earlier.model.values(take(data.X, some), backend, Communicator()))
    squares = np.minimum(residuals**2, np.quantile(residuals**2, 0.98, axis=0))  # or one outlier would decide
    return bool((squares.mean(axis=0) <= MOST_ERROR * np.array(errors)).all())


def extended_folds(restart: Restart, data: Data, seed: int) -> tuple[Fold, ...]:
    """The earlier folds, which the kernel and the solution have not seen, with their share of the new rows."""
    parts = np.full(len(data.y), -1)
    for index, fold in enumerate(restart.folds):
        parts[fold.held] = index
    old, new = parts[: restart.rows], parts[restart.rows :]
    new[:] = np.random.default_rng((seed, restart.rows)).choice(old, len(new))
    if data.groups is not None:
        _, first, groups = np.unique(data.groups, return_index=True, return_inverse=True)
        new[:] = parts[first[groups[restart.rows :]]]
    held = (np.flatnonzero(parts == index) for index in range(len(restart.folds)))
    return tuple(Fold(rows, rows) for rows in held)
