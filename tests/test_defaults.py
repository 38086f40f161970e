"""Ordinary data on which default settings could go wrong with no sign of it."""

import time
from functools import partial

import numpy as np
import pytest
from sklearn.metrics import recall_score, roc_auc_score

from gpucg import KernelCGClassifier, KernelCGRegressor
from tests.reference import problem, relative, rmse


@pytest.mark.parametrize("solver", ["plain", "preconditioned", "projected", "local", "direct"])
def test_exact_copies_are_weights(random, solver):
    (X, y, Xt, _), counts = problem(250, noise=0.5), random.integers(1, 5, 250)
    rows = np.r_[np.arange(250), np.arange(250).repeat(counts - 1)]
    copied = KernelCGRegressor(lengthscale=2, solver=solver).fit(X[rows], y[rows])
    weighted = KernelCGRegressor(lengthscale=2, solver=solver).fit(X, y, counts)
    assert relative(copied.predict(Xt), weighted.predict(Xt)) < 1e-9
    assert copied.n_rows_fitted_ == len(rows)


@pytest.mark.parametrize("cv", [None, 4])
def test_jittered_copies_flatter_neither_the_error_nor_the_intervals(random, cv):
    X, y, Xt, truth = problem(400, noise=0.5)
    model = KernelCGRegressor(cv=cv).fit(np.tile(X, (3, 1)) + 1e-3 * random.standard_normal((1200, 3)), np.tile(y, 3))
    (lower, upper), observed = model.predict_interval(Xt), truth + 0.5 * random.standard_normal(1000)
    assert model.validation_rmse_ > 0.45
    assert rmse(model.predict(Xt), truth) < 1.2 * rmse(KernelCGRegressor().fit(X, y).predict(Xt), truth)
    assert 0.85 < np.mean((lower <= observed) & (observed <= upper)) < 0.96


def test_an_oversampled_class_ranks_as_well_as_the_original(random):
    y = random.random(6000) < 0.06
    X = random.standard_normal((6000, 5)) + np.outer(y, [1.2, 0, 1, 0, 0])
    rows = np.r_[np.arange(1000), random.choice(np.flatnonzero(y[:1000]), 900)]
    scores = KernelCGClassifier().fit(X[rows], y[rows]).decision_function(X[1000:])
    assert roc_auc_score(y[1000:], scores) > roc_auc_score(y[1000:], X[1000:] @ [1.2, 0, 1, 0, 0]) - 0.04


def test_unlike_targets_get_their_own_kernels_and_like_ones_share(random):
    X, Xt = random.uniform(-1, 1, (2, 400, 4))

    def targets(x):
        return np.c_[np.cos(5 * x[:, 0]), np.sin(5 * x[:, 1]), np.sin(4 * x[:, 2] + 1)]

    Y = targets(X) + 0.05 * random.standard_normal((400, 3))
    together = KernelCGRegressor().fit(X, Y).predict(Xt)
    for own, y, truth in zip(together.T, Y.T, targets(Xt).T, strict=True):
        assert rmse(own, truth) < 1.1 * rmse(KernelCGRegressor().fit(X, y).predict(Xt), truth)
    alike = np.outer(targets(X).sum(axis=1), [1, -20, 3]) + random.standard_normal((400, 3)) * [0.1, 2, 0.3]
    assert KernelCGRegressor().fit(X, alike).target_groups_ == [[0, 1, 2]]


def test_five_exact_points_are_not_flattened():
    x = np.linspace(0, 2 * np.pi, 5)[:, None]
    assert rmse(KernelCGRegressor().fit(x, np.sin(x[:, 0])).predict(x), np.sin(x[:, 0])) < 0.1


def test_a_slow_clock_changes_nothing(monkeypatch):
    X, y, *_ = problem(5500, noise=0.5)
    quick = KernelCGRegressor(lengthscale=2).fit(X, y)
    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, partial(lambda clock: 1e4 * clock(), getattr(time, name)))
    slow = KernelCGRegressor(lengthscale=2).fit(X, y)
    assert slow.plan_ == quick.plan_
    assert np.array_equal(slow.dual_coef_, quick.dual_coef_)


def test_class_weights_are_sample_weights_and_raise_a_rare_classes_recall():
    X, y, Xt, truth = problem(600, noise=0.7)
    labels, wanted = np.where(y > 1.5, "rare", "common"), np.where(truth > 1, "rare", "common")
    plain, balanced, named = (
        KernelCGClassifier(lengthscale=2, class_weight=weights).fit(X, labels)
        for weights in (None, "balanced", {"rare": 7})
    )
    by_row = KernelCGClassifier(lengthscale=2).fit(X, labels, np.where(labels == "rare", 7, 1))
    assert np.array_equal(named.dual_coef_, by_row.dual_coef_)
    before, after = (recall_score(wanted, model.predict(Xt), pos_label="rare") for model in (plain, balanced))
    assert after > before + 0.3


@pytest.mark.parametrize("weight", [1e-9, 1e-2])
def test_light_rows_do_not_hide_the_noise(weight):
    X, y, *_ = problem(600, noise=0.2)
    model = KernelCGRegressor().fit(X, y, np.where(np.arange(600) % 4, 1, weight))
    assert model.noise_std_ == pytest.approx(0.2, rel=0.3)
