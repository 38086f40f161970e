"""Choose a plan. Nothing here looks at data, clocks or hardware: the same arguments give the same plan."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from gpucg.fitting.plan import AnySolver, Plan, in_words
from gpucg.fitting.settings import SolverRequest
from gpucg.metric.ridge import Ridge
from gpucg.solvers.direct import Direct
from gpucg.solvers.factorised import Factorised
from gpucg.solvers.local import DEVICE_CELL_ROWS, HALVINGS, HOST_CELL_ROWS, ROWS_PER_CENTRE, Local
from gpucg.solvers.plain import Plain
from gpucg.solvers.preconditioned import Preconditioned
from gpucg.solvers.problem import Shape
from gpucg.solvers.projected import Projected

PLAIN_ROWS = 5000
"""Below this, passes are so quick that no set-up pays."""
RIDGE_ROWS = 200
"""From here on a learned ridge is trusted."""
FLOAT64_PROJECTED_ROWS = 10_000
"""Up to here the projected solver spends its time on set-up, which is in float64 anyway."""
AFFORDABLE_SECONDS = 60
"""What a solve may take when `max_time` is not set."""
FIRST_CENTRES, GROWN_CENTRES = 500, 2000
FULL_CELLS = 1.5
"""Rows that would fill more than this many of the largest cells go to the local solver."""
DIRECT_ROWS = {False: 4500, True: 30_000}
"""What a second or two factorises on the host, and on a device."""
CHOSEN_ROWS, LEAST_ITERATED_RIDGE = 4500, 1e-9
"""Below this ridge, rounding defeats the iterations, so some rows are chosen and factorised."""
FEWEST_CELL_ROWS = 500
MOST_BATCHED = 32
"""With this many targets a product is as efficient as it gets, and more would only take memory."""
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
    allowed_memory: int = 0
    """What `memory` would be if there were plenty free."""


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
        if self.limits.memory < self.limits.allowed_memory:
            usual = replace(self, limits=replace(self.limits, memory=self.limits.allowed_memory))._first()
            plan = replace(plan, cramped=(plan.solver, plan.rows) != (usual.solver, usual.rows))
        first_step = 2 * plan.expected_seconds / plan.solver.usual_passes
        if isinstance(plan.solver, Local):  # it can stop after any cell
            first_step = self._projected("").expected_seconds / Projected.usual_passes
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
        if full_is_next and self.request.name == "auto" and self._full_suits(full):
            return full
        return doubled if possible else None

    def in_float64(self, plan: Plan, harm: float) -> Plan | None:
        """`harm` is the fraction that float32 added to the squared error."""
        plan = self._timed(replace(plan, precision="float64", reason="float32 rounding showed"))
        allowance = AFFORDABLE_SECONDS if harm < SERIOUS_HARM else math.inf
        return plan if harm >= NOTICEABLE_HARM and self._affordable(plan, allowance) else None

    def _first(self) -> Plan:
        request, shape = self.request, self.shape
        if request.name != "auto":
            return self._named(request.name, "as asked")
        if request.prefers_direct and shape.rows <= DIRECT_ROWS[shape.device]:
            direct = self._direct(f"one factorisation suits {request.prefers_direct}")
            if self._affordable(direct):
                return direct
        if request.needs_plain or request.fixed_steps:
            return self._plain(f"implied by {request.needs_plain or 'a fixed number of steps'}")
        if request.exact:
            return self._for_exact_targets()
        if shape.rows < PLAIN_ROWS and self._fits(plain := self._plain("passes are quick at this size")):
            if not request.learned_ridge or request.fixed_ridge or shape.rows < RIDGE_ROWS:
                return plain
            ridged = self._preconditioned("a ridge was learned with the kernel")
            return ridged if self._affordable(ridged) else plain
        full = self._preconditioned("the full kernel is affordable")
        if request.fixed_ridge:
            return full if self._fits(full) else self._plain("a preconditioner does not fit in memory")
        if self._full_suits(full):
            local = self._local("the spectrum falls fast, so few centres should lose nothing", smooth=True)
            grown = self._with_ridge(Projected(GROWN_CENTRES), "")
            much_quicker = full.expected_seconds > 4 * grown.expected_seconds and self._fits(local)
            return local if much_quicker and self._centres_suffice(GROWN_CENTRES, shape.rows) else full
        if shape.targets > MOST_BATCHED and self._affordable(plan := self._factorised("there are many targets")):
            return plan
        return self._past_the_full_kernel()

    def _for_exact_targets(self) -> Plan:
        if self.evidence.ridge().value >= LEAST_ITERATED_RIDGE:
            return self._projected("nearly noise-free targets need a smooth kernel, which few centres explain")
        rows, reason = min(self.shape.rows, CHOSEN_ROWS), "noise-free targets need only the rows that are hardest"
        while rows > FEWEST_LANDMARKS and not self._affordable(self._direct(reason, rows)):
            rows = 3 * rows // 4
        return self._direct(reason, rows)

    def _past_the_full_kernel(self) -> Plan:
        rows = self.shape.rows
        smooth = self._centres_suffice(GROWN_CENTRES, min(rows, self._cell_rows << HALVINGS[-1]))
        local = self._local("the full kernel would cost too much", smooth)
        if not self._holds_every_row(local):
            return self._reduced("every row on the full kernel needs too much memory")
        if self.limits.seconds is None:
            return local
        reduced = self._reduced("every row on the full kernel needs too much time")
        # In a hurry the cells are small, and the full kernel on most of the rows is better.
        most_rows = 2 * reduced.rows > rows and 2 * local.expected_seconds > self.limits.seconds
        return local if self._affordable(local) and not most_rows else reduced

    def _full_suits(self, full: Plan) -> bool:
        return self.shape.rows <= FULL_CELLS * (self._cell_rows << HALVINGS[-1]) and self._affordable(full)

    def _named(self, name: str, reason: str) -> Plan:
        makers = {
            "plain": self._plain,
            "preconditioned": self._preconditioned,
            "projected": self._projected,
            "factorised": self._factorised,
            "direct": self._direct,
            "local": self._local,
        }
        return makers[name](reason)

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
        return self._batched(Plan(Plain(), self.request.precision, reason=reason))

    def _direct(self, reason: str, most_rows: int = 0) -> Plan:
        return self._timed(Plan(Direct(most_rows), ridge=self.evidence.ridge().value, reason=reason))

    def _factorised(self, reason: str) -> Plan:
        classes = self.shape.targets if self.request.classes and self.shape.targets > 1 else 0

        def on(centres: int) -> Plan:
            solver = Factorised(min(centres, self.shape.rows), class_means=0 < classes <= centres)
            return self._timed(Plan(solver, ridge=self.evidence.ridge().value, reason=reason))

        pivots = GROWN_CENTRES
        while pivots and not self._affordable(on(classes + pivots), AFFORDABLE_SECONDS / 12):
            pivots //= 2
        return on(self.request.centres or max(classes + pivots, FEWEST_LANDMARKS))

    def _local(self, reason: str, smooth: bool = False) -> Plan:
        centres = self._first_centres()
        if self.request.centres is None and not smooth:
            centres = max(min(centres, self.shape.rows // ROWS_PER_CENTRE), 1)
        solver = Local(centres, self._cell_rows, HALVINGS[-1], smooth)
        while solver.cell_rows > FEWEST_CELL_ROWS and not self._fits(self._with_ridge(solver, reason)):
            solver = solver.smaller()
        return self._with_ridge(solver, reason)

    @property
    def _cell_rows(self) -> int:
        return DEVICE_CELL_ROWS if self.shape.device else HOST_CELL_ROWS

    def _holds_every_row(self, local: Plan) -> bool:
        """Its model grows with the rows. Only a user who names the local solver is taken to have room for that."""
        return local.memory(self.shape).after() + Local.model_bytes(self.shape) <= self.limits.memory

    def _batched(self, plan: Plan) -> Plan:
        """With as many targets at a time as keep the products efficient, or as fit."""
        targets = self.shape.targets
        batches = -(-targets // MOST_BATCHED)
        while True:
            plan = replace(plan, batch=0 if batches == 1 else -(-targets // batches))
            if batches >= targets or plan.memory(self.shape).after(plan.solver.usual_passes) <= self.limits.memory:
                return self._timed(plan)
            batches = min(2 * batches, targets)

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
        plan = Plan(solver, precision, ridge.value, sampled, reason=reason)
        return self._batched(plan)

    def _timed(self, plan: Plan, attempts: int = 1) -> Plan:
        # Unless time is limited, the model must not depend on the number of ranks.
        whole = self.shape if self.limits.seconds is not None else replace(self.shape, ranks=1)
        shape = plan.shape(whole)
        slowdown = (20 if shape.device else 3) if shape.dtype == "float64" else 1
        return replace(plan, expected_seconds=attempts * slowdown * plan.work(whole) / self.limits.speed)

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
        return (
            ", or use fewer n_centers"
            if isinstance(plan.solver, (Projected, Factorised))
            else ", or use solver='projected'"
        )
