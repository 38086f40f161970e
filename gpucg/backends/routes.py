"""The ways to compute a product, fastest first."""

import warnings
from dataclasses import dataclass
from functools import cache
from importlib import import_module

import numpy as np

from gpucg.backends.devices import BackendWarning, obstacle
from gpucg_kernels.formulas import LINEAR, Profile, is_radial
from gpucg_kernels.problem import Engine, Form, Problem
from gpucg_kernels.tiles_engine import LinearEngine, TilesEngine
from gpucg_kernels.tracing import trace

CUBLAS_FEATURES = 100
"""Past this, a point leaves a GPU thread's registers and cuBLAS beats KeOps."""
COMPILED = {
    "triton": ("gpucg.backends.proof", "ProvenEngine"),
    "keops": ("gpucg_kernels.keops_engine", "KeOpsEngine"),
    "numba": ("gpucg_kernels.numba_engine", "NumbaEngine"),
}


@dataclass(frozen=True)
class Route:
    backend: str
    dtype: str
    form: Form

    def __str__(self) -> str:
        return f"{self.backend} ({self.dtype}, {self.form} form)"

    def engine(self, problem: Problem) -> Engine:
        if problem.profile == LINEAR:
            return LinearEngine(problem)
        if self.backend not in COMPILED:
            return TilesEngine(problem)
        module, name = COMPILED[self.backend]
        engine: Engine = getattr(import_module(module), name)(problem)
        return engine


def routes(backend: str, device: bool, profile: Profile, features: int, dtypes: tuple[str, ...]) -> list[Route]:
    """The candidates in order. The last is the most accurate."""
    if profile == LINEAR:
        return [Route("cupy" if device else "numpy", "float64", "dot")]
    forms: list[Form] = ["dot"]
    if is_radial(profile):
        forms = ["dot", "difference"] if trace(profile).smooth else ["difference"]
    found, blas_wins = [], backend == "numpy" or _blas_wins(device, features)
    for dtype in dtypes:
        ranked = [(name, form) for form in forms for name in _backends(backend, device, blas_wins, form, dtype)]
        # Plain tiles are far slower than a fused kernel in either form, unless BLAS has most of the work.
        ranked.sort(key=lambda pair: pair[0] not in COMPILED and not (blas_wins and pair[1] == "dot"))
        found += [Route(name, dtype, form) for name, form in ranked]
    return found


def warn_if_slow(route: Route, profile: Profile, features: int) -> None:
    """Say so if `auto` came to plain tiles only because the fused engine is missing."""
    if route.backend in COMPILED or profile == LINEAR:
        return
    device = route.backend == "cupy"
    fused = "keops" if device else "numba"
    if (reason := obstacle(fused)) and not (route.form == "dot" and _blas_wins(device, features)):
        message = f"{fused} cannot run, so gpucg uses the much slower {route.backend}. {reason}."
        warnings.warn(message, BackendWarning, stacklevel=2)


def _blas_wins(device: bool, features: int) -> bool:
    return features > (CUBLAS_FEATURES if device else _blas_features())


@cache
def _blas_features() -> int:
    """The d past which BLAS beats the fused CPU kernel, which holds a larger tile where registers are wider."""
    if obstacle("numba"):
        return 700
    lanes, _ = import_module("gpucg_kernels.numba_kernel").register_shape(np.dtype("float32"))
    return 6000 if lanes >= 16 else 700


def _backends(backend: str, device: bool, blas_wins: bool, form: Form, dtype: str) -> list[str]:
    if backend == "triton" and dtype == "float64":  # tensor cores cannot give it
        backend = "auto"
    if backend != "auto":
        return [backend]
    if device:
        names = ["cupy", "keops"] if blas_wins else ["keops", "cupy"]
        names = ["triton", *names] if dtype == "float32" else names
    else:
        names = ["numpy"] if blas_wins and form == "dot" else ["numba", "numpy"]
    return [name for name in names if not obstacle(name)]
