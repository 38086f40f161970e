"""Prove the CUDA paths on a real device: accuracy, speed beside stock KeOps, cuBLAS and GPyTorch, and the tests.

The first three parts matter most, and should take about two minutes: every engine's accuracy, the ratios to KeOps, and
a fit of a million rows.
"""

import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import islice, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from bench import gpu_peers
from bench.common import Row, Split, best_time, friedman, terrain, timed
from bench.runner import run_parts
from gpucg import BackendError, KernelCGRegressor, KernelOperator, diagnostics
from gpucg.backends.devices import CUDA_BACKENDS, array_module, describe
from gpucg.jobs.checkpoint import Checkpoint
from gpucg_kernels.arrays import Array
from gpucg_kernels.formulas import PROFILES
from gpucg_kernels.triton_build import Layout, Tile, choose_tile
from gpucg_kernels.triton_engine import TritonEngine

KEOPS_TARGETS = {3: 2, 8: 3, 32: 7, 128: 8}
TILES = {
    ("gaussian", 8, 1): [Tile(64, 64, 4, 3), Tile(128, 128, 4, 3)],
    ("matern32", 8, 2): [Tile(64, 128, 4, 3), Tile(128, 64, 4, 3)],
    ("matern32", 8, 16): [Tile(32, 128, 4, 3), Tile(64, 128, 8, 3)],
    ("gaussian", 128, 1): [Tile(128, 128, 8, 2), Tile(64, 128, 4, 3)],
    ("gaussian", 784, 1): [Tile(128, 128, 8, 2), Tile(128, 128, 4, 3)],
}


def points(n: int, d: int, columns: int = 1) -> tuple[Array, Array]:
    random = np.random.default_rng(0)
    return random.standard_normal((n, d), np.float32), random.standard_normal((n, columns), np.float32)


def finished(function: Callable[[], Array]) -> Callable[[], Any]:
    """Reading one number waits for the device."""
    return lambda: float(function().ravel()[0])


def product_seconds(X: Array, V: Array, backend: str, kernel: str = "gaussian", repeats: int = 3) -> float:
    cupy = array_module("cupy")
    K = KernelOperator(X, kernel=kernel, lengthscale=X.shape[1] ** 0.5, backend=backend)  # type: ignore[arg-type]
    assert K.backend == backend, K.reason
    return best_time(finished(partial(K.dot, cupy.asarray(V))), repeats)


def tests(options: Namespace) -> Iterator[Row]:
    """The tests marked `gpu`."""
    selection = ["--collect-only"] if options.toy else ["-n", "8"] if find_spec("xdist") else []
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-m",
        "gpu",
        *selection,
        "tests/test_cuda_products.py",
        "tests/test_cuda_fits.py",
        "tests/test_devices.py",
        "tests/test_proof.py",
    ]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    (options.output / "gpu-tests.log").write_text(result.stdout + result.stderr)
    yield Row(
        "pytest's exit status",
        result.returncode,
        "<= 0",
        f"{result.stdout.splitlines()[-1]} on {describe(array_module('cupy'))}",
    )
    assert result.returncode == 0, f"see {options.output / 'gpu-tests.log'}"


def engines(options: Namespace) -> Iterator[Row]:
    """Each CUDA engine's relative error against float64, as `gpucg info --check` finds it."""
    if options.toy:
        diagnostics.GPU_ROWS = 100
    checks = {name: check for name, check in diagnostics.checks().items() if name.startswith(CUDA_BACKENDS)}
    results = {name: check() for name, check in checks.items()}
    for name, result in results.items():
        yield Row(name, result.error, f"<= {result.limit}", f"{result.entries_a_second:.2g} entries/s")
    assert results and all(result.error <= result.limit for result in results.values())


def accuracy(options: Namespace) -> Iterator[Row]:
    """The worst relative error against float64, over kernels and d."""
    n, cases = (
        (100, [("gaussian", 3)])
        if options.toy
        else (200_000, [*product(PROFILES, [8]), ("gaussian", 32), ("gaussian", 128)])
    )
    for backend, dtype in [*product(CUDA_BACKENDS, ["f4"]), ("keops", "f8")]:
        errors = []
        for kernel, d in cases:
            X, V = (array.astype(dtype) for array in points(n // (4 if backend == "cupy" or dtype == "f8" else 1), d))
            rows = slice(None, None, len(X) // 25)
            expected = PROFILES[kernel](cdist(X[rows], X, "sqeuclidean") / (d / 4), np) @ V
            result = KernelOperator(X, kernel=kernel, lengthscale=d**0.5 / 2, backend=backend) @ V  # type: ignore[arg-type]
            errors.append(float(np.linalg.norm(result[rows] - expected) / np.linalg.norm(expected)))
        yield Row(f"{backend}, {np.dtype(dtype)}", max(errors), "<= 1e-5" if dtype == "f4" else "<= 1e-12")
        assert max(errors) < 1e-5


def products(options: Namespace) -> Iterator[Row]:
    """Float32 Gaussian, n = 1,000,000, beside the best formula for stock PyKeOps."""
    for d, target in islice(KEOPS_TARGETS.items(), 1 if options.toy else None):
        X, V = points(200 if options.toy else 10**6, d)
        ours = product_seconds(X, V, "triton")
        yield Row(f"d = {d}: triton, seconds", ours, "<= 0.25" if d == 8 else "")
        if gpu_peers.installed("pykeops"):
            trials = gpu_peers.keops_products(X[: len(X) // 5], V[: len(X) // 5, 0], d**0.5)
            best = min(trials, key=lambda name: best_time(trials[name], 2))
            stock = best_time(gpu_peers.keops_products(X, V[:, 0], d**0.5)[best], 2 if d < 30 else 1)
            yield Row(
                f"d = {d}: triton's speed over stock PyKeOps",
                stock / ours,
                f">= {target}",
                f"{stock:.3g} s, {best} formula",
            )


def keops(options: Namespace) -> Iterator[Row]:
    """The same products on our KeOps engine, which serves older GPUs."""
    for d in (3,) if options.toy else (3, 8, 32):
        X, V = points(200 if options.toy else 10**6, d)
        yield Row(f"d = {d}: keops, seconds", product_seconds(X, V, "keops", repeats=2))


def wide(options: Namespace) -> Iterator[Row]:
    """d = 784, n = 100,000, beside float32 cuBLAS in chunks."""
    cupy, (X, V) = array_module("cupy"), points(100 if options.toy else 100_000, 784)
    x, v = cupy.asarray(X / np.float32(28)), cupy.asarray(V)
    half = -(x * x).sum(axis=1, keepdims=True) / 2
    left, right = (
        cupy.concatenate(parts, axis=1) for parts in ((x, half, cupy.ones_like(half)), (x, cupy.ones_like(half), half))
    )

    def chunked() -> Array:
        return cupy.concatenate([cupy.exp(left[i : i + 8192] @ right.T) @ v for i in range(0, len(x), 8192)])

    ours, theirs = product_seconds(X, V, "triton"), best_time(finished(chunked))
    yield Row("triton's speed over chunked cuBLAS", theirs / ours, ">= 2", f"{ours:.3g} s against {theirs:.3g} s")


def tiles(options: Namespace) -> Iterator[Row]:
    """Other tile shapes, as multiples of the usual one's time."""
    capability = int(array_module("cupy").cuda.Device().compute_capability)
    for (kernel, d, columns), candidates in islice(TILES.items(), 1 if options.toy else None):
        X, V = points(100 if options.toy else 300_000 if d < 200 else 100_000, d, columns)
        seconds = {}
        for tile in [usual := choose_tile(Layout.for_dot(d), columns, capability), *candidates]:
            TritonEngine.tile = tile
            try:
                seconds[tile] = product_seconds(X, V, "triton", kernel)
            except BackendError:  # too large for this device
                seconds[tile] = np.nan
        others = ", ".join(f"{tuple(tile)} {seconds[tile] / seconds[usual]:.2f}" for tile in candidates)
        yield Row(
            f"{kernel}, d = {d}, {columns} columns: 1e12 entries/s", len(X) ** 2 / seconds[usual] / 1e12, detail=others
        )


def step(options: Namespace) -> Iterator[Row]:
    """The solver's own work, over 50 steps with two columns at n = 1,000,000."""
    (X, y), steps = points(150 if options.toy else 10**6, 8, 2), 3 if options.toy else 50
    alone = product_seconds(X, y, "triton")

    def seconds(stopping: int) -> float:
        model = KernelCGRegressor(kernel="gaussian", lengthscale=2.0, stopping=stopping, backend="triton")
        return timed(partial(model.fit, X, y))[0]

    seconds(3)  # compiles CuPy's small kernels
    whole = (seconds(3 + steps) - seconds(3)) / steps
    yield Row("share of a step outside the product", 1 - alone / whole, "<= 0.1", f"{whole:.3g} s a step")
    held = array_module("cupy").get_default_memory_pool().total_bytes()
    yield Row("device memory, GB", held / 1e9, detail="the basis is 1.02")


def _friedman(options: Namespace, rows: int) -> Split:
    return friedman(300, 100) if options.toy else friedman(rows, min(rows, 10**6))


def _fit(options: Namespace, rows: int, seconds: float | None, **settings: Any) -> Iterator[Row]:
    split = _friedman(options, rows)
    model = KernelCGRegressor(backend="cupy" if options.toy else "auto", **settings)
    model.fit(split.X[:100_000], split.y[:100_000])  # compiles
    took = timed(lambda: model.fit(split.X, split.y))[0]
    yield Row(
        "gpucg, seconds",
        took,
        f"<= {seconds}" if seconds else "",
        f"{model.n_passes_} passes, {len(model.dual_coef_):,} points, {model.plan_}"[:150],
    )
    yield Row("gpucg, test RMSE", split.rmse(model.predict(split.X_test)), "<= 1.005" if seconds else "")


def full(options: Namespace) -> Iterator[Row]:
    """A full-kernel fit of make_friedman1 at n = 1,000,000."""
    return _fit(options, 10**6, 6, solver="preconditioned")


def overheads(options: Namespace) -> Iterator[Row]:
    """The set-up and the checkpoints of a preconditioned fit at n = 1,000,000."""
    split, steps = _friedman(options, 10**6), 3 if options.toy else 20

    def seconds(stopping: int, journal: Checkpoint | None = None) -> float:
        backend: Any = "cupy" if options.toy else "auto"
        model = KernelCGRegressor(solver="preconditioned", stopping=stopping, cv="auto", backend=backend)
        model.journal = journal
        return timed(partial(model.fit, split.X, split.y))[0]

    seconds(1)  # compiles
    first, whole = seconds(1), seconds(1 + steps)
    each = (whole - first) / steps
    yield Row("set-up, seconds", first - each, "<= 1.5", f"beside {each:.3g} s a pass")
    with TemporaryDirectory(dir=options.output) as folder:
        checkpoint = Checkpoint(Path(folder), seconds=30)
        journalled = seconds(1 + steps, checkpoint)
        checkpoint.save()
    yield Row("what checkpoints add to a pass", (journalled - whole) / (steps * each), "<= 0.05")


def huge(options: Namespace) -> Iterator[Row]:
    """A default fit of make_friedman1 at n = 100,000,000."""
    return _fit(options, 10**8, 120)


def rough(options: Namespace) -> Iterator[Row]:
    """A default fit of a rough field at n = 100,000,000, which needs the local solver."""
    split = terrain(300, 100, 32) if options.toy else terrain(10**8, 10**6, 2**14)
    model = KernelCGRegressor(backend="cupy" if options.toy else "auto")
    model.fit(split.X[:100_000], split.y[:100_000])  # compiles
    yield Row("gpucg, seconds", timed(partial(model.fit, split.X, split.y))[0], "<= 180", str(model.plan_))
    yield Row("gpucg, test RMSE", split.rmse(model.predict(split.X_test)))


def peers(options: Namespace) -> Iterator[Row]:
    """A default fit of make_friedman1 at n = 200,000, beside KeOps' solver and GPyTorch."""
    yield from _fit(options, 200_000, None)
    split, small = _friedman(options, 200_000), _friedman(options, 3000)
    for name, needs, fit in (
        ("KeOps' solver", "pykeops", partial(gpu_peers.keops_solve, lengthscale=1.0, alpha=0.1)),
        ("GPyTorch", "gpytorch", partial(gpu_peers.gpytorch_fit, steps=3 if options.toy else 50)),
    ):
        if gpu_peers.installed("pykeops", needs):
            fit(small)
            seconds, predicted = timed(partial(fit, split))
            yield Row(f"{name}, seconds", seconds, detail="with its predictions")
            yield Row(f"{name}, test RMSE", split.rmse(predicted))


def main(arguments: Sequence[str] | None = None) -> int:
    first = {engines: 60, products: 120, full: 90}
    targets = {huge: 240, rough: 420, overheads: 60, wide: 30, step: 45}
    rest = {accuracy: 120, tests: 600, keops: 45, tiles: 150, peers: 90}
    return run_parts("gpu", __doc__, first | targets | rest, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
