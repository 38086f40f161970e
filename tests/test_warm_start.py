"""A refit on grown data starts from the last kernel and solution, and any other refit starts from nothing."""

import numpy as np
import pandas as pd
import pytest

import gpucg
from gpucg import KernelCGClassifier, KernelCGRegressor
from gpucg.fitting import update
from gpucg_kernels.arrays import to_host
from tests.reference import gram, problem, relative


def was_updated(model):
    return "last solution" in model.plan_.reason


def test_an_update_solves_the_new_rows_and_weights_and_leaves_the_old_rows_as_solved_as_they_were(random, monkeypatch):
    (X, y, Xt, _), weights = problem(1100), random.uniform(0.5, 1.5, 1100)
    model = KernelCGRegressor(lengthscale=1.0, solver="preconditioned", standardize=False, dtype="float64")
    before = model.fit(X[:1000], y[:1000], weights[:1000]).dual_coef_
    K, ridge = gram("matern32", X), model.model_.function.observations.ridges[0]
    solved = K[:1000, :1000] @ before + ridge * before * weights[:1000].mean() / weights[:1000]
    weights[:50] *= 3
    monkeypatch.setattr(update, "TOLERANCE", 1e-9)
    model.set_params(warm_start=True).fit(X, y, weights)
    assert was_updated(model)

    A = K + np.diag(ridge * weights.mean() / weights)
    assert relative(model.predict(Xt), gram("matern32", Xt, X) @ np.linalg.solve(A, np.r_[solved, y[1000:]])) < 1e-5
    held = model.model_.function.observations.excluded[0] > 0
    honest = y[held] - K[held][:, ~held] @ np.linalg.solve(A[~held][:, ~held], y[~held])
    assert held[1000:].any()
    assert relative(model.model_.residuals[: held.sum(), 0], honest) < 0.15


@pytest.mark.parametrize("solver", ["plain", "preconditioned", "projected"])
def test_grown_data_keep_the_kernel_and_the_folds_until_there_are_many_more_rows(solver):
    X, y, Xt, _ = problem(700)
    model = KernelCGRegressor(solver=solver, warm_start=True).fit(X[:500], y[:500])
    scales, held = model.lengthscale_, model.model_.function.observations.excluded[0]
    for rows in (505, 555):
        model.fit(X[:rows], y[:rows])
        assert np.array_equal(model.lengthscale_, scales)
        assert np.array_equal(model.model_.function.observations.excluded[0][:500], held)
        assert was_updated(model) == (solver == "preconditioned")
    learned, mean = model._groups[0].restart.learned, y[:rows].mean()
    x, z = learned.kernel.points(X[:rows]), learned.kernel.points(Xt)
    dual = np.linalg.solve(learned.kernel.block(x, x) + learned.ridge * np.eye(rows), y[:rows] - mean)
    assert relative(model.predict(Xt), mean + learned.kernel.block(z, x) @ dual) < 0.05
    assert np.array_equal(model.fit(X, y).dual_coef_, KernelCGRegressor(solver=solver).fit(X, y).dual_coef_)


def test_a_new_row_far_from_the_rest_is_learned():
    X, y, *_ = problem(800)
    model, far = KernelCGRegressor(solver="preconditioned", warm_start=True).fit(X, y), np.array([[6.0, 6, -6]])
    target = model.predict(far) + 3
    model.fit(np.r_[X, far], np.r_[y, target])
    assert was_updated(model)
    assert model.predict(far) == pytest.approx(target, abs=0.3)
    assert model.predict(far, return_std=True)[1] < 0.2


@pytest.mark.parametrize("change", ["targets", "features", "width", "settings"])
def test_other_data_or_settings_start_from_nothing(change):
    X, y, *_ = problem(210)
    model = KernelCGRegressor(warm_start=True).fit(X[:200], y[:200])
    X = {"features": X[:, ::-1], "width": X[:, :2]}.get(change, X)
    y, kernel = -y if change == "targets" else y, "cauchy" if change == "settings" else "auto"
    fresh = KernelCGRegressor(kernel).fit(X, y)
    assert np.array_equal(model.set_params(kernel=kernel).fit(X, y).dual_coef_, fresh.dual_coef_)


def test_a_saved_classifier_on_a_frame_with_groups_goes_on(tmp_path):
    X, y, Xt, truth = problem(630)
    frame, groups = pd.DataFrame(X).add_prefix("x"), np.arange(630) % 150
    first = KernelCGClassifier(solver="preconditioned", warm_start=True).fit(
        frame[:600], y[:600] > 0, groups=groups[:600]
    )
    first.save(tmp_path / "model.npz")
    model = gpucg.load(tmp_path / "model.npz").fit(frame, y > 0, groups=groups)
    assert was_updated(model)
    assert np.array_equal(model.dual_coef_, first.fit(frame, y > 0, groups=groups).dual_coef_)
    assert model.score(pd.DataFrame(Xt).add_prefix("x"), truth > 0) > 0.9
    for fold in model._groups[0].restart.folds:
        assert np.array_equal(fold.held, np.flatnonzero(np.isin(groups, groups[fold.held])))


def test_an_update_on_the_device_is_the_hosts(cupy):
    X, y, Xt, _ = problem(330)
    predictions = []
    for backend, put in (("numba", np.asarray), ("cupy", cupy.asarray)):
        model = KernelCGRegressor(lengthscale=2, solver="preconditioned", backend=backend, warm_start=True)
        model.fit(put(X[:300]), put(y[:300])).fit(put(X), put(y))
        assert was_updated(model)
        predictions.append(to_host(model.predict(put(Xt))))
    assert relative(*predictions) < 1e-6
