"""Whole fits on device arrays."""

import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import gpucg
from gpucg import Discrepancy, KernelCGClassifier, KernelCGRegressor
from gpucg.cli import main
from gpucg.fitting import measuring, policy
from gpucg.fitting.plan import Plan
from gpucg.solvers.preconditioned import Preconditioned
from tests.conftest import HAS_GPU
from tests.jobs import ROOT, metrics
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
    backend = "auto" if HAS_GPU else "cupy"  # the interpreter is too slow for hundreds of passes
    model = KernelCGRegressor(backend=backend, **options).fit(
        cupy.asarray(X), cupy.asarray(y), cupy.asarray(1 + X[:, 0] ** 2 / 9)
    )
    lower, upper = model.predict_interval(cupy.asarray(Xt))
    assert isinstance(lower, cupy.ndarray)
    assert rmse((lower + upper).get() / 2, truth) < 0.2
    assert isinstance(model.predict(Xt), np.ndarray)
    assert model.score(cupy.asarray(Xt), cupy.asarray(truth)) > 0.9


@pytest.mark.filterwarnings("error::gpucg.BackendWarning")
def test_a_default_fit_runs_on_triton(cupy, monkeypatch):
    monkeypatch.setattr(measuring, "FLOAT64_ROWS", 0)  # the interpreter is too slow for a thousand rows
    X, y, Xt, truth = problem(200)
    model = KernelCGRegressor().fit(X, y)
    assert model.backend_ == "triton"
    assert rmse(model.predict(Xt), truth) < 0.25


@pytest.mark.filterwarnings("error::gpucg.BackendWarning")
def test_the_demo_job_runs_on_triton(cupy, tmp_path, monkeypatch):
    monkeypatch.setattr(measuring, "FLOAT64_ROWS", 0)
    monkeypatch.setattr(policy, "PLAIN_ROWS", 0)  # so that a few rows get the solver that all of them would
    shutil.copy(ROOT / "configs/diamonds.yaml", tmp_path)
    pd.read_csv(ROOT / "configs/diamonds.csv.gz")[::180].to_csv(tmp_path / "diamonds.csv.gz", index=False)
    assert main(["run", str(tmp_path / "diamonds.yaml"), "--output", str(tmp_path / "out")]) == 0
    assert metrics(tmp_path)["backend"] == "triton"
    assert metrics(tmp_path)["test_r2"] > 0.85


@pytest.mark.parametrize("solver", ["plain", "preconditioned", "projected"])
def test_a_fit_is_done_on_the_device_that_holds_the_data(stand_in, solver):
    X, y, Xt, truth = problem(120)
    with stand_in.cuda.Device(1):
        X, y, points = map(stand_in.asarray, (X, y, Xt))
    model = KernelCGRegressor(backend="cupy", solver=solver).fit(X, y)
    results = [model.predict(points), *model.staged_predict(points), *model.predict_interval(points, coverage=0.5)]
    results += [*model.predict(points, return_std=True), model.predict_gradient(points)]
    assert {result.device.id for result in results} == {1}
    assert rmse(results[0].get(), truth) < 0.35
    assert np.array_equal(model.predict(Xt), results[0].get())
    assert stand_in.cuda.Device().id == 0


def test_a_classifier_answers_on_the_device_that_holds_the_data(stand_in):
    X, y, Xt, truth = problem(120)
    with stand_in.cuda.Device(1):
        X, labels, points = map(stand_in.asarray, (X, y > 0, Xt))
    model = KernelCGClassifier(backend="cupy", lengthscale=2).fit(X, labels)
    results = [method(points) for method in (model.predict, model.predict_proba, model.decision_function)]
    assert {result.device.id for result in results} == {1}
    assert np.mean(results[0].get() == (truth > 0)) > 0.85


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
    if not HAS_GPU:
        pytest.skip("needs a CUDA device")
    X, y, Xt, truth = (torch.asarray(array, device="cuda") for array in problem(60_000, 4))
    options = {"n_centers": 1000} if solver == "projected" else {}
    first, second = (KernelCGRegressor(solver=solver, **options).fit(X, y).predict(Xt) for _ in range(2))
    assert first.is_cuda
    assert torch.equal(first, second)
    assert rmse(first.cpu().numpy(), truth.cpu().numpy()) < 0.05
