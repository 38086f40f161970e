"""Choose the solver, engine, precision and sizes of a fit."""

import time
from dataclasses import replace
from functools import cached_property

import numpy as np

from gpucg.fitting.centres import Centres
from gpucg.fitting.neighbourhoods import estimate_ridge, float32_blur
from gpucg.fitting.plan import PASSES, Plan, in_words
from gpucg.fitting.settings import fixed_ridge, needs_plain, precision, solver_name
from gpucg.fitting.task import Task
from gpucg.runtime.communicator import Communicator
from gpucg_kernels.arrays import round_up, to_host
from gpucg_kernels.formulas import LINEAR

FLOAT64_ROWS = 1000
"""Up to here float64 costs nothing."""
PLAIN_ROWS = 5000
"""Below this, passes are so quick that no set-up pays."""
AFFORDABLE_SECONDS = 60
"""What a solve may take when `max_time` is not set."""
FIRST_CENTRES = 500
FEWEST_SAMPLED_ROWS = 1000
HASTE = 0.7
"""Under `max_time`, more rows with this share of the usual passes beat fewer rows with all of them."""


class Planner:
    def __init__(self, task: Task, centres: Centres) -> None:
        self.task, self.centres, self.size, self.settings = task, centres, task.size, task.settings
        wanted = precision(task.settings)
        small = task.size.rows <= FLOAT64_ROWS and task.settings.backend != "triton"
        self.precision = "float64" if wanted == "auto" and small else wanted

    def first(self) -> Plan:
        settings, size = self.settings, self.size
        solver, cause = solver_name(settings), needs_plain(settings, bool(self.task.runs.unlabelled))
        if isinstance(settings.solver, Plan):
            return self._within_memory(settings.solver)
        if solver != "auto":
            return self._checked(self._sketch(solver, "as asked"))
        if cause or settings.stopping != "auto":
            return self._checked(self._sketch("plain", f"implied by {cause or 'a fixed number of steps'}"))
        if size.rows < PLAIN_ROWS and self._fits(plain := self._sketch("plain", "passes are quick at this size")):
            return self._checked(plain)
        full = self._sketch("preconditioned", "the full kernel is affordable")
        if fixed_ridge(settings):
            return self._checked(
                full if self._fits(full) else self._sketch("plain", "a preconditioner does not fit in memory")
            )
        if not self.affordable(full):
            limit = "time" if self._fits(full) else "memory"
            return self._checked(self._reduced(f"the full kernel needs too much {limit}"))
        projected = self._sketch("projected", "the spectrum falls fast, so few centres lose nothing")
        grown = replace(projected, n_centers=4 * FIRST_CENTRES)
        quicker = size.entries(full) > 4 * size.entries(grown)
        return self._checked(projected if quicker and self._rivals(grown, size.rows) else full)

    def larger(self, plan: Plan) -> Plan | None:
        """What to try after `plan`, whose centres were still too few."""
        size = self.size
        # Going by the speed in the plan lets a resumed fit decide as an unbroken one would.
        self._speed = size.entries(plan) / plan.expected_seconds * self._slowdown(plan)
        full = self._sketch("preconditioned", "more centres kept helping")
        doubled = self._timed(
            replace(plan, n_centers=min(2 * plan.n_centers, size.rows), reason="more centres may help")
        )
        # However slow the passes are, centres may grow until their set-up is about as slow.
        allowance = self._seconds_left(np.inf if plan.n_centers**2 < size.rows else AFFORDABLE_SECONDS / 2)
        possible = doubled.n_centers > plan.n_centers and self._fits(doubled) and doubled.expected_seconds < allowance
        full_is_next = not possible or size.entries(full) < 2 * size.entries(doubled)
        if full_is_next and self.settings.solver == "auto" and self.affordable(full):
            return self._routed(full)
        return doubled if possible else None

    def in_float64(self, plan: Plan, harm: float) -> Plan | None:
        """`harm` is the fraction that float32 adds to the squared error. A trace of it is not worth a long wait."""
        if harm < 0.004:
            return None
        plan = replace(plan, dtype="float64", reason="float32 rounding showed")
        plan = replace(plan, expected_seconds=plan.expected_seconds * self._slowdown(plan))
        return self._routed(plan) if self.affordable(plan, AFFORDABLE_SECONDS if harm < 0.02 else np.inf) else None

    def affordable(self, plan: Plan, seconds: float = AFFORDABLE_SECONDS) -> bool:
        haste = HASTE if self.settings.max_time and plan.rank else 1
        return self._fits(plan) and haste * plan.expected_seconds < self._seconds_left(seconds)

    def _reduced(self, reason: str) -> Plan:
        """All rows on some centres, or the full kernel on some rows: whichever should be more accurate."""
        projected = grown = self._sketch("projected", f"{reason}, and centres explain the rest")
        # Growing to a number of centres takes about twice as long as the last attempt does.
        while self.affordable(doubled := self._timed(replace(grown, n_centers=2 * grown.n_centers), 2)):
            grown = doubled
        sampled = self._largest_sample(reason)
        if not self._fits(sampled) or (self._fits(projected) and self._rivals(grown, sampled.rows)):
            return projected
        return self._largest_sample(f"{reason}, and centres would explain too little")  # in the time now left

    def _largest_sample(self, reason: str) -> Plan:
        # Coarse steps seldom let the measured speed change the model. With max_time, the time matters more.
        rows, step = self.size.rows, 0.95 if self.settings.max_time else 0.5
        while True:
            plan = self._sketch("preconditioned", reason, rows := max(int(rows * step), FEWEST_SAMPLED_ROWS))
            if rows == FEWEST_SAMPLED_ROWS or self.affordable(plan):
                return plan

    def _rivals(self, projected: Plan, rows: int) -> bool:
        """Whether the centres reach the directions of the kernel that `rows` rows would resolve above the noise."""
        eigenvalue = self.centres.unexplained(projected.n_centers) / projected.n_centers
        return rows * eigenvalue < 4 * projected.shift or rows < 2 * projected.n_centers

    def _seconds_left(self, default: float) -> float:
        return self.task.deadline - time.monotonic() if self.settings.max_time else default

    def _fits(self, plan: Plan) -> bool:
        return self.size.least(plan) <= self.task.budget

    def _sketch(self, solver: str, reason: str, sampled: int = 0) -> Plan:
        """A plan with everything but its engine."""
        rows, wanted = sampled or self.size.rows, self.settings.n_centers
        dtype = "float64" if self.precision == "float64" else "float32"
        plan = Plan(solver, "", dtype, "", rows=sampled, reason=reason)
        if solver != "plain":
            shift, needs_double = self._ridge
            # On so few rows the projected solver spends its time on set-up, which is in float64 anyway.
            free = solver == "projected" and self.precision == "auto" and rows <= 10 * FLOAT64_ROWS
            plan = replace(plan, shift=shift, dtype="float64" if needs_double or free else "float32")
        if solver == "preconditioned":
            plan = self._with_preconditioner(plan, rows)
        if solver == "projected":
            plan = replace(plan, n_centers=min(FIRST_CENTRES if isinstance(wanted, str) else int(wanted), rows))
            while wanted == "auto" and plan.n_centers > 32 and not self.affordable(self._timed(plan), np.inf):
                plan = replace(plan, n_centers=plan.n_centers // 2)
        return self._timed(plan)

    def _with_preconditioner(self, plan: Plan, rows: int) -> Plan:
        # Set-up costs n · rank², so a rank near √n keeps it at a fixed number of passes.
        rank = min(round_up(int(2.5 * rows**0.5), 32), 2048, rows)
        plan = replace(plan, rank=rank, leaf=min(640, max(rows // 8, 160)))
        # Fewer rows beat a feeble preconditioner, so it shrinks far only where all rows were asked for.
        least_rank = 32 if self.settings.solver != "auto" or fixed_ridge(self.settings) else max(rank // 2, 32)
        while plan.rank > least_rank and not self._fits(plan):
            plan = replace(plan, rank=plan.rank // 2, leaf=max(plan.leaf // 2, 40))
        return plan

    def _timed(self, plan: Plan, attempts: int = 1) -> Plan:
        return replace(plan, expected_seconds=attempts * self.size.entries(plan) / self._speed * self._slowdown(plan))

    def _slowdown(self, plan: Plan) -> int:
        return (20 if self.size.device else 3) if plan.dtype == "float64" and self.precision != "float64" else 1

    def _checked(self, plan: Plan) -> Plan:
        two_passes = 2 * plan.expected_seconds / PASSES[plan.solver]
        if self.settings.max_time and two_passes > max(self.settings.max_time, 1):
            raise ValueError(
                f"max_time={self.settings.max_time} is too short for the {plan.solver} solver, whose first step takes "
                f"about {two_passes:.2g} s. Raise it, or use solver='projected' with few centres."
            )
        return self._routed(self._within_memory(plan))

    def _within_memory(self, plan: Plan) -> Plan:
        if not self._fits(plan):
            remedy = "fewer n_centers" if plan.solver == "projected" else "solver='projected'"
            raise MemoryError(
                f"The {plan.solver} solver needs {in_words(self.size.least(plan))} for {self.size.rows:,} rows, but "
                f"may use only {in_words(self.task.budget)}. Use {remedy}, fewer targets or folds, or raise max_memory."
            )
        return plan

    def _routed(self, plan: Plan) -> Plan:
        task = self.task.sampled(plan.rows, Communicator())  # other ranks may have come to another plan
        wanted = plan.dtype if plan.dtype == "float64" else self.precision
        if task.profile is None:
            dtype = "float32" if wanted == "float32" else "float64"
            return replace(plan, backend=task.xp.__name__, dtype=dtype, form="dot")
        product = task.product(task.sample.x, None, wanted) if plan.n_centers else task.full_product(wanted)
        return replace(plan, **vars(product.route), reason=f"{plan.reason}; {product.reason}")

    @cached_property
    def _ridge(self) -> tuple[float, bool]:
        task = self.task
        assert task.profile is not None
        if fixed_ridge(self.settings):
            alpha = float(self.settings.alpha or 0) / task.data.mean_weight
            return alpha, self.precision == "float64" or (
                self.precision == "auto" and alpha < 100 * float32_blur(self.size.rows)
            )
        blocks = int(np.clip(24 * (self.settings.max_time or np.inf), 6, 64))  # each takes a few milliseconds
        return estimate_ridge(
            task.profile, task.sample, self.size.rows, self.precision, task.seed, task.learned_ridge, blocks
        )

    @cached_property
    def _speed(self) -> float:
        """Entries evaluated a second, measured on a sample."""
        task = self.task
        if task.profile is None or task.profile == LINEAR:
            return 1e9 * (1 if task.profile is None else self.size.rows / self.size.features)
        rows = int((2**16 if self.size.device else 2**13) / (1 + self.size.features / 16) ** 0.5)
        x = task.sample.x[task.xp.arange(min(rows, self.size.rows)) % len(task.sample)]
        product, v, seconds = task.product(x, None, self.precision), task.xp.ones((self.size.runs, len(x))), []
        for _ in range(2):  # the first call may compile
            began = time.perf_counter()
            to_host(product(v)[0, :1])
            seconds.append(time.perf_counter() - began)
        return len(x) ** 2 / 2 / min(seconds)
