"""The automatic choices of a fit, and what they cost in memory and time."""

from dataclasses import asdict, dataclass
from typing import Any

from gpucg.backends.routes import Route
from gpucg.krylov.lanczos import BLOCK

POOL_PER_CENTRE = 4
PASSES = {"plain": 100, "preconditioned": 12, "projected": 16}
"""Typical counts, for estimates of time."""


@dataclass(frozen=True)
class Plan:
    """Give a model's `plan_` as `solver=` to repeat its choices: one plan and one seed give one model."""

    solver: str
    backend: str
    dtype: str
    form: str
    shift: float = 0.0
    """The small ridge under the preconditioned and projected solvers."""
    rank: int = 0
    leaf: int = 0
    n_centers: int = 0
    rows: int = 0
    """If not 0, the preconditioned solver fits a sample of this many rows."""
    expected_seconds: float = 0.0
    reason: str = ""

    @property
    def route(self) -> Route:
        return Route(self.backend, self.dtype, "dot" if self.form == "dot" else "difference")

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        sample = f", {self.rows:,} sampled rows" if self.rows else ""
        detail = {"preconditioned": f" (rank {self.rank}{sample})", "projected": f" ({self.n_centers:,} centres)"}
        return (
            f"{self.solver}{detail.get(self.solver, '')} on {self.backend} in {self.dtype}, "
            f"about {self.expected_seconds:.2g} s: {self.reason}"
        )


@dataclass(frozen=True)
class Size:
    """A fit's dimensions, and the bytes that one process needs for them."""

    rows: int
    features: int
    variants: int
    problems: int
    held: int
    ranks: int
    device: bool
    threads: int

    @property
    def runs(self) -> int:
        return self.variants * self.problems

    def fitted_rows(self, plan: Plan) -> int:
        return plan.rows or self.rows

    def per_step(self, plan: Plan) -> int:
        dimension = plan.n_centers or self.fitted_rows(plan)
        stages = 2 * self.problems * dimension * (4 if plan.dtype == "float32" else 8)
        vectors = 2 * self.runs + self.problems if plan.rank else self.runs
        return 8 * (vectors * dimension + self.runs * min(self.held, self.fitted_rows(plan))) + stages

    def fixed(self, plan: Plan) -> int:
        if plan.solver == "projected":
            centres, batch = plan.n_centers, 1024 if self.device else 256
            return 8 * centres * (self.pool(centres) + 4 * centres) + 8 * self.pool(centres) * 3 * min(centres, batch)
        rows = self.fitted_rows(plan)
        vectors = 8 * rows * (4 * (self.features + 2) + 14 * self.runs + 3 * BLOCK * self.problems)
        itemsize = 4 if plan.dtype == "float32" else 8
        factors = itemsize * rows * (plan.rank + plan.leaf) * max(1, self.variants - 1) // self.ranks
        batches = 24 * plan.leaf * (plan.leaf + plan.rank) * self.threads
        if self.device and rows > 2**16 and plan.rank:
            batches = 2**31
        return vectors + factors + batches + 8 * 16 * plan.rank**2

    def least(self, plan: Plan) -> int:
        return self.fixed(plan) + BLOCK * self.per_step(plan)

    def steps_within(self, plan: Plan, budget: int) -> int:
        """How many products' basis vectors fit."""
        return (budget - self.fixed(plan)) // self.per_step(plan) // BLOCK * BLOCK

    def pool(self, centres: int) -> int:
        return min(self.rows, POOL_PER_CENTRE * centres + 1024)

    def entries(self, plan: Plan) -> float:
        """The whole solve, counted in kernel entries. One costs about as much as `flops` dense operations."""
        flops = self.features + 6
        if plan.solver == "projected":
            centres = plan.n_centers
            setup = centres**2 * (2 * self.pool(centres) + 3 * centres) / flops
            return setup + PASSES[plan.solver] * 2 * self.rows * centres / self.ranks
        rows, width = self.fitted_rows(plan), plan.rank + plan.leaf
        setup, whitening = 3 * width**2 / flops, 60 * width / flops
        return rows * (setup + PASSES[plan.solver] * (rows / 2 + whitening)) / self.ranks


def in_words(size: float) -> str:
    return f"{size / 1e9:.3g} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
