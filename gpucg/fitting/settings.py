"""What a fit is asked for, as plain values that have been checked."""

from dataclasses import dataclass, replace
from typing import Any

from gpucg.fitting.plan import Plan
from gpucg.krylov.discrepancy import Discrepancy
from gpucg.metric.learning import KernelRequest


@dataclass(frozen=True)
class SolverRequest:
    name: str = "auto"
    centres: int | None = None
    precision: str = "auto"
    needs_plain: str | None = None
    """The setting, if any, that defines an estimator which only the plain solver computes."""
    fixed_steps: bool = False
    fixed_ridge: bool = False
    exact: bool = False
    """Whether the targets are free of noise, and the ridge too small for any but a factorised system."""
    learned_ridge: bool = False
    """Whether one was learned with the kernel. It has seen more rows than those held out, so it regularises better."""
    classes: bool = False
    prefers_direct: str | None = None
    """What it is about the data, if anything, that an iteration serves badly."""


@dataclass(frozen=True)
class StoppingRequest:
    method: str = "cg"
    rule: int | Discrepancy | None = None
    """With None, held-out rows decide, or for ridge the tolerance."""
    alpha: float | None = None
    """With None, ridge tries the whole path."""
    tolerance: float | None = None
    most_steps: int | None = None

    @property
    def is_default(self) -> bool:
        return self == StoppingRequest()

    @property
    def validates(self) -> bool:
        """Whether it needs held-out rows."""
        return self.rule is None and self.alpha is None


@dataclass(frozen=True)
class Settings:
    kernel: KernelRequest
    solver: SolverRequest
    stopping: StoppingRequest
    seed: int
    cv: Any = None
    plan: Plan | None = None
    """One to follow, in place of the policy's."""

    def for_group(self, index: int) -> "Settings":
        """For one of the groups of targets."""
        if self.plan is None:
            return self
        plans = [replace(self.plan, others=()), *self.plan.others]
        return replace(self, plan=plans[index if index < len(plans) else 0])

    @property
    def draws_folds(self) -> bool:
        """Whether `cv` leaves the held-out rows to the fit."""
        return self.cv is None or isinstance(self.cv, str)

    @property
    def merges_rows(self) -> bool:
        """A theorem's n, and a stored matrix's columns, are those of the rows as they were given."""
        return not isinstance(self.stopping.rule, Discrepancy) and self.kernel.family != "precomputed"
