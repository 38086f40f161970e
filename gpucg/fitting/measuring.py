"""Gather what the policy needs to know about the data and the machine."""

import time
from dataclasses import replace
from functools import cache, partial

import numpy as np

from gpucg.fitting.policy import MOST_BATCHED, Evidence, Limits, Policy
from gpucg.fitting.settings import Settings, SolverRequest
from gpucg.metric.request import LearnedKernel
from gpucg.metric.ridge import Ridge, estimate_ridge, given_ridge
from gpucg.metric.search import UNLEARNED_RIDGE
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.problem import Problem
from gpucg_kernels.arrays import is_sparse, to_host

HOST_SPEED, DEVICE_SPEED = 2.5e11, 2.5e13
"""Multiply-adds a second on two AVX-512 cores and on an H100. They stand in for the machine's own speed unless time
is limited, so that neither the machine nor its load changes the model."""
FLOAT64_ROWS = 1000
"""Up to here float64 costs nothing."""
BLOCK_SECONDS, BLOCK_BYTES = 0.04, 2**20
"""Of the limits, for each block that the ridge is estimated on."""


def make_policy(problem: Problem, settings: Settings, learned: LearnedKernel, runtime: Runtime) -> Policy:
    request = _request(problem, settings, learned, runtime)
    ridge = partial(_ridge, problem, settings, learned, request.precision, runtime)
    speed = DEVICE_SPEED if runtime.on_device else HOST_SPEED
    if runtime.timed and settings.plan is None and not request.needs_plain:
        speed = _measured_speed(problem, runtime)
    evidence = Evidence(cache(ridge), problem.spectrum.unexplained)
    return at_present(
        Policy(
            problem.shape(runtime),
            request,
            Limits(runtime.budget, speed, allowed_memory=runtime.memory_limit),
            evidence,
        ),
        runtime,
    )


def at_present(policy: Policy, runtime: Runtime) -> Policy:
    """The same policy, with the time that is now left."""
    return replace(policy, limits=replace(policy.limits, seconds=runtime.seconds_left)) if runtime.timed else policy


def _request(problem: Problem, settings: Settings, learned: LearnedKernel, runtime: Runtime) -> SolverRequest:
    """What the user asked of the solver, and what the data do."""
    request = replace(settings.solver, classes=problem.data.classes)
    request = replace(request, exact=learned.exact, learned_ridge=bool(learned.ridge))
    if request.precision == "auto" and problem.runs.rows <= FLOAT64_ROWS and runtime.backend != "triton":
        request = replace(request, precision="float64")
    sparse = is_sparse(problem.spectrum.sample.x)
    causes = {
        "many classes": problem.data.classes and problem.data.y.shape[1] > MOST_BATCHED,
        "sparse points": sparse and settings.kernel.learns_scales,
        "noise-free targets": learned.exact,
    }
    if settings.stopping.is_default and not request.needs_plain:
        request = replace(request, prefers_direct=next((cause for cause in causes if causes[cause]), None))
    if sparse and request.name not in ("auto", "plain", "direct"):
        raise ValueError(f"A matrix this sparse needs solver='plain' or 'direct', not {request.name!r}")
    return replace(request, needs_plain=request.needs_plain or "sparse points") if sparse else request


def _ridge(problem: Problem, settings: Settings, learned: LearnedKernel, precision: str, runtime: Runtime) -> Ridge:
    rows, sample = problem.runs.rows, problem.spectrum.sample
    if (alpha := settings.stopping.alpha) is not None:
        return given_ridge(alpha, problem.data.mean_weight, rows)
    if learned.exact or is_sparse(sample.x):  # blocks of neighbours cannot judge these
        diagonal = float(problem.kernel.diagonal(sample.x).mean())
        return Ridge((learned.ridge or UNLEARNED_RIDGE) * diagonal, learned.exact)
    blocks = int(np.clip(min(runtime.seconds_allowed / BLOCK_SECONDS, runtime.memory_limit / BLOCK_BYTES), 6, 64))
    return estimate_ridge(problem.kernel, sample, rows, precision, settings.seed, learned.ridge, blocks)


def _measured_speed(problem: Problem, runtime: Runtime) -> float:
    xp, shape, sample = runtime.xp, problem.shape(runtime), problem.spectrum.sample
    rows = min(shape.rows, int((2**16 if runtime.on_device else 2**13) / (1 + sample.x.shape[1] / 16) ** 0.5))
    operator = problem.kernel.operator(sample.x[xp.arange(rows) % len(sample)], None, runtime.backend, "auto")
    seconds = []
    for _ in range(2):  # the first call may compile
        began = time.perf_counter()
        to_host(operator(xp.ones((shape.columns, rows)))[0, :1])
        seconds.append(time.perf_counter() - began)
    return rows**2 / 2 * shape.entry_work / min(seconds)
