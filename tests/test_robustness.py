"""Kinds of fault that users of other kernel libraries report. Any warning not asked for fails these tests."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning

from gpucg import KernelCGRegressor, OutlierWarning
from gpucg.fitting import measuring, policy
from tests.reference import gram, problem, relative, rmse, support

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(
    params=[
        "plain numba auto",
        "plain numpy auto",
        "plain cupy auto",
        "preconditioned numba auto",
        "projected numpy auto",
        "local numba auto",
        "plain numba float32",
        "preconditioned numba float32",
        "projected numba float32",
    ]
)
def make(request, monkeypatch):
    """These data are small, so `auto` means float64 unless it is made to treat them as it does larger ones."""
    solver, backend, dtype = request.param.split()
    monkeypatch.setattr(policy, "HOST_CELL_ROWS", 150)
    if dtype == "float32":
        monkeypatch.setattr(measuring, "FLOAT64_ROWS", 0)
        monkeypatch.setattr(policy, "FLOAT64_PROJECTED_ROWS", 0)
    if backend == "cupy":
        request.getfixturevalue("stand_in")
    return lambda **options: KernelCGRegressor(**{"solver": solver, "backend": backend} | options)


def test_the_matrix_runs_in_both_precisions(make, request):
    assert make(lengthscale=2).fit(*problem(300)[:2]).dtype_ == ("float32" if "32" in request.node.name else "float64")


@pytest.mark.parametrize(("start", "width", "dtype"), [(500, 1, "f4"), (1.7e9, 3600, "f8"), (1.7e9, 3600, "i8")])
@pytest.mark.parametrize("standardize", [True, False])
def test_points_far_from_the_origin(make, random, start, width, dtype, standardize):
    X = (start + width * random.uniform(size=(400, 1))).astype(dtype)
    y = np.sin(12 * (X[:, 0].astype(float) - start) / width)
    assert rmse(make(standardize=standardize).fit(X[:300], y[:300]).predict(X[300:]), y[300:]) < 0.02


def test_shifting_and_scaling_change_nothing(make):
    X, y, Xt, _ = problem(250)
    model = make().fit(X, y)
    # Rounding in float32 can change a pivot, and with it an early iterate.
    expected, tolerance = model.predict(Xt), 1e-3 if model.dtype_ == "float64" else 1e-2
    assert relative(make().fit(X + 1e4, y).predict(Xt + 1e4), expected) < tolerance
    assert relative(make().fit(X, y + 1000).predict(Xt) - 1000, expected) < tolerance
    for scale in (1e-20, 1e20):
        assert relative(make().fit(X, y * scale).predict(Xt) / scale, expected) < tolerance


@pytest.mark.parametrize("options", [{}, {"standardize": False, "lengthscale": 1.0}])
def test_two_tight_clusters(make, random, options):
    offsets, sides = random.standard_normal(500), random.choice([-1, 1], 500)
    X, y = (offsets + 1e4 * sides)[:, None], np.sin(2 * offsets) * sides
    assert np.quantile(np.abs(make(**options).fit(X[:400], y[:400]).predict(X[400:]) - y[400:]), 0.9) < 0.02


def test_repeated_rows_with_different_targets_under_matern12(make, random):
    X = random.standard_normal((25, 2))
    y = np.sin(X[:, 0]) + 0.1 * random.standard_normal((20, 25))
    assert rmse(make(kernel="matern12").fit(np.tile(X, (20, 1)), y.ravel()).predict(X), y.mean(axis=0)) < 0.02


@pytest.mark.parametrize("size", [1e6, 1e30])
def test_one_outlier_in_x_spares_the_rest(make, size):
    X, y, Xt, truth = problem(300)
    clean = rmse(make().fit(X, y).predict(Xt), truth)
    X[7, 0] = size
    assert rmse(make().fit(X, y).predict(Xt), truth) < 1.25 * clean


def test_one_outlier_in_y_is_pointed_out(make):
    X, y, *_ = problem(200)
    y[123] = 1e6
    with pytest.warns(OutlierWarning, match=r"row 123 \(1e\+06\)"):
        make(lengthscale=2).fit(X, y)


def test_a_noise_free_chirp_is_fitted_closely(make):
    X, between = np.linspace(0, 1, 200)[:, None], np.linspace(0.002, 0.95, 300)[:, None]
    model = make(kernel="matern32").fit(X, np.sin(60 * X[:, 0] ** 4))
    assert rmse(model.predict(X), np.sin(60 * X[:, 0] ** 4)) < 0.01
    assert rmse(model.predict(between), np.sin(60 * between[:, 0] ** 4)) < 0.01


def test_the_defaults_fit_a_noise_free_chirp_closely():
    X, between = np.linspace(0, 1, 200)[:, None], np.linspace(0.002, 0.95, 300)[:, None]
    model = KernelCGRegressor().fit(X, np.sin(60 * X[:, 0] ** 4))
    assert rmse(model.predict(between), np.sin(60 * between[:, 0] ** 4)) < 0.001


def test_noise_gives_about_the_mean_and_a_constant_exactly(make, random):
    X = random.standard_normal((600, 4))
    assert rmse(make().fit(X, 5 + random.standard_normal(600)).predict(X), 5) < 0.2
    assert (make().fit(X[:150], np.full(150, 0.1)).predict(X) == 0.1).all()
    assert make().fit(np.ones((150, 4)), np.arange(150.0)).predict(X) == pytest.approx(74.5, abs=1)


@pytest.mark.parametrize("n", [1, 2, 3])
def test_the_fewest_rows(make, n):
    X, y, Xt, _ = problem(n)
    predicted = make().fit(X, y).predict(Xt)
    assert (np.abs(predicted - y.mean()) <= 2 * np.ptp(y)).all()


def test_one_step_and_sorted_rows(make):
    X, y, Xt, truth = problem(400)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert make(max_iter=1, lengthscale=2).fit(X, y).n_iter_ == 1
    order = np.argsort(y)
    assert rmse(make().fit(X[order], y[order]).predict(Xt), truth) < 0.2


def test_layouts_and_types_give_one_model_and_inputs_stay_apart(make, random):
    X, y = random.integers(0, 2, (150, 6)).astype(float), random.standard_normal(150)
    y += X[:, 0]
    expected = make(lengthscale=2.0).fit(X, y).predict(X)
    frozen = X.copy()
    frozen.flags.writeable = False
    for same in (
        np.asfortranarray(X),
        X.repeat(2, axis=1)[:, ::2],
        X[::-1].copy()[::-1],
        frozen,
        X.astype(int),
        X > 0,
        X.astype(">f4"),
        X.tolist(),
    ):
        np.testing.assert_allclose(make(lengthscale=2).fit(same, y).predict(same), expected, atol=1e-4)
    own_X, own_y = X.copy(), y[:, None].copy()
    model = make(lengthscale=2).fit(own_X, own_y)
    assert np.array_equal(own_X, X)
    assert np.array_equal(own_y[:, 0], y)
    own_X[:], own_y[:] = 0, 0
    np.testing.assert_allclose(model.predict(X), expected[:, None], atol=1e-4)


@pytest.mark.parametrize("d", [1, 63, 64, 65, 129, 1000])
def test_any_number_of_features(make, random, d):
    X, y = random.standard_normal((130, d)), random.standard_normal(130)
    model = make(lengthscale=d**0.5, stopping=2, standardize=False).fit(X, y)
    if model.solver_ == "local":  # with one cell, on all the rows
        mosaic = model.model_.function
        parts = [*filter(None, [mosaic.base]), *(cell.function for cell in mosaic.cells)]
        points = np.concatenate([part.points * d**0.5 + part.kernel.geometry.centre for part in parts])
    else:
        points = support(model, d**0.5)
    assert relative(model.predict(X), gram("matern32", X, points, d**0.5) @ model.dual_coef_) < 1e-4


def test_bad_data_is_refused_by_name():
    X, y, *_ = problem(20)
    model = KernelCGRegressor().fit(X, y)
    for call, message in [
        (lambda: model.fit(np.where(X[4, 2] == X, np.inf, X), y), "infinity at row 4, column 2"),
        (lambda: model.fit(X, np.where(y == y[9], np.inf, y)), "y contains infinity at row 9"),
        (lambda: model.fit(X, y[1:]), "X has 20 rows, but y has 19"),
        (lambda: model.fit(X, y, -np.ones(20)), "negative at row 0"),
        (lambda: model.fit(scipy.sparse.csr_array(np.where(X[4, 2] == X, np.nan, X)), y), "sparse.* row 4, column 2"),
        (lambda: model.fit(np.ma.masked_greater(X, 1), y), "masked"),
        (lambda: model.predict(X[:, :2]), "X has 2 features, but KernelCGRegressor is expecting 3"),
        (lambda: model.predict(X * np.inf), "infinity at row 0"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_memory_stays_small_for_many_test_rows_and_flat_over_many_fits(random):
    X, y, *_ = problem(800)
    model, many = KernelCGRegressor(lengthscale=2).fit(X, y), random.standard_normal((1_500_000, 3))
    model.predict(X)
    gc.collect()
    tracemalloc.start()
    assert model.predict(many)[-3:] == pytest.approx(model.predict(many[-3:]), abs=1e-3)
    assert tracemalloc.get_traced_memory()[1] < 200e6
    gc.disable()  # large arrays must not wait for the cycle collector
    try:
        sizes = [model.fit(X, y) and tracemalloc.get_traced_memory()[0] for _ in range(20)]
    finally:
        gc.enable()
        tracemalloc.stop()
    assert sizes[-1] < sizes[1] + 1e6


def test_fits_in_threads_agree_with_one_alone():
    X, y, *_ = problem(1200)
    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(lambda _: KernelCGRegressor(lengthscale=2).fit(X, y), range(3)))
    alone = KernelCGRegressor(lengthscale=2).fit(X, y)
    assert all(np.array_equal(model.dual_coef_, alone.dual_coef_) for model in models)
