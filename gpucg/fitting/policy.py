"""Choose a plan. Nothing here looks at data, clocks or hardware: the same arguments give the same plan."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from gpucg.fitting.plan import AnySolver, Plan, in_words
from gpucg.fitting.settings import SolverRequest
from gpucg.metric.ridge import Ridge
from gpucg.solvers.plain import Plain
from gpucg.solvers.preconditioned import Preconditioned
from gpucg.solvers.problem import Shape
from gpucg.solvers.projected import Projected

PLAIN_ROWS = 5000
"""Below this, passes are so quick that no set-up pays."""
FLOAT64_PROJECTED_ROWS = 10_000
"""Up to here the projected solver spends its time on set-up, which is in float64 anyway."""
AFFORDABLE_SECONDS = 60
"""What a solve may take when `max_time` is not set."""
FIRST_CENTRES = 500
FEWEST_LANDMARKS = 32
FEWEST_SAMPLED_ROWS = 1000
HASTE = 0.7
"""Under `max_time`, more rows with this share of the usual passes beat fewer rows with all of them."""
NOTICEABLE_HARM, SERIOUS_HARM = 0.004, 0.02
"""Fractions that float32 adds to the squared error: one worth an affordable refit, and one worth any."""


@dataclass(frozen=True)
class Limits:
    memory: int
    speed: float
    """Multiply-adds a second, on one rank."""
    seconds: float | None = None
    """What is left of `max_time`."""


@dataclass(frozen=True)
class Evidence:
    """Facts about the data. They take time to find, so they are asked for only where they matter."""

    ridge: Callable[[], Ridge]
    unexplained: Callable[[int], float]
    """The part of k(x, x) that this many centres would leave."""


@dataclass(frozen=True)
class Policy:
    shape: Shape
    request: SolverRequest
    limits: Limits
    evidence: Evidence

    def first(self) -> Plan:
        plan = self._first()
        first_step = 2 * plan.expected_seconds / plan.solver.usual_passes
        if self.limits.seconds is not None and first_step > max(self.limits.seconds, 1):
            raise ValueError(
                f"max_time is too short for the {plan.solver.name} solver, whose first step takes about "
                f"{first_step:.2g} s. Raise it{self._or_project(plan)}."
            )
        return self._within_memory(plan)

    def following(self, given: Plan) -> Plan:
        """A plan from an earlier fit. A ridge that the user has fixed takes the place of its own."""
        if self.request.fixed_ridge:
            fresh = self._with_ridge(given.solver, given.reason)
            precision = "float64" if fresh.precision == "float64" else given.precision
            given = replace(given, ridge=fresh.ridge, precision=precision, rows=0)
        return self._within_memory(replace(given, rows=given.rows if given.rows < self.shape.rows else 0))

    def larger(self, plan: Plan, centres: int) -> Plan | None:
        """What to try after `plan`, whose `centres` were still too few."""
        rows = self.shape.rows
        full = self._preconditioned("more centres kept helping")
        doubled = self._timed(
            replace(plan, solver=Projected(min(2 * centres, rows)), last_step=None, reason="more centres may help")
        )
        # However slow the passes are, centres may grow until their set-up is about as slow.
        allowance = math.inf if centres**2 < rows else AFFORDABLE_SECONDS / 2
        possible = centres < rows and self._affordable(doubled, allowance)
        full_is_next = not possible or full.expected_seconds < 2 * doubled.expected_seconds
        if full_is_next and self.request.name == "auto" and self._affordable(full):
            return full
        return doubled if possible else None

    def in_float64(self, plan: Plan, harm: float) -> Plan | None:
        """`harm` is the fraction that float32 added to the squared error."""
        plan = self._timed(replace(plan, precision="float64", reason="float32 rounding showed"))
        allowance = AFFORDABLE_SECONDS if harm < SERIOUS_HARM else math.inf
        return plan if harm >= NOTICEABLE_HARM and self._affordable(plan, allowance) else None

    def _first(self) -> Plan:
        request = self.request
        if request.name != "auto":
            named = {"plain": self._plain, "preconditioned": self._preconditioned, "projected": self._projected}
            return named[request.name]("as asked")
        if request.needs_plain or request.fixed_steps:
            return self._plain(f"implied by {request.needs_plain or 'a fixed number of steps'}")
        if self.shape.rows < PLAIN_ROWS and self._fits(plain := self._plain("passes are quick at this size")):
            return plain
        full = self._preconditioned("the full kernel is affordable")
        if request.fixed_ridge:
            return full if self._fits(full) else self._plain("a preconditioner does not fit in memory")
        if not self._affordable(full):
            return self._reduced(f"the full kernel needs too much {'time' if self._fits(full) else 'memory'}")
        projected = self._projected("the spectrum falls fast, so few centres lose nothing")
        grown = self._timed(replace(projected, solver=Projected(4 * FIRST_CENTRES)))
        much_quicker = full.expected_seconds > 4 * grown.expected_seconds
        return projected if much_quicker and self._centres_suffice(4 * FIRST_CENTRES, self.shape.rows) else full

    def _reduced(self, reason: str) -> Plan:
        """All rows on some centres, or the full kernel on some rows: whichever should be more accurate."""
        projected = self._projected(f"{reason}, and centres explain the rest")
        centres = self._first_centres()
        # Growing to a number of centres takes about twice as long as the last attempt does.
        while self._affordable(self._timed(replace(projected, solver=Projected(2 * centres)), attempts=2)):
            centres *= 2
        sampled = self._largest_sample(f"{reason}, and centres would explain too little")
        if not self._fits(sampled) or (self._fits(projected) and self._centres_suffice(centres, sampled.rows)):
            return projected
        return sampled

    def _largest_sample(self, reason: str) -> Plan:
        rows, factor = self.shape.rows, 0.5 if self.limits.seconds is None else 0.95
        while True:
            rows = max(int(rows * factor), FEWEST_SAMPLED_ROWS)
            plan = self._preconditioned(reason, rows)
            if rows == FEWEST_SAMPLED_ROWS or self._affordable(plan):
                return plan

    def _centres_suffice(self, centres: int, rows: int) -> bool:
        """Whether they reach the directions of the kernel that `rows` rows would resolve above the noise."""
        eigenvalue = self.evidence.unexplained(centres) / centres
        return rows < 2 * centres or rows * eigenvalue < 4 * self.evidence.ridge().value

    def _plain(self, reason: str) -> Plan:
        return self._timed(Plan(Plain(), self.request.precision, reason=reason))

    def _preconditioned(self, reason: str, sampled: int = 0) -> Plan:
        solver = Preconditioned.suited_to(sampled or self.shape.rows)
        # Fewer rows beat a feeble preconditioner, so it shrinks far only where all rows were asked for.
        all_rows = self.request.name != "auto" or self.request.fixed_ridge
        least_rank = max(FEWEST_LANDMARKS, 0 if all_rows else solver.rank // 2)
        while solver.rank > least_rank and not self._fits(self._with_ridge(solver, reason, sampled)):
            solver = solver.halved()
        return self._with_ridge(solver, reason, sampled)

    def _projected(self, reason: str) -> Plan:
        return self._with_ridge(Projected(self._first_centres()), reason)

    def _first_centres(self) -> int:
        centres = min(self.request.centres or FIRST_CENTRES, self.shape.rows)
        while self.request.centres is None and centres > FEWEST_LANDMARKS:
            if self._affordable(self._with_ridge(Projected(centres), ""), math.inf):
                break
            centres //= 2
        return centres

    def _with_ridge(self, solver: AnySolver, reason: str, sampled: int = 0) -> Plan:
        ridge, precision = self.evidence.ridge(), self.request.precision
        free = isinstance(solver, Projected) and self.shape.rows <= FLOAT64_PROJECTED_ROWS
        if precision == "auto" and (ridge.needs_float64 or free):
            precision = "float64"
        return self._timed(Plan(solver, precision, ridge.value, sampled, reason=reason))

    def _timed(self, plan: Plan, attempts: int = 1) -> Plan:
        # Unless time is limited, the model must not depend on the number of ranks.
        shape = plan.shape(self.shape if self.limits.seconds is not None else replace(self.shape, ranks=1))
        slowdown = (20 if shape.device else 3) if shape.dtype == "float64" else 1
        return replace(plan, expected_seconds=attempts * slowdown * plan.solver.work(shape) / self.limits.speed)

    def _affordable(self, plan: Plan, usual_seconds: float = AFFORDABLE_SECONDS) -> bool:
        if self.limits.seconds is None:
            return self._fits(plan) and plan.expected_seconds < usual_seconds
        haste = HASTE if isinstance(plan.solver, Preconditioned) else 1
        return self._fits(plan) and haste * plan.expected_seconds < self.limits.seconds

    def _fits(self, plan: Plan) -> bool:
        return plan.memory(self.shape).after() <= self.limits.memory

    def _within_memory(self, plan: Plan) -> Plan:
        if not self._fits(plan):
            raise MemoryError(
                f"The {plan.solver.name} solver needs {in_words(plan.memory(self.shape).after())} for "
                f"{self.shape.rows:,} rows, but may use only {in_words(self.limits.memory)}. "
                f"Raise max_memory, use fewer targets or folds{self._or_project(plan)}."
            )
        return plan

    def _or_project(self, plan: Plan) -> str:
        """The remedy of fewer centres, where the settings allow it."""
        if self.request.needs_plain or self.request.fixed_ridge:
            return ""
        return ", or use fewer n_centers" if isinstance(plan.solver, Projected) else ", or use solver='projected'"
