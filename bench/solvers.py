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


def compare(split: Split, settings: dict[str, Any]) -> tuple[float, ...]:
    fit = partial(KernelCGRegressor, **settings)
    plain_seconds, plain = timed(partial(fit(solver="plain").fit, split.X, split.y))
    seconds, quick = timed(partial(fit(solver="preconditioned").fit, split.X, split.y))
    steps = len(plain.history_["residual"]) - 1
    errors = curve(fit(solver=plain.plan_, stopping=steps * 3 // 2, cv="auto").fit(split.X, split.y), split)
    best, close = errors.min(), curve(quick, split) <= 1.01 * errors.min()
    ends = [split.rmse(model.predict(split.X_test)) / best for model in (plain, quick)]
    passes = np.argmax(errors <= 1.01 * best) + 2, np.argmax(close) + 1 if close.any() else np.inf
    return *ends, steps / (1.5 * (errors.argmin() + 1) + 10), *map(float, passes), plain_seconds, seconds


def stopping(options: Namespace) -> Iterator[Row]:
    """Against the plain solver's best iterate, on the 80% split: 3 shuffles of the small sets, 1 of the large."""
    savings = []
    for name, settings in CASES.items():
        seeds = range(1 if name.startswith(("kin40k", "protein")) else 3)
        results = [compare(load(options.data, name.split(",")[0], seed=seed), settings) for seed in seeds]
        (plain, quick, steps, *costs), worst = np.mean(results, axis=0), np.max(results, axis=0)
        yield Row(f"{name}: plain RMSE / best", plain, "<= 1.01", f"worst {worst[0]:.3f}")
        yield Row(f"{name}: plain steps / (1.5 best + 10)", steps, "<= 1", f"worst {worst[2]:.2f}")
        detail = "passes to 1%: {:.0f} and {:.0f}; whole fits: {:.1f} and {:.1f} s".format(*costs)
        yield Row(f"{name}: preconditioned RMSE / best", quick, "<= 1.01", f"worst {worst[1]:.3f}; {detail}")
        savings += [] if settings else [costs[0] / costs[1]]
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
    """A default fit of protein's 80% split, length scales included."""
    split = load(options.data, "protein")
    seconds, model = timed(partial(KernelCGRegressor().fit, split.X, split.y))
    yield Row("seconds", seconds, "<= 12", f"test RMSE {split.rmse(model.predict(split.X_test)):.3f}")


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
