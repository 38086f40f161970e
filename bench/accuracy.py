"""Test RMSE and time with nothing tuned, beside tuned kernel ridge and gradient boosting."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.datasets import make_friedman2, make_friedman3
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV

from bench.common import Row, Split, load, timed
from bench.runner import run_parts
from gpucg import KernelCGClassifier, KernelCGRegressor

TARGETS = {"pol": 0.080, "elevators": 0.370, "kin40k": 0.083, "protein": 0.525, "california": 0.390}
PUBLISHED = {"pol": 0.151, "elevators": 0.394, "kin40k": 0.099, "protein": 0.536}
"""Exact GPs in G. Pleiss's thesis, with one shared length scale and other splits."""


def score(fit: Callable[[Any, Any], Any], split: Split) -> tuple[float, float]:
    seconds, model = timed(partial(fit, split.X, split.y))
    return split.rmse(model.predict(split.X_test)), seconds


def tuned_ridge(X: Any, y: Any) -> Any:
    """Searched on 4,000 rows and refitted on at most 20,000, since one such dense fit takes most of a minute."""
    grid = {"alpha": np.logspace(-4, 0, 5), "gamma": np.geomspace(1 / 16, 16, 9) / X.shape[1]}
    search = GridSearchCV(KernelRidge(kernel="rbf"), grid, cv=3, refit=False).fit(X[:4000], y[:4000])
    return KernelRidge(kernel="rbf", **search.best_params_).fit(X[:20_000], y[:20_000])


def defaults(options: Namespace) -> Iterator[Row]:
    """Means over 3 shuffles of the 64% split."""
    for name, target in TARGETS.items():
        splits, results = [load(options.data, name, 0.64, seed) for seed in range(3)], []
        for seed, split in enumerate(splits):
            model = KernelCGRegressor(random_state=seed)
            error, seconds = score(model.fit, split)
            lower, upper = model.predict_interval(split.X_test)
            results.append((error, seconds, np.mean((lower <= split.y_test) & (split.y_test <= upper))))
        error, seconds, coverage = np.mean(results, axis=0)
        yield Row(
            f"{name}: RMSE", error, f"<= {target}", f"{seconds:.1f} s; published exact GP {PUBLISHED.get(name, 'none')}"
        )
        yield Row(f"{name}: points off 90% coverage", abs(100 * coverage - 90), "<= 2")
        error, seconds = np.mean(
            [score(HistGradientBoostingRegressor(max_iter=1000, random_state=0).fit, split) for split in splits], axis=0
        )
        yield Row(f"{name}: HistGradientBoostingRegressor", error, detail=f"{seconds:.1f} s")


def ridge(options: Namespace) -> Iterator[Row]:
    """Grid-searched Gaussian KernelRidge, on the first of those shuffles."""
    for name in TARGETS:
        error, seconds = score(tuned_ridge, load(options.data, name, 0.64))
        yield Row(name, error, detail=f"{seconds:.0f} s")


def geometry(options: Namespace) -> Iterator[Row]:
    """RMSE with the learned metric and warp, over that with per-feature scales alone, on other data."""
    splits = {}
    for make, noise in ((make_friedman2, 20.0), (make_friedman3, 0.05)):
        X, y = make(300 if options.toy else 15_000, noise=noise, random_state=0)
        splits[make.__name__] = Split(X[::2], y[::2] / y.std(), X[1::2], y[1::2] / y.std())
    splits |= {
        name: load(options.data, name, 0.64) for name in ("keggdirected", "sarcos_test4k", "flights") if not options.toy
    }
    for name, split in splits.items():
        split = split._replace(X=split.X[:50_000], y=split.y[:50_000])
        full, scales = (score(KernelCGRegressor(lengthscale=kind).fit, split)[0] for kind in ("auto", "per_feature"))
        yield Row(name, full / scales, detail=f"{full:.4f} against {scales:.4f}")


def mnist(options: Namespace) -> Iterator[Row]:
    """The classifier on mnist10k's 80% split."""
    split = load(options.data, "mnist10k", scale_x=False)
    seconds, model = timed(partial(KernelCGClassifier().fit, split.X, split.y.argmax(axis=1)))
    yield Row(
        "accuracy, %", 100 * model.score(split.X_test, split.y_test.argmax(axis=1)), ">= 97.5", f"{seconds:.1f} s"
    )


PARTS = {defaults: 1200, geometry: 600, mnist: 300, ridge: 3600}

if __name__ == "__main__":
    raise SystemExit(run_parts("accuracy", __doc__, PARTS))
