"""The stopping rule and the preconditioner on real data, and the solvers at scale."""

import tempfile
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
from sklearn.kernel_ridge import KernelRidge

from bench.common import Row, Split, friedman, load, peak_memory, timed
from bench.runner import run_parts
from gpucg import KernelCGRegressor
from gpucg_kernels.arrays import Array

CASES: dict[str, dict[str, Any]] = {name: {} for name in ("pol", "elevators", "kin40k", "protein", "california")}
CASES["kin40k, Gaussian"] = {"kernel": "gaussian", "lengthscale": 1.6}


def curve(model: KernelCGRegressor, split: Split) -> Array:
    return np.array([split.rmse(stage) for stage in model.staged_predict(split.X_test)])


def stopping(options: Namespace) -> Iterator[Row]:
    """The default rule and the preconditioner, against the plain solver's best iterate, on the 80% splits."""
    savings = []
    for name, settings in CASES.items():
        split = load(options.data, name.split(",")[0])
        fit = partial(KernelCGRegressor, **settings)
        plain_seconds, plain = timed(partial(fit(solver="plain").fit, split.X, split.y))
        seconds, quick = timed(partial(fit(solver="preconditioned").fit, split.X, split.y))
        steps = len(plain.history_["residual"]) - 1
        errors = curve(
            fit(solver="plain", stopping=2 * steps, cv="auto", dtype=plain.dtype_).fit(split.X, split.y), split
        )
        best, needed = errors.min(), errors.argmin() + 1
        yield Row(
            f"{name}: plain RMSE / best iterate's",
            split.rmse(plain.predict(split.X_test)) / best,
            "<= 1.01",
            f"best {best:.4f}",
        )
        yield Row(
            f"{name}: plain steps / (1.5 best + 10)", steps / (1.5 * needed + 10), "<= 1", f"{steps} run, best {needed}"
        )
        close = curve(quick, split) <= 1.01 * best
        passes = np.argmax(errors <= 1.01 * best) + 2, np.argmax(close) + 1 if close.any() else np.inf
        savings += [] if settings else [passes[0] / passes[1]]
        detail = f"passes to 1%: {passes[1]} against {passes[0]}; fit: {seconds:.1f} against {plain_seconds:.1f} s"
        yield Row(
            f"{name}: preconditioned RMSE / best", split.rmse(quick.predict(split.X_test)) / best, "<= 1.01", detail
        )
    yield Row("fewer passes to within 1%, geometric mean", geometric_mean(savings) if all(savings) else 0, ">= 5")


def dense(options: Namespace) -> Iterator[Row]:
    """n = 20,000 with the same Gaussian kernel, against one float64 fit of KernelRidge at a good alpha."""
    for name, lengthscale, alpha in (("protein", 0.7, 0.3), ("kin40k", 1.6, 0.003)):
        split = load(options.data, name)
        X, y, costs = split.X[:20_000], split.y[:20_000], list[float]()
        KernelCGRegressor("gaussian", lengthscale).fit(X[:6000], y[:6000])
        for model in (
            KernelCGRegressor("gaussian", lengthscale, standardize=False),
            KernelRidge(alpha=alpha, kernel="rbf", gamma=0.5 / lengthscale**2),
        ):
            seconds, memory = timed(partial(peak_memory, partial(model.fit, X, y)))
            costs += [seconds, memory, split.rmse(model.predict(split.X_test))]
        yield Row(f"{name}: RMSE / KernelRidge's", costs[2] / costs[5], "<= 1.01", f"{costs[2]:.4f}")
        yield Row(f"{name}: times faster", costs[3] / costs[0], ">= 10", f"{costs[0]:.2g} s")
        yield Row(f"{name}: times less memory", costs[4] / costs[1], ">= 10", f"{costs[1]:.0f} MB")


def defaults(options: Namespace) -> Iterator[Row]:
    """Default fits on the 80% splits, length scales included."""
    for name, limit in (("protein", 12), ("flights", 60)):
        split = load(options.data, name)
        seconds, model = timed(partial(KernelCGRegressor().fit, split.X, split.y))
        yield Row(f"{name}: seconds", seconds, f"<= {limit}", f"{model.solver_}, {len(model.dual_coef_):,} points")
        yield Row(
            f"{name}: test RMSE", split.rmse(model.predict(split.X_test)), "<= 0.325" if name == "flights" else ""
        )


def streaming(options: Namespace) -> Iterator[Row]:
    """make_friedman1 with 8 features and 1,000 centres, from a mapped file."""
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for rows in (300, 3000) if options.toy else (10**6, 10**7):
            split, model = friedman(rows), KernelCGRegressor(n_centers=100 if options.toy else 1000)
            np.save(path := Path(folder) / f"{rows}.npy", split.X)
            took, memory = timed(partial(peak_memory, partial(model.fit, np.load(path, mmap_mode="r"), split.y)))
            seconds.append(took)
            yield Row(
                f"n = {rows:,}: MB beside the mapping",
                memory,
                "<= 2000",
                f"{took:.1f} s, {model.n_passes_} passes, RMSE {split.rmse(model.predict(split.X_test)):.4f}",
            )
    yield Row("time for ten times the rows", seconds[1] / seconds[0], "<= 12")


PARTS = {stopping: 3600, dense: 1200, defaults: 600, streaming: 1200}

if __name__ == "__main__":
    raise SystemExit(run_parts("solvers", __doc__, PARTS))
