"""Fit the cells of the local solver. Each is an ordinary fit, on one thread of one rank."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated

import numpy as np

from gpucg.data.folds import Fold
from gpucg.data.rows import Data, take
from gpucg.data.runs import Runs
from gpucg.fitting.assembly import make_expansion
from gpucg.fitting.policy import Evidence, Limits, Policy
from gpucg.fitting.refinement import Refinement
from gpucg.fitting.rules import Rules
from gpucg.fitting.settings import Settings
from gpucg.metric.learning import LearnedKernel
from gpucg.metric.refining import refine_kernel
from gpucg.metric.ridge import Ridge, estimate_ridge
from gpucg.model.mosaic import Cell
from gpucg.operators.lazy import USERS_OWN
from gpucg.operators.sums import SumKernel, parts_of, weighted_sum
from gpucg.runtime.journal import Entry
from gpucg.runtime.records import Axes, pack, unpack
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.local import Members
from gpucg.solvers.preconditioned import Preconditioned
from gpucg.solvers.problem import Problem
from gpucg.solvers.solution import Stop
from gpucg.solvers.spectrum import Spectrum
from gpucg_kernels.arrays import Array, to_host
from gpucg_kernels.formulas import LINEAR

TRAINED, EXCLUDED, HELD = range(3)
"""A row's part in a fold."""
FEWEST_HELD, FEWEST_TRAINED = 0.07, 0.1
"""The shares of a cell's rows that its folds must hold out between them, and that each must train on."""
SAMPLED_ROWS, RIDGE_BLOCKS = 4096, 24
ADAPTING_EFFORT = 3
"""The kernel that all cells start from gets this many times the refinement of one cell's."""
OVERSIZED = 4
"""Equal rows cannot be divided. A cell with this many times its due is projected."""


@dataclass(frozen=True)
class CellFit:
    cell: Cell
    held_rows: Annotated[Array, Axes("h")]
    """Those inside the cell, by their numbers in the whole fit."""
    held_folds: Annotated[Array, Axes("h")]
    residuals: Annotated[Array, Axes("ht")]
    stops: list[Stop]
    passes: int
    backend: str


@dataclass(frozen=True)
class CellFitter:
    problem: Problem
    learned: LearnedKernel
    ridge: Ridge
    effort: float
    targets: Array
    """(rows, targets) on the host: what the cells are to fit."""
    settings: Settings
    limits: Limits
    """For each cell."""
    most_rows: int

    def adapted(self, cells: list[Members], on_base: bool, runtime: Runtime) -> "CellFitter":
        """With the kernel and ridge that suit these cells. The whole fit's were learned on a sparser sample."""
        rows, request, seed = (
            np.unique(np.concatenate([cell.rows for cell in cells])),
            self.settings.kernel,
            self.settings.seed,
        )
        data, folds = self._data(rows, take(self.problem.data.X, rows))
        learned, sample = refine_kernel(
            _without_trend(self.learned) if on_base else self.learned,
            data,
            folds,
            seed,
            ADAPTING_EFFORT * self.effort,
            runtime,
            request,
            rechooses_family=True,
        )

        def estimate() -> Ridge:
            precision, typical = self.settings.solver.precision, len(rows) // len(cells)
            found = estimate_ridge(learned.kernel, sample, typical, precision, seed, learned.ridge, RIDGE_BLOCKS)
            return replace(found, value=found.value * data.mean_weight)

        return replace(self, learned=learned, ridge=runtime.decide("ridge", Ridge, estimate))

    def fit(self, key: str, cells: dict[int, Members], refines: bool, runtime: Runtime) -> list[CellFit]:
        """Ranks and threads take whole cells. A resumed fit recalls the results under `key`."""
        context = {USERS_OWN: self.settings.kernel.family}

        def compute() -> list[CellFit]:
            own = runtime.comm.mine(list(cells.items()))
            # One sweep through X serves all these cells, which matters if it is a file larger than memory.
            rows = np.unique(np.concatenate([np.zeros(0, int), *(members.rows for _, members in own)]))
            X = take(self.problem.data.X, rows)

            def fit_one(item: tuple[int, Members]) -> Entry:
                leaf, members = item
                x = take(X, np.searchsorted(rows, members.rows))
                return pack(self._fit(leaf, members, x, refines, runtime.alone()), CellFit)

            largest = max((len(members.rows) for members in cells.values()), default=1)
            needed = Preconditioned.suited_to(largest).memory(
                replace(self.problem.shape(runtime), rows=largest, ranks=1)
            )
            side_by_side = runtime.threads * needed.after() <= runtime.budget and len(own) >= runtime.threads
            entries = runtime.map(fit_one, list(cells.items()), side_by_side)
            return [unpack(entry, CellFit, context) for entry in entries]

        # Every rank already has the same cells, so only a checkpoint needs them packed again.
        return runtime.decide(key, list[CellFit], compute, context) if runtime.journal else compute()

    def _fit(self, leaf: int, members: Members, X: Array, refines: bool, runtime: Runtime) -> CellFit:
        seed, rows = self.settings.seed, members.rows
        whole, folds = self._data(rows, X)
        fitted, offset = self._fitted_targets(rows), whole.mean_target(runtime.comm)
        offset[fitted] *= self.settings.kernel.standardize
        data = whole.with_targets(fitted)
        if refines:
            learned, sample = refine_kernel(
                self.learned, data, folds, seed + leaf, self.effort, runtime, self.settings.kernel
            )
        else:
            learned, sample = self.learned, data.sample(data.draw(seed, SAMPLED_ROWS), runtime.xp)
            sample = replace(sample, x=learned.kernel.points(sample.x))
        problem = Problem(
            learned.kernel, data, Runs.of(data, folds, runtime.xp), Spectrum(learned.kernel, data, sample, seed)
        )
        policy = self._policy(problem, learned, runtime)
        rules = Rules(self.settings.stopping, [], self._telling_rows(rows[problem.runs.held_rows], fitted))
        refinement = Refinement(problem, offset[fitted], rules, policy, runtime)
        best = refinement.refined(refinement.attempt(policy.first()))
        solution = best.solution.among(fitted, whole.y[best.solution.held_rows] - offset)
        function = make_expansion(problem, solution, offset, self.settings)
        inside, folds_of = members.inside[solution.held_rows], np.nonzero(best.runs.held_weights)[0] - 1
        held = rows[solution.held_rows[inside]], folds_of[inside], solution.residuals[inside]
        return CellFit(Cell(leaf, function, offset), *held, solution.stops, solution.passes, solution.route.backend)

    def _fitted_targets(self, rows: Array) -> list[int]:
        """A class with no row in a cell is left to the base. Having no noise, it would take the most passes."""
        data = self.problem.data
        if not data.classes or data.y.shape[1] == 1:
            return list(range(data.y.shape[1]))
        present = to_host(take(data.y, rows).max(axis=0)) > 0
        return [target for target, has_rows in enumerate(present) if has_rows]

    def _telling_rows(self, held: Array, fitted: list[int]) -> list[int] | None:
        """Only a class's own rows can show that it was worth fitting, and a cell may hold out few of them or none."""
        data = self.problem.data
        if not data.classes:
            return None
        members = (to_host(take(data.y, held)) > 0).sum(axis=0)[fitted]
        return [int(count) for count in np.minimum(members, len(held) - members)]

    def _data(self, rows: Array, X: Array) -> tuple[Data, tuple[Fold, ...]]:
        whole = self.problem.data
        weight, groups = (None if values is None else values[rows] for values in (whole.unit_weight, whole.groups))
        return Data(X, self.targets[rows], weight, groups, classes=whole.classes), self._folds(rows, weight)

    def _policy(self, problem: Problem, learned: LearnedKernel, runtime: Runtime) -> Policy:
        moved = learned.ridge / self.learned.ridge if learned.ridge and self.learned.ridge else 1.0
        # The ridge goes with weights of mean 1 over all rows, and a refined one with the cell's own.
        value = self.ridge.value * (moved if learned is not self.learned else 1 / problem.data.mean_weight)
        name = "projected" if problem.runs.rows > OVERSIZED * self.most_rows else "preconditioned"
        request = replace(self.settings.solver, name=name, centres=None)
        evidence = Evidence(lambda: replace(self.ridge, value=value), problem.spectrum.unexplained)
        return Policy(problem.shape(runtime), request, self.limits, evidence)

    def _folds(self, rows: Array, weight: Array | None) -> tuple[Fold, ...]:
        """The whole fit's folds within a cell. Spare rows join the first if they hold out too few to stop by."""
        usable = np.ones(len(rows), bool) if weight is None else weight > 0
        parts = self._parts[:, rows]
        parts[((parts == TRAINED) & usable).sum(axis=1) <= FEWEST_TRAINED * usable.sum()] = TRAINED
        if ((parts == HELD) & usable).sum() < FEWEST_HELD * usable.sum():
            parts[0, self._spare[rows]] = HELD
        return tuple(Fold(np.flatnonzero((own == HELD) & usable), np.flatnonzero(own != TRAINED)) for own in parts)

    @cached_property
    def _parts(self) -> Array:
        """(folds, rows)"""
        folds = self.problem.runs.folds
        parts = np.full((max(len(folds), 1), len(self.targets)), TRAINED, np.int8)
        for own, fold in zip(parts, folds, strict=False):
            own[fold.excluded], own[fold.held] = EXCLUDED, HELD
        return parts

    @cached_property
    def _spare(self) -> Array:
        """A tenth of the rows, or of their groups."""
        groups, random = self.problem.data.groups, np.random.default_rng((self.settings.seed, 4))
        drawn = random.integers(10, size=len(self.targets), dtype=np.int8) == 0
        return drawn if groups is None else drawn[np.unique(groups, return_inverse=True)[1]]


def _without_trend(learned: LearnedKernel) -> LearnedKernel:
    """The base carries it. In a cell, a linear part would be almost a constant, and a large one."""
    if not isinstance(learned.kernel, SumKernel):
        return learned
    parts = [part for part in parts_of(learned.kernel) if part.profile != LINEAR]
    total = sum(part.weight for part in parts)
    return replace(learned, kernel=weighted_sum([part._replace(weight=part.weight / total) for part in parts]))
