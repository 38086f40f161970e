"""The choice of a plan, as a table of cases."""

from dataclasses import replace

import pytest

from gpucg.fitting.measuring import HOST_SPEED
from gpucg.fitting.policy import Evidence, Limits, Policy
from gpucg.fitting.settings import SolverRequest
from gpucg.metric.ridge import Ridge
from gpucg.solvers.problem import Shape

ROUGH, SMOOTH = 0.1, 1e-6
"""What centres leave unexplained."""


def policy(rows, left=ROUGH, memory=20e9, seconds=None, small_ridge=False, ranks=1, targets=1, **request):
    shape = Shape(
        rows,
        row_bytes=320,
        distance_work=20,
        column_work=3.5,
        held=min(rows // 10, 100_000),
        ranks=ranks,
        targets=targets,
    )
    evidence = Evidence(lambda: Ridge(0.05, small_ridge), lambda _: left)
    return Policy(shape, SolverRequest(**request), Limits(int(memory), HOST_SPEED, seconds), evidence)


@pytest.mark.parametrize(
    ("case", "solver", "sampled", "reason"),
    [
        (dict(rows=4999), "plain", False, "passes are quick"),
        (dict(rows=199, learned_ridge=True), "plain", False, "passes are quick"),
        (dict(rows=200, learned_ridge=True), "preconditioned", False, "ridge was learned"),
        (dict(rows=4000, learned_ridge=True, memory=6e6), "plain", False, "passes are quick"),
        (dict(rows=5000), "preconditioned", False, "affordable"),
        (dict(rows=50_000, fixed_steps=True), "plain", False, "fixed number of steps"),
        (dict(rows=50_000, needs_plain="method='pls'"), "plain", False, "pls"),
        (dict(rows=10**6, fixed_ridge=True, memory=1e11), "preconditioned", False, "affordable"),
        (dict(rows=30_000, left=SMOOTH), "preconditioned", False, "affordable"),
        (dict(rows=95_000, left=SMOOTH), "local", False, "falls fast"),
        (dict(rows=10**6, left=SMOOTH, seconds=5), "projected", False, "centres explain"),
        (dict(rows=96_000), "preconditioned", False, "affordable"),
        (dict(rows=96_001), "local", False, "cost too much"),
        (dict(rows=10**8), "local", False, "cost too much"),
        (dict(rows=20_000, targets=1000, classes=True), "factorised", False, "many targets"),
        (dict(rows=20_000, targets=100, memory=5e8), "preconditioned", False, "affordable"),
        (dict(rows=3000, prefers_direct="exact data"), "direct", False, "exact data"),
        (dict(rows=50_000, memory=40e6), "local", False, "cost too much"),
        (dict(rows=50_000, seconds=1), "preconditioned", True, "too much time"),
        (dict(rows=500_000, memory=40e6), "preconditioned", True, "too much memory"),
        (dict(rows=400_000, seconds=3600), "local", False, "cost too much"),
        (dict(rows=300, name="projected", centres=1000), "projected", False, "as asked"),
        (dict(rows=10**6, name="plain"), "plain", False, "as asked"),
    ],
    ids=str,
)
def test_the_first_plan(case, solver, sampled, reason):
    plan = policy(**case).first()
    assert (plan.solver.name, bool(plan.rows)) == (solver, sampled)
    assert reason in plan.reason
    assert plan.memory(policy(**case).shape).after() <= case.get("memory", 20e9)
    assert plan == policy(**case).first()


def test_ranks_change_the_plan_only_under_a_time_limit():
    assert policy(400_000, ranks=64).first() == policy(400_000).first()
    assert policy(400_000, seconds=3, ranks=64).first().rows == 0 < policy(400_000, seconds=3).first().rows


@pytest.mark.parametrize(("asked", "planned"), [("auto", "float64"), ("float32", "float32")])
def test_a_small_ridge_takes_float64_unless_float32_was_asked_for(asked, planned):
    assert policy(20_000, small_ridge=True, precision=asked).first().precision == planned


@pytest.mark.parametrize(
    ("rows", "harm", "refits"),
    [(20_000, 0.001, False), (20_000, 0.01, True), (160_000, 0.01, False), (160_000, 1, True)],
)
def test_the_harm_of_rounding_is_weighed_against_the_wait(rows, harm, refits):
    chooser = policy(rows, name="preconditioned")
    assert bool(chooser.in_float64(chooser.first(), harm)) == refits


@pytest.mark.parametrize(
    ("case", "error", "remedy"),
    [
        (dict(rows=10**6, name="plain", memory=1e8), MemoryError, "solver='projected'"),
        (dict(rows=10**6, name="projected", centres=50_000), MemoryError, "fewer n_centers"),
        (dict(rows=10**6, needs_plain="a Discrepancy", memory=1e8), MemoryError, r"or folds\.$"),
        (dict(rows=10**7, name="plain", seconds=5), ValueError, "max_time is too short"),
    ],
    ids=str,
)
def test_a_refusal_names_only_remedies_that_apply(case, error, remedy):
    with pytest.raises(error, match=remedy):
        policy(**case).first()


def test_a_plan_says_when_free_memory_changed_it():
    for memory, cramped in ((20e9, False), (60e6, True)):
        chooser = policy(50_000, memory=memory)
        assert replace(chooser, limits=replace(chooser.limits, allowed_memory=2**62)).first().cramped == cramped
