"""Timing, data and tables for all the benchmarks."""

import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import scipy.fft
from sklearn.datasets import make_friedman1

from gpucg_kernels.arrays import Array
from gpucg_kernels.threads import in_order


class Row(NamedTuple):
    name: str
    value: float
    target: str = ""
    """Such as ">= 2"."""
    detail: str = ""

    @property
    def met(self) -> bool:
        if not self.target:
            return True
        relation, bound = self.target.split()
        return self.value >= float(bound) if relation == ">=" else self.value <= float(bound)

    def __str__(self) -> str:
        verdict = f"{self.target} {'met' if self.met else 'MISSED'}" if self.target else ""
        return f"{self.name:52} {self.value:9.4g}  {verdict:16} {self.detail}".rstrip()


class Split(NamedTuple):
    X: Array
    y: Array
    X_test: Array
    y_test: Array

    def rmse(self, predicted: Array) -> float:
        return float(np.sqrt(np.mean((np.reshape(predicted, self.y_test.shape) - self.y_test) ** 2)))


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = function()
    return time.perf_counter() - began, result


def best_time(function: Callable[[], Any], repeats: int = 3) -> float:
    return min(timed(function)[0] for _ in range(repeats))


def load(folder: Path, name: str, fraction: float = 0.8, seed: int = 0, scale_x: bool = True) -> Split:
    """A fifth of the shuffled rows is the test set (20,000 of flights). X and y are in training deviations."""
    with np.load(folder / f"{name}.npz") as data:
        X, y = data["X"], data["y"]
    order, tested = np.random.default_rng(seed).permutation(len(X)), 20_000 if name == "flights" else len(X) // 5
    test, train = order[:tested], order[tested : None if fraction == 0.8 else tested + int(fraction * len(X))]
    if scale_x:
        X = (X - X[train].mean(axis=0, dtype=float)) / np.maximum(X[train].std(axis=0, dtype=float), 1e-12)
    y = (y - y[train].mean(axis=0, dtype=float)) / y[train].std(axis=0, dtype=float)
    return Split(X[train], y[train], X[test], y[test])


def friedman(rows: int, test_rows: int = 100_000, features: int = 8) -> Split:
    """`make_friedman1` with noise 1, in float32, drawn in pieces."""
    X, y = np.empty((rows + test_rows, features), np.float32), np.empty(rows + test_rows, np.float32)

    def draw(start: int) -> None:
        part = slice(start, start + 10**6)
        X[part], y[part] = make_friedman1(len(X[part]), features, noise=1.0, random_state=start // 10**6)

    list(in_order(draw, range(0, len(X), 10**6)))
    return Split(X[test_rows:], y[test_rows:], X[:test_rows], y[:test_rows])


def terrain(rows: int, test_rows: int = 20_000, side: int = 2048) -> Split:
    """Heights at random cells of a rough field. A longer `side` gives a like field, on a finer grid."""
    random, frequency = np.random.default_rng(0), np.fft.fftfreq(side) * side / 2048
    spectrum = scipy.fft.rfft2(random.standard_normal((side, side)), workers=-1)
    spectrum /= frequency[:, None] ** 2 + frequency[: side // 2 + 1] ** 2 + 1e-6
    height = scipy.fft.irfft2(spectrum, workers=-1).ravel()
    cells = random.choice(side**2, rows + test_rows, replace=False)
    X, y = np.stack(np.divmod(cells, side), axis=1).astype(np.float32), height[cells] / height.std()
    return Split(X[test_rows:], y[test_rows:], X[:test_rows], y[:test_rows])


def peak_memory(function: Callable[[], Any]) -> float:
    """The most MB that `function` adds to the process's own resident memory. Mapped files do not count."""
    process, done = psutil.Process(), threading.Event()

    def resident() -> float:
        memory = process.memory_info()
        return float(memory.rss - memory.shared) / 1e6

    def watch() -> float:
        peak = resident()
        while not done.wait(0.002):
            peak = max(peak, resident())
        return peak

    ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would be reused unseen
    with ThreadPoolExecutor(1) as pool:
        before, peak = resident(), pool.submit(watch)
        try:
            function()
        finally:
            done.set()
        return peak.result() - before
