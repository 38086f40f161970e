"""The automatic choices of a fit."""

from dataclasses import dataclass, replace
from typing import Annotated, TypeAlias

from pydantic import Field

from gpucg.solvers.direct import Direct
from gpucg.solvers.factorised import Factorised
from gpucg.solvers.local import Local
from gpucg.solvers.plain import Plain
from gpucg.solvers.preconditioned import Preconditioned
from gpucg.solvers.problem import Memory, Shape
from gpucg.solvers.projected import Projected

AnySolver: TypeAlias = Annotated[
    Plain | Preconditioned | Projected | Direct | Factorised | Local, Field(discriminator="name")
]


@dataclass(frozen=True)
class Plan:
    """Give a model's `plan_` as `solver=` to repeat its choices: one plan and one seed give one model."""

    solver: AnySolver
    precision: str = "auto"
    """Of the products. "auto" means float32's accuracy, in whatever arithmetic these data need for that."""
    ridge: float = 0.0
    rows: int = 0
    """If not 0, only a sample of this many rows is fitted."""
    batch: int = 0
    """If not 0, the targets are solved for this many at a time."""
    effort: float = 1.0
    """The fraction of the usual search for a kernel that `max_time` allowed."""
    last_step: int | None = None
    """Where `max_time` ended the iteration."""
    cramped: bool = False
    """Whether another plan would have been chosen with more memory free."""
    expected_seconds: float = 0.0
    reason: str = ""
    others: tuple["Plan", ...] = ()
    """If the targets were fitted in several groups, the plans of those after the first."""

    def shape(self, whole: Shape) -> Shape:
        """What the solver sees of a problem of that shape."""
        dtype = "float64" if self.precision == "float64" else "float32"
        return replace(whole, rows=self.rows or whole.rows, targets=self.batch or whole.targets, dtype=dtype)

    def memory(self, whole: Shape) -> Memory:
        shape = self.shape(whole)
        finished = 2 * 8 * (whole.targets - shape.targets) * (shape.rows + shape.runs * shape.held)  # and then joined
        return self.solver.memory(shape).plus(Memory(finished))

    def work(self, whole: Shape) -> float:
        shape = self.shape(whole)
        return self.solver.work(shape) * whole.targets / shape.targets

    def __str__(self) -> str:
        sample = f" on {self.rows:,} sampled rows" if self.rows else ""
        precision = "" if self.precision == "auto" else f" in {self.precision}"
        return f"{self.solver}{sample}{precision}, about {self.expected_seconds:.2g} s: {self.reason}"


def in_words(size: float) -> str:
    return f"{size / 1e9:.3g} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
