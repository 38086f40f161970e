"""Default fits on wide and sparse data, beside scikit-learn's."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LassoCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

from bench.common import Row, Split, peak_memory, timed
from bench.runner import run_parts
from gpucg import KernelCGClassifier, KernelCGRegressor
from gpucg_kernels.arrays import Array


def first(rows: int, X: Array, y: Array) -> Split:
    return Split(X[:rows], y[:rows], X[rows:], y[rows:])


def real(options: Namespace, name: str) -> Split:
    """The 80% split, unscaled."""
    with np.load(options.data / f"{name}.npz") as data:
        y = data["y"]
        if "X" in data:
            X = data["X"]
        else:
            X = scipy.sparse.csr_matrix((data["data"], data["indices"], data["indptr"]), tuple(data["shape"]))
    test, train = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) // 5])
    return Split(X[train], y[train], X[test], y[test])


def fitted(model: Any, split: Split) -> tuple[float, Any]:
    """The seconds leave out compiling, which a fit to a few rows does first."""
    if isinstance(model, (KernelCGRegressor, KernelCGClassifier)):
        type(model)(solver="plain").fit(split.X[:100], split.y[:100])
    return timed(partial(model.fit, split.X, split.y))


def error_and_seconds(model: Any, split: Split) -> tuple[float, float]:
    seconds, model = fitted(model, split)
    return split.rmse(model.predict(split.X_test)), seconds


def beside(name: str, split: Split, target: str, peer: Any) -> Row:
    error, seconds = error_and_seconds(KernelCGRegressor(), split)
    theirs, their_seconds = error_and_seconds(peer, split)
    return Row(name, error, target, f"{seconds:.1f} s; {type(peer).__name__} {theirs:.3f} in {their_seconds:.1f} s")


def few_features(options: Namespace) -> Iterator[Row]:
    """RMSE where five features matter and the noise is 1."""
    for rows, features in [(100, 40)] if options.toy else [(2000, 20), (2000, 199), (2000, 200), (4000, 2000)]:
        split = first(rows, *make_friedman1(rows + 2000, features, noise=1, random_state=1))
        yield beside(f"Friedman 1, {rows} x {features}", split, "<= 1.08", HistGradientBoostingRegressor())
    random, features = np.random.default_rng(0), 50 if options.toy else 5000
    X = random.standard_normal((2200, features))
    y = X[:, :5] @ [3, 2, 2, 2, 1.5] + random.standard_normal(2200)
    yield beside(f"linear, 200 x {features}", first(200, X, y), "<= 1.3", LassoCV())


def directions(options: Namespace) -> Iterator[Row]:
    """Three random directions of 300 features, 10,000 rows, noise 0.1: RMSE over that of a fit that is given them."""
    targets: dict[str, Callable[..., Array]] = {
        "sin 2u + vw": lambda u, v, w: np.sin(2 * u) + v * w,
        "sin u + w cos v": lambda u, v, w: np.sin(u) + w * np.cos(v),
        "tanh uv + w²/2": lambda u, v, w: np.tanh(u * v) + w**2 / 2,
        "sin(u + v²) + |w|": lambda u, v, w: np.sin(u + v**2) + abs(w),
    }
    rows, features = (200, 12) if options.toy else (10_000, 300)
    for seed, (name, target) in enumerate(targets.items()):
        random = np.random.default_rng(seed)
        X = random.standard_normal((rows + 2000, features))
        along = X @ random.standard_normal((features, 3)) / features**0.5
        y = target(*along.T) + 0.1 * random.standard_normal(len(X))
        (error, seconds), (given, _) = (error_and_seconds(KernelCGRegressor(), first(rows, x, y)) for x in (X, along))
        yield Row(name, error / given, "<= 1.1", f"{error:.4f} against {given:.4f}, {seconds:.1f} s")


def wave(options: Namespace) -> Iterator[Row]:
    """sin 60πx among five features, 4,000 rows, noise 0.1."""
    rows, errors = 200 if options.toy else 4000, []
    for seed in range(1 if options.toy else 10):
        random = np.random.default_rng(seed)
        X = random.random((rows + 2000, 5))
        split = first(rows, X, np.sin(60 * np.pi * X[:, 0]) + 0.1 * random.standard_normal(len(X)))
        errors.append(split.rmse(KernelCGRegressor(random_state=seed).fit(split.X, split.y).predict(split.X_test)))
    yield Row(f"worst RMSE of {len(errors)} seeds", max(errors), "<= 0.12")


def million_columns(options: Namespace) -> Iterator[Row]:
    """12,000 rows of 30 words, drawn by Zipf's law from a million, with noise 0.3."""
    random, rows, columns = np.random.default_rng(0), 200 if options.toy else 12_000, 10**6
    words, count = random.permutation(columns), rows + 1000
    drawn = words[(random.zipf(1.3, 30 * count) - 1) % columns]
    X = scipy.sparse.csr_array((np.ones(30 * count), drawn, 30 * np.arange(count + 1)), (count, columns))
    X.sum_duplicates()
    split = first(rows, X, X[:, words[3:40]] @ random.standard_normal(37) + 0.3 * random.standard_normal(count))
    error, seconds = error_and_seconds(KernelCGRegressor(), split)
    yield Row("RMSE", error, detail=f"{seconds:.1f} s")
    yield Row("MB that the fit adds", peak_memory(partial(KernelCGRegressor().fit, split.X, split.y)))


def mnist(options: Namespace) -> Iterator[Row]:
    """Accuracy on 2,000 digits, from 8,000."""
    split = real(options, "mnist10k")
    split = split._replace(y=split.y.argmax(axis=1), y_test=split.y_test.argmax(axis=1))
    (seconds, model), (their_seconds, peer) = (fitted(each, split) for each in (KernelCGClassifier(), SVC()))
    detail = f"{seconds:.1f} s; SVC {peer.score(split.X_test, split.y_test):.4f} in {their_seconds:.1f} s"
    yield Row("mnist10k", model.score(split.X_test, split.y_test), ">= 0.9775", detail)


def lipophilicity(options: Namespace) -> Iterator[Row]:
    """RMSE in training deviations, beside Tanimoto ridge regression with its ridge by cross-validation."""
    split = real(options, "lipophilicity")
    y, y_test = ((values - split.y.mean()) / split.y.std() for values in (split.y, split.y_test))
    split = split._replace(y=y, y_test=y_test)

    def gram(x: Array) -> Array:
        left, right = x.toarray().astype(float), split.X.toarray().astype(float)
        shared = left @ right.T
        return shared / ((left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - shared)

    error, seconds = error_and_seconds(KernelCGRegressor(), split)
    search = GridSearchCV(KernelRidge(kernel="precomputed"), {"alpha": [0.01, 0.1, 1]}, cv=3)
    their_seconds, peer = timed(lambda: search.fit(gram(split.X), y))
    theirs = split.rmse(peer.predict(gram(split.X_test)))
    yield Row("RMSE", error, "<= 0.57", f"KernelRidge {theirs:.4f} in {their_seconds:.1f} s")
    yield Row("seconds", seconds, "<= 3")


def reviews(options: Namespace) -> Iterator[Row]:
    """TF-IDF of 16,000 reviews, beside the default SVC."""
    split = real(options, "reviews")
    (seconds, model), (their_seconds, peer) = (fitted(each, split) for each in (KernelCGClassifier(), SVC()))
    ours, theirs = (1 - roc_auc_score(split.y_test, each.decision_function(split.X_test)) for each in (model, peer))
    yield Row("1 − AUC", ours, "<= 0.042", f"SVC {theirs:.4f}")
    yield Row("times faster", their_seconds / seconds, ">= 5", f"{seconds:.1f} s against {their_seconds:.1f} s")


PARTS = dict.fromkeys([few_features, directions, wave, million_columns, mnist, lipophilicity, reviews], 600)

if __name__ == "__main__":
    raise SystemExit(run_parts("wide", __doc__, PARTS))
