"""Let held-out rows in a few trial cells decide whether cells gain anything, how large, and whether they refine."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from gpucg.fitting.cells import CellFit, CellFitter
from gpucg.operators.geometry import Geometry
from gpucg.operators.tree import Tree
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.local import HALVINGS, Design, Local, Members, find_members
from gpucg_kernels.arrays import Array

SCATTERED_CELLS = 6
"""Small cells that are tried first, all over the data."""
TRIAL_CELLS = 2
"""Of each larger size."""
WORTH_CELLS, WORTH_LARGER, WORTH_LARGEST = 0.985, 0.97, 0.8
"""To what fraction the held-out squared error must fall: for cells at all, for the next size, and to go on trying."""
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

    def choose(self, required: bool, thorough: bool) -> Design | None:
        """None if the base alone does as well. Unless it is to be `thorough`, the smallest cells settle that."""
        design, small = Design(0, False), self.layout(0)
        gains = self._small_cells_gain(small)
        if not (gains or thorough or required):
            return None
        order = np.random.default_rng(self.fitter.settings.seed).permutation(list(small.members)).tolist()
        learns = self.fitter.settings.kernel.learns_scales
        for doublings in sorted({min(count, self.local.halvings) for count in HALVINGS[1:]}):
            larger = Design(doublings, learns)
            if larger == design or not self._has_time_for(larger):
                break
            places = self._around(order, larger, TRIAL_CELLS if design.doublings == 0 else 1)
            new, old = (
                self._residuals(larger, places),
                self._residuals(design, places[: None if design.doublings == 0 else 1]),
            )
            ratio = self._ratio(f"larger {doublings}", new, old)
            gains = gains or self._ratio(f"base {doublings}", new, self._base(new.rows)) < WORTH_CELLS
            if ratio < WORTH_LARGER or (ratio < 1 and len(self.layout(doublings).members) <= TRIAL_CELLS):
                design = larger
            if ratio > WORTH_LARGEST:
                break
        return design if gains or required else None

    def layout(self, doublings: int) -> Layout:
        if doublings not in self._layouts:
            tree, below = self.tree.coarser(doublings)
            data = self.fitter.problem.data
            members = find_members(tree, self.geometry, data.X, self.runtime)
            sums = {leaf: self._squares(self._base(own.rows[own.inside])) for leaf, own in members.items()}
            # A cell of nothing but weightless rows has nothing to fit.
            members = {leaf: own for leaf, own in members.items() if data.weight is None or data.weight[own.rows].any()}
            total = sum(sums.values()) + 1e-300
            self._layouts[doublings] = Layout(tree, members, below, {leaf: own / total for leaf, own in sums.items()})
        return self._layouts[doublings]

    def done(self, design: Design) -> list[CellFit]:
        return list(self._fits.get(design, {}).values())

    def _small_cells_gain(self, layout: Layout) -> bool:
        leaves, design = list(layout.members), Design(0, False)
        scattered = leaves[len(leaves) // (2 * SCATTERED_CELLS) :: -(-len(leaves) // SCATTERED_CELLS)]
        worst = layout.worst_first[0]
        uneven = [worst] if layout.shares[worst].max() * len(leaves) > UNEVEN else []
        self._residuals(design, list(dict.fromkeys(scattered + uneven)))

        def ratios(places: list[int]) -> Array:
            new = self._residuals(design, places)
            return (self._squares(new) + 1e-300) / (self._squares(self._base(new.rows)) + 1e-300)

        in_one_cell = [1 - layout.shares[leaf] * (1 - ratios([leaf])) for leaf in uneven]
        best = float(np.min([ratios(scattered), *in_one_cell]))
        return self.runtime.decide("small cells gain", bool, lambda: best < WORTH_CELLS)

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
            key = f"trial of {design.doublings} from {min(cells)}"
            fits |= {fit.cell.leaf: fit for fit in self.fitter.fit(key, cells, design.refines, self.runtime)}
        return Residuals.of([fits[leaf] for leaf in leaves])

    def _ratio(self, key: str, new: Residuals, old: Residuals) -> float:
        """Of squared errors on the rows that both hold out, as the mean over the targets."""
        rows, in_new, in_old = np.intersect1d(new.rows, old.rows, return_indices=True)
        after, before = (
            self._squares(Residuals(rows, values)) + 1e-300 for values in (new.values[in_new], old.values[in_old])
        )
        return self.runtime.decide(key, float, lambda: float(np.mean(after / before)))

    def _has_time_for(self, design: Design) -> bool:
        shape = self.fitter.problem.shape(self.runtime)
        seconds = replace(self.local, design=design).work(shape) / self.fitter.limits.speed
        return self.runtime.decide(
            f"time for {design.doublings}", bool, lambda: 2 * seconds < self.runtime.seconds_left
        )

    def _base(self, rows: Array) -> Residuals:
        return Residuals(rows, self.unexplained[rows])

    def _squares(self, residuals: Residuals) -> Array:
        weight = self.fitter.problem.data.weight
        squares = residuals.values.astype(float) ** 2
        return squares.sum(axis=0) if weight is None else weight[residuals.rows] @ squares
