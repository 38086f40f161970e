"""The CPU kernel product, beside the NumPy baseline, and beside KeOps and Falkon where they are installed."""

import os
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from bench.baseline_product import gaussian_product
from bench.common import Row, best_time, peak_memory
from bench.runner import run_parts
from gpucg import KernelOperator

TARGETS = {3: 11, 8: 8, 26: 4.5, 90: 2.5, 784: 1.8}
FIRST_FIT = """
import time, numpy as np
from gpucg import KernelCGRegressor
import gpucg_kernels.numba_engine
X, began = np.random.default_rng(0).standard_normal((2000, {d})), time.perf_counter()
KernelCGRegressor(lengthscale=3, stopping=2, backend="numba").fit(X, X[:, 0])
print(time.perf_counter() - began)
"""


def ours(n: int, d: int, columns: int = 1, dtype: str = "f4", **options: Any) -> tuple[Callable[[], Any], Any, Any]:
    random = np.random.default_rng(0)
    X, V = (random.standard_normal(shape).astype(dtype) for shape in ((n, d), (n, columns)))
    return partial(KernelOperator(X, **{"lengthscale": d**0.5, "backend": "numba"} | options).dot, V), X, V


def baseline(options: Namespace) -> Iterator[Row]:
    """Float32 Gaussian, one column: speed as a multiple of the baseline's."""
    for d, target in TARGETS.items():
        for n in (300,) if options.toy else (10_000, 50_000 if d < 100 else 20_000):
            product, X, V = ours(n, d)
            theirs, seconds = (
                best_time(partial(gaussian_product, X, V[:, 0], d**0.5)),
                best_time(product, 20 if n * d < 1e6 else 3),
            )
            yield Row(
                f"d = {d}, n = {n:,}", theirs / seconds, f">= {target}", f"{n * n / seconds / 1e9:.3g}e9 entries/s"
            )


def peers(options: Namespace) -> Iterator[Row]:
    """The same at n = 10,000, as a multiple of each peer's speed."""
    for d in list(TARGETS)[: 0 if options.toy else 4]:
        product, X, V = ours(10_000, d)
        seconds, x = best_time(product, 10), X / np.float32(d**0.5)
        if find_spec("pykeops"):
            from pykeops.numpy import Genred

            keops = Genred("Exp(-SqDist(x,z)/IntCst(2))*v", [f"x=Vi({d})", f"z=Vj({d})", "v=Vj(1)"], axis=1)
            yield Row(f"d = {d}, KeOps' CPU mode", best_time(partial(keops, x, x, V, backend="CPU"), 2) / seconds)
        if find_spec("falkon"):
            import falkon
            import torch

            kernel = falkon.kernels.GaussianKernel(1.0, falkon.FalkonOptions(use_cpu=True, keops_active="no"))
            yield Row(f"d = {d}, Falkon", best_time(partial(kernel.mmv, *map(torch.from_numpy, (x, x, V)))) / seconds)


def variants(options: Namespace) -> Iterator[Row]:
    """Cost as a multiple of the float32 Gaussian product with one column, at n = 30,000."""
    n = 300 if options.toy else 30_000
    cases: dict[str, tuple[dict[str, Any], float]] = {
        "two columns": ({"columns": 2}, 1.3),
        "ten columns": ({"columns": 10}, 3),
        "Matérn 3/2": ({"kernel": "matern32"}, 1.7),
        "float64": ({"dtype": "f8"}, 3),
    }
    for d in (3, 8, 26):
        unit = best_time(ours(n, d)[0], 10)
        for name, (changes, target) in cases.items():
            yield Row(f"d = {d}, {name}", best_time(ours(n, d, **changes)[0], 10) / unit, f"<= {target}")


def overheads(options: Namespace) -> Iterator[Row]:
    """Memory and compilation."""
    _, X, V = ours(300 if options.toy else 200_000, 8)
    yield Row(
        "MB beyond the inputs, n = 200,000, d = 8",
        peak_memory(lambda: KernelOperator(X, lengthscale=3, backend="numba") @ V),
        "<= 200",
    )
    with tempfile.TemporaryDirectory() as cache:
        for name, d, target in [
            ("first fit, empty cache, seconds", 5, "<= 10"),
            ("later process, another d, seconds", 11, ""),
        ][: 0 if options.toy else 2]:
            command = [sys.executable, "-c", FIRST_FIT.format(d=d)]
            yield Row(
                name, float(subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": cache})), target
            )


PARTS = {baseline: 900, peers: 900, variants: 300, overheads: 300}

if __name__ == "__main__":
    raise SystemExit(run_parts("products", __doc__, PARTS))
