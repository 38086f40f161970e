"""Noise-free simulators, beside scikit-learn's Gaussian process. Errors are in the target's standard deviations."""

import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy.stats import gmean
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bench.common import Row, Split, timed
from bench.runner import run_parts
from gpucg import KernelCGRegressor
from gpucg_kernels.arrays import Array

TEST_ROWS = 4000


def borehole(X: Array) -> Array:
    well, reach, upper, upper_head, lower, lower_head, length, conductivity = X.T
    log = np.log(reach / well)
    resistance = log * (1 + 2 * length * upper / (log * well**2 * conductivity) + upper / lower)
    return 2 * np.pi * upper * (upper_head - lower_head) / resistance


def otl_circuit(X: Array) -> Array:
    base1, base2, feedback, collector1, collector2, gain = X.T
    volts, load = 12 * base2 / (base1 + base2), gain * (collector2 + 9)
    return ((volts + 0.74) * load + 11.35 * feedback + 0.74 * feedback * load / collector1) / (load + feedback)


def wing_weight(X: Array) -> Array:
    area, fuel, aspect, sweep, pressure, taper, thickness, load, gross, paint = X.T
    cosine = np.cos(np.radians(sweep))
    shape = (aspect / cosine**2) ** 0.6 * taper**0.04 * (100 * thickness / cosine) ** -0.3
    return 0.036 * area**0.758 * fuel**0.0035 * pressure**0.006 * shape * (load * gross) ** 0.49 + area * paint


RANGES: dict[Callable[[Array], Array], tuple[list[float], list[float]]] = {
    borehole: ([0.05, 100, 63_070, 990, 63.1, 700, 1120, 9855], [0.15, 50_000, 115_600, 1110, 116, 820, 1680, 12_045]),
    otl_circuit: ([50, 25, 0.5, 1.2, 0.25, 50], [150, 70, 3, 2.5, 1.2, 300]),
    wing_weight: (
        [150, 220, 6, -10, 16, 0.5, 0.08, 2.5, 1700, 0.025],
        [200, 300, 10, 10, 45, 1, 0.18, 6, 2500, 0.08],
    ),
}


def design(simulator: Callable[[Array], Array], runs: int, seed: int) -> Split:
    """Uniformly random runs. A larger design with the same seed holds the smaller one."""
    low, high = RANGES[simulator]
    X = np.random.default_rng(seed).uniform(low, high, (TEST_ROWS + runs, len(low)))
    y = simulator(X) / simulator(X[:TEST_ROWS]).std()
    return Split(X[TEST_ROWS:], y[TEST_ROWS:], X[:TEST_ROWS], y[:TEST_ROWS])


def gaussian_process(features: int) -> Any:
    kernel = ConstantKernel() * RBF(np.ones(features)) + WhiteKernel(1e-5, (1e-12, 1))
    return make_pipeline(StandardScaler(), GaussianProcessRegressor(kernel, normalize_y=True))


def error_and_seconds(model: Any, split: Split) -> tuple[float, float]:
    seconds, _ = timed(partial(model.fit, split.X, split.y))
    return split.rmse(model.predict(split.X_test)), seconds


def small(options: Namespace) -> Iterator[Row]:
    """Error and fit time over those of a Gaussian process with learned scales and noise: means of three designs."""
    warnings.simplefilter("ignore", ConvergenceWarning)
    error_and_seconds(KernelCGRegressor(), design(borehole, 50, 0))  # imports and compiles
    for simulator, (low, _) in RANGES.items():
        for runs in (30,) if options.toy else (200, 500):
            splits = [design(simulator, runs, seed) for seed in range(1 if options.toy else 3)]
            ours = gmean([error_and_seconds(KernelCGRegressor(), split) for split in splits])
            peer = gmean([error_and_seconds(gaussian_process(len(low)), split) for split in splits])
            name = f"{simulator.__name__}, {runs} runs"
            yield Row(f"{name}: error", ours[0] / peer[0], "<= 1.2", f"{ours[0]:.2g} against {peer[0]:.2g}")
            yield Row(f"{name}: time", ours[1] / peer[1], "<= 0.2", f"{ours[1]:.2g} s against {peer[1]:.2g} s")


def growing(options: Namespace) -> Iterator[Row]:
    """The error as runs are added to one design."""
    for simulator in RANGES:
        for runs in (60,) if options.toy else (200, 500, 1000, 2000, 4000, 8000, 20_000):
            error, seconds = error_and_seconds(model := KernelCGRegressor(), design(simulator, runs, 0))
            yield Row(f"{simulator.__name__}, {runs:,} runs", error, detail=f"{seconds:.2g} s, {model.plan_.solver}")


PARTS = {small: 600, growing: 600}

if __name__ == "__main__":
    raise SystemExit(run_parts("surrogates", __doc__, PARTS))
