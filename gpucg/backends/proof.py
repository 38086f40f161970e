"""The Triton engine, made to prove each compiled variant against float64 before it launches it in this process."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import numpy as np

import gpucg_kernels
from gpucg.backends import verdicts
from gpucg.backends.devices import capability, describe
from gpucg_kernels.arrays import Array, to_host
from gpucg_kernels.dense import exact_block
from gpucg_kernels.problem import EngineError, Problem, Shard
from gpucg_kernels.tiles_engine import TilesEngine
from gpucg_kernels.triton_build import Launch, Variant
from gpucg_kernels.triton_engine import TritonEngine

SHAPES = ((771, None), (301, 1027))
"""The rows and columns of a symmetric matrix and of a rectangular one. Neither fills its last tile."""
LAUNCHES = 3
TOLERANCE = 1e-4
"""Of a row's typical sum. This looks for broken code: the guard judges rounding, on the user's own data."""
DRIVER_RELEASE = Path("/proc/driver/nvidia/version")

_faults: dict[tuple[Variant, int], str | None] = {}


class ProvenEngine(TritonEngine):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        features = problem.x.shape[1]
        # These scales put uniform points where the kernel varies most.
        unequal = np.linspace(1, 1 if problem.isotropic else 1.5, features)
        manhattan = problem.formula.measure == "manhattan"
        scale = features / 3 if manhattan else np.sqrt(problem.formula.rate * features / 6)
        lengthscale, centre = scale * unequal, np.full(features, 0.5)
        self._blank = replace(problem, x=None, z=None, lengthscale=lengthscale, centre=centre, shard=Shard())

    def load(self, variant: Variant, device: int) -> Launch:
        pair = replace(variant, symmetric=True)  # one trial covers both shapes
        if (pair, device) not in _faults:
            trial = partial(run_trial, self._blank, pair, device)
            _faults[pair, device] = verdicts.fault(f"{pair} on {_machine()}", trial)
        if found := _faults[pair, device]:
            raise EngineError(f"Its trial on this GPU failed: {found}.")
        return super().load(variant, device)


def run_trial(blank: Problem, variant: Variant, device: int, begin: Callable[[], None]) -> None:
    """Check `variant` on `blank`, a problem with no points, filled with random ones."""
    cupy, random = import_module("cupy"), np.random.default_rng(0)
    cupy.cuda.Device(device).use()
    float(cupy.arange(2.0).sum())
    begin()
    for shape in SHAPES:
        x, z = (rows and random.random((rows, len(blank.centre)), np.float32) for rows in shape)
        problem = replace(blank, x=x, z=z)
        v = random.uniform(-1, 1, (variant.columns, len(problem.columns)))
        matrix = exact_block(problem.profile, x, problem.columns, problem.weights(1.0))
        expected, typical = v @ matrix.T, np.linalg.norm(matrix, axis=1).mean()
        # A user's kernel can be so steep that any float32 arithmetic loses digits on it.
        rounding = np.abs(TilesEngine(problem).product(v) - expected).max()
        result = _in_launches(problem, variant, v)
        error = np.abs(result - expected).max()
        if not error <= TOLERANCE * typical + 10 * rounding:
            raise ArithmeticError(f"its sums are wrong by {error / typical:.1e} of their size")
        if not np.array_equal(result, _in_launches(problem, variant, v)):
            raise ArithmeticError("its sums vary from run to run")


def _in_launches(problem: Problem, variant: Variant, v: Array) -> Array:
    cupy, parts = sys.modules["cupy"], []
    x, z, centre = (None if part is None else cupy.asarray(part) for part in (problem.x, problem.z, problem.centre))
    for index in range(LAUNCHES):
        engine = TritonEngine(replace(problem, x=x, z=z, centre=centre, shard=Shard(index, LAUNCHES)))
        engine.tile = variant.tile
        if engine.variant(variant.columns) != replace(variant, symmetric=problem.symmetric):
            raise RuntimeError("the trial's points call for another variant")
        parts.append(to_host(engine.product(cupy.asarray(v))))
    return sum(parts)


def _machine() -> str:
    """Everything besides the variant that decides what runs."""
    cupy = sys.modules["cupy"]
    driver = str(cupy.cuda.runtime.driverGetVersion())
    with suppress(OSError):  # the number above is only the CUDA version that the driver supports
        driver += " " + DRIVER_RELEASE.read_text().partition("\n")[0]
    libraries = f"CuPy {getattr(cupy, '__version__', '')}, CUDA {cupy.cuda.runtime.runtimeGetVersion()}"
    return f"{describe(cupy)}, sm_{capability()}, driver {driver}, {libraries}, {_compiler_and_source()}"


@cache
def _compiler_and_source() -> str:
    sources = sorted(Path(gpucg_kernels.__file__).parent.glob("triton_*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    return f"Triton {import_module('triton').__version__}, source {digest}"
