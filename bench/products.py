"""The CPU kernel product, beside the NumPy baseline, and beside KeOps and Falkon where they are installed."""

import json
import os
import platform
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import scipy.sparse

from bench.baseline_product import gaussian_product, tanimoto_product
from bench.common import Row, best_time, peak_memory
from bench.runner import run_parts
from gpucg import KernelOperator
from gpucg.backends.gradient import gradient_product
from gpucg.backends.guard import Product
from gpucg_kernels.formulas import NAMED

TARGETS = {3: 11, 8: 8, 26: 4.5, 90: 2.5, 784: 1.8}
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma", "OPENBLAS_CORETYPE": "Haswell"}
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


def limit(options: Namespace) -> Iterator[Row]:
    """The float32 Gaussian product's speed as a share of the arithmetic limit, which `bench.limit` explains."""
    settings: dict[str, dict[str, str]] = {"this CPU": {}}
    if platform.machine() == "x86_64":
        settings["AVX2"] = AVX2
    for name, variables in settings.items():
        command = [sys.executable, "-m", "bench.limit", "300" if options.toy else "50000"]
        for d, speed, most, ratio in json.loads(subprocess.check_output(command, env=os.environ | variables)):
            detail = f"{speed / 1e9:.3g}e9 of {most / 1e9:.3g}e9 entries/s, {ratio:.2g} times the baseline"
            yield Row(f"{name}, d = {d}", speed / most, ">= 0.8" if variables else "", detail)


def many_columns(options: Namespace) -> Iterator[Row]:
    """Many columns at d = 8: speed as a multiple of BLAS's on the same K, already stored in float32."""
    n = 300 if options.toy else 12_000
    stored = np.ones((n, n), np.float32)
    for count in (10, 30, 100, 1000):
        product, _, V = ours(n, 8, count)
        yield Row(f"{count:,} columns", best_time(partial(np.matmul, stored, V)) / best_time(product))


def fingerprints(options: Namespace) -> Iterator[Row]:
    """Tanimoto on 50,000 rows of 2,048 bits: speed as a multiple of the baseline's, which is timed on 2,048 rows."""
    n, timed_rows = (300, 300) if options.toy else (50_000, 2048)
    random = np.random.default_rng(0)
    v, draws = random.standard_normal(n, np.float32), random.random((n, 2048), np.float32)
    # As in Morgan fingerprints, a few bits are common and most are rare, with about 50 set in a row.
    bits = (draws < 8 / (np.arange(2048) + 8)).astype(np.float32)
    theirs = best_time(partial(tanimoto_product, bits, v, timed_rows), 2) * n / timed_rows
    forms = {"dense bits": bits, "sparse bits": scipy.sparse.csr_array(bits)}
    forms["sparse counts"] = scipy.sparse.csr_array(bits * random.integers(1, 4, bits.shape, np.int8))
    for name, X in forms.items():
        seconds = best_time(partial(KernelOperator(X, kernel="tanimoto").dot, v), 2)
        yield Row(name, theirs / seconds, ">= 5", f"{seconds:.2f} s against {theirs:.1f} s")


def gradients(options: Namespace) -> Iterator[Row]:
    """Gradients at 10,000 points from 20,000, d = 8: cost as a multiple of the plain product's, set-up included."""
    random = np.random.default_rng(0)
    x, z = (random.standard_normal((300 if options.toy else rows, 8)) for rows in (10_000, 20_000))
    v = random.standard_normal((1, len(z)))

    def plain(kernel: str) -> Any:
        return Product(x, z, NAMED[kernel], 3.0)(v)

    for kernel in ("gaussian", "matern12", "matern32", "laplacian", "tanimoto"):
        seconds = best_time(partial(gradient_product, x, z, NAMED[kernel], v, 3.0), 5)
        yield Row(kernel, seconds / best_time(partial(plain, kernel), 5), "<= 3.5")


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


PARTS = {
    baseline: 900,
    peers: 900,
    variants: 300,
    limit: 300,
    many_columns: 300,
    fingerprints: 300,
    gradients: 300,
    overheads: 300,
}

if __name__ == "__main__":
    raise SystemExit(run_parts("products", __doc__, PARTS))
