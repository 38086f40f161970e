"""The local solver, and fits of many targets."""

import itertools
import time
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import TimeSeriesSplit

import gpucg
from gpucg import KernelCGClassifier, KernelCGRegressor
from gpucg.fitting import policy
from gpucg.operators.tree import OVERLAP, grow_tree
from tests.reference import gram, problem, relative, rmse


@pytest.fixture(autouse=True)
def small_cells(monkeypatch):
    """So that a few thousand rows make many cells, and are too many for the full kernel."""
    monkeypatch.setattr(policy, "HOST_CELL_ROWS", 250)
    monkeypatch.setattr(policy, "DEVICE_CELL_ROWS", 250)
    monkeypatch.setattr(policy, "HALVINGS", (0, 1))
    monkeypatch.setattr(policy, "PLAIN_ROWS", 700)


def ripples(n, noise=0.05, seed=0):
    random = np.random.default_rng(seed)
    X = random.uniform(size=(n + 1000, 2))
    f = np.sin(45 * X[:, 0]) * np.cos(35 * X[:, 1]) + X[:, 0]
    return X[:n], f[:n] + noise * random.standard_normal(n), X[n:], f[n:]


def local(**options):
    return KernelCGRegressor(**{"kernel": "matern32", "lengthscale": 0.3, "solver": "local"} | options)


@given(st.integers(1, 900), st.integers(1, 4), st.integers(1, 5), st.integers(0, 2), st.sampled_from([2, 1000]))
def test_every_point_is_inside_one_leaf_and_in_few_overlaps(rows, d, regions, halvings, levels):
    points = np.random.default_rng(rows).integers(0, levels, (rows, d)).astype(float)
    tree = grow_tree(points, regions, halvings)
    for own in (tree, tree.coarser(halvings)[0]):
        visits = list(own.visits(points))
        assert sorted(row for visit in visits for row in visit.rows[visit.excess <= 0]) == list(range(rows))
        assert sum(len(visit.rows) for visit in visits) <= (1 + OVERLAP) * rows


def test_cells_match_the_full_kernel_and_meet_without_a_jump():
    X, y, Xt, truth = ripples(4000)
    model, full = local().fit(X, y), local(solver="preconditioned").fit(X, y)
    assert len(model.model_.function.cells) >= 8
    assert rmse(model.predict(Xt), truth) < 1.05 * rmse(full.predict(Xt), truth)
    assert model.validation_rmse_ == pytest.approx(full.validation_rmse_, rel=0.05)
    line = np.linspace([0.02, 0.1], [0.97, 0.9], 40_000)
    assert np.abs(np.diff(model.predict(line), 2)).max() < 2e-4
    assert relative(np.concatenate([model.predict(row[None]) for row in Xt[:40]]), model.predict(Xt[:40])) < 1e-4


def test_auto_takes_cells_only_where_they_gain():
    X, y, Xt, truth = ripples(6000)
    rough = KernelCGRegressor("matern32").fit(X, y)
    assert (rough.solver_, rough.n_rows_fitted_) == ("local", 6000)
    assert rmse(rough.predict(Xt), truth) < 0.05
    smooth = X[:, 0] ** 2 + np.random.default_rng(1).standard_normal(6000)
    assert KernelCGRegressor("matern32").fit(X, smooth).solver_ == "projected"


def test_a_rare_class_inside_a_smooth_one_is_found(random):
    X = random.uniform(size=(6000, 3))
    y = (X[:, 0] + 0.1 * random.standard_normal(len(X)) > 0.5).astype(int)
    X[:30], y[:30] = 0.3 + 0.01 * random.standard_normal((30, 3)), 2
    assert (KernelCGClassifier("matern32", 0.4).fit(X[10:], y[10:]).predict(X[:10]) == 2).all()


def test_weights_targets_groups_intervals_gradients_and_files(tmp_path, random):
    X, y, Xt, truth = ripples(2500)
    weight, Y = np.where(np.arange(2500) % 5, 1.0, 0.0), np.c_[y, -2 * y]
    Y[weight == 0] += 1
    model = local(dtype="float64").fit(X, Y, weight, groups=np.arange(2500) // 3)
    assert rmse(model.predict(Xt), np.c_[truth, -2 * truth]) < 0.15
    lower, upper = model.predict_interval(Xt)
    observed = truth + 0.05 * random.standard_normal(1000)
    assert np.mean((lower[:, 0] <= observed) & (observed <= upper[:, 0])) == pytest.approx(0.9, abs=0.06)
    near, far = (model.predict(rows, return_std=True)[1].mean() for rows in (Xt[:50], Xt[:50] + 5))
    assert far > 3 * near
    slopes = [(model.predict(Xt + step) - model.predict(Xt - step)) / 2e-7 for step in 1e-7 * np.eye(2)]
    assert relative(model.predict_gradient(Xt), np.stack(slopes, axis=-1)) < 1e-5
    model.save(tmp_path / "model.npz", stages=True)
    loaded = gpucg.load(tmp_path / "model.npz")
    assert np.array_equal(loaded.predict_interval(Xt), (lower, upper))
    assert relative(list(loaded.staged_predict(Xt[:20]))[-1], model.predict(Xt[:20])) < 1e-6


def test_cells_that_a_split_leaves_empty_are_still_fitted():
    X, y, Xt, truth = ripples(3000)
    order = X[:, 0].argsort()
    options = {"cv": list(TimeSeriesSplit(3).split(X)), "stopping": 15}
    cells, full = (local(solver=name, **options).fit(X[order], y[order]) for name in ("local", "preconditioned"))
    assert rmse(cells.predict(Xt), truth) < 1.1 * rmse(full.predict(Xt), truth) < 0.8 * truth.std()


@pytest.mark.parametrize("n", [1, 2, 5, 60])
def test_few_rows(n):
    X, y, Xt, _ = problem(n)
    assert (np.abs(local(lengthscale="auto").fit(X, y).predict(Xt) - y.mean()) <= 2 * np.ptp(y) + 1e-9).all()


def test_max_time_leaves_cells_to_the_projected_fit_and_a_plan_repeats_that(monkeypatch):
    X, y, Xt, _ = ripples(4000)
    with monkeypatch.context() as patch:
        ticks, fit = itertools.count(), gpucg.fitting.cells.CellFitter.fit
        now = [0.0]
        patch.setattr(time, "monotonic", lambda: now[0] + 1e-6 * next(ticks))

        def slowly(self, key, *arguments):
            now[0] += 30 * key.startswith("cells")
            return fit(self, key, *arguments)

        patch.setattr(gpucg.fitting.cells.CellFitter, "fit", slowly)
        hurried = local(max_time=100).fit(X, y)
    assert hurried.stop_reason_ == "max_time"
    assert 0 < hurried.plan_.solver.fitted_cells < len(hurried.model_.function.tree.leaves)
    assert np.array_equal(local(solver=hurried.plan_).fit(X, y).predict(Xt), hurried.predict(Xt))


def test_cells_run_on_a_device(cupy):
    X, y, Xt, truth = problem(900)
    model = local(backend="cupy", lengthscale="auto").fit(cupy.asarray(X), cupy.asarray(y))
    queries = cupy.asarray(Xt[:100])
    assert rmse(model.predict(queries).get(), truth[:100]) < 0.15
    assert relative(model.predict_gradient(queries).get(), model.predict_gradient(Xt[:100])) < 1e-6


def test_a_forced_sample_keeps_every_class_and_says_so(monkeypatch, random):
    X = random.standard_normal((40_000, 6))
    y = (np.sin(3 * X).sum(axis=1) > 0).astype(int)
    X[:3], y[:3] = 0.01 * random.standard_normal((3, 6)), 2
    monkeypatch.setattr(gpucg.fitting.measuring, "_measured_speed", lambda *_: 1e8)
    with pytest.warns(ConvergenceWarning, match=r"Only [\d,]+ of 40,000 rows were fitted"):
        model = KernelCGClassifier("matern32", 0.5, max_time=100).fit(X, y)
    assert model.n_rows_fitted_ == len(model.dual_coef_) < 10_000
    assert cdist(model.model_.function.kernel.points(X[:3]), model.model_.function.points).min(axis=1).max() < 1e-5


@pytest.mark.parametrize("solver", ["plain", "preconditioned"])
def test_targets_go_in_batches_that_give_the_same_models_in_less_memory(monkeypatch, random, solver):
    X = random.standard_normal((600, 3))
    Y = np.sin(X @ random.standard_normal((3, 24))) + 0.3 * random.standard_normal((600, 24))
    fits, peaks = [], []
    for batch in (24, 4):
        monkeypatch.setattr(policy, "MOST_BATCHED", batch)
        tracemalloc.start()
        fits.append(KernelCGRegressor(lengthscale=1, solver=solver, cv=2).fit(X, Y))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert relative(fits[1].dual_coef_, fits[0].dual_coef_) < 1e-6
    assert relative(*(list(fit.staged_predict(X[:5]))[1] for fit in fits)) < 1e-6
    assert peaks[1] < peaks[0] / 1.5


@pytest.mark.parametrize("solver", ["direct", "factorised"])
def test_a_factorisation_is_weighted_ridge_and_validates_by_refitting(cupy, random, solver):
    (X, y, Xt, _), w = problem(300), random.uniform(0.5, 1.5, 300)
    w, options = w / w.mean(), {"n_centers": 60} if solver == "factorised" else {}
    train, test = np.arange(220), np.arange(240, 300)
    model = KernelCGRegressor(
        lengthscale=1, solver=solver, standardize=False, cv=[(train, test)], backend="cupy", **options
    )
    function = model.fit(cupy.asarray(X), cupy.asarray(y), w).model_.function
    centres, ridge = function.points + function.kernel.geometry.centre, model._groups[0].report.stops[0].ridge

    def predictor(rows):
        if solver == "direct":
            dual = np.linalg.solve(gram("matern32", X[rows]) + np.diag(ridge / w[rows]), y[rows])
            return lambda Z: gram("matern32", Z, X[rows]) @ dual
        K = gram("matern32", X[rows], centres)
        dual = np.linalg.solve(K.T * w[rows] @ K + ridge * gram("matern32", centres), K.T @ (w * y)[rows])
        return lambda Z: gram("matern32", Z, centres) @ dual

    assert relative(model.predict(Xt), predictor(np.arange(300))(Xt)) < 1e-5
    expected = np.average((y[test] - predictor(train)(X[test])) ** 2, weights=w[test]) ** 0.5
    assert model.validation_rmse_ == pytest.approx(expected, rel=1e-5)


def test_many_small_classes_come_close_to_the_nearest_centroid(random):
    centres, y = random.standard_normal((150, 12)), random.integers(0, 150, 4500)
    X = centres[y] + 0.6 * random.standard_normal((4500, 12))
    means = np.stack([X[:3000][y[:3000] == label].mean(axis=0) for label in range(150)])
    model = KernelCGClassifier(solver="factorised", n_centers=300).fit(X[:3000], y[:3000])
    assert model.score(X[3000:], y[3000:]) > np.mean(cdist(X[3000:], means).argmin(axis=1) == y[3000:]) - 0.03
