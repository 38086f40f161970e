"""Helpers for the tests that run jobs."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

ROOT = Path(__file__).parents[1]
GPUCG = [sys.executable, "-m", "gpucg"]


def sample_frame(n=120):
    random = np.random.default_rng(0)
    size, colour = random.uniform(1, 3000, n).round(2), random.choice(["red", "grün", "sky blue"], n)
    day = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 90, n), "D")
    price = size / 100 + 5 * (colour == "red") + 3 * (day.day_of_week > 4) + random.normal(0, 0.1, n)
    frame = pd.DataFrame({"size": size, "colour": colour, "day": day.strftime("%Y-%m-%d"), "price": price.round(3)})
    frame.loc[5::20, "size"] = np.nan
    return frame


def write_job(folder, data=None, **sections):
    job = {"data": {"train": "train.csv", "target": "price", "test": 0.25} | (data or {}), "output": "out"} | sections
    (folder / "job.yaml").write_text(json.dumps(job))
    return str(folder / "job.yaml")


def metrics(folder):
    return json.loads((folder / "out" / "metrics.json").read_text())


def long_job(folder, **model):
    """A job of many short steps, which checkpoints after each."""
    random = np.random.default_rng(0)
    X = random.standard_normal((12_000, 4))
    np.savez(folder / "train.npz", X=X, y=np.sin(2 * X).sum(axis=1) + 0.1 * random.standard_normal(len(X)))
    model = {"lengthscale": 1, "stopping": 40, "dtype": "float64"} | model
    return write_job(folder, {"train": "train.npz", "target": "y", "test": 0.05}, model=model, checkpoint_seconds=0)


def start_and_wait(command, output, segments):
    """Start a job, and return once it has written that many checkpoint segments."""
    with (log := output.with_suffix(".log")).open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT)
    while len(list(output.glob("checkpoint-*/*.npz"))) < segments:
        assert process.poll() is None, log.read_text()
        time.sleep(0.005)
    return process
