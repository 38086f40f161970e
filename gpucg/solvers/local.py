"""Every row in linear time: overlapping cells, each a full-kernel fit to what a projected fit leaves.

This module sizes the cells and finds their rows. Each is then a fit of its own, which `fitting/local.py` makes.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np

from gpucg.data.rows import take
from gpucg.operators.geometry import Geometry
from gpucg.operators.tree import OVERLAP, Tree, Visit, grow_tree
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.preconditioned import Preconditioned
from gpucg.solvers.problem import Memory, Problem, Shape
from gpucg.solvers.projected import Projected
from gpucg_kernels.arrays import Array, move, to_host
from gpucg_kernels.threads import in_order

HOST_CELL_ROWS, DEVICE_CELL_ROWS = 2000, 32_000
"""In the smallest cells. With fewer, set-up and launches would outweigh the products."""
HALVINGS = (0, 2, 5)
"""The sizes of cell among which trials choose, as doublings of the smallest."""
ROWS_PER_CENTRE = 100
"""The base has seen the rows that cells hold out. With fewer rows for each centre, that would flatter the cells."""
CELL_WORK = {False: 6e9, True: 1e12}
"""What a cell's many small operations cost on the host and on a device, in multiply-adds."""
REFINING_WORK = 3
"""What refining its kernel adds, as a multiple of that."""
TREE_ROWS_PER_CELL, FEWEST_TREE_ROWS = 128, 2**16
ROUTED_VALUES = 2**20


@dataclass(frozen=True)
class Design:
    doublings: int = 0
    """Of the smallest cells' rows."""
    refines: bool = False
    """Whether each cell refines the kernel."""


@dataclass(frozen=True)
class Local:
    centres: int
    """Of the projected fit."""
    cell_rows: int
    """In the smallest cells, without their overlap."""
    halvings: int
    """The largest cells that may be used have this many doublings of those rows."""
    smooth: bool = False
    """Whether centres are expected to suffice, so that large cells are tried only if small ones gain."""
    design: Design | None = None
    """With None, trials choose."""
    on_base: bool = False
    """Whether the cells must fit what the projected fit leaves. Otherwise they do where that cannot flatter them."""
    fitted_cells: int | None = None
    """How many cells were fitted, if `max_time` ended that."""
    name: Literal["local"] = "local"
    usual_passes: ClassVar[int] = Preconditioned.usual_passes
    serves_other_ridges: ClassVar[bool] = False

    def __str__(self) -> str:
        chosen = "" if self.design is None else f" (cells of up to {self.cell_rows << self.design.doublings:,} rows)"
        return self.name + chosen

    def smaller(self) -> "Local":
        return (
            replace(self, halvings=self.halvings - 1) if self.halvings else replace(self, cell_rows=self.cell_rows // 2)
        )

    @staticmethod
    def model_bytes(shape: Shape) -> int:
        """The cells' points and coefficients."""
        return int((1 + OVERLAP) * shape.rows * (shape.row_bytes // 8 + 16 * shape.targets))

    def cell(self, shape: Shape, doublings: int) -> tuple[Preconditioned, Shape]:
        """The solver of a cell, and what it sees."""
        rows = min(int((1 + OVERLAP) * (self.cell_rows << doublings)), shape.rows)
        return Preconditioned.suited_to(rows), replace(shape, rows=rows, held=rows // 5, ranks=1)

    def memory(self, shape: Shape) -> Memory:
        """Without the model."""
        solver, own = self.cell(shape, self.halvings)
        cell, base = solver.memory(own), Projected(self.centres).memory(shape)
        residuals, members = 4 * shape.targets, int((1 + OVERLAP) * 5) + shape.runs
        larger = max(cell, base, key=Memory.after)
        return larger.plus(Memory(shape.rows * (residuals + members)))

    def work(self, shape: Shape) -> float:
        design = self.design or Design()
        solver, own = self.cell(shape, design.doublings)
        small_operations = CELL_WORK[shape.device] * (1 + REFINING_WORK * design.refines)
        cells = (1 + OVERLAP) * shape.rows / own.rows
        return Projected(self.centres).work(shape) + cells * (solver.work(own) + small_operations) / shape.ranks

    def plant(self, geometry: Geometry, problem: Problem, runtime: Runtime) -> Tree:
        """The tree of the smallest cells, from a sample of the rows."""
        rows = problem.runs.rows
        halvings = min(self.halvings, (-(-rows // self.cell_rows) - 1).bit_length())
        regions = -(-rows // (self.cell_rows << halvings))
        count = max(TREE_ROWS_PER_CELL * (regions << halvings), min(FEWEST_TREE_ROWS, runtime.most_drawn))
        sample = take(problem.data.X, np.sort(problem.data.draw(problem.spectrum.seed, count)))
        return grow_tree(to_host(geometry(sample)), regions, halvings)


@dataclass(frozen=True)
class Members:
    """One cell's rows, in order."""

    rows: Array
    inside: Array
    """False for those in the overlap."""


def find_members(tree: Tree, geometry: Geometry, X: Array, runtime: Runtime) -> dict[int, Members]:
    """Stream the rows through the tree. Each rank reads its own, and all learn every cell's."""
    own = range(X.shape[0])[runtime.comm.shard.of(X.shape[0])]
    step = max(1024, min(ROUTED_VALUES, runtime.memory_limit // 200) // X.shape[1])

    def route(start: int) -> list[Visit]:
        points = to_host(geometry(move(X[start : min(start + step, own.stop)], runtime.xp)))
        index = np.min_scalar_type(-X.shape[0])
        return [Visit(cell, start + rows.astype(index), excess <= 0) for cell, rows, excess in tree.visits(points)]

    pieces: dict[int, list[Visit]] = {}
    for chunks in runtime.comm.gather(list(in_order(route, own[::step], not runtime.on_device))):
        for visit in (visit for visits in chunks for visit in visits):
            pieces.setdefault(visit.cell, []).append(visit)
    members = {}
    for cell in sorted(pieces):
        _, rows, inside = zip(*pieces.pop(cell), strict=True)
        members[cell] = Members(np.concatenate(rows), np.concatenate(inside))
    return members
