"""Whole fits on device arrays."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import gpucg
from gpucg import Discrepancy, KernelCGClassifier, KernelCGRegressor
from gpucg.fitting.plan import Plan
from gpucg.solvers.preconditioned import Preconditioned
from tests.reference import problem, relative, rmse
from tests.standins import arrays


@pytest.mark.parametrize("backend", ["triton", "keops"])
def test_fixed_steps_agree_with_the_cpu(cupy, backend):
    X, y, Xt, _ = problem(200)
    options = {"stopping": 4, "lengthscale": 2.0}
    model = KernelCGRegressor(backend=backend, **options).fit(cupy.asarray(X), cupy.asarray(y))
    expected = KernelCGRegressor(backend="numpy", dtype="float64", **options).fit(X, y).predict(Xt[:50])
    assert model.backend_ == backend
    assert relative(model.predict(cupy.asarray(Xt[:50])).get(), expected) < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": "auto"},
        {"solver": "preconditioned", "cv": 2},
        {"solver": "projected"},
        {"solver": Plan(Preconditioned(rank=32, leaf=100), "float64", ridge=0.01, rows=450)},
        {"method": "ridge", "lengthscale": 2},
        {"method": "pls", "lengthscale": 2},
    ],
    ids=str,
)
def test_every_solver_runs_on_device_arrays(cupy, options):
    X, y, Xt, truth = problem(500)
    backend = "auto" if hasattr(cupy, "__version__") else "cupy"  # the interpreter is too slow for hundreds of passes
    model = KernelCGRegressor(backend=backend, **options).fit(
        cupy.asarray(X), cupy.asarray(y), cupy.asarray(1 + X[:, 0] ** 2 / 9)
    )
    lower, upper = model.predict_interval(cupy.asarray(Xt))
    assert isinstance(lower, cupy.ndarray)
    assert rmse((lower + upper).get() / 2, truth) < 0.2
    assert isinstance(model.predict(Xt), np.ndarray)
    assert model.score(cupy.asarray(Xt), cupy.asarray(truth)) > 0.9


def test_the_theorems_and_the_classifier_run_on_device_arrays(cupy):
    X, y, Xt, truth = (cupy.asarray(array) for array in problem(600))
    rule = Discrepancy(M=1e-3, gamma=0.9)
    model = KernelCGRegressor(backend="cupy", lengthscale=2, stopping=rule).fit(X, y, X_unlabeled=Xt[:50])
    assert model.stop_reason_ == "discrepancy"
    assert gpucg.effective_dimension(X, backend="cupy").s > 0
    assert KernelCGClassifier(backend="cupy", lengthscale=2).fit(X, y > 0).score(Xt, truth > 0) > 0.9


@pytest.mark.parametrize("solver", ["plain", "preconditioned", "projected"])
def test_a_step_makes_one_small_transfer(stand_in, solver):
    X, y, *_ = problem(300)
    logs = []
    for steps in (1, 3, 9):  # the first fit also probes the device
        arrays.transfers.clear()
        KernelCGRegressor(backend="cupy", solver=solver, stopping=steps, lengthscale=1, dtype="float32", cv="auto").fit(
            stand_in.asarray(X), stand_in.asarray(y)
        )
        logs.append(list(arrays.transfers))
    assert len(logs[2]) - len(logs[1]) == 6
    assert logs[2].count(3 * 11) == 10  # three numbers for each of the real run and its ten folds


def test_a_model_fitted_on_a_device_predicts_without_one(cupy, tmp_path):
    X, y, Xt, _ = problem(150)
    model = KernelCGRegressor(backend="keops", stopping=3, lengthscale=2).fit(cupy.asarray(X), cupy.asarray(y))
    (tmp_path / "state").write_bytes(pickle.dumps((model, Xt[:20], model.predict(Xt[:20]))))
    script = (
        "import pickle, sys; m, X, p = pickle.load(open(sys.argv[1], 'rb')); assert abs(m.predict(X) - p).max() < 1e-4"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "state"], check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )


@pytest.mark.gpu
@pytest.mark.parametrize("solver", ["preconditioned", "projected"])
def test_large_fits_repeat_exactly_and_take_torch_tensors(cupy, solver):
    torch = pytest.importorskip("torch")
    if not hasattr(cupy, "__version__"):
        pytest.skip("needs a CUDA device")
    X, y, Xt, truth = (torch.asarray(array, device="cuda") for array in problem(60_000, 4))
    options = {"n_centers": 1000} if solver == "projected" else {}
    first, second = (KernelCGRegressor(solver=solver, **options).fit(X, y).predict(Xt) for _ in range(2))
    assert first.is_cuda
    assert torch.equal(first, second)
    assert rmse(first.cpu().numpy(), truth.cpu().numpy()) < 0.05
