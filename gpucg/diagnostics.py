"""What `gpucg info` shows, and what its `--check` runs."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

import gpucg
from gpucg.backends.devices import BACKENDS, CUDA_BACKENDS, BackendWarning, array_module, describe, obstacle
from gpucg_kernels.arrays import Array
from gpucg_kernels.formulas import matern32

FEATURES, LENGTHSCALE = 8, 3.0
"""Every check uses these and the default kernel, so that they share what is compiled."""
CPU_ROWS, GPU_ROWS, FITTED_ROWS, CHECKED_ROWS = 4001, 50_001, 2001, 100
PRODUCT_LIMITS = {"float32": 1e-5, "float64": 1e-12}
FIT_LIMIT = 0.05
"""On a target with no noise, relative to its size."""
SOLVERS = ("plain", "preconditioned", "projected", "local", "direct", "factorised")


class Measurement(NamedTuple):
    error: float
    limit: float
    entries_a_second: float
    engine: str


def show_info(check: bool) -> None:
    xp = array_module("auto")
    print(f"gpucg {gpucg.__version__} on {describe(xp)}")
    for backend in BACKENDS:
        print(f"  {backend:7}{f'unavailable: {reason}' if (reason := obstacle(backend)) else 'available'}")
    operator = gpucg.KernelOperator(_points(512, "float32"), kernel="matern32", lengthscale=LENGTHSCALE)
    device = "there is no usable CUDA device" if xp is np else "there is a CUDA device"
    print(f"auto will use {operator.backend}: {device}, and on trial data {operator.reason}.")
    if check:
        print(f"\n  {'':22}{'error':>9}{'limit':>9}{'entries/s':>11}  on")
        if failed := [name for name, measure in checks().items() if not _passes(name, measure)]:
            raise RuntimeError(f"These checks failed: {'; '.join(failed)}.")
        print("All checks passed.")


def checks() -> dict[str, Callable[[], Measurement]]:
    """Each available engine in each precision that it has, and then each solver."""
    found: dict[str, Callable[[], Measurement]] = {}
    for backend in BACKENDS:
        dtypes = ["float32"] if backend == "triton" else PRODUCT_LIMITS
        if not obstacle(backend):
            found |= {f"{backend}, {dtype}": partial(_multiply, backend, dtype) for dtype in dtypes}
    return found | {f"{solver} solver": partial(_fit, solver) for solver in SOLVERS}


def _passes(name: str, measure: Callable[[], Measurement]) -> bool:
    print(f"  {name:22}", end="", flush=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".* failed", BackendWarning)  # a fit would hide it behind a slower engine
            error, limit, speed, engine = measure()
    except Exception as failure:  # a broken installation can raise anything, and the other checks should still run
        print(f"FAILED: {type(failure).__name__}: {failure}")
        return False
    passed = error <= limit
    print(f"{error:9.1e}{limit:9.0e}{speed:11.1e}  {engine}{'' if passed else '  FAILED'}")
    return passed


def _multiply(backend: Any, dtype: str) -> Measurement:
    rows = GPU_ROWS if backend in CUDA_BACKENDS else CPU_ROWS
    X, v = _points(rows, dtype), np.random.default_rng(1).standard_normal(rows)
    K = gpucg.KernelOperator(X, kernel="matern32", lengthscale=LENGTHSCALE, backend=backend)
    result, seconds = _second_run(lambda: K @ v)
    checked = np.linspace(0, rows - 1, CHECKED_ROWS).astype(int)
    expected = matern32(cdist(X[checked], X, "sqeuclidean") / LENGTHSCALE**2, np) @ v
    # Another engine takes over from one that rounds badly, which on these points is a fault.
    error = _relative(result[checked], expected) if K.backend == backend else np.inf
    return Measurement(error, PRODUCT_LIMITS[dtype], rows**2 / seconds, K.backend)


def _fit(solver: Any) -> Measurement:
    X = _points(FITTED_ROWS + CHECKED_ROWS, "float32")
    y = np.sin(X[:, 0] + X[:, 1]) + X[:, 2]
    train, test = slice(FITTED_ROWS), slice(FITTED_ROWS, None)
    model = gpucg.KernelCGRegressor(solver=solver, kernel="matern32", lengthscale=3 * LENGTHSCALE, dtype="float32")
    _, seconds = _second_run(lambda: model.fit(X[train], y[train]))
    entries = model.n_passes_ * FITTED_ROWS * len(model.dual_coef_)
    return Measurement(_relative(model.predict(X[test]), y[test]), FIT_LIMIT, entries / seconds, model.backend_)


def _points(rows: int, dtype: str) -> Array:
    return np.random.default_rng(0).uniform(-1, 1, (rows, FEATURES)).astype(dtype)


def _second_run(work: Callable[[], Any]) -> tuple[Any, float]:
    """The result and the seconds, once a first run has compiled."""
    work()
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def _relative(result: Array, expected: Array) -> float:
    return float(np.linalg.norm(result - expected) / np.linalg.norm(expected))
