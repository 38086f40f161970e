"""One fit of a job, from its checkpoint to its result files."""

import signal
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np

from gpucg.files import write_text
from gpucg.jobs.checkpoint import Checkpoint
from gpucg.jobs.dataset import Dataset
from gpucg.jobs.evaluation import evaluate, predict_test_rows, write_predictions
from gpucg.jobs.folder import Folder
from gpucg.jobs.schema import Job
from gpucg.jobs.scoring import relevance
from gpucg.runtime.journal import ReplayError
from gpucg.runtime.mpi import communicator_of


def run_member(
    job: Job, estimator: Any, dataset: Dataset, folder: Folder, resolved: dict[str, Any], say: Callable[[str], None]
) -> dict[str, Any]:
    communicator, notes = communicator_of(estimator.comm), list(dataset.notes)

    def show(message: Warning | str, *_: Any) -> None:
        if hasattr(message, "rows"):
            places = ", ".join(dataset.place(int(row)) for row in message.rows[:5])
            message = f"{job.data.train}: the target has gross outliers, which squared loss cannot ignore, at {places}"
        notes.append(str(message))
        say(f"Warning: {message}")

    if communicator.leads and folder.has_only_other_checkpoints():
        show(f"The checkpoint in {folder.path} is from another job or version of gpucg, so the fit starts afresh")

    estimator.journal = checkpoint = Checkpoint(folder.checkpoint, job.checkpoint_seconds)
    began = time.perf_counter()
    with warnings.catch_warnings(), _saving_on_signals(checkpoint):
        warnings.showwarning = show  # type: ignore[assignment]
        try:
            estimator.fit(**dataset.fit_arguments(estimator))
        except ReplayError as error:
            communicator.broadcast(checkpoint.clear)
            if communicator.leads:
                show(f"The checkpoint cannot be replayed, so the fit starts afresh: {error}")
            estimator.fit(**dataset.fit_arguments(estimator))
    seconds = time.perf_counter() - began
    checkpoint.save()
    estimator.encoding_ = dataset.encoding_for(estimator)

    errors = np.ravel(estimator.validation_rmse_)
    held_out_rmse = None if errors[0] is None else float(np.sqrt(np.mean(errors**2)))
    predicted = None if dataset.test is None else predict_test_rows(job, estimator, dataset, show)
    metrics = {} if predicted is None else evaluate(job, estimator, dataset, predicted, held_out_rmse, show)
    metrics |= {
        "validation_rmse": held_out_rmse,
        "n_iter": np.asarray(estimator.n_iter_).tolist(),
        "stop_reason": np.asarray(estimator.stop_reason_).tolist(),
        "n_passes": estimator.n_passes_,
        "backend": estimator.backend_,
        "solver": estimator.solver_,
        "fit_seconds": seconds,
        "ranks": communicator.shard.count,
        "n_train": len(dataset.y),
        "n_fitted": estimator.n_rows_fitted_,
        "n_test": 0 if predicted is None else len(predicted.values),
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
            if predicted is not None:
                write_predictions(dataset, predicted, staging / "predictions.csv")
            write_text(staging / "report.html", render(estimator, dataset, predicted, metrics))
    return communicator.broadcast(lambda: metrics)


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
