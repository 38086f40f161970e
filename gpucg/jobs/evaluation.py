"""Try a fitted model on a job's test rows."""

from pathlib import Path
from typing import Any

from gpucg.files import replacing
from gpucg.jobs import scoring
from gpucg.jobs.dataset import Dataset
from gpucg.jobs.diagnosis import broken_promises, likely_cause
from gpucg.jobs.predictions import Predictions, predict
from gpucg.jobs.schema import Job
from gpucg.tables.encoding import Encoded
from gpucg.tables.table import Note
from gpucg.tables.writing import write_csv
from gpucg_kernels.arrays import Array

USUAL_COVERAGE = 0.9
FEW_TARGET_VALUES = 8000


def predict_test_rows(job: Job, estimator: Any, dataset: Dataset, warn: Note) -> Predictions:
    X = Encoded(_test_features(estimator, dataset))
    try:
        return predict(estimator, X, job.coverage, job.std)
    except ValueError as error:  # too few rows for intervals must not cost the fit
        if job.coverage is None:
            raise
        warn(f"predictions.csv has no intervals: {error}")
        return predict(estimator, X, None, job.std)


def evaluate(
    job: Job, estimator: Any, dataset: Dataset, predicted: Predictions, held_out_rmse: float | None, warn: Note
) -> dict[str, Any]:
    """The test metrics, of which there are none if no test row has a target."""
    if dataset.y_test is None or dataset.scored is None or not dataset.scored.any():
        return {}
    actual, predicted = dataset.y_test[dataset.scored], predicted.take(dataset.scored)
    metrics, classify = scoring.scores(actual, predicted), job.task == "classification"
    if classify:
        metrics["test_by_class"] = scoring.by_class(actual, predicted.values)
        metrics["calibration"] = scoring.probability_calibration(actual, predicted)
    elif _checks_intervals(job, dataset):
        X = _test_features(estimator, dataset)[dataset.scored]
        metrics["calibration"] = scoring.interval_calibration(estimator, X, actual)
        if predicted.lower is None:
            usual = (point for point in metrics["calibration"] if point["promised"] == USUAL_COVERAGE)
            metrics["coverage"] = next(usual, None)
        else:
            metrics["coverage"] = scoring.coverage(actual, predicted.lower, predicted.upper, job.coverage)
    metrics["baselines"] = scoring.baselines(dataset, classify)
    if broken := broken_promises(actual, predicted, held_out_rmse, metrics.get("coverage")):
        warn(f"{', and '.join(broken)}. {likely_cause(dataset, job.data.time)}")
    return metrics


def _checks_intervals(job: Job, dataset: Dataset) -> bool:
    """Intervals can cost as much as the fit. Unasked, they are tried only if that is quick, or on a forecast."""
    return bool(job.coverage or job.std or job.data.time is not None or dataset.y.size <= FEW_TARGET_VALUES)


def _test_features(estimator: Any, dataset: Dataset) -> Array:
    """The estimator's effects of categories depend on its seed and class weights, so they may not be the dataset's."""
    has_effects = any(column.effects for column in dataset.encoding.columns)
    return estimator.encoding_.transform(dataset.test) if has_effects else dataset.X_test


def write_predictions(dataset: Dataset, predicted: Predictions, path: Path) -> None:
    assert dataset.test is not None
    actual = dataset.y_test
    if actual is not None and dataset.scored is not None and not dataset.scored.all():
        actual = actual.astype(object)
        actual[~dataset.scored] = None
    with replacing(path) as file:
        write_csv(file, predicted.columns(dataset.test, dataset.encoding.id, dataset.encoding.targets, actual))
