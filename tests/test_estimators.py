"""What users of scikit-learn expect, and the automatic choices."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpucg import KernelCGClassifier, KernelCGRegressor, plot_convergence
from tests.reference import gram, problem, relative, rmse


@parametrize_with_checks([KernelCGRegressor(), KernelCGClassifier()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(("n", "margin"), [(50, 1.08), (2000, 1.01)])
def test_the_default_rule_stops_near_the_best_iterate(n, margin):
    ratios = []
    for seed in range(8 if n == 50 else 2):
        X, y, Xt, truth = problem(n, noise=0.3, seed=seed)
        truth = truth + 0.3 * np.random.default_rng(seed + 99).standard_normal(1000)
        model = KernelCGRegressor(lengthscale=2).fit(X, y)
        errors = [
            rmse(stage, truth)
            for stage in KernelCGRegressor(lengthscale=2, stopping=min(n - 5, 90)).fit(X, y).staged_predict(Xt)
        ]
        ratios.append(rmse(model.predict(Xt), truth) / min(errors))
        assert n == 50 or model.n_passes_ <= 1.5 * (np.argmin(errors) + 1) + 10
    assert np.mean(ratios) < margin


def test_auto_precision_goes_to_float64_when_float32_ends_the_recursion():
    X, y, Xt, truth = problem(1500, noise=0.003)
    single, auto = (KernelCGRegressor(lengthscale=60, dtype=dtype).fit(X, y) for dtype in ("float32", "auto"))
    assert (single.dtype_, auto.dtype_) == ("float32", "float64")
    assert rmse(auto.predict(Xt), truth) < 0.8 * rmse(single.predict(Xt), truth)
    assert KernelCGRegressor(lengthscale=2).fit(*problem(1500)[:2]).dtype_ == "float32"


def test_length_scales_cope_with_useless_columns(random):
    X, y, Xt, truth = problem(1000)

    def widened(X):
        return np.c_[
            X, np.full(len(X), 0.1), X[:, 0], random.standard_normal((len(X), 3)), random.standard_cauchy(len(X))
        ]

    model = KernelCGRegressor().fit(widened(X), y)
    assert model.lengthscale_[5:8].min() > 3 * model.lengthscale_[[0, 4]].min()
    assert rmse(model.predict(widened(Xt)), truth) < 0.15


def test_length_scales_see_a_target_too_fast_for_a_uniform_subsample(random):
    X = random.uniform(size=(9000, 2))
    y = np.sin(100 * X[:, 0]) * np.sin(100 * X[:, 1])
    assert rmse(KernelCGRegressor().fit(X[1000:], y[1000:]).predict(X[:1000]), y[:1000]) < 0.15


def test_the_learned_metric_finds_a_direction_that_is_no_axis(random):
    X = random.standard_normal((3000, 5))
    y = np.sin(2 * X.sum(axis=1))
    errors = [
        rmse(KernelCGRegressor(lengthscale=kind).fit(X[1000:], y[1000:]).predict(X[:1000]), y[:1000])
        for kind in ("auto", "per_feature")
    ]
    assert errors[0] < errors[1] / 2


def test_length_scales_never_see_the_held_out_rows():
    X, y, *_ = problem(400)
    model, changed = KernelCGRegressor(cv=[(np.arange(300), np.arange(300, 400))]), np.r_[y[:300], -y[300:]]
    assert np.array_equal(model.fit(X, y).lengthscale_, model.fit(X, changed).lengthscale_)


def test_without_standardising_the_learned_scales_define_the_model():
    X, y, Xt, _ = problem(500)
    model = KernelCGRegressor("matern32", standardize=False, dtype="float64").fit(X * [1, 50, 0.1], y)
    assert (
        relative(model.predict(Xt), gram("matern32", Xt, X * [1, 50, 0.1], model.lengthscale_) @ model.dual_coef_)
        < 1e-9
    )


def test_kernel_auto_follows_the_smoothness_of_the_target(random):
    X = np.sort(random.uniform(size=(600, 1)), axis=0)
    rough = np.cumsum(random.standard_normal(600) * np.sqrt(np.diff(X[:, 0], prepend=0)))
    assert KernelCGRegressor("auto").fit(X, rough).kernel_.split(" + ")[0] == "matern12"
    assert KernelCGRegressor("auto").fit(*problem(600, noise=0.02)[:2]).kernel_.split(" + ")[0] in (
        "gaussian",
        "cauchy",
        "matern52",
    )


def test_each_target_has_its_own_stop(random):
    X, y, Xt, _ = problem(400, noise=0.01)
    Y = np.c_[y, 100 * (X[:, 0] + 3 * random.standard_normal(400))]
    model = KernelCGRegressor(lengthscale=2, dtype="float64").fit(X, Y)
    alone = [KernelCGRegressor(lengthscale=2, dtype="float64").fit(X, column) for column in Y.T]
    assert model.n_iter_.tolist() == [single.n_iter_ for single in alone]
    assert model.n_passes_ == max(single.n_passes_ for single in alone)
    np.testing.assert_allclose(model.predict(Xt).T, [single.predict(Xt) for single in alone], atol=1e-6)


def test_intervals_cover_as_promised():
    covered = []
    for seed in range(12):
        X, y, *_ = problem(1500, noise=0.3, seed=seed)
        lower, upper = KernelCGRegressor(lengthscale=3).fit(X[:500], y[:500]).predict_interval(X[500:], coverage=0.8)
        covered.append(np.mean((lower <= y[500:]) & (y[500:] <= upper)))
    assert np.mean(covered) == pytest.approx(0.8, abs=0.02)
    with pytest.raises(ValueError, match="held-out rows"):
        KernelCGRegressor(stopping=2, lengthscale=1).fit(X, y).predict_interval(X)


def test_groups_keep_related_rows_from_flattering_the_stop(random):
    X, y, Xt, truth = problem(200, noise=0.7)
    X, y, groups = X.repeat(4, axis=0), y.repeat(4) + 0.25 * random.standard_normal(800), np.arange(800) // 4
    leaky, honest = (KernelCGRegressor().fit(X, y, groups=given) for given in (None, groups))
    assert leaky.validation_rmse_ < 0.5 < honest.validation_rmse_
    assert rmse(honest.predict(Xt), truth) < rmse(leaky.predict(Xt), truth)


@pytest.mark.parametrize("centred", [False, True])
def test_held_out_error_is_that_of_models_fitted_without_those_rows(centred):
    X, y, *_ = problem(200)
    X, y = (X - X.mean(axis=0)) / X.std(axis=0), y + np.arange(200) / 50
    exact, cv = {"stopping": 5, "lengthscale": 2, "standardize": False, "dtype": "float64"}, TimeSeriesSplit(3, gap=5)
    residuals = []
    for train, test in cv.split(X):
        mean = centred * y[train].mean()
        residuals += list(y[test] - mean - KernelCGRegressor(**exact).fit(X[train], y[train] - mean).predict(X[test]))
    model = KernelCGRegressor(cv=cv, **exact | {"standardize": centred}).fit(X, y)
    assert model.validation_rmse_ == pytest.approx(rmse(np.array(residuals), 0))


def test_the_classifier_takes_any_labels():
    X, y = load_digits(return_X_y=True)
    labels = np.array([f"digit {digit}" for digit in y], object)
    assert KernelCGClassifier().fit(X[::2], labels[::2]).score(X[1::2], labels[1::2]) > 0.975
    binary = KernelCGClassifier(lengthscale=10).fit(X[::2], y[::2] > 4)
    assert binary.predict(X).dtype == bool
    assert binary.decision_function(X).shape == (len(X),)


def test_pandas_pipelines_searches_and_pickles():
    X, y, Xt, _ = problem(150)
    frame = pd.DataFrame(X, columns=list("abc"))
    model = KernelCGRegressor().fit(frame, pd.Series(y))
    assert list(model.feature_names_in_) == list("abc")
    assert np.array_equal(pickle.loads(pickle.dumps(model)).predict(frame), clone(model).fit(frame, y).predict(frame))
    assert np.array_equal(model.predict(frame[list("bac")]), model.predict(frame))
    with pytest.raises(ValueError, match="no column 'c'"):
        model.predict(frame[list("ab")])
    grid = {"kernelcgregressor__stopping": [1, 12]}
    search = GridSearchCV(make_pipeline(StandardScaler(), KernelCGRegressor(lengthscale=2)), grid, cv=2, n_jobs=2).fit(
        X, y
    )
    assert search.best_params_ == {"kernelcgregressor__stopping": 12}
    assert search.predict(Xt).shape == (1000,)


def test_the_convergence_plot_shows_the_history():
    model = KernelCGRegressor(lengthscale=2).fit(*problem(200)[:2])
    ax = plot_convergence(model, Figure().subplots())
    discrepancy, threshold, stop = ax.lines
    assert np.array_equal(discrepancy.get_ydata(), model.history_["residual"])
    assert (threshold.get_ydata()[0], stop.get_xdata()[0]) == (model.history_["threshold"], model.n_iter_)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "rbf"}, "kernel='rbf' is not allowed. It must be 'gaussian'"),
        ({"stopping": -1}, "stopping=-1"),
        ({"max_memory": "lots"}, "'4GB'"),
        ({"method": "pls", "solver": "projected"}, "needs solver='plain'"),
        ({"cv": [(np.arange(5), np.arange(4, 9))]}, "row 4 among both"),
    ],
)
def test_bad_settings_are_named_and_leave_the_model_whole(options, message):
    X, y, *_ = problem(30)
    model = KernelCGRegressor().fit(X, y)
    before = model.predict(X)
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(X[:, :2], y)
    assert np.array_equal(model.predict(X), before)
