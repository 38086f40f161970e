"""How good a job's model is, beside two baselines, and which columns it relies on."""

import warnings
from typing import Any

import numpy as np
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import precision_recall_fscore_support, r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpucg.jobs.dataset import Dataset
from gpucg.jobs.predictions import Predictions, predict
from gpucg.tables.encoding import Encoded
from gpucg_kernels.arrays import Array, is_sparse

BASELINE_VALUES = 2**22
RELEVANCE_ROWS = 256
MOST_RELEVANT_COLUMNS = 100
LEAST_PROBABILITY = 1e-15
"""Log loss counts this for a class that training never saw."""
PROMISES = (0.5, 0.8, 0.9, 0.95)
CALIBRATION_ROWS = 1000
CALIBRATION_BINS = 10


def scores(actual: Array, predicted: Predictions) -> dict[str, Any]:
    """With several targets, RMSE is pooled and R² is averaged. With several classes, AUC is the mean of each one's."""
    if predicted.classes is not None:
        return _probability_scores(actual, predicted) | {"test_accuracy": float(np.mean(actual == predicted.values))}
    squares = ((actual - predicted.values) ** 2).mean(axis=0)
    found = {
        "test_rmse": float(np.mean(squares) ** 0.5),
        "test_r2": float(r2_score(actual, predicted.values)) if len(actual) > 1 else None,
    }
    return found | ({"test_rmse_by_target": np.sqrt(squares).tolist()} if actual.ndim > 1 else {})


def by_class(actual: Array, predicted: Array) -> dict[str, dict[str, float | None]]:
    """Precision is None for a class that is never predicted, and recall for one that never occurs."""
    labels = np.union1d(actual, predicted)
    precision, recall, _, rows = precision_recall_fscore_support(actual, predicted, labels=labels, zero_division=np.nan)
    return {
        str(label): {"precision": _known(precision[i]), "recall": _known(recall[i]), "rows": int(rows[i])}
        for i, label in enumerate(labels)
    }


def coverage(actual: Array, lower: Array, upper: Array, promised: Any) -> dict[str, float]:
    return {
        "promised": promised,
        "achieved": float(np.mean((lower <= actual) & (actual <= upper))),
        "rows": len(actual),
    }


def interval_calibration(estimator: Any, X: Array, actual: Array) -> list[dict[str, float]]:
    """The coverage that intervals achieve, for each promise that the model has enough held-out rows to make."""
    step, found = -(-len(actual) // CALIBRATION_ROWS), []
    for promise in PROMISES:
        try:
            lower, upper = estimator.predict_interval(Encoded(X[::step]), promise)
        except ValueError:
            break
        found.append(coverage(actual[::step], lower, upper, promise))
    return found


def probability_calibration(actual: Array, predicted: Predictions) -> list[dict[str, float]]:
    """How often the second of two classes, or else the predicted one, is right, in bins of its probability."""
    assert predicted.probabilities is not None and predicted.classes is not None
    if len(predicted.classes) == 2:
        stated, right = predicted.probabilities[:, 1], actual == predicted.classes[1]
    else:
        stated, right = predicted.probabilities.max(axis=1), actual == predicted.values
    bins = np.minimum((stated * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    return [
        {"promised": float(stated[rows].mean()), "achieved": float(right[rows].mean()), "rows": int(rows.sum())}
        for rows in (bins == index for index in np.unique(bins))
    ]


def baselines(dataset: Dataset, classify: bool) -> dict[str, dict[str, Any]]:
    assert dataset.X_test is not None and dataset.y_test is not None
    one_of_each = np.unique(dataset.y, return_index=True)[1] if classify else np.zeros(1, int)
    step = -(-dataset.X.size * len(one_of_each) // BASELINE_VALUES)
    rows = np.union1d(np.arange(0, len(dataset.y), max(1, step)), one_of_each)
    X, y, X_test = dataset.X[rows].astype(float), dataset.y[rows], dataset.X_test[dataset.scored]
    scaling = None if is_sparse(X) else StandardScaler()
    if is_sparse(X) and X.nnz:  # a linear model's cost follows its columns, of which most may be empty
        used = np.unique(X.indices)
        X, X_test = X[:, used], X_test[:, used]
    if classify:
        models = {"majority": DummyClassifier(), "linear": make_pipeline(scaling, LogisticRegression())}
    else:
        models = {"mean": DummyRegressor(), "linear": make_pipeline(scaling, Ridge(alpha=1e-3 if scaling else 1.0))}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        fitted = {name: model.fit(X, y) for name, model in models.items()}
    return {name: scores(dataset.y_test[dataset.scored], predict(model, X_test)) for name, model in fitted.items()}


def relevance(estimator: Any, dataset: Dataset) -> dict[str, float]:
    """How far the predictions move, in root mean square, when one column is shuffled."""
    encoding = estimator.encoding_
    spans = dict(zip((column.name for column in encoding.columns), encoding.spans, strict=True))
    if not 0 < len(spans) <= MOST_RELEVANT_COLUMNS or estimator.kernel_ == "precomputed":
        return {}
    random = np.random.default_rng(0)
    rows = np.sort(random.choice(len(dataset.y), min(RELEVANCE_ROWS, len(dataset.y)), replace=False))
    X = dataset.X[rows] if dataset.rows is None else encoding.transform(dataset.rows.take(rows))
    copies = np.repeat(X[None], 1 + len(spans), axis=0)
    for copy, span in zip(copies[1:], spans.values(), strict=True):
        copy[:, span] = random.permutation(X[:, span])
    function = getattr(estimator, "decision_function", estimator.predict)
    values = function(Encoded(copies.reshape(-1, X.shape[1]))).reshape(len(copies), -1)
    return dict(zip(spans, np.sqrt(((values[1:] - values[0]) ** 2).mean(axis=1)).tolist(), strict=True))


def _probability_scores(actual: Array, predicted: Predictions) -> dict[str, float | None]:
    assert predicted.probabilities is not None
    is_class = actual[:, None] == predicted.classes
    of_actual = (predicted.probabilities * is_class).sum(axis=1)
    areas = [
        roc_auc_score(members, probabilities)
        for members, probabilities in zip(is_class.T, predicted.probabilities.T, strict=True)
        if 0 < members.sum() < len(members)
    ]
    return {
        "test_log_loss": float(-np.log(np.maximum(of_actual, LEAST_PROBABILITY)).mean()),
        "test_auc": float(np.mean(areas)) if areas else None,
    }


def _known(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
