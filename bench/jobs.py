"""What the command line adds to the work itself."""

import json
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import gpucg
from bench.common import Row, best_time, load, timed
from bench.runner import run_parts
from gpucg.tables.encoding import Encoded

CONFIGS = Path(__file__).parents[1] / "configs"
PYTHON_FIT = """
import sys, numpy as np, gpucg
data = np.load(sys.argv[1])
gpucg.KernelCGRegressor().fit(data["X"], data["y"]).predict(data["X_test"])
"""


def command(*arguments: Any, program: tuple[str, ...] = ("-m", "gpucg")) -> None:
    subprocess.run([sys.executable, *program, *map(str, arguments)], check=True, capture_output=True)


def write_job(folder: Path, X: Any, y: Any, model: dict[str, Any], **data: Any) -> Path:
    """A job on `train.csv`, whose targets are y0, y1, …"""
    targets = pd.DataFrame(y).add_prefix("y")
    pd.DataFrame(X).add_prefix("x").join(targets).to_csv(folder / "train.csv", index=False)
    job = {"data": {"train": "train.csv", "target": list(targets), **data}, "model": model, "output": "out"}
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def start(options: Namespace) -> Iterator[Row]:
    """Start-up."""
    yield Row("gpucg --help, seconds", best_time(partial(command, "--help")), "<= 0.3")


def diamonds(options: Namespace) -> Iterator[Row]:
    """The demo, then its model on a CSV file of a million rows."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        seconds = timed(partial(command, "run", CONFIGS / "diamonds.yaml", "--output", folder))[0]
        metrics = json.loads((folder / "metrics.json").read_text())
        yield Row(
            "the whole demo job, seconds",
            seconds,
            "<= 15",
            f"fit {metrics['fit_seconds']:.1f} s, test RMSE {metrics['test_rmse']:.0f}",
        )
        rows = pd.read_csv(CONFIGS / "diamonds.csv.gz").sample(10**6, replace=True, random_state=0)
        rows.to_csv(folder / "rows.csv", index=False)
        model = gpucg.load(folder / "model.npz")
        product = timed(partial(model.predict, Encoded(model.encoding_.transform(rows))))[0]
        predict = partial(command, "predict", folder / "model.npz", folder / "rows.csv", "-o", folder / "out.csv")
        whole = timed(predict)[0]
        yield Row("gpucg predict: share outside the product", 1 - product / whole, "<= 0.5", f"{whole:.1f} s")


def overhead(options: Namespace) -> Iterator[Row]:
    """A default job on flights from CSV, against a Python script that fits and predicts the same rows."""
    split = load(options.data, "flights", scale_x=False)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.savez(folder / "data.npz", **split._asdict())
        pd.DataFrame(split.X_test).add_prefix("x").assign(y0=split.y_test).to_csv(folder / "test.csv", index=False)
        job = best_time(
            partial(command, "run", write_job(folder, split.X, split.y, {}, test="test.csv"), "--overwrite"), 2
        )
        script = best_time(partial(command, folder / "data.npz", program=("-c", PYTHON_FIT)), 2)
    yield Row("overhead", job / script - 1, "<= 0.1", f"{job:.1f} s against {script:.1f} s")


PARTS = {start: 60, diamonds: 300, overhead: 900}

if __name__ == "__main__":
    raise SystemExit(run_parts("jobs", __doc__, PARTS))
