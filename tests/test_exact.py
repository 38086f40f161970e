"""Noise-free targets: their kernel, their solver, and what the model then says of itself."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.kernel_ridge import KernelRidge

import gpucg
from gpucg import KernelCGRegressor
from gpucg.data.rows import Sample
from gpucg.fitting import policy
from gpucg.fitting.plan import Plan
from gpucg.metric.likelihood import Process, likelihood
from gpucg.solvers.direct import Direct
from gpucg_kernels.formulas import gaussian, matern52
from tests.reference import relative, rmse


def simulate(X):
    return np.exp(X[:, 0] * X[:, 1]) + np.log(0.3 + X[:, 2]) * np.cos(X[:, 3])


def runs(count, seed=0):
    X = np.random.default_rng(seed).random((count, 4))
    return X, simulate(X)


def error(model):
    Z, truth = runs(1000, seed=1)
    return rmse(model.predict(Z), truth) / truth.std()


@pytest.fixture(scope="module")
def model():
    return KernelCGRegressor().fit(*runs(300))


def test_the_likelihood_is_scikit_learns_and_its_gradient_is_its_slope(random):
    X, y = runs(40)
    process = Process.of(gaussian, random.uniform(1, 2, 4), 0.1).plus(matern52, random.uniform(0.3, 1, 4), 0.2, 0.01)
    sample = Sample(X, y[:, None], np.ones(40))
    found = likelihood(process, sample)
    amplitude = found.noise / process.ridge
    kernel = kernels.RBF(process.lengthscales[0]) + 0.2 * kernels.Matern(process.lengthscales[1], nu=2.5)
    peer = GaussianProcessRegressor(amplitude * kernel, alpha=found.noise, optimizer=None).fit(X, y)
    assert found.loss == pytest.approx(-peer.log_marginal_likelihood_value_ / 40 - (1 + np.log(2 * np.pi)) / 2)
    slope = approx_fprime(process.logarithms, lambda values: likelihood(process.at(values), sample).loss, 1e-7)
    assert relative(found.gradient, slope) < 1e-4


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_simulator_is_fitted_as_well_as_by_a_gaussian_process():
    kernel = kernels.ConstantKernel() * kernels.RBF(np.ones(4)) + kernels.WhiteKernel(1e-5, (1e-12, 1))
    peer = GaussianProcessRegressor(kernel, normalize_y=True).fit(*runs(150))
    assert error(KernelCGRegressor().fit(*runs(150))) < 1.2 * error(peer)


def test_the_error_falls_with_more_runs_even_when_only_some_are_factorised(model, monkeypatch):
    monkeypatch.setattr(policy, "DIRECT_ROWS", {False: 900})
    monkeypatch.setattr(policy, "CHOSEN_ROWS", 900)
    all_rows, some_rows = (KernelCGRegressor().fit(*runs(count)) for count in (700, 2000))
    assert (all_rows.plan_.solver, some_rows.plan_.solver) == (Direct(), Direct(900))
    assert error(some_rows) < error(all_rows) / 2 < error(model) / 4
    Z, truth = runs(500, seed=2)
    lower, upper = some_rows.predict_interval(Z)
    assert 0.8 < np.mean((lower < truth) & (truth < upper)) < 0.98


def test_chosen_rows_beat_as_many_random_ones_and_skip_those_of_no_weight(random):
    X = random.random((6000, 2))
    y, weight = 1 / (0.02 + (X**2).sum(axis=1)), 1.0 * (np.arange(6000) % 10 > 0)
    plan = Plan(Direct(900), ridge=1e-10)
    options = {"kernel": "matern52", "lengthscale": 2.0}
    chosen = KernelCGRegressor(solver=plan, **options).fit(X[:5000], np.where(weight, y, 1e3)[:5000], weight[:5000])
    first = KernelCGRegressor(solver=replace(plan, solver=Direct()), **options).fit(X[:900], y[:900])
    assert len(chosen.dual_coef_) == 900
    assert rmse(chosen.predict(X[5000:]), y[5000:]) < rmse(first.predict(X[5000:]), y[5000:]) / 5


def test_the_direct_solvers_held_out_error_is_that_of_a_refit():
    (X, y), train, test = runs(200), np.arange(150), np.arange(150, 200)
    model = KernelCGRegressor(
        "gaussian", lengthscale=1.0, standardize=False, solver=Plan(Direct(), ridge=1e-9), cv=[(train, test)]
    ).fit(X, y)
    refit = KernelRidge(1e-9, kernel="rbf", gamma=0.5).fit(X[train], y[train])
    assert model.validation_rmse_ == pytest.approx(rmse(refit.predict(X[test]), y[test]), rel=1e-3)


def test_deviations_and_intervals_are_as_small_as_the_errors(model):
    Z, truth = runs(1000, seed=2)
    predicted, deviation = model.predict(Z, return_std=True)
    assert 1 / 3 < rmse(deviation, 0) / rmse(predicted, truth) < 3
    assert model.predict(Z[:9] + 3, return_std=True)[1].min() > 100 * np.median(deviation)
    lower, upper = model.predict_interval(Z)
    assert 0.83 < np.mean((lower < truth) & (truth < upper)) < 0.97
    assert np.median(upper - lower) < 5 * rmse(predicted, truth)


def test_gradients_are_the_simulators(model):
    Z = runs(50, seed=2)[0]
    truth = np.stack([(simulate(Z + step) - simulate(Z - step)) / 2e-6 for step in 1e-6 * np.eye(4)], axis=1)
    assert relative(model.predict_gradient(Z), truth) < 1e-2


def test_a_saved_model_keeps_every_digit(model, tmp_path):
    model.save(tmp_path / "model.npz")
    assert error(gpucg.load(tmp_path / "model.npz")) == pytest.approx(error(model), rel=1e-3)


def test_five_points_of_a_sine_give_a_sine():
    x, between = np.linspace(0, 2 * np.pi, 5)[:, None], np.linspace(0, 2 * np.pi, 50)[:, None]
    assert rmse(KernelCGRegressor().fit(x, np.sin(x[:, 0])).predict(between), np.sin(between[:, 0])) < 0.2


def test_noisy_targets_get_the_kernel_they_would_get_without_the_probe(random):
    X, y = runs(300)
    y = y + 0.1 * random.standard_normal(300)
    probed, unprobed = (KernelCGRegressor(solver=solver).fit(X, y) for solver in ("auto", "plain"))
    np.testing.assert_array_equal(probed.lengthscale_, unprobed.lengthscale_)


def test_exact_targets_among_many_features():
    X = np.random.default_rng(0).random((900, 60))
    model = KernelCGRegressor().fit(X[:400], np.sin(3 * X[:400, 7]) + X[:400, 20] ** 2)
    assert rmse(model.predict(X[400:]), np.sin(3 * X[400:, 7]) + X[400:, 20] ** 2) < 1e-4


@pytest.mark.parametrize("solver", ["auto", Plan(Direct(200), ridge=1e-11)], ids=["all", "chosen"])
def test_exact_targets_on_the_device(cupy, model, solver):
    (X, y), (Z, truth) = runs(300), runs(1000, seed=1)
    fitted = KernelCGRegressor(backend="cupy", solver=solver).fit(cupy.asarray(X), cupy.asarray(y))
    assert rmse(fitted.predict(cupy.asarray(Z)).get(), truth) / truth.std() < 5 * error(model)
