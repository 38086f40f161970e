"""Whole fits on sparse matrices, fingerprints and counts."""

import tracemalloc
from importlib import import_module

import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import gpucg
from gpucg import KernelCGClassifier, KernelCGRegressor
from gpucg.uncertainty import posterior
from tests.reference import relative, rmse


def documents(rows, columns, seed=0):
    """Twenty words each, by Zipf's law. The target is a sum over some common words, with noise of 0.3."""
    random = np.random.default_rng(seed)
    ranks = (random.zipf(1.3, 20 * rows) - 1) % columns
    words = random.permutation(columns)
    X = scipy.sparse.csr_array((np.ones(20 * rows), words[ranks], 20 * np.arange(rows + 1)), (rows, columns))
    X.sum_duplicates()
    return X, X[:, words[3:20]] @ random.standard_normal(17) + 0.3 * random.standard_normal(rows)


def fingerprints(rows, bits, density, seed=0):
    """Their sizes vary, and the target is drawn from a Gaussian process with the Tanimoto kernel."""
    random = np.random.default_rng(seed)
    X = random.random((rows, bits)) < density * random.uniform(0.1, 2, (rows, 1))
    X[:, 0] |= ~X.any(axis=1)
    K = 1 - cdist(X, X, "jaccard")
    return X.astype(float), np.linalg.cholesky(K + 1e-3 * np.eye(rows)) @ random.standard_normal(rows), K


def test_a_million_columns_are_never_made_dense(tmp_path):
    X, y = documents(1300, 10**6)
    KernelCGRegressor().fit(X[:50], y[:50]).predict(X[:50])  # compiling takes memory too
    tracemalloc.start()
    try:
        KernelCGRegressor().fit(X[:1000], y[:1000]).save(tmp_path / "model.npz")
        model = gpucg.load(tmp_path / "model.npz")
        predicted, deviation = model.predict(X[1000:], return_std=True)
        lower, upper = model.predict_interval(X[1000:])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2e8  # 25 dense rows
    assert (tmp_path / "model.npz").stat().st_size < 2e6
    assert rmse(predicted, y[1000:]) < 0.4
    assert 0 < deviation.min() <= deviation.max() < y.std()
    assert 0.82 < np.mean((lower < y[1000:]) & (y[1000:] < upper)) < 0.97


@pytest.mark.parametrize("form", [scipy.sparse.csc_matrix, scipy.sparse.coo_array, scipy.sparse.csr_array.toarray])
def test_the_values_decide_the_model_and_not_their_storage(form):
    X, y = documents(300, 2000)
    expected = KernelCGRegressor().fit(X[:250], y[:250]).predict(X[250:])
    assert relative(KernelCGRegressor().fit(form(X[:250]), y[:250]).predict(form(X[250:])), expected) < 1e-6


@pytest.mark.parametrize("categories", [5, 100])
def test_a_one_hot_pipeline_is_about_as_good_as_ridge(random, categories):
    table = random.integers(0, categories, (1200, 3))
    y = random.standard_normal(categories)[table].sum(axis=1) + 0.3 * random.standard_normal(1200)
    ours, peer = (
        make_pipeline(OneHotEncoder(handle_unknown="ignore"), model).fit(table[:900], y[:900]).predict(table[900:])
        for model in (KernelCGRegressor(), RidgeCV())
    )
    assert rmse(ours, y[900:]) < 1.15 * rmse(peer, y[900:])


def test_sparse_classes_and_their_probabilities():
    X, y = documents(900, 5000)
    labels = y > np.median(y)
    model = KernelCGClassifier().fit(X[:700], labels[:700])
    assert np.mean((model.predict_proba(X[700:])[:, 1] > 0.5) == labels[700:]) > 0.85


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_tanimoto_ridge_is_scikit_learns(form):
    X, y, K = fingerprints(200, 300, 0.05)
    model = KernelCGRegressor("tanimoto", method="ridge", alpha=0.1, standardize=False, tol=1e-8)
    expected = KernelRidge(0.1, kernel="precomputed").fit(K[:150, :150], y[:150]).predict(K[150:, :150])
    assert relative(model.fit(form(X[:150]), y[:150]).predict(form(X[150:])), expected) < 1e-5


@pytest.mark.parametrize(("bits", "density"), [(24, 0.2), (120, 0.03)], ids=["dense points", "sparse points"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_auto_takes_tanimoto_where_it_is_the_true_kernel(form, bits, density):
    X, y, K = fingerprints(700, bits, density)
    model = KernelCGRegressor().fit(form(X[:450]), y[:450])
    best = KernelRidge(1e-3, kernel="precomputed").fit(K[:450, :450], y[:450]).predict(K[450:, :450])
    assert model.kernel_ == "tanimoto"
    assert rmse(model.predict(form(X[450:])), y[450:]) < 1.08 * rmse(best, y[450:])


def test_auto_leaves_tanimoto_where_it_is_not(random):
    X = random.integers(0, 2, (400, 24))
    model = KernelCGRegressor().fit(X, X[:, 0] ^ X[:, 1])
    assert "tanimoto" not in model.kernel_


@pytest.mark.parametrize("kernel", ["gaussian", "tanimoto"])
def test_sparse_gradients_are_the_slopes_of_the_predictions(random, kernel):
    X, y = documents(200, 3000)
    model = KernelCGRegressor(kernel, dtype="float64").fit(X, y)
    Z, direction = X[:4].toarray(), random.standard_normal(3000)
    slopes = (model.predict(Z + 1e-6 * direction) - model.predict(Z - 1e-6 * direction)) / 2e-6
    assert relative(model.predict_gradient(X[:4]) @ direction, slopes) < 1e-4


def test_empty_rows_are_fitted_and_predicted():
    X, y = documents(300, 2000)
    X, y = scipy.sparse.vstack([X, scipy.sparse.csr_array((30, 2000))], "csr"), np.append(y, np.full(30, 5.0))
    assert KernelCGRegressor("tanimoto").fit(X, y).predict(X[-1:]) == pytest.approx(5, abs=0.1)


@pytest.mark.parametrize("solver", ["auto", "plain"])
def test_sparse_fits_on_the_device(cupy, solver):
    X, y = documents(350, 2000)
    X, on_device = scipy.sparse.csr_matrix(X), import_module("cupyx.scipy.sparse").csr_matrix
    model = KernelCGRegressor(backend="cupy", solver=solver).fit(on_device(X[:300]), cupy.asarray(y[:300]))
    host = KernelCGRegressor(solver=solver).fit(X[:300], y[:300])
    assert relative(model.predict(on_device(X[300:])).get(), host.predict(X[300:])) < 1e-3
    assert relative(model.predict_gradient(on_device(X[300:302])).get(), host.predict_gradient(X[300:302])) < 1e-3
    if solver == "auto":
        deviations = model.predict(on_device(X[300:]), return_std=True)[1].get()
        assert relative(deviations, host.predict(X[300:], return_std=True)[1]) < 1e-3


def deviations(monkeypatch, X, y, exact_rows, **options):
    effort = posterior.FEW_ROWS._replace(exact_rows=exact_rows, most_exact_rows=0, landmarks=64, probed_rows=64)
    monkeypatch.setattr(posterior, "FEW_ROWS", effort)
    return KernelCGRegressor(solver="plain", **options).fit(X[:400], y[:400]).predict(X[400:], return_std=True)[1]


def test_neighbours_give_about_the_exact_deviation(monkeypatch):
    X, y = documents(440, 10**5)
    ratios = deviations(monkeypatch, X, y, 0) / deviations(monkeypatch, X, y, 400)
    assert 0.9 < ratios.min() <= ratios.max() < 1.3


def test_the_device_gives_the_hosts_approximate_deviation(cupy, monkeypatch):
    X, y = documents(440, 2000)
    on_device = import_module("cupyx.scipy.sparse").csr_matrix(scipy.sparse.csr_matrix(X))
    found = deviations(monkeypatch, on_device, cupy.asarray(y), 0, backend="cupy").get()
    np.testing.assert_allclose(found, deviations(monkeypatch, X, y, 0), rtol=0.05)
