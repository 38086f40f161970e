"""One fit of a job, from its checkpoint to its result files."""

import signal
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np

from gpucg.files import replacing, write_text
from gpucg.jobs.checkpoint import Checkpoint
from gpucg.jobs.dataset import Dataset
from gpucg.jobs.folder import Folder
from gpucg.jobs.predicting import prediction_columns
from gpucg.jobs.schema import Job
from gpucg.jobs.scoring import baselines, relevance, scores
from gpucg.runtime.journal import ReplayError
from gpucg.runtime.mpi import communicator_of
from gpucg.tables.writing import write_csv


def run_member(
    job: Job, estimator: Any, dataset: Dataset, folder: Folder, resolved: dict[str, Any], say: Callable[[str], None]
) -> dict[str, Any]:
    communicator, classify, notes = communicator_of(estimator.comm), job.task == "classification", list(dataset.notes)

    def show(message: Warning | str, *_: Any) -> None:
        if hasattr(message, "rows"):
            places = ", ".join(dataset.place(int(row)) for row in message.rows[:5])
            message = f"{job.data.train}: the target has gross outliers, which squared loss cannot ignore, at {places}"
        notes.append(str(message))
        say(f"Warning: {message}")

    estimator.journal = checkpoint = Checkpoint(folder.checkpoint, job.checkpoint_seconds)
    began = time.perf_counter()
    with warnings.catch_warnings(), _saving_on_signals(checkpoint):
        warnings.showwarning = show  # type: ignore[assignment]
        try:
            _fit(estimator, dataset)
        except ReplayError as error:
            communicator.broadcast(checkpoint.clear)
            if communicator.leads:
                show(f"The checkpoint cannot be replayed, so the fit starts afresh: {error}")
            _fit(estimator, dataset)
    seconds = time.perf_counter() - began
    checkpoint.save()
    estimator.encoding_ = dataset.encoding

    predicted = None if dataset.X_test is None else estimator.predict(dataset.X_test)
    metrics: dict[str, Any] = {}
    if predicted is not None and dataset.y_test is not None and dataset.scored is not None and dataset.scored.any():
        metrics = scores(dataset.y_test[dataset.scored], predicted[dataset.scored], classify)
        metrics["baselines"] = baselines(dataset, classify)
    errors = np.ravel(estimator.validation_rmse_)
    metrics |= {
        "validation_rmse": None if errors[0] is None else float(np.sqrt(np.mean(errors**2))),
        "n_iter": np.asarray(estimator.n_iter_).tolist(),
        "stop_reason": np.asarray(estimator.stop_reason_).tolist(),
        "n_passes": estimator.n_passes_,
        "backend": estimator.backend_,
        "solver": estimator.solver_,
        "fit_seconds": seconds,
        "ranks": communicator.shard.count,
        "n_train": len(dataset.X),
        "n_test": 0 if predicted is None else len(predicted),
        "n_without_target": dataset.without_target,
        **{
            name: np.asarray(getattr(estimator, f"{name}_")).tolist()
            for name in ("alpha", "used_unlabeled")
            if hasattr(estimator, f"{name}_")
        },
        "plan": asdict(estimator.plan_),
        "feature_relevance": relevance(estimator, dataset),
        "notes": notes,
        "job": resolved,
    }
    if communicator.leads:
        from gpucg.jobs.report import render

        with folder.publishing(metrics) as staging:
            estimator.save(staging / "model.npz")
            if dataset.test is not None:
                _write_predictions(job, estimator, dataset, predicted, staging / "predictions.csv", show)
            write_text(staging / "report.html", render(estimator, dataset, predicted, metrics))
    return communicator.broadcast(lambda: metrics)


def _fit(estimator: Any, dataset: Dataset) -> None:
    estimator.fit(dataset.X, dataset.y, dataset.weight, X_unlabeled=dataset.unlabelled, groups=dataset.groups)


def _write_predictions(
    job: Job, estimator: Any, dataset: Dataset, predicted: Any, path: Any, warn: Callable[[str], None]
) -> None:
    assert dataset.test is not None
    coverage, actual = job.coverage, dataset.y_test
    if actual is not None and dataset.scored is not None and not dataset.scored.all():
        actual = actual.astype(object)
        actual[~dataset.scored] = None
    try:
        coverage and estimator.predict_interval(dataset.X[:1], coverage)
    except ValueError as error:  # too few rows for intervals must not cost the fit
        coverage = None
        warn(f"predictions.csv has no intervals: {error}")
    with replacing(path) as file:
        write_csv(
            file,
            prediction_columns(estimator, dataset.test, dataset.encoding, dataset.X_test, predicted, coverage, actual),
        )


@contextmanager
def _saving_on_signals(checkpoint: Checkpoint) -> Iterator[None]:
    """The handler itself saves, because a launcher may kill this rank before an exception has unwound."""
    stopping = False

    def stop(number: int, _: Any) -> None:
        nonlocal stopping
        if not stopping:  # a launcher may pass on a signal that this process has had already
            stopping = True
            checkpoint.save()
            raise KeyboardInterrupt(number)

    previous = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
