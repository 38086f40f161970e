"""What a solver is given, and what it is asked."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import scipy.sparse

from gpucg.data.rows import Data, take
from gpucg.data.runs import Runs, Targets
from gpucg.krylov.lanczos import BLOCK
from gpucg.krylov.stopping import Rule
from gpucg.operators.protocols import Kernel
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.solution import Solution
from gpucg.solvers.spectrum import Spectrum
from gpucg_kernels.arrays import Array, is_sparse, move, to_host


@dataclass(frozen=True)
class Problem:
    kernel: Kernel
    data: Data
    runs: Runs
    spectrum: Spectrum

    @cached_property
    def points(self) -> Array:
        """All rows, labelled and not, as the kernel sees them."""
        xp, data = self.runs.xp, self.data
        parts = [self.kernel.points(move(X, xp)) for X in (data.X, data.unlabelled) if X is not None]
        if len(parts) == 1:
            return parts[0]
        return (
            move(scipy.sparse.vstack(list(map(to_host, parts))), xp) if is_sparse(parts[0]) else xp.concatenate(parts)
        )

    def points_at(self, rows: Array) -> Array:
        return self.kernel.points(move(take(self.data.X, rows), self.runs.xp))

    def shape(self, runtime: Runtime, precision: str = "auto") -> "Shape":
        runs, targets = self.runs, self.data.y.shape[1]
        bare = self.kernel.entry_work(runs.rows, 0)
        return Shape(
            rows=runs.rows,
            row_bytes=self.kernel.row_bytes(self.data.X, runs.xp),
            distance_work=bare,
            column_work=self.kernel.entry_work(runs.rows, 1) - bare,
            runs=len(runs),
            targets=targets,
            held=runs.held.shape[1],
            ranks=runtime.comm.shard.count,
            threads=runtime.threads,
            device=runtime.on_device,
            dtype="float64" if precision == "float64" else "float32",
        )


@dataclass(frozen=True)
class Shape:
    """All that a solver's memory and cost depend on."""

    rows: int
    row_bytes: int
    distance_work: float
    """Multiply-adds, or their equal in time, for each entry of a product, apart from its columns."""
    column_work: float = 0.0
    """And for each column."""
    runs: int = 2
    targets: int = 1
    held: int = 0
    """Rows in the largest fold."""
    ranks: int = 1
    threads: int = 1
    device: bool = False
    dtype: str = "float32"

    @property
    def columns(self) -> int:
        """Of each product."""
        return self.runs * self.targets

    @property
    def entry_work(self) -> float:
        return self.distance_work + self.column_work * self.columns

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize


class Memory(NamedTuple):
    """Bytes in one process."""

    fixed: int
    per_pass: int = 0

    def plus(self, other: "Memory") -> "Memory":
        return Memory(self.fixed + other.fixed, self.per_pass + other.per_pass)

    def after(self, passes: int = BLOCK) -> int:
        """The basis grows a block at a time, so no solve takes less than one block."""
        return self.fixed + passes * self.per_pass

    def passes_within(self, budget: int) -> int:
        return (budget - self.fixed) // self.per_pass // BLOCK * BLOCK


@dataclass(frozen=True)
class Stopping:
    """Which iterate to follow, and for how long."""

    method: str
    rules: list[Rule] | None
    """One for each target. With None, the held-out rows decide in the way that suits the solver."""
    ridges: Array
    """Those among which the rules choose. The first is the planned one, unless this is a path."""
    most_steps: int
    last_step: int | None = None
    """Stop here as if time had run out."""
    telling_rows: list[int] | None = None
    """For each target, how many held-out rows can show a gain, if not all of them can."""


class Prepared(Protocol):
    @property
    def dtype(self) -> str:
        """Of its products, on the leading rank."""

    def solve(self, targets: Targets, stopping: Stopping, runtime: Runtime) -> Solution:
        """It may be called again with other targets, each time in a scope of its own."""


class Solver(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def usual_passes(self) -> int:
        """For estimates of time and memory."""

    @property
    def serves_other_ridges(self) -> bool:
        """Whether one basis gives the iterates for ridges near the planned one too."""

    def memory(self, shape: Shape) -> Memory: ...

    def work(self, shape: Shape) -> float:
        """Each rank's multiply-adds in a whole solve, or their equal in time."""

    def prepare(self, problem: Problem, ridge: float, precision: str, runtime: Runtime) -> Prepared: ...
