"""Standard deviations, intervals, probabilities and gradients, against dense float64 and known noise."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.special import expit, ndtri, softmax
from sklearn.ensemble import VotingClassifier
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, Matern
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GroupKFold, TimeSeriesSplit, cross_validate

import gpucg
from gpucg import KernelCGClassifier, KernelCGRegressor
from gpucg.fitting import assembly
from gpucg.uncertainty import exact, posterior
from gpucg.uncertainty.variance import Effort
from gpucg.uncertainty.weighting import conformal_quantile

GIVEN = {"kernel": "matern32", "lengthscale": 1.0, "standardize": False}


def wavy(random, rows, noise=0.1, features=2):
    X = random.uniform(-2, 2, (rows, features))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] / 2 + noise * random.standard_normal(rows)


def covered(model, X, y, coverage=0.9):
    lower, upper = model.predict_interval(X, coverage)
    return (lower <= y) & (y <= upper)


def exact_deviations(X, Z, noise):
    process = GaussianProcessRegressor(Matern(1.0, nu=1.5), alpha=noise, optimizer=None)
    return process.fit(X, np.zeros(len(X))).predict(Z, return_std=True)[1]


@pytest.fixture
def approximated(monkeypatch):
    """Small data take the path of large ones."""
    monkeypatch.setattr(posterior, "FEW_ROWS", Effort(100, 100, 64, 64, 512))


def test_deviation_is_the_gaussian_process_s_with_weights(random):
    (X, y), weights, Z = wavy(random, 300), random.uniform(0.2, 3, 300), random.uniform(-4, 4, (50, 2))
    model = KernelCGRegressor(**GIVEN, method="ridge", alpha=0.05).fit(X, y, weights)
    amplitude = model.noise_std_**2 / (0.05 / weights.mean())
    expected = amplitude**0.5 * exact_deviations(X, Z, 0.05 / weights)
    np.testing.assert_allclose(model.predict(Z, return_std=True)[1], expected, rtol=1e-4)


@pytest.mark.parametrize("solver", ["plain", "preconditioned", "projected"])
def test_every_solver_gives_the_deviation_and_the_noise(solver, random, approximated):
    (X, y), Z = wavy(random, 1000), np.r_[random.uniform(-2.5, 2.5, (100, 2)), [[99, 99]]]
    model = KernelCGRegressor(**GIVEN, solver=solver, n_centers=100 if solver == "projected" else "auto").fit(X, y)
    deviations = model.predict(Z, return_std=True)[1]
    ratios = deviations / deviations[-1] / exact_deviations(X, Z, (model.noise_std_ / deviations[-1]) ** 2)
    assert ratios.min() > 0.85 and ratios.max() < 1.15
    assert model.noise_std_ == pytest.approx(0.1, rel=0.15)
    np.testing.assert_allclose(model.predict(Z[:1], return_std=True)[1], deviations[:1])


@pytest.mark.parametrize(("most_exact_rows", "tolerance"), [(2000, 1e-4), (0, 0.3)])
def test_too_few_neighbours_give_way_to_the_exact_variance_or_are_corrected(
    most_exact_rows, tolerance, random, monkeypatch
):
    monkeypatch.setattr(posterior, "FEW_ROWS", Effort(100, most_exact_rows, 32, 64, 512))
    monkeypatch.setattr(exact, "BAND_ROWS", 500)
    X, Z = random.uniform(-1, 1, (2, 1200, 6))
    model = KernelCGRegressor(
        "gaussian",
        1.5,
        standardize=False,
        method="ridge",
        alpha=1e-4,
        cv="auto",
        dtype="float64",
        solver="preconditioned",
    )
    deviations = model.fit(X, np.sin(X @ np.arange(6) / 3)).predict(Z[:100], return_std=True)[1]
    process = GaussianProcessRegressor(RBF(1.5), alpha=1e-4, optimizer=None).fit(X, np.zeros(1200))
    ratios = deviations / (100 * model.noise_std_) / process.predict(Z[:100], return_std=True)[1]
    assert np.median(ratios) == pytest.approx(1, abs=tolerance)


def test_the_local_solver_gives_deviations_and_intervals(random):
    X, y = wavy(random, 6000)
    model = KernelCGRegressor(**GIVEN, solver="local").fit(X[:5000], y[:5000])
    near, far = model.predict(np.array([[0.0, 0], [20, 20]]), return_std=True)[1]
    assert near < 0.05 and far > 5 * near and model.noise_std_ == pytest.approx(0.1, rel=0.15)
    assert covered(model, X[5000:], y[5000:]).mean() == pytest.approx(0.9, abs=0.04)


def test_a_sample_of_the_rows_stands_for_them_all(random, monkeypatch):
    (X, y), Z = wavy(random, 1600, noise=0.5), random.uniform(-1.5, 1.5, (100, 2))
    model = KernelCGRegressor(**GIVEN, solver="projected", n_centers=60)
    whole = model.fit(X, y).predict(Z, return_std=True)[1]
    monkeypatch.setattr(assembly, "MOST_ROWS", 500)
    assert np.median(model.fit(X, y).predict(Z, return_std=True)[1] / whole) == pytest.approx(1, abs=0.15)
    assert len(model.model_.function.observations.points) == 500


@pytest.mark.parametrize("dense", [True, False])
def test_left_out_residuals_are_those_of_refits(dense, random, request):
    if not dense:
        request.getfixturevalue("approximated")
    X, y = wavy(random, 400)
    function = KernelCGRegressor(**GIVEN, method="ridge", alpha=0.03).fit(X, y).model_.function
    inverse = np.linalg.inv(Matern(1.0, nu=1.5)(X) + 0.03 * np.eye(400))
    residuals = function.left_out(np.arange(400), "auto").residuals[:, 0]
    np.testing.assert_allclose(residuals, inverse @ y / inverse.diagonal(), rtol=1e-3 if dense else 0.1, atol=1e-4)


def test_each_target_has_its_own_units(random):
    X, y = wavy(random, 300)
    model = KernelCGRegressor(lengthscale=1).fit(X, np.c_[y, 5 + 1000 * y, np.ones(300)])
    (lower, upper), deviations = model.predict_interval(X), model.predict(X, return_std=True)[1]
    np.testing.assert_allclose(deviations, deviations[:, :1] * [1, 1000, 0], rtol=0.02)
    np.testing.assert_allclose(model.noise_std_, [0.1, 100, 0], rtol=0.2)
    np.testing.assert_allclose((upper - lower).mean(axis=0), [0.35, 350, 0], rtol=0.2)


def test_intervals_follow_skewed_noise_that_depends_on_an_idle_feature(random):
    X, signal = wavy(random, 7000, noise=0, features=3)
    scale = 0.2 * np.exp(X[:, 2])
    y = signal + scale * (random.exponential(size=7000) - 1)
    model = KernelCGRegressor(lengthscale=[1.5, 4, 100]).fit(X[:3000], y[:3000])
    X, y = X[3000:], y[3000:]
    (lower, upper), predicted = model.predict_interval(X), model.predict(X)
    inside = (lower <= y) & (y <= upper)
    assert inside.mean() == pytest.approx(0.9, abs=0.03)
    assert min(fifth.mean() for fifth in np.array_split(inside[np.argsort(X[:, 2])], 5)) > 0.8
    assert np.corrcoef(upper - lower, scale[3000:])[0, 1] > 0.9
    assert (upper - predicted).mean() > 1.4 * (predicted - lower).mean()
    assert covered(model, X, y, 0.5).mean() == pytest.approx(0.5, abs=0.06)


def test_intervals_hold_in_gaps_between_clusters(random):
    waves, phases = 2 * random.standard_normal((2, 200)), random.uniform(0, 2 * np.pi, 200)

    def survey(X):
        return np.cos(X @ waves + phases).sum(axis=1) / 10 + 0.05 * random.standard_normal(len(X))

    X = np.repeat(random.uniform(0, 8, (15, 2)), 40, axis=0) + 0.15 * random.standard_normal((600, 2))
    Z = random.uniform(0, 8, (1000, 2))
    assert covered(KernelCGRegressor().fit(X, survey(X)), Z, survey(Z)).mean() > 0.8


@pytest.mark.parametrize("level", [0, 3])
def test_intervals_hold_where_a_mostly_zero_target_is_not_zero(level, random):
    X = random.random((5000, 2))
    active = X[:, 0] > 0.85
    y = active * (level + random.standard_normal(5000))
    inside = covered(KernelCGRegressor(lengthscale=[0.5, 5]).fit(X[:1500], y[:1500]), X[1500:], y[1500:])
    assert inside.mean() > 0.86 and inside[active[1500:]].mean() > 0.8


def test_intervals_from_twenty_rows_cover_as_promised(random):
    def coverage():
        X, y = wavy(random, 220, noise=0.3, features=3)
        return covered(KernelCGRegressor(lengthscale="per_feature").fit(X[:20], y[:20]), X[20:], y[20:]).mean()

    assert 0.875 < np.mean([coverage() for _ in range(15)]) < 0.95


def test_intervals_hold_for_later_rows_under_a_time_series_split(random):
    times, coverages = np.arange(350.0)[:, None], []
    for _ in range(8):
        y = random.standard_normal(350).cumsum()
        model = KernelCGRegressor(cv=TimeSeriesSplit(5)).fit(times[:300], y[:300])
        coverages.append(covered(model, times[300:], y[300:]).mean())
    assert np.mean(coverages) > 0.8


def test_rows_sorted_by_their_target_are_not_taken_for_a_series(random):
    X, y = wavy(random, 2600, noise=1)
    order = np.argsort(y[:600])
    model = KernelCGRegressor(lengthscale=2).fit(X[order], y[order])
    assert covered(model, X[600:], y[600:]).mean() == pytest.approx(0.9, abs=0.04)


def test_every_fold_counts(random):
    subject = np.arange(3000) // 10
    X = random.standard_normal((3000, 2))
    first = next(GroupKFold(5).split(X[:1000], groups=subject[:1000]))[1]
    y = X[:, 0] + random.standard_normal(3000) * np.where(np.isin(subject % 5, subject[first] % 5), 0.1, 1)
    model = KernelCGRegressor(lengthscale="shared", cv=GroupKFold(5)).fit(X[:1000], y[:1000], groups=subject[:1000])
    assert covered(model, X[1000:], y[1000:]).mean() == pytest.approx(0.9, abs=0.04)


def test_rows_of_tiny_weight_set_no_width(random):
    (X, y), idle = wavy(random, 600), np.arange(600) >= 400
    model = KernelCGRegressor(lengthscale=2).fit(X, y + 50 * idle, np.where(idle, 1e-9, 1))
    lower, upper = model.predict_interval(X)
    assert np.median(upper - lower) == pytest.approx(0.2 * ndtri(0.95), rel=0.2)
    assert model.noise_std_ == pytest.approx(0.1, rel=0.2)


def test_conformal_quantile_has_the_textbook_rank_and_counts_weights(random):
    assert conformal_quantile(random.permutation(np.arange(1.0, 25)), np.ones(24), 0.9) == 23
    scores = random.random(5000)
    assert conformal_quantile(scores, scores, 0.81) == pytest.approx(0.9, abs=0.01)


def test_a_precomputed_kernel_gives_intervals_and_names_what_it_cannot(random):
    X, y = wavy(random, 1400)
    K = rbf_kernel(X, X[:400])
    model = KernelCGRegressor(kernel="precomputed").fit(K[:400], y[:400])
    assert covered(model, K[400:], y[400:]).mean() == pytest.approx(0.9, abs=0.05)
    assert not hasattr(model, "noise_std_")
    for method in (lambda K: model.predict(K, return_std=True), model.predict_gradient):
        with pytest.raises(ValueError, match="precomputed"):
            method(K[400:])


def test_sparse_rows_give_the_deviations_of_dense_ones(random, approximated):
    X = scipy.sparse.random_array((320, 6), density=0.7, format="csr", rng=random)
    y = X @ np.arange(6.0) + 0.1 * random.standard_normal(320)
    models = [
        KernelCGRegressor(**GIVEN, method="ridge", alpha=0.01).fit(rows, y[:300])
        for rows in (X[:300], X[:300].toarray())
    ]
    expected = models[1].predict(X[300:].toarray(), return_std=True)[1]
    np.testing.assert_allclose(models[0].predict(X[300:], return_std=True)[1], expected, rtol=0.02)


def test_a_file_holds_a_table_s_features_where_they_are_smaller_than_its_points(random, tmp_path, monkeypatch):
    monkeypatch.setattr(assembly, "PACKED_BYTES", 0)
    X = np.c_[random.integers(0, 2, (600, 19)), 300 * random.integers(0, 2, 600), random.random(600)]
    model = KernelCGClassifier(lengthscale=5, dtype="float32").fit(X, X[:, 0] + X[:, -1] > 1)
    model.save(tmp_path / "model.npz")
    assert (tmp_path / "model.npz").stat().st_size < 4 * X.size
    np.testing.assert_equal(gpucg.load(tmp_path / "model.npz").decision_function(X), model.decision_function(X))


def test_a_saved_or_pickled_model_gives_the_same_and_holds_no_work(random, tmp_path):
    X, y = wavy(random, 700)
    model = KernelCGRegressor(lengthscale=1).fit(X, y)
    size = len(pickle.dumps(model))

    def answers(model):
        return model.predict(X + 0.1, return_std=True), model.predict_interval(X + 0.1), model.predict_gradient(X)

    expected = answers(model)
    model.save(tmp_path / "model.npz")
    np.testing.assert_equal(answers(gpucg.load(tmp_path / "model.npz")), expected)
    assert len(pickle.dumps(model)) == size


def test_a_device_gives_what_the_host_does(cupy, random, approximated):
    X, y = wavy(random, 200)
    regressor = KernelCGRegressor(lengthscale=1, backend="numpy", dtype="float64").fit(X, y)
    classifier = KernelCGClassifier(lengthscale=1, backend="numpy").fit(X, np.digitize(y, [-1, 1]))

    def answers(backend, Z):
        one, other = (pickle.loads(pickle.dumps(each)).set_params(backend=backend) for each in (regressor, classifier))
        return (
            one.predict(Z, return_std=True)[1],
            *one.predict_interval(Z),
            one.predict_gradient(Z),
            other.predict_proba(Z),
        )

    for found, expected in zip(answers("cupy", cupy.asarray(X + 0.1)), answers("numpy", X + 0.1), strict=True):
        np.testing.assert_allclose(found.get(), expected, atol=0.01)


def test_gradients_are_by_the_user_s_columns(random):
    X, y = wavy(random, 300)
    frame = pd.DataFrame({"kind": random.choice(["a", "b"], 300), "same": 1.0, "x": 100 * X[:, 0], "z": X[:, 1]})
    frame.loc[:9, "x"] = np.nan
    model = KernelCGRegressor(dtype="float64").fit(frame, np.c_[y, y + (frame.kind == "a")])
    rows = frame[10:40].assign(x=lambda rows: rows.x + 0.123, z=lambda rows: rows.z + 0.00123)
    gradient = model.predict_gradient(rows)
    assert gradient.shape == (30, 2, 4) and np.isnan(gradient[..., 0]).all() and not gradient[..., 1].any()
    for place, name, step in ((2, "x", 1e-4), (3, "z", 1e-6)):
        above, below = (model.predict(rows.assign(**{name: rows[name] + move})) for move in (step, -step))
        np.testing.assert_allclose(gradient[..., place], (above - below) / (2 * step), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("classes", [2, 5])
def test_probabilities_are_calibrated_and_agree_with_the_scores(classes, random, tmp_path):
    X = random.standard_normal((5000, 3))
    truth = softmax(2 * X @ random.standard_normal((3, classes)), axis=1)
    y = (truth.cumsum(axis=1) < random.random((5000, 1))).sum(axis=1)
    model = KernelCGClassifier(lengthscale=4).fit(X[:2000], y[:2000])
    X, y = X[2000:], y[2000:]
    probabilities, scores = model.predict_proba(X), model.decision_function(X)
    by_class = np.c_[-scores, scores] if classes == 2 else scores
    best_temperature = min(log_loss(y, softmax(gain * by_class, axis=1)) for gain in np.linspace(1, 4, 13))
    assert log_loss(y, probabilities) < best_temperature + 0.01
    assert probabilities.max(axis=1).mean() == pytest.approx(model.score(X, y), abs=0.04)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    np.testing.assert_allclose(np.exp(model.predict_log_proba(X)), probabilities)
    np.testing.assert_equal(probabilities.argmax(axis=1), model.predict(X))
    ranked = (probabilities[:, 1], scores) if classes == 2 else (probabilities, scores)
    np.testing.assert_equal(*map(np.argsort, ranked))
    model.save(tmp_path / "model.npz")
    np.testing.assert_equal(gpucg.load(tmp_path / "model.npz").predict_proba(X), probabilities)


@pytest.mark.parametrize("rare_rows", [2, 5])
def test_a_rare_class_gets_about_its_share(rare_rows, random):
    X, Z = random.standard_normal((2, 3000, 3))
    rare = KernelCGClassifier(lengthscale=2).fit(X, np.arange(3000) < rare_rows).predict_proba(Z)[:, 1]
    assert 1 / 4 < rare.mean() * 3000 / rare_rows < 4 and np.quantile(rare, 0.01) > 1e-6


def test_scikit_learn_can_score_and_blend_probabilities(random):
    X = random.standard_normal((300, 2))
    y = np.digitize(expit(3 * X[:, 0] + random.standard_normal(300)), [0.2, 0.8])
    voters = VotingClassifier(
        [("cg", KernelCGClassifier(lengthscale=3)), ("line", LogisticRegression())], voting="soft"
    )
    scores = cross_validate(voters, X, y, cv=2, scoring=["neg_log_loss", "roc_auc_ovr"], error_score="raise")
    assert scores["test_neg_log_loss"].min() > -0.6 and scores["test_roc_auc_ovr"].min() > 0.9
