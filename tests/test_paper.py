"""The iterates and the theorems, to the letter."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_ridge import KernelRidge

from gpucg import Discrepancy, KernelCGRegressor, effective_dimension
from tests.reference import gram, paper_iterate, problem, relative, rmse

EXACT = {"standardize": False, "lengthscale": 1.5, "dtype": "float64"}


@pytest.mark.parametrize(("method", "extra_passes"), [("cg", 1), ("pls", 0)])
@pytest.mark.parametrize("steps", [1, 2, 7, 15])
def test_iterates_are_the_arg_min(method, extra_passes, steps):
    X, y, *_ = problem(40)
    model = KernelCGRegressor(stopping=steps, method=method, **EXACT).fit(X, y)
    dual, residual = paper_iterate(gram("matern32", X, None, 1.5), y, steps, euclidean=method == "pls")
    assert relative(model.dual_coef_, dual) < 1e-9
    assert model.history_["residual"][steps] == pytest.approx(residual, rel=1e-8)
    assert (model.n_iter_, model.n_passes_, model.stop_reason_) == (steps, steps + extra_passes, "steps")


def test_iterates_hold_on_a_spectrum_of_twelve_decades(random):
    basis = np.linalg.qr(random.standard_normal((30, 30)))[0]
    K, y = (basis * np.logspace(0, -12, 30)) @ basis.T, random.standard_normal(30)
    K = (K + K.T) / 2
    model = KernelCGRegressor(kernel="precomputed", stopping=12, standardize=False).fit(K, y)
    assert relative(model.predict(K), K @ paper_iterate(K, y, 12)[0]) < 1e-8


def test_stages_are_the_shorter_fits_and_dual_coef_multiplies_k():
    X, y, Xt, _ = problem(120)
    model = KernelCGRegressor(stopping=20, **EXACT).fit(X, y)
    stages = list(model.staged_predict(Xt))
    assert len(stages) == 20
    assert relative(stages[-1], gram("matern32", Xt, X, 1.5) @ model.dual_coef_) < 1e-11
    assert relative(stages[4], KernelCGRegressor(stopping=5, **EXACT).fit(X, y).predict(Xt)) < 1e-11


@given(st.integers(0, 999), st.integers(12, 150), st.sampled_from(["cg", "pls"]))
def test_row_order_is_irrelevant_and_the_residual_never_rises(seed, n, method):
    X, y, *_ = problem(n, seed=seed)
    order = np.random.default_rng(seed).permutation(n)
    first, second = (
        KernelCGRegressor(stopping=8, method=method, **EXACT).fit(X[rows], y[rows]) for rows in (np.s_[:], order)
    )
    assert relative(second.dual_coef_, first.dual_coef_[order]) < 1e-7
    assert (np.diff(first.history_["residual"]) <= 0).all()


def test_whole_weights_repeat_rows(random):
    X, y, Xt, _ = problem(60)
    weights, model = random.integers(0, 4, 60), KernelCGRegressor(stopping=6, lengthscale=1.5, dtype="float64")
    repeated = model.fit(X.repeat(weights, axis=0), y.repeat(weights)).predict(Xt)
    assert relative(model.fit(X, y, weights).predict(Xt), repeated) < 1e-9


@pytest.mark.parametrize("method", ["cg", "pls"])
def test_breakdown_ends_at_the_least_squares_solution(method):
    X, y, *_ = problem(200)
    linear = KernelCGRegressor(kernel="linear", stopping=50, standardize=False, method=method).fit(X, y)
    assert (linear.n_iter_, linear.stop_reason_) == (3, "breakdown")
    assert relative(linear.predict(X), X @ np.linalg.lstsq(X, y)[0]) < 1e-8
    model = KernelCGRegressor(stopping=50, standardize=False, lengthscale=1, method=method)
    assert not model.fit(X, 0 * y).predict(X).any()
    assert model.fit(X[:1], y[:1]).predict(X[:1]) == pytest.approx(y[:1])
    assert model.fit(X[[0, 1] * 100], y).predict(X[:2]) == pytest.approx([y[::2].mean(), y[1::2].mean()])


@pytest.mark.parametrize("kernel", ["gaussian", "polynomial"])
def test_discrepancy_stops_at_the_first_residual_below_the_theorems_threshold(kernel):
    X, y, *_ = problem(400)
    K = gram(kernel, X, None, 1.5) if kernel == "gaussian" else (X @ X.T / 1.5**2 + 1) ** 3
    M = 0.01 if kernel == "gaussian" else 0.0005
    threshold = 1.6 * M * K.diagonal().max() ** 0.5 * (4 * 1.2 * np.log(6 / 0.3) / 20) ** (3 / 2.4)
    model = KernelCGRegressor(kernel, stopping=Discrepancy(r=1, s=0.4, D=1.2, M=M, gamma=0.3, tau=1.6), **EXACT).fit(
        X, y
    )
    before, after = (np.sqrt((y - f) @ K @ (y - f)) / 400 for f in list(model.staged_predict(X))[-2:])
    assert model.history_["threshold"] == pytest.approx(threshold)
    assert after <= threshold < before
    assert model.stop_reason_ == "discrepancy"


def test_discrepancy_says_when_it_stops_at_step_zero_and_fills_in_its_constants():
    X, y, *_ = problem(3000, 1)
    with pytest.warns(ConvergenceWarning, match="step 0"):
        model = KernelCGRegressor(stopping=Discrepancy(), lengthscale=2).fit(X, y)
    assert model.n_iter_ == 0
    assert model.predict(X[:9]) == pytest.approx(y.mean())
    assert pytest.approx(np.abs(y - y.mean()).max()) == model.stopping_.M
    assert 0.2 < model.stopping_.s < 0.4  # Matérn 3/2 in one dimension has s = 1/4


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({"tau": 1.5}, "tau > 3/2"),
        ({"s": 1.1}, "s ≤ 1"),
        ({"D": 0.9}, "D ≥ 1"),
        ({"gamma": 1}, "gamma < 1"),
        ({"r": 0.3}, "X_unlabeled"),
        ({"D": 3}, "n ≥ 2414"),
    ],
)
def test_discrepancy_checks_the_theorems_conditions(constants, message):
    with pytest.raises(ValueError, match=message):
        KernelCGRegressor(stopping=Discrepancy(**constants), lengthscale=1).fit(*problem(400)[:2])


def test_unlabelled_rows_pad_the_targets_as_in_theorem_2_3():
    X, y, extra, _ = problem(30)
    model = KernelCGRegressor(stopping=4, **EXACT).fit(X, y, X_unlabeled=extra[:20])
    dual, residual = paper_iterate(
        gram("matern32", np.vstack([X, extra[:20]]), None, 1.5), np.r_[y * 50 / 30, np.zeros(20)], 4
    )
    assert relative(model.dual_coef_, dual) < 1e-9
    assert model.history_["residual"][4] == pytest.approx(residual)


def test_a_rough_target_is_told_how_many_unlabelled_rows_it_needs():
    X, y, extra, _ = problem(900)
    needed = int(np.ceil(900 * (4 * np.log(60) / 30) ** (-2 * 0.5 / 1))) - 900
    with pytest.warns(ConvergenceWarning, match=f"needs {needed} unlabelled rows"):
        model = KernelCGRegressor(stopping=Discrepancy(r=0.25, s=0.5, D=1, M=0.01), **EXACT).fit(
            X, y, X_unlabeled=extra[:100]
        )
    assert model.n_unlabeled_needed_ == needed


def test_the_default_rule_drops_unlabelled_rows_that_hurt():
    X, y, Xt, truth = problem(300)
    alone = KernelCGRegressor(lengthscale=2).fit(X, y)
    both = KernelCGRegressor(lengthscale=2).fit(X, y, X_unlabeled=Xt)
    assert both.used_unlabeled_ is False
    assert rmse(both.predict(Xt), truth) < 1.02 * rmse(alone.predict(Xt), truth)


@pytest.mark.parametrize("solver", ["plain", "preconditioned"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-8), ("auto", 2e-4)])
@pytest.mark.parametrize("alpha", [1e-3, 1.0])
def test_ridge_matches_kernel_ridge(random, solver, dtype, tolerance, alpha):
    (X, y, Xt, _), weights = problem(500), random.uniform(0, 5, 500)
    model = KernelCGRegressor(
        "gaussian", 1.5, method="ridge", alpha=alpha, standardize=False, solver=solver, dtype=dtype
    ).fit(X, y, weights)
    expected = KernelRidge(alpha=alpha, kernel="rbf", gamma=0.5 / 1.5**2).fit(X, y, weights).predict(Xt)
    assert relative(model.predict(Xt), expected) < tolerance
    assert model.stop_reason_ == "tolerance"


def test_the_ridge_path_picks_a_good_alpha_and_solves_for_it():
    X, y, Xt, truth = problem(600, noise=0.3)
    model = KernelCGRegressor("gaussian", method="ridge", **EXACT).fit(X, y)
    dense = {
        a: KernelRidge(alpha=a, kernel="rbf", gamma=0.5 / 1.5**2).fit(X, y).predict(Xt)
        for a in [model.alpha_, *np.logspace(-4, 1, 11)]
    }
    assert relative(model.predict(Xt), dense[model.alpha_]) < 1e-8
    assert rmse(model.predict(Xt), truth) < 1.1 * min(rmse(values, truth) for values in dense.values())


@pytest.mark.parametrize(("kernel", "d"), [("gaussian", 2), ("matern12", 6)])
def test_effective_dimension_matches_an_eigendecomposition(random, kernel, d):
    X = random.standard_normal((1200, d))
    found, spectrum = effective_dimension(X, kernel=kernel), np.linalg.eigvalsh(gram(kernel, X) / 1200).clip(0)
    dense = (spectrum[:, None] / (spectrum[:, None] + found.lambdas)).sum(axis=0)
    np.testing.assert_allclose(found.values, dense, rtol=0.03)
    assert (dense <= 1.03 * found.D**2 * found.lambdas**-found.s).all()
