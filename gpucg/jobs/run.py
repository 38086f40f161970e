"""Run a job or a sweep, or show what running it would do."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from gpucg.backends.devices import array_module
from gpucg.estimators.classifier import KernelCGClassifier
from gpucg.estimators.regressor import KernelCGRegressor
from gpucg.files import replacing
from gpucg.fitting.plan import in_words
from gpucg.jobs.dataset import Dataset, load_dataset
from gpucg.jobs.folder import RESULTS, Folder, file_digest, fingerprint, locked, to_json
from gpucg.jobs.jobfile import JobError
from gpucg.jobs.member import run_member
from gpucg.jobs.schema import Job
from gpucg.jobs.targets import weights_by_label
from gpucg.runtime.mpi import communicator_of, launched_world
from gpucg.tables.parquet import parts_of
from gpucg.tables.writing import write_csv

SHOWN = ("test_log_loss", "test_auc", "test_accuracy", "validation_rmse", "test_rmse", "test_r2", "fit_seconds")


class Runner:
    def __init__(self, job: Job, output: Path, overwrite: bool, say: Callable[[str], None]) -> None:
        self.job, self.output, self.overwrite, self.comm = job, output, overwrite, launched_world()
        self.communicator = communicator_of(self.comm)
        self.say = say if self.communicator.leads else lambda _: None
        for path in job.data.files:
            if path.resolve() in [(output / name).resolve() for name in RESULTS]:
                raise JobError(f"{path} is an input, but the job would replace it. Choose another output.")
        if "backend" not in job.grid and job.parameters["backend"] != "auto":
            array_module(job.parameters["backend"])

    def run(self) -> None:
        with self.communicator.working(), locked(self.output) if self.communicator.leads else nullcontext():
            grid = [self._identity(changes) for changes in self.job.members()]
            folder = Folder(self.output, fingerprint(grid if self.job.grid else grid[0]))
            finished = self.communicator.broadcast(folder.finished)
            if finished and not self.overwrite and not finished.get("failed"):
                self.say(
                    f"{self.output} already holds this job's results ({_summary(finished)}). --overwrite runs it again."
                )
            elif self.job.grid:
                self._sweep(folder, self.overwrite or bool(finished), again=self.overwrite and bool(finished))
            else:
                self.say(f"{_summary(self._fit({}, folder, self.overwrite))}. Results are in {self.output}")

    def dry_run(self) -> None:
        dataset = self._dataset
        columns = [f"  {column}" for column in dataset.encoding.columns]
        self.say("\n".join(["Features:", *(columns or ["  a sparse matrix"])]))
        self.say(f"Target: {', '.join(dataset.encoding.targets)} ({self.job.task})")
        for changes in self.job.members():
            estimator = self._estimator(changes)
            if changes:
                self.say(f"With {to_json(changes)}")
            planned = estimator.plan(**dataset.fit_arguments(estimator))
            plan, memory = planned.plan, planned.memory
            self.say(
                f"Plan: {plan}\nEstimated time: {plan.expected_seconds:.2g} s. Estimated memory: {in_words(memory)}."
            )

    def _sweep(self, folder: Folder, overwrite: bool, again: bool) -> None:
        """With `again`, finished members are refitted too, but only once if the sweep is interrupted."""
        self.communicator.broadcast(lambda: folder.claim(overwrite))
        members, rows = list(self.job.members()), []
        for number, changes in enumerate(members, 1):
            identity = fingerprint(self._identity(changes))
            own = Folder(self.output / "members" / identity[:8], identity)
            self.say(f"Member {number} of {len(members)}: {to_json(changes)}")
            refitted = folder.checkpoint / identity
            is_due = again and not self.communicator.broadcast(refitted.exists)
            if not is_due and (metrics := self.communicator.broadcast(own.finished)):
                self.say("Finished already, so skipped")
            else:
                self._dataset  # noqa: B018 - a bad file ends the sweep, and is not a member's failure
                try:
                    with self.communicator.working():
                        metrics = self._fit(changes, own, True)
                    self.communicator.broadcast(refitted.touch)
                    self.say(_summary(metrics))
                except Exception as error:
                    metrics = {"error": f"{type(error).__name__}: {error}"}
                    self.say(f"Failed: {error}")
            settings = {name: value if isinstance(value, str) else to_json(value) for name, value in changes.items()}
            outcome = {"status": "failed" if "error" in metrics else "finished", "folder": f"members/{own.path.name}"}
            rows.append(settings | {key: metrics[key] for key in (*SHOWN, "error") if key in metrics} | outcome)
        rows.sort(key=lambda row: (row.get("validation_rmse") is None, row.get("validation_rmse") or 0))
        failed = sum("error" in row for row in rows)
        if self.communicator.leads:
            keys = dict.fromkeys(key for row in rows for key in row)
            with (
                folder.publishing(rows[0] | {"failed": failed}) as staging,
                replacing(staging / "leaderboard.csv") as file,
            ):
                write_csv(
                    file, [("rank", range(1, len(rows) + 1)), *((key, [row.get(key) for row in rows]) for key in keys)]
                )
        if failed == len(rows):
            raise JobError(f"Every member of the sweep failed. The first: {rows[0]['error']}")
        self.say(f"{len(rows) - failed} finished, {failed} failed. The best is {rows[0]['folder']} in {self.output}")

    def _fit(self, changes: dict[str, Any], folder: Folder, overwrite: bool) -> dict[str, Any]:
        if self.communicator.broadcast(lambda: folder.claim(overwrite)):
            self.say("Resuming from the checkpoint")
        resolved = self.job.model_dump(exclude={"model", "sweep"}) | {
            "model": self.job.parameters | changes,
            "output": self.output,
        }
        return run_member(self.job, self._estimator(changes), self._dataset, folder, resolved, self.say)

    def _estimator(self, changes: dict[str, Any]) -> Any:
        parameters = self.job.parameters | changes
        if self.job.task == "regression":
            return KernelCGRegressor(**parameters, comm=self.comm)
        if isinstance(parameters["class_weight"], dict):
            parameters["class_weight"] = weights_by_label(parameters["class_weight"], self._dataset.y)
        return KernelCGClassifier(**parameters, comm=self.comm)

    def _identity(self, changes: dict[str, Any]) -> Any:
        """All that decides a member's results. Files count by their contents, wherever they are."""
        data = {key: self._contents(value) if isinstance(value, Path) else value for key, value in self.job.data}
        data["types"] = str(self.job.data.types)
        model = self.job.parameters | changes | {"verbose": None}
        return [data, list(self._digests.values()), model, self.job.task, self.job.coverage, self.job.std]

    def _contents(self, path: Path) -> list[tuple[str, list[str]]]:
        """The folders called name=value above a part are data too."""
        return [(self._digests[part], [name for name in part.parts if "=" in name]) for part in parts_of(path)]

    @cached_property
    def _digests(self) -> dict[Path, str]:
        return self.communicator.broadcast(lambda: {path: file_digest(path) for path in self.job.data.files})

    @cached_property
    def _dataset(self) -> Dataset:
        dataset = load_dataset(self.job)
        for note in dataset.notes:
            self.say(f"Note: {note}")
        tested = 0 if dataset.test is None else len(dataset.test)
        self.say(f"{len(dataset.y):,} training rows, {tested:,} test rows, {dataset.X.shape[1]:,} features")
        return dataset


def _summary(metrics: dict[str, Any]) -> str:
    return ", ".join(f"{key} {metrics[key]:.5g}" for key in SHOWN if metrics.get(key) is not None)
