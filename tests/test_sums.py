"""Kernels that are sums, and what the search makes of them."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

from gpucg import KernelCGClassifier, KernelCGRegressor, load
from gpucg.metric.classes import Classes
from gpucg.metric.warps import Quantiles
from gpucg.operators.geometry import Geometry, Warp
from gpucg.operators.sums import Part, SumKernel, weighted_sum
from gpucg_kernels.formulas import LINEAR, gaussian, laplacian


def rmse(a, b):
    return np.sqrt(np.mean((a - b) ** 2))


@pytest.fixture
def summed(random):
    """A sum on four features, and the same written out."""
    mixing, knots, slopes = random.standard_normal((2, 3)), np.array([-9.0, 0.0]), np.array([0.5, 2.0])
    warp = Warp(np.tile(knots, (2, 1)).T, np.tile(slopes, (2, 1)).T)
    mixed = Geometry(np.ones(2), np.full(2, 2.0), np.full(2, 3.0), warp, mixing).among(np.array([3, 1]), 4)
    plain = Geometry(np.zeros(4), np.ones(4), np.arange(2.0, 6.0))

    def dense(X, Z):
        a, b = (np.interp((rows[:, [3, 1]] - 1) / 2, [-9, 0, 9], [0, 4.5, 22.5]) / 3 @ mixing for rows in (X, Z))
        x, z = X / plain.lengthscale, Z / plain.lengthscale
        return 0.6 * np.exp(-cdist(a, b, "sqeuclidean") / 2) + 0.3 * np.exp(-cdist(x, z, "cityblock")) + 0.1 * x @ z.T

    return weighted_sum([Part(0.6, gaussian, mixed), Part(0.3, laplacian, plain), Part(0.1, LINEAR, plain)]), dense


def test_every_view_of_a_sum_is_the_dense_matrix(summed, random):
    (kernel, dense), X, Z = summed, random.standard_normal((30, 4)), random.standard_normal((40, 4))
    x, z, v = kernel.points(X), kernel.points(Z), random.standard_normal((2, 40))
    np.testing.assert_allclose(kernel.block(x, z), dense(X, Z), atol=1e-12)
    np.testing.assert_allclose(kernel.exact_block(x, z), dense(X, Z), atol=1e-12)
    np.testing.assert_allclose(kernel.diagonal(x), dense(X, X).diagonal(), atol=1e-12)
    operator = kernel.operator(x, z, "numpy", "auto")
    np.testing.assert_allclose(operator(v), v @ dense(Z, X), atol=1e-4)
    assert kernel.operator(x, z, "numpy", "auto", operator.route).route == operator.route


def test_the_gradient_of_a_sum_matches_finite_differences(summed, random):
    (kernel, dense), X, Z = summed, random.standard_normal((30, 4)), random.standard_normal((40, 4))
    v = random.standard_normal((2, 40))
    expected = np.stack([(dense(X + step, Z) - dense(X - step, Z)) @ v.T / 2e-6 for step in 1e-6 * np.eye(4)], axis=2)
    np.testing.assert_allclose(kernel.gradient(X, kernel.points(Z), v, "numpy", "float64"), expected, atol=1e-6)


def test_a_step_beside_a_smooth_interaction_is_fitted_by_a_sum(random, tmp_path):
    X = random.uniform(-1, 1, (1600, 5))
    truth = np.sin(3 * (X[:, 0] + X[:, 1])) + np.sign(X[:, 2:]).sum(axis=1) / 2 + np.abs(X[:, 2] % 0.5)
    y = truth[:600] + 0.05 * random.standard_normal(600)
    model, single = (KernelCGRegressor(kernel).fit(X[:600], y) for kernel in ("auto", "matern32"))
    assert isinstance(model.model_.function.kernel, SumKernel)
    assert (single.kernel_, model.dual_coef_.shape) == ("matern32", (600,))
    assert rmse(model.predict(X[600:]), truth[600:]) < 0.9 * rmse(single.predict(X[600:]), truth[600:])
    model.save(tmp_path / "sum.npz")
    np.testing.assert_allclose(load(tmp_path / "sum.npz").predict(X), model.predict(X), atol=1e-4)


def test_skewed_features_do_about_as_well_as_their_logarithms(random):
    logs = 2.5 * random.standard_normal((2000, 3))
    y = np.tanh(logs[:, 0]) + np.cos(logs[:, 1] / 2) + 0.1 * random.standard_normal(2000)
    skewed, plain = (KernelCGRegressor().fit(X[:800], y[:800]).predict(X[800:]) for X in (np.exp(logs), logs))
    assert rmse(skewed, y[800:]) < 1.25 * rmse(plain, y[800:])


def test_denser_lines_are_no_worse_between_them(random):
    def error(along):
        X = np.stack(np.meshgrid(np.linspace(0, 1, 8), np.linspace(0, 1, along)), axis=-1).reshape(-1, 2)
        model = KernelCGRegressor("auto").fit(X, np.sin(4 * X[:, 0] + 2 * X[:, 1] ** 2))
        return rmse(model.predict(Z), np.sin(4 * Z[:, 0] + 2 * Z[:, 1] ** 2))

    Z = random.random((500, 2))
    assert error(200) < max(2 * error(16), 0.002)


def test_more_features_than_rows_stay_near_a_shared_scale(random):
    X = random.standard_normal((600, 300))
    y = X.sum(axis=1)
    own, shared = (KernelCGRegressor(lengthscale=kind).fit(X[:100], y[:100]) for kind in ("per_feature", "shared"))
    assert np.ptp(own.lengthscale_) > 0
    assert rmse(own.predict(X[100:]), y[100:]) < 1.05 * rmse(shared.predict(X[100:]), y[100:])


def test_a_sharp_boundary_is_ranked_better_than_by_squared_error(random, monkeypatch):
    X = random.uniform(-1, 1, (5000, 6))
    y = np.sin(2 * X[:, :3]).sum(axis=1) + X[:, 3] * X[:, 4] > 0

    def misranked():
        model = KernelCGClassifier().fit(X[:1500], y[:1500])
        return 1 - roc_auc_score(y[1500:], model.decision_function(X[1500:]))

    by_log_loss = misranked()
    monkeypatch.setattr(Classes, "of", lambda y: None)
    assert by_log_loss < misranked()


def test_a_warp_that_levels_off_goes_on_doing_so(random):
    x = np.c_[np.exp(3 * random.standard_normal(4000)), random.random(4000)]
    quantiles = Quantiles.of(x)
    scores, straight = (quantiles.continued(warp) for warp in (quantiles.normal_scores(), quantiles.straight()))
    top, far = x.max(axis=0, keepdims=True), 3 * x.max(axis=0, keepdims=True)
    true_rise, unbent = np.log(3) / 3, quantiles.normal_scores()
    assert 0 < (scores(far) - scores(top))[0, 0] < 2 * true_rise < (unbent(far) - unbent(top))[0, 0]
    np.testing.assert_allclose(straight(far) - straight(top), far - top)
