"""Jobs that are interrupted."""

import itertools
import shutil
import signal
import time

import numpy as np
import pytest

from gpucg.cli import main
from gpucg.fitting import policy
from gpucg.fitting.cells import CellFitter
from gpucg.jobs.checkpoint import Checkpoint
from gpucg.jobs.folder import Folder
from tests.jobs import GPUCG, long_job, metrics, sample_frame, start_and_wait, write_job


@pytest.mark.parametrize(
    ("number", "model"),
    [
        (signal.SIGKILL, {"lengthscale": "shared"}),
        (signal.SIGTERM, {"solver": "preconditioned"}),
        (signal.SIGINT, {"n_centers": 1200, "stopping": 25}),
        (signal.SIGKILL, {"stopping": "auto", "lengthscale": 0.7, "kernel": "gaussian", "max_memory": "20MB"}),
    ],
    ids=["kill", "term", "int", "cramped"],
)
def test_a_killed_job_resumes_to_the_same_predictions(tmp_path, capsys, monkeypatch, number, model):
    job = long_job(tmp_path, **model)
    process = start_and_wait([*GPUCG, "run", job], tmp_path / "out", 16)
    process.send_signal(number)
    assert process.wait() == (-9 if number == signal.SIGKILL else 128 + number)
    shutil.copytree(tmp_path / "out", tmp_path / "stale")
    computed, record = [], Checkpoint.record
    monkeypatch.setattr(Checkpoint, "record", lambda *arguments: computed.append(0) or record(*arguments))
    assert main(["run", job]) == 0
    assert "Resuming" in capsys.readouterr().out
    resumed = len(computed)
    assert main(["run", job, "--output", str(tmp_path / "unbroken")]) == 0
    assert resumed < len(computed) - resumed - 10
    assert (tmp_path / "out/predictions.csv").read_bytes() == (tmp_path / "unbroken/predictions.csv").read_bytes()
    assert main(["run", job, "--output", str(tmp_path / "stale"), "--set", "model.stopping=1"]) == 0
    assert "Resuming" not in capsys.readouterr().out


def die_before_publishing(job, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "publishing", die)
        assert main(["run", job]) == 130


def test_a_stop_on_time_is_replayed(tmp_path, monkeypatch):
    sample_frame(400).to_csv(tmp_path / "train.csv", index=False)
    job = write_job(tmp_path, model={"lengthscale": 3, "method": "pls", "max_time": 40, "verbose": False})
    with monkeypatch.context() as patch:
        ticks = itertools.count()
        patch.setattr(time, "monotonic", lambda: float(next(ticks)))
        die_before_publishing(job, patch)
    assert main(["run", job]) == 0
    assert metrics(tmp_path)["stop_reason"] == "max_time"


@pytest.mark.parametrize("damage", ["truncated", "older format", "other contents"])
def test_a_checkpoint_that_cannot_be_replayed_starts_afresh_with_a_note(tmp_path, monkeypatch, damage):
    sample_frame().to_csv(tmp_path / "train.csv", index=False)
    job = write_job(tmp_path)
    die_before_publishing(job, monkeypatch)
    segment = sorted(tmp_path.glob("out/checkpoint-*/*.npz"))[1]
    if damage == "truncated":
        segment.write_bytes(segment.read_bytes()[:50])
    else:
        names = ["0.json"] if damage == "older format" else list(np.load(segment))
        np.savez(segment, **{name: np.zeros(3) for name in names})
    assert main(["run", job]) == 0
    assert any("starts afresh" in note for note in metrics(tmp_path)["notes"])
    assert main(["run", job, "--output", str(tmp_path / "unbroken")]) == 0
    assert (tmp_path / "out/predictions.csv").read_bytes() == (tmp_path / "unbroken/predictions.csv").read_bytes()


def test_a_local_fit_resumes_from_its_finished_cells(tmp_path, monkeypatch):
    monkeypatch.setattr(policy, "HOST_CELL_ROWS", 400)
    monkeypatch.setattr(policy, "HALVINGS", (0,))
    job, fit, fitted = long_job(tmp_path, solver="local", stopping="auto", dtype="auto"), CellFitter._fit, []

    def interrupted_once(*arguments):
        fitted.append(0)
        if len(fitted) == 25:
            raise KeyboardInterrupt
        return fit(*arguments)

    monkeypatch.setattr(CellFitter, "_fit", interrupted_once)
    assert main(["run", job]) == 130
    assert main(["run", job]) == 0
    assert len(fitted) < 30 + 8
    assert main(["run", job, "--output", str(tmp_path / "unbroken")]) == 0
    assert (tmp_path / "out/predictions.csv").read_bytes() == (tmp_path / "unbroken/predictions.csv").read_bytes()
