"""Default fits that are too large for the full kernel: many rows, and many classes."""

import tempfile
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.neighbors import NearestCentroid

from bench.common import Row, best_time, friedman, load, peak_memory, terrain, timed
from bench.runner import run_parts
from bench.tables import catboost
from gpucg import KernelCGClassifier, KernelCGRegressor


def flights(options: Namespace) -> Iterator[Row]:
    """Beside default CatBoost, and then a million predictions."""
    split = load(options.data, "flights")
    seconds, model = timed(partial(KernelCGRegressor().fit, split.X, split.y))
    theirs, peer = timed(partial(catboost(False, pd.DataFrame()).fit, split.X, split.y))
    detail = f"CatBoost {split.rmse(peer.predict(split.X_test)):.4f}; {model.plan_.solver}"
    yield Row("test RMSE", split.rmse(model.predict(split.X_test)), "<= 0.276", detail)
    yield Row("time over CatBoost's", seconds / theirs, "<= 2", f"{seconds:.1f} s against {theirs:.1f} s")
    many = np.resize(split.X, (10**6, split.X.shape[1]))
    yield Row("predicting a million rows: seconds", best_time(partial(model.predict, many), 2))
    single = [best_time(partial(model.predict, row[None]), 3) for row in split.X_test[:200]]
    yield Row("predicting one row: median ms", 1e3 * float(np.median(single)), "<= 1")


def smooth(options: Namespace) -> Iterator[Row]:
    """Friedman 1 at 500,000 rows, where cells gain nothing."""
    split = friedman(300, 100) if options.toy else friedman(500_000)
    seconds, model = timed(partial(KernelCGRegressor().fit, split.X, split.y))
    yield Row("seconds", seconds, "<= 4.5", str(model.plan_.solver))
    yield Row("test RMSE, where the noise is 1", split.rmse(model.predict(split.X_test)), "<= 1.005")


def rough(options: Namespace) -> Iterator[Row]:
    """A rough field of 1,000,000 rows."""
    split = terrain(300, 100, 32) if options.toy else terrain(10**6)
    seconds, model = timed(partial(KernelCGRegressor().fit, split.X, split.y))
    yield Row("test RMSE", split.rmse(model.predict(split.X_test)), "<= 0.0067", str(model.plan_.solver))
    yield Row("seconds", seconds, "<= 60")


def mapped(options: Namespace) -> Iterator[Row]:
    """A like field on a finer grid, at 1,000,000 and 10,000,000 rows, from a mapped file."""
    whole, seconds = terrain(10**7, side=4096), []
    with tempfile.TemporaryDirectory() as folder:
        for rows in (10**6, 10**7):
            np.save(path := Path(folder) / f"{rows}.npy", whole.X[:rows])
            model = KernelCGRegressor()
            took, memory = timed(partial(peak_memory, partial(model.fit, np.load(path, mmap_mode="r"), whole.y[:rows])))
            seconds.append(took)
            detail = f"{took:.0f} s, test RMSE {whole.rmse(model.predict(whole.X_test)):.5f}"
            yield Row(f"n = {rows:,}: MB beside the mapping", memory, "<= 3000", detail)
    yield Row("time for ten times the rows", seconds[1] / seconds[0], "<= 12")


def classes(options: Namespace) -> Iterator[Row]:
    """1,000 Gaussian classes in 20 features, from 20,000 rows."""
    random = np.random.default_rng(0)
    centres, y = random.standard_normal((1000, 20)), random.integers(0, 1000, 25_000)
    X, model = centres[y] + 0.8 * random.standard_normal((len(y), 20)), KernelCGClassifier()
    seconds, memory = timed(partial(peak_memory, partial(model.fit, X[:20_000], y[:20_000])))
    own, theirs = (
        each.score(X[20_000:], y[20_000:]) for each in (model, NearestCentroid().fit(X[:20_000], y[:20_000]))
    )
    yield Row(
        "points below the nearest centroid's accuracy", 100 * (theirs - own), "<= 2", f"{own:.1%} and {theirs:.1%}"
    )
    yield Row("seconds", seconds, "<= 60", str(model.plan_.solver))
    yield Row("MB", memory, "<= 2000")


PARTS = {flights: 600, smooth: 120, rough: 300, mapped: 1800, classes: 300}

if __name__ == "__main__":
    raise SystemExit(run_parts("local", __doc__, PARTS))
