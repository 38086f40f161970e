"""Find the slowest corners: cross the settings and interfaces, and rank the cells by time beyond their products."""

import json
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.preprocessing import normalize

from bench.common import Row, best_time, timed
from bench.jobs import command, write_job
from bench.runner import run_parts
from gpucg import KernelCGClassifier, KernelCGRegressor, KernelOperator
from gpucg_kernels.arrays import Array
from gpucg_kernels.formulas import PROFILES

AXES: dict[str, list[Any]] = {
    "kernel": list(PROFILES),
    "dtype": ["float32", "float64"],
    "d": [1, 6, 40, 300],
    "targets": [1, 1, 12],
    "solver": ["plain", "preconditioned", "projected"],
}
SIZES = {100: 6, 3000: 12, 40_000: 12, 400_000: 3}
"""Rows, and how many cells to draw at that size."""


def data(n: int, d: int, targets: int) -> tuple[Array, Array]:
    random = np.random.default_rng((n, d))
    X = random.standard_t(6, (n, d))
    return X, np.tanh(X @ random.standard_normal((d, 4)) / d**0.5) @ random.standard_normal(
        (4, targets)
    ) + 0.2 * random.standard_normal((n, targets))


def cell(
    n: int, kernel: str, dtype: str, d: int, targets: int, solver: str, with_job: bool
) -> dict[str, tuple[float, float]]:
    """Per interface, its seconds and those of its kernel products."""
    X, y = data(n, d, targets)
    settings: dict[str, Any] = {"kernel": kernel, "dtype": dtype, "solver": solver, "max_iter": 20} | (
        {"n_centers": 1000} if solver == "projected" else {}
    )
    model = KernelCGRegressor(**settings)
    model.fit(X[:100], y[:100])
    fit, predict = timed(partial(model.fit, X, y))[0], best_time(partial(model.predict, X), 2)
    function: Any = model.model_.function
    x, z = function.kernel.points(X).astype(dtype), function.points.astype(dtype)
    build, K = timed(partial(KernelOperator, x, z, kernel=kernel))
    product = best_time(partial(K.dot, model.dual_coef_), 2)
    square = K if solver == "projected" else KernelOperator(x, kernel=kernel)
    runs = targets * (1 + min(10, -(-5000 // n)))
    passes = (
        model.n_passes_ * (1 + (solver == "projected")) * best_time(partial(square.dot, np.ones((len(z), runs))), 2)
    )
    times = {"operator": (build + product, product), "fit": (fit, passes), "predict": (predict, product)}
    if with_job:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            times["gpucg run"] = timed(partial(command, "run", write_job(folder, X, y, settings)))[0], passes
            times["gpucg predict"] = (
                timed(
                    partial(command, "predict", folder / "out/model.npz", folder / "train.csv", "-o", folder / "p.csv")
                )[0],
                product,
            )
    return times


def ranking(options: Namespace) -> Iterator[Row]:
    """Seconds beyond the products, worst first for each interface. Every fit learns its length scales."""
    random, found = np.random.default_rng(0), list[tuple[str, float, str]]()
    warnings.simplefilter("ignore")
    for n, count in ({100: 1} if options.toy else SIZES).items():
        columns = {axis: random.permutation(np.resize(np.arange(len(values)), count)) for axis, values in AXES.items()}
        for index in range(count):
            choice: dict[str, Any] = {axis: values[columns[axis][index]] for axis, values in AXES.items()} | (
                {"solver": "projected"} if n > 10**5 else {}
            )
            for interface, (seconds, products) in cell(n, **choice, with_job=index % 3 == 1).items():
                found.append(
                    (
                        interface,
                        seconds - products,
                        f"{seconds / products:.3g}x its products; n={n} {' '.join(map(str, choice.values()))}",
                    )
                )
    for interface in dict.fromkeys(name for name, *_ in found):
        for _, gap, detail in sorted((entry for entry in found if entry[0] == interface), reverse=True)[:4]:
            yield Row(interface, gap, detail=detail)


def small(options: Namespace) -> Iterator[Row]:
    """Small work, once warm."""
    for d in (3, 20):
        X, y = data(100 if options.toy else 1000, d, 1)
        model = KernelCGRegressor()
        yield Row(f"default fit, n = 1,000, d = {d}: seconds", best_time(partial(model.fit, X, y[:, 0])), "<= 1")
        yield Row("one prediction: ms", 1e3 * best_time(partial(model.predict, X[:1]), 100), "<= 1")
    X, y = data(100 if options.toy else 40_000, 8, 1)
    yield Row(
        "one prediction from 40,000 rows: ms",
        1e3 * best_time(partial(model.fit(X, y[:, 0]).predict, X[:1]), 100),
        "<= 1",
    )


def frame(n: int) -> tuple[Any, Array]:
    """Numbers with gaps, a few categories, very many, and dates. Its steps call for a sum of kernels."""
    (X, y), random = data(n, 6, 1), np.random.default_rng(n)
    shop, kind, day = (random.integers(count, size=n) for count in (n // 20, 5, 1000))
    table = pd.DataFrame(np.where(random.random(X.shape) < 0.02, np.nan, X)).add_prefix("x")
    table = table.assign(shop=np.char.add("s", shop.astype(str)), kind=np.array(list("abcde"))[kind])
    table["day"] = np.datetime64("2020-01-01") + day
    return table, y[:, 0] + (X[:, 0] > 1) + 0.3 * random.standard_normal(n // 20)[shop] + 0.2 * kind


def words(n: int) -> tuple[Any, Array]:
    """About 30 of 100,000 columns in a row, as unevenly used as words are."""
    random = np.random.default_rng(n)
    rows, columns = np.arange(n, dtype=np.int32).repeat(40), (10 ** random.uniform(0, 5, 40 * n)).astype(np.int32)
    X = normalize(scipy.sparse.csr_array((np.ones(40 * n), (rows, columns)), (n, 100_000)))
    return X, np.tanh(X @ random.standard_normal(100_000)) + 0.1 * random.standard_normal(n)


def ripples(n: int) -> tuple[Any, Array]:
    """Detail that no few centres hold, so that many rows go to the local solver."""
    random = np.random.default_rng(n)
    X = random.uniform(size=(n, 3))
    return X, np.sin(X @ random.normal(0, 25, (3, 12))).sum(axis=1) + 0.1 * random.standard_normal(n)


def answers(X: Any, y: Array) -> Iterator[tuple[str, float]]:
    """Seconds for a default fit, and for the first call of each answer on up to 10,000 rows."""
    regressor, classifier, queries = KernelCGRegressor(), KernelCGClassifier(), X[:10_000]
    calls: dict[str, Callable[[], Any]] = {
        "fit": partial(regressor.fit, X, y),
        "predict": partial(regressor.predict, queries),
        "std": partial(regressor.predict, queries, return_std=True),
        "interval": partial(regressor.predict_interval, queries),
        "gradient": partial(regressor.predict_gradient, queries),
        "fit classes": partial(classifier.fit, X, np.digitize(y, np.quantile(y, [0.3, 0.7]))),
        "proba": partial(classifier.predict_proba, queries),
    }
    for name, call in calls.items():
        if not (name == "gradient" and scipy.sparse.issparse(X)):
            yield name, timed(call)[0]


def commands(X: Any, y: Array) -> Iterator[tuple[str, float]]:
    """The same through a job, and `gpucg predict --std` on up to 10,000 rows."""
    with tempfile.TemporaryDirectory() as name:
        folder, sparse = Path(name), scipy.sparse.issparse(X)
        train, queries = (folder / f"{stem}.{'svm' if sparse else 'csv'}" for stem in ("train", "queries"))
        for path, rows in ((train, len(y)), (queries, 10_000)):
            if sparse:
                dump_svmlight_file(X[:rows], y[:rows], str(path))
            else:
                pd.DataFrame(X).rename(columns=str).assign(y=y)[:rows].to_csv(path, index=False)
        job = {"data": {"train": train.name, "target": "y"}, "output": "out"}
        (folder / "job.yaml").write_text(json.dumps(job))
        yield "run", timed(partial(command, "run", folder / "job.yaml"))[0]
        arguments = folder / "out/model.npz", queries, "--std", "-o", folder / "predictions.csv"
        yield "predict --std", timed(partial(command, "predict", *arguments))[0]


def features(options: Namespace) -> Iterator[Row]:
    """Default fits of frames, sparse rows and rough fields, and all that they answer, in Python and as commands."""
    warnings.simplefilter("ignore")
    for make, usual in ((frame, 20_000), (words, 5000), (ripples, 100_000)):
        for n in (100,) if options.toy else (100, usual, 10 * usual):
            X, y = make(n)
            times = dict(answers(X, y)) | ({} if options.toy else dict(commands(X, y)))
            detail = ", ".join(f"{name} {seconds:.2g}" for name, seconds in times.items() if name != "fit")
            yield Row(f"{make.__name__}, n = {n:,}: seconds to fit", times["fit"], detail=detail)


PARTS = {small: 120, features: 3600, ranking: 3600}

if __name__ == "__main__":
    raise SystemExit(run_parts("corners", __doc__, PARTS))
