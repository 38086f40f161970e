"""The preconditioned and projected solvers, and the choice between them."""

import logging
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree
from scipy.stats import gmean

from gpucg import KernelCGRegressor
from gpucg.data.folds import Fold
from gpucg.data.sampling import choose_rows
from gpucg.fitting import measuring, policy
from gpucg.operators.geometry import Geometry
from gpucg.operators.landmarks import PivotedCholesky
from gpucg.operators.lazy import LazyKernel
from gpucg.operators.leaves import split_into_leaves
from gpucg.operators.linalg import add_to_diagonal, inverse_cholesky, lower_gram
from gpucg.operators.preconditioner import Recipe, SplitPreconditioner
from gpucg.runtime.communicator import Communicator
from gpucg_kernels import formulas
from tests.reference import gram, problem, relative, rmse, support

matern32 = LazyKernel(formulas.matern32, Geometry(np.zeros(3), np.ones(3), np.ones(3)))


def test_inverse_cholesky_inverts_the_factor(random):
    matrices = np.stack([gram("matern12", random.standard_normal((101, 2))) for _ in range(2)])
    np.testing.assert_allclose(inverse_cholesky(matrices), np.linalg.inv(np.linalg.cholesky(matrices)), atol=1e-9)


def test_a_lower_triangle_is_enough_to_factorise(random):
    rows = np.triu(random.standard_normal((1100, 1200)))
    expected = np.linalg.inv(np.linalg.cholesky(rows @ rows.T + np.eye(1100)))
    assert relative(inverse_cholesky(add_to_diagonal(lower_gram(rows), 1.0)), expected) < 1e-10


def test_each_runs_factor_inverts_the_preconditioner_on_its_own_rows(random):
    x, weights = random.standard_normal((203, 3)), np.tile(random.uniform(0.5, 2, 203), (3, 1))
    weights[1, :20] = weights[2, 20:50] = weights[:, -1] = 0
    pivoting, leaves = PivotedCholesky(matern32, x, 1e-8, 0), split_into_leaves(x, 60)
    pivoting.extend(15)
    preconditioner = SplitPreconditioner(
        Recipe(matern32, x, pivoting.landmarks(), 0.1, "float64"), np.sqrt(weights), leaves, Communicator()
    )
    applied = preconditioner.apply(preconditioner.apply_transposed(np.tile(np.eye(203), (3, 1, 1))))
    features, leaf_of = pivoting.landmarks().features(matern32, x), np.argsort(leaves.ravel())[:203] // leaves.shape[1]
    approximation = np.where(leaf_of[:, None] == leaf_of, gram("matern32", x), features @ features.T)
    for run, own in enumerate(weights > 0):
        P = (approximation * np.sqrt(np.outer(weights[run], weights[run])) + 0.1 * np.eye(203))[np.ix_(own, own)]
        assert relative(applied[run][np.ix_(own, own)], np.linalg.inv(P)) < 1e-9
        assert not applied[run][~own].any()


@pytest.mark.parametrize(("kernel", "lengthscale"), [("matern32", "auto"), ("gaussian", 2.5)])
def test_preconditioning_matches_plain_in_far_fewer_passes(kernel, lengthscale):
    """Errors are about the true function. A few far rows decide much of them, so one draw says little."""
    Xt, truth, *_ = problem(20_000, 5, noise=0, seed=9)
    ratios = []
    for seed in range(3):
        X, y, *_ = problem(7000, 5, seed=seed)
        models = [KernelCGRegressor(kernel, lengthscale, solver=name).fit(X, y) for name in ("preconditioned", "plain")]
        ratios.append(np.divide(*([m.n_iter_, m.n_passes_, rmse(m.predict(Xt), truth)] for m in models)))
    steps, passes, error = gmean(ratios)
    assert steps < 1 / 2
    assert passes < 1 / 3
    assert error < 1.2


@pytest.mark.parametrize("weighted", [False, True])
def test_a_preconditioned_iterate_is_the_best_penalised_fit_among_all_before_it(random, weighted):
    X, y, *_ = problem(1500)
    w = random.uniform(0.5, 1.5, 1500) if weighted else np.ones(1500)
    model = KernelCGRegressor("matern32", 0.7, 6, solver="preconditioned", standardize=False, dtype="float64")
    stages, K, w = model.fit(X, y, w).model_.function.stages[:, 0].T, gram("matern32", X / 0.7), w / w.mean()
    for step in range(1, 7):
        span, values = stages[:, :step], K @ stages[:, :step]
        best = np.linalg.solve((w[:, None] * values + model.plan_.ridge * span).T @ values, values.T @ (w * y))
        assert relative(values[:, -1], values @ best) < 1e-6


def test_projection_converges_to_weighted_nystrom_ridge(random):
    (X, y, Xt, _), weights = problem(3000), random.uniform(0.5, 1.5, 3000)
    Y = np.c_[y, X[:, 0]]
    model = KernelCGRegressor(lengthscale=1, n_centers=80, stopping=40, standardize=False, dtype="float64").fit(
        X, Y, weights
    )
    centres = support(model)
    Knm, w = gram("matern32", X, centres), weights[:, None] / weights.mean()
    dual = scipy.linalg.solve(Knm.T @ (w * Knm) + model.plan_.ridge * gram("matern32", centres), Knm.T @ (w * Y))
    assert model.dual_coef_.shape == (80, 2)
    assert relative(model.predict(Xt), gram("matern32", Xt, centres) @ dual) < 1e-6


def test_pivoting_in_float32_factorises_the_kernel_on_its_pivots(random):
    x = random.standard_normal((1300, 6))
    pivoting = PivotedCholesky(matern32, x, 1e-3, 0, dtype="float32")
    pivoting.extend(200)
    pivoting.thin(900)
    pivoting.extend(600)
    K, factor = gram("matern32", x[pivoting.order]) + 1e-3 * np.eye(900), pivoting.factor
    assert np.abs(factor[:, :600].T @ factor - K[:600]).max() < 1e-5
    assert not np.tril(factor, -1).any()
    weights, left = pivoting.weights[pivoting.order], 1 - (factor**2).sum(axis=0)
    assert pivoting.residual == pytest.approx(np.average(left[600:], weights=weights[600:]), rel=1e-4)
    assert weights.sum() == pytest.approx(1300, rel=0.05)  # the rows that are kept stand for all


def test_projection_stays_stable_in_float32_and_centres_grow_while_they_help():
    X, y, Xt, truth = problem(8000, 4)
    errors = [
        rmse(KernelCGRegressor("gaussian", 2, n_centers=M, dtype="float32").fit(X, y).predict(Xt), truth)
        for M in (50, 400, 2000)
    ]
    assert errors[2] < 1.05 * errors[1] < errors[0]
    assert KernelCGRegressor(lengthscale=1, solver="projected").fit(X[:2000], y[:2000]).n_centers_ > 500
    assert KernelCGRegressor(lengthscale=2, solver="projected").fit(X[:, :1], y).n_centers_ <= 1000


@pytest.mark.filterwarnings("ignore:Only")
@pytest.mark.parametrize(("megabytes", "every_row"), [(50, True), (12, False)])
def test_a_memory_limit_is_kept_and_costs_rows_only_if_it_must(megabytes, every_row):
    X, y, Xt, truth = problem(60_000, 4, 0.05)
    model = KernelCGRegressor(lengthscale=1, max_memory=megabytes * 10**6)
    model.fit(X[:5000], y[:5000])
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6 * max(megabytes, 22)  # small limits hold to within 10 MB
    assert (model.solver_ == "local") == every_row
    assert rmse(model.predict(Xt), truth) < (0.1 if every_row else 0.2)


def test_the_projected_folds_converge_even_if_the_real_run_takes_one_step():
    X, y, Xt, truth = problem(2000, 4)
    model = KernelCGRegressor(lengthscale=1, n_centers=1000).fit(X, y)
    assert model.validation_rmse_ == pytest.approx(np.hypot(rmse(model.predict(Xt), truth), 0.1), rel=0.3)


def test_a_mapped_file_streams_within_the_memory_limit(tmp_path):
    X, y, Xt, truth = problem(1_200_000, 8)
    np.save(tmp_path / "X.npy", X)
    model = KernelCGRegressor(lengthscale=[2, 5, 5, *[99] * 5], n_centers=100, max_memory="60MB", stopping=3)
    model.fit(X[:3000], y[:3000])
    tracemalloc.start()
    model.fit(np.load(tmp_path / "X.npy", mmap_mode="r"), y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6 < X.nbytes
    assert rmse(model.predict(Xt), truth) < 0.2


def sampling_plan(X, y, rows):
    return replace(KernelCGRegressor(lengthscale=1, solver="preconditioned").fit(X[:500], y[:500]).plan_, rows=rows)


@pytest.mark.filterwarnings("ignore:Only")
def test_a_sampled_fit_is_weighted_ridge_on_its_rows_and_keeps_the_far_ones(random):
    (X, y, Xt, _), weights = problem(6000), random.uniform(0.5, 1.5, 6000) * (np.arange(6000) % 7 > 0)
    X[[5, 4001]] = [[9, 0, 0], [0, -12, 0]]
    plan = replace(sampling_plan(X, y, 700), precision="float64", ridge=0.05)
    model = KernelCGRegressor(lengthscale=1, solver=plan, stopping=35, standardize=False).fit(X, y, weights)
    gaps, rows = KDTree(X).query(support(model))
    assert gaps.max() < 1e-12
    assert len(set(rows)) == 700
    assert {5, 4001} <= set(rows)
    assert weights[rows].all()
    dual = np.linalg.solve(gram("matern32", X[rows]) + np.diag(0.05 * weights[rows].mean() / weights[rows]), y[rows])
    assert relative(model.predict(Xt), gram("matern32", Xt, X[rows]) @ dual) < 1e-6


@pytest.mark.filterwarnings("ignore:Only")
def test_a_sample_holds_out_enough_rows_for_honest_intervals(random):
    X, y, Xt, truth = problem(1_000_000)
    few = np.arange(3000)
    model = KernelCGRegressor(lengthscale=2, solver=sampling_plan(X, y, 5000), cv=[(np.arange(3000, len(X)), few)])
    lower, upper = model.fit(X, y).predict_interval(Xt)
    observed = truth + 0.1 * random.standard_normal(len(truth))
    assert 450 < len(model.model_.residuals) < 550
    assert np.mean((lower <= observed) & (observed <= upper)) == pytest.approx(0.9, abs=0.04)


@given(st.integers(20, 300), st.integers(10, 300), st.integers(0, 3), st.integers(0, 99))
def test_sampled_folds_are_the_users_folds(total, count, splits, seed):
    random, count = np.random.default_rng(seed), min(count, total)
    x, parts = random.standard_normal((total, 2)), np.array_split(random.permutation(total), 7)
    folds = tuple(Fold(np.sort(parts[i]), np.union1d(parts[i], parts[6])) for i in range(splits))
    rows, within = choose_rows(random.permutation(total), count, x.__getitem__, folds, seed, np.zeros(0, int))
    assert 0.98 * count <= len(set(rows)) == len(rows) <= count
    for whole, part in zip(folds, within, strict=True):
        assert len(part.held)
        assert set(rows[part.held]) <= set(whole.held)
        assert set(rows[part.excluded]) == set(whole.excluded) & set(rows)


@pytest.mark.filterwarnings("ignore:Only")
@pytest.mark.parametrize(("lengthscale", "noise", "solver"), [(0.5, 0.01, "preconditioned"), (4, 1, "projected")])
def test_short_of_time_auto_takes_the_better_of_fewer_rows_and_fewer_centres(monkeypatch, lengthscale, noise, solver):
    X, y, Xt, truth = problem(30_000, 4, noise)
    monkeypatch.setattr(measuring, "_measured_speed", lambda *_: 2.3e7)
    model = KernelCGRegressor(lengthscale=lengthscale, max_time=600).fit(X, y)
    assert (model.solver_, bool(model.plan_.rows)) == (solver, solver == "preconditioned")
    monkeypatch.setattr(policy.Policy, "_centres_suffice", lambda *_: solver != "projected")
    other = KernelCGRegressor(lengthscale=lengthscale, max_time=600).fit(X, y)
    assert other.solver_ != solver
    assert rmse(model.predict(Xt), truth) < rmse(other.predict(Xt), truth)


@pytest.mark.filterwarnings("ignore:Only")
def test_auto_follows_size_settings_memory_and_time(caplog, monkeypatch):
    X, y, *_ = problem(12_000)
    with caplog.at_level(logging.INFO, "gpucg"):
        assert KernelCGRegressor(lengthscale=2).fit(X, y).solver_ == "preconditioned"
    assert "preconditioned" in caplog.text
    assert KernelCGRegressor(lengthscale=2).fit(X[:900], y[:900]).solver_ == "plain"
    assert KernelCGRegressor(lengthscale=2, stopping=2).fit(X, y).solver_ == "plain"
    cramped = KernelCGRegressor(lengthscale=2, max_memory="4MB").fit(X, y)
    assert len(cramped.dual_coef_) < len(X)
    assert "too much memory" in cramped.plan_.reason
    monkeypatch.setattr(measuring, "_measured_speed", lambda *_: 2.2e7)
    hurried = KernelCGRegressor(lengthscale=2, max_time=300).fit(X, y)
    assert len(hurried.dual_coef_) < len(X)
    assert "too much time" in hurried.plan_.reason


@pytest.mark.parametrize("solver", ["plain", "preconditioned", "projected"])
def test_one_plan_and_one_seed_give_one_model(solver):
    X, y, *_ = problem(1500)
    model = KernelCGRegressor(solver=solver).fit(X, y)
    assert np.array_equal(KernelCGRegressor(solver=model.plan_).fit(X, y).dual_coef_, model.dual_coef_)
