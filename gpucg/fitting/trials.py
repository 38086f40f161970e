"""Let held-out rows in a few trial cells decide whether cells gain anything, how large, and whether they refine."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from gpucg.fitting.cells import CellFit, CellFitter
from gpucg.fitting.measuring import DEVICE_SPEED, HOST_SPEED
from gpucg.fitting.policy import AFFORDABLE_SECONDS
from gpucg.operators.geometry import Geometry
from gpucg.operators.tree import Tree
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.local import HALVINGS, Design, Local, Members, find_members
from gpucg_kernels.arrays import Array

SCATTERED_CELLS = 6
"""Small cells that are tried first, all over the data."""
TRIAL_CELLS = 2
"""Of each larger size."""
WORTH_CELLS, WORTH_LARGEST = 0.985, 0.85
"""To what fraction the held-out squared error must fall: for cells at all, and for still larger ones to be tried."""
GAIN_PER_SECOND, MOST_GAIN = 0.003, 0.06
"""The part of that error which a costlier design must remove: for each further second, and however long it takes."""
MOST_PAIR_WORK = 18_000
"""Without `max_time`, a long fit may spend this on a row for each row of a smallest cell. It allows the largest cells
for one target and one part, and does not depend on n, so that time stays linear."""
TIME_MARGIN = 2
UNEVEN = 3
"""A cell with this many times its share of what the base leaves of a target is tried too. A rare class is like that."""


@dataclass(frozen=True)
class Layout:
    tree: Tree
    members: dict[int, Members]
    below: dict[int, list[int]]
    """The smallest cells that each cell is made of."""
    shares: dict[int, Array]
    """Each cell's share of the base's squared error, for each target."""

    @property
    def worst_first(self) -> list[int]:
        return sorted(self.members, key=lambda leaf: -self.shares[leaf].max())


class Residuals(NamedTuple):
    """Of held-out rows."""

    rows: Array
    values: Array

    @classmethod
    def of(cls, fits: list[CellFit]) -> "Residuals":
        return cls(np.concatenate([fit.held_rows for fit in fits]), np.concatenate([fit.residuals for fit in fits]))


@dataclass(frozen=True)
class Trials:
    local: Local
    tree: Tree
    geometry: Geometry
    fitter: CellFitter
    unexplained: Array
    """(rows, targets): the base's residuals."""
    runtime: Runtime
    _layouts: dict[int, Layout] = field(default_factory=dict)
    _fits: dict[Design, dict[int, CellFit]] = field(default_factory=dict)

    def small_cells_gain(self) -> bool:
        design, layout, scattered = Design(), self.layout(0), self._scattered
        worst = layout.worst_first[0]
        uneven = [worst] if layout.shares[worst].max() * len(layout.members) > UNEVEN else []
        self._residuals(design, list(dict.fromkeys(scattered + uneven)))

        def ratios(places: list[int]) -> Array:
            new = self._residuals(design, places)
            return self._squares(new) / self._squares(self._base(new.rows))

        in_one_cell = [1 - layout.shares[leaf] * (1 - ratios([leaf])) for leaf in uneven]
        best = float(np.min([ratios(scattered), *in_one_cell]))
        return self.runtime.decide("small cells gain", bool, lambda: best < WORTH_CELLS)

    def adapted(self, on_base: bool) -> "Trials":
        """These trials begun again, with a kernel and ridge that suit the scattered cells."""
        cells = [self.layout(0).members[leaf] for leaf in self._scattered]
        return replace(
            self,
            fitter=self.fitter.adapted(cells, on_base, self.runtime.within("adapting")),
            runtime=self.runtime.within("adapted"),
            _fits={},
        )

    def best_design(self) -> Design:
        design, leaves, scattered = Design(), list(self.layout(0).members), self._scattered
        if self.fitter.learned.ridge and self._has_time_for(refining := Design(refines=True)):
            design = refining if self._is_worth(refining, design, self._ratio(refining, design, scattered)) else design
        order = np.random.default_rng(self.fitter.settings.seed).permutation(leaves).tolist()
        for doublings in sorted({min(count, self.local.halvings) for count in HALVINGS} - {0}):
            larger = replace(design, doublings=doublings)
            if not self._has_time_for(larger):
                break
            places = self._around(order, larger, 1 if design.doublings else TRIAL_CELLS)
            ratio = self._ratio(larger, design, places)
            design = larger if self._is_worth(larger, design, ratio) else design
            if ratio > WORTH_LARGEST:
                break
        return design

    def beats_the_base(self, design: Design) -> bool:
        """On the cells of this design that have been tried."""
        layout = self.layout(design.doublings)
        places = [small for leaf in self._fits.get(design, ()) for small in layout.below[leaf]]
        return self._ratio(design, None, places or self._scattered) < WORTH_CELLS

    def layout(self, doublings: int) -> Layout:
        if doublings not in self._layouts:
            tree, below = self.tree.coarser(doublings)
            data = self.fitter.problem.data
            members = find_members(tree, self.geometry, data.X, self.runtime)
            sums = {leaf: self._squares(self._base(own.rows[own.inside])) for leaf, own in members.items()}
            # A cell of nothing but weightless rows has nothing to fit.
            members = {leaf: own for leaf, own in members.items() if data.weight is None or data.weight[own.rows].any()}
            total = sum(sums.values())
            self._layouts[doublings] = Layout(tree, members, below, {leaf: own / total for leaf, own in sums.items()})
        return self._layouts[doublings]

    def done(self, design: Design) -> list[CellFit]:
        return list(self._fits.get(design, {}).values())

    @property
    def _scattered(self) -> list[int]:
        leaves = list(self.layout(0).members)
        return leaves[len(leaves) // (2 * SCATTERED_CELLS) :: -(-len(leaves) // SCATTERED_CELLS)]

    def _around(self, order: list[int], design: Design, count: int) -> list[int]:
        """The smallest cells that make up the first `count` cells of this design that `order` meets."""
        layout = self.layout(design.doublings)
        owners = {small: leaf for leaf, below in layout.below.items() for small in below}
        met = list(dict.fromkeys(owners[small] for small in order))[:count]
        return [small for leaf in met for small in layout.below[leaf]]

    def _residuals(self, design: Design, places: list[int]) -> Residuals:
        """From the cells of this design that cover those smallest ones."""
        layout, fits = self.layout(design.doublings), self._fits.setdefault(design, {})
        leaves = [leaf for leaf in layout.members if not set(layout.below[leaf]).isdisjoint(places)]
        if cells := {leaf: layout.members[leaf] for leaf in leaves if leaf not in fits}:
            key = f"trial of {design} from {min(cells)}"
            fits |= {fit.cell.leaf: fit for fit in self.fitter.fit(key, cells, design.refines, self.runtime)}
        return Residuals.of([fits[leaf] for leaf in leaves])

    def _ratio(self, design: Design, rival: Design | None, places: list[int]) -> float:
        """Of the squared errors on the rows that both hold out, as the mean over the targets. None is the base."""
        new = self._residuals(design, places)
        old = self._base(new.rows) if rival is None else self._residuals(rival, places)
        rows, in_new, in_old = np.intersect1d(new.rows, old.rows, return_indices=True)
        after, before = (self._squares(Residuals(rows, own)) for own in (new.values[in_new], old.values[in_old]))
        ratio = float(np.mean(after / before))
        if self.fitter.problem.data.classes:  # those that these cells lack would hide the others' gain
            ratio = min(ratio, float(after.sum() / before.sum()))
        return self.runtime.decide(f"{design} against {rival}", float, lambda: ratio)

    def _is_worth(self, design: Design, rival: Design, ratio: float) -> bool:
        """`ratio` is that of their errors."""
        further_seconds = self._nominal_seconds(design) - self._nominal_seconds(rival)
        return 1 - ratio > min(GAIN_PER_SECOND * further_seconds, MOST_GAIN)

    def _has_time_for(self, design: Design) -> bool:
        shape = self.fitter.problem.shape(self.runtime)
        if not self.runtime.timed:
            row_work = replace(self.local, design=design).work(replace(shape, ranks=1)) / shape.rows
            return (
                row_work < MOST_PAIR_WORK * self.local.cell_rows or self._nominal_seconds(design) < AFFORDABLE_SECONDS
            )
        seconds = TIME_MARGIN * replace(self.local, design=design).work(shape) / self.fitter.limits.speed
        return self.runtime.decide(f"time for {design}", bool, lambda: seconds < self.runtime.seconds_left)

    def _nominal_seconds(self, design: Design) -> float:
        """On one rank at a nominal speed, so that no choice depends on the machine."""
        shape = replace(self.fitter.problem.shape(self.runtime), ranks=1)
        return replace(self.local, design=design).work(shape) / (DEVICE_SPEED if shape.device else HOST_SPEED)

    def _base(self, rows: Array) -> Residuals:
        return Residuals(rows, self.unexplained[rows])

    def _squares(self, residuals: Residuals) -> Array:
        weight = self.fitter.problem.data.weight
        squares = residuals.values.astype(float) ** 2
        return (squares.sum(axis=0) if weight is None else weight[residuals.rows] @ squares) + 1e-300
