"""How good a job's model is, beside two baselines, and which columns it relies on."""

from typing import Any

import numpy as np
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpucg.jobs.dataset import Dataset
from gpucg_kernels.arrays import Array

BASELINE_VALUES = 2**22
RELEVANCE_ROWS = 256


def scores(actual: Array, predicted: Array, classify: bool) -> dict[str, Any]:
    """With several targets, RMSE is pooled and R² is averaged."""
    if classify:
        return {"test_accuracy": float(np.mean(actual == predicted))}
    squares = ((actual - predicted) ** 2).mean(axis=0)
    found = {
        "test_rmse": float(np.mean(squares) ** 0.5),
        "test_r2": float(r2_score(actual, predicted)) if len(actual) > 1 else None,
    }
    return found | ({"test_rmse_by_target": np.sqrt(squares).tolist()} if actual.ndim > 1 else {})


def baselines(dataset: Dataset, classify: bool) -> dict[str, dict[str, Any]]:
    assert dataset.X_test is not None and dataset.y_test is not None
    step = -(-dataset.X.size // BASELINE_VALUES)
    X, y, scored = dataset.X[::step].astype(float), dataset.y[::step], dataset.scored
    models = {
        "majority" if classify else "mean": DummyClassifier() if classify else DummyRegressor(),
        "linear": make_pipeline(StandardScaler(), (RidgeClassifier if classify else Ridge)(alpha=1e-3)),
    }
    return {
        name: scores(dataset.y_test[scored], m.fit(X, y).predict(dataset.X_test[scored]), classify)
        for name, m in models.items()
    }


def relevance(estimator: Any, dataset: Dataset) -> dict[str, float]:
    """How far the predictions move, in root mean square, when one column is shuffled."""
    random = np.random.default_rng(0)
    X = dataset.X[np.sort(random.choice(len(dataset.X), min(RELEVANCE_ROWS, len(dataset.X)), replace=False))]
    spans = dict(zip((column.name for column in dataset.encoding.columns), dataset.encoding.spans, strict=True))
    if len(spans) > 100 or estimator.kernel_ == "precomputed":  # too many to try each, or to read
        return {}
    copies = np.repeat(X[None], 1 + len(spans), axis=0)
    for copy, span in zip(copies[1:], spans.values(), strict=True):
        copy[:, span] = random.permutation(X[:, span])
    values = getattr(estimator, "decision_function", estimator.predict)(copies.reshape(-1, X.shape[1])).reshape(
        len(copies), -1
    )
    return dict(zip(spans, np.sqrt(((values[1:] - values[0]) ** 2).mean(axis=1)).tolist(), strict=True))
