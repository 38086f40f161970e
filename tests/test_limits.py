"""Limits on time and memory, and plans that repeat a fit."""

import itertools
import time
import tracemalloc

import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge

from gpucg import KernelCGRegressor
from tests.reference import gram, problem, relative


def test_limits_end_a_fit_or_refuse_it():
    X, y, *_ = problem(4000, noise=0)
    assert KernelCGRegressor(lengthscale=2, solver="plain", max_time=1e-3).fit(X, y).stop_reason_ == "max_time"
    with pytest.warns(UserWarning, match="max_memory"):
        model = KernelCGRegressor(lengthscale=2, solver="plain", max_memory="8MB").fit(X, y)
    assert model.score(X, y) > 0.9
    with pytest.raises(MemoryError, match=r"needs [\d.]+ MB for 4,000 rows.*solver='projected'"):
        KernelCGRegressor(lengthscale=2, solver="plain", max_memory="1MB").fit(X, y)


def test_max_time_returns_the_best_model_so_far(monkeypatch):
    X, y, Xt, _ = problem(600, noise=1)
    options = {"kernel": "matern12", "lengthscale": 1, "method": "pls"}
    whole = KernelCGRegressor(**options).fit(X, y)
    errors, ticks = whole.history_["validation_rmse"], itertools.count()
    monkeypatch.setattr(time, "monotonic", lambda: float(next(ticks)))
    seen = set()
    for seconds in range(6, 40, 3):
        model = KernelCGRegressor(max_time=seconds, **options).fit(X, y)
        steps = len(model.history_["residual"])
        assert model.validation_rmse_ == errors[:steps].min()
        if model.stop_reason_ == "max_time" and steps > errors.argmin() + 2:
            assert relative(model.predict(Xt), whole.predict(Xt)) < 1e-12
        seen.add((model.stop_reason_, steps > errors.argmin() + 2))
    assert {("max_time", False), ("max_time", True)} <= seen


def test_a_plan_repeats_a_fit_that_max_time_cut_short(monkeypatch):
    X, y, *_ = problem(900, noise=0.01)
    with monkeypatch.context() as patch:
        ticks = itertools.count()
        for clock in ("monotonic", "perf_counter"):
            patch.setattr(time, clock, lambda: float(next(ticks)))
        hurried = KernelCGRegressor(max_time=90, method="pls").fit(X, y)
    assert 0 < hurried.plan_.effort < 1
    assert hurried.stop_reason_ == "max_time"
    again = KernelCGRegressor(solver=hurried.plan_, method="pls").fit(X, y)
    assert np.array_equal(again.dual_coef_, hurried.dual_coef_)


def test_a_given_alpha_takes_the_place_of_a_plans_ridge():
    X, y, Xt, _ = problem(700)
    options = {"kernel": "gaussian", "lengthscale": 1, "standardize": False}
    plan = KernelCGRegressor(solver="preconditioned", **options).fit(X, y).plan_
    model = KernelCGRegressor(solver=plan, method="ridge", alpha=10, **options).fit(X, y)
    assert model.alpha_ == model.plan_.ridge == 10
    assert relative(model.predict(Xt), KernelRidge(10, kernel="rbf", gamma=0.5).fit(X, y).predict(Xt)) < 1e-8


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_precomputed_kernel_is_not_copied_or_charged_for(dtype):
    X, y, *_ = problem(2500, noise=0.5)
    K = gram("gaussian", X).astype(dtype)
    tracemalloc.start()
    model = KernelCGRegressor("precomputed", max_memory="12MB").fit(K, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12e6 < K.nbytes / 2
    assert model.stop_reason_ == "cross_validated"
    with pytest.raises(MemoryError) as refusal:
        KernelCGRegressor("precomputed", max_memory="1MB").fit(K, y)
    assert "projected" not in str(refusal.value)
