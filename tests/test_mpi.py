"""Real ranks, started by MPICH's mpiexec."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

from gpucg.cli import main
from tests.jobs import GPUCG, ROOT, long_job, metrics, sample_frame, start_and_wait, write_job
from tests.reference import problem, relative, rmse

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent)
pytestmark = pytest.mark.skipif(not MPIEXEC, reason="needs the mpich wheel")


def launch(ranks, *arguments):
    return subprocess.run(
        [MPIEXEC, "-n", str(ranks), *map(str, arguments)], cwd=ROOT, capture_output=True, text=True, timeout=200
    )


def test_one_two_and_three_ranks_agree(tmp_path):
    for ranks in (1, 2, 3):
        result = launch(ranks, sys.executable, "-m", "tests.ranks_script", tmp_path / f"{ranks}.npz")
        assert result.returncode == 0, result.stderr
    alone, truth = np.load(tmp_path / "1.npz"), problem(1501)[3]
    for ranks in (2, 3):
        for name, values in np.load(tmp_path / f"{ranks}.npz").items():
            if name.startswith("fixed"):
                assert relative(values, alone[name]) < 1e-8, name
            else:
                assert rmse(values, truth) == pytest.approx(rmse(alone[name], truth), rel=0.005), name


def test_an_error_on_one_rank_ends_the_job_with_its_cause():
    result = launch(2, sys.executable, "-m", "tests.ranks_script", "fail")
    assert result.returncode
    assert "error on rank 1: ValueError: X contains infinity at row 1500" in result.stderr


def test_a_killed_rank_ends_the_job_which_resumes_on_fewer(tmp_path):
    job = long_job(tmp_path, solver="preconditioned")
    process = start_and_wait([MPIEXEC, "-n", "3", *GPUCG, "run", job], tmp_path / "out", 12)
    [child for child in psutil.Process(process.pid).children(recursive=True) if "run" in child.cmdline()][-1].kill()
    assert process.wait(timeout=30)
    resumed = launch(2, *GPUCG, "run", job)
    assert resumed.stdout.count("Resuming") == 1, resumed.stderr
    assert metrics(tmp_path)["ranks"] == 2
    assert main(["run", job, "--output", str(tmp_path / "alone")]) == 0
    assert relative(*(pd.read_csv(tmp_path / name / "predictions.csv").prediction for name in ("out", "alone"))) < 1e-8


def test_a_sweep_and_a_prediction_use_the_ranks(tmp_path):
    sample_frame().to_csv(tmp_path / "train.csv", index=False)
    result = launch(2, *GPUCG, "run", write_job(tmp_path, sweep={"kernel": ["precomputed", "gaussian"]}))
    assert result.stdout.count("1 finished, 1 failed") == 1, result.stderr
    model = tmp_path / "out" / metrics(tmp_path)["folder"] / "model.npz"
    assert launch(2, *GPUCG, "predict", model, tmp_path / "train.csv", "-o", tmp_path / "p.csv").returncode == 0
    assert len(pd.read_csv(tmp_path / "p.csv")) == 120


def test_several_ranks_without_mpi4py_are_an_error(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PMI_SIZE", "8")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert main(["run", str(ROOT / "configs/diamonds.yaml"), "--output", str(tmp_path)]) == 1
    assert "extra `mpi`" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
