"""The ways to compute a product, fastest first."""

import warnings
from dataclasses import dataclass
from functools import cache
from importlib import import_module

import numpy as np

from gpucg.backends.devices import BackendWarning, obstacle
from gpucg_kernels import sparse
from gpucg_kernels.arrays import on_device
from gpucg_kernels.formulas import LINEAR, Profile, is_radial, measure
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


@dataclass(frozen=True)
class Workload:
    """As much of a problem as the choice of route depends on."""

    profile: Profile
    device: bool
    sparse: bool
    blas_wins: bool
    """Whether the points are so wide that a plain matrix product beats a fused kernel."""

    @classmethod
    def of(cls, problem: Problem) -> "Workload":
        device, has_sparse = on_device(problem.x), problem.has_sparse_points
        if has_sparse and measure(problem.profile) == "manhattan":
            raise ValueError(sparse.NO_MANHATTAN)
        wide = problem.x.shape[1] > (CUBLAS_FEATURES if device else _blas_features())
        blas_wins = wide and not has_sparse and problem.bit_level is None
        return cls(problem.profile, device, has_sparse, blas_wins)

    @property
    def tiles(self) -> str:
        """The backend that forms plain tiles."""
        return "cupy" if self.device else "numpy"

    @property
    def fused(self) -> str:
        """The fused backend that has every form and precision."""
        return "keops" if self.device else "numba"

    @property
    def can_fuse(self) -> bool:
        return self.profile != LINEAR and measure(self.profile) != "block" and not (self.sparse and self.device)


def routes(backend: str, workload: Workload, dtypes: tuple[str, ...]) -> list[Route]:
    """The candidates in order. The last is the most accurate."""
    profile, device = workload.profile, workload.device
    if profile == LINEAR or measure(profile) == "block":
        return [Route(workload.tiles, "float64", "dot")]
    forms: list[Form] = ["dot"]
    if is_radial(profile) and not workload.sparse:
        forms = ["dot", "difference"] if trace(profile).smooth else ["difference"]
    elif is_radial(profile) and not trace(profile).smooth:  # with no difference form, a cusp needs every digit
        dtypes = ("float64",)
    if not workload.can_fuse:
        backend = workload.tiles
    found, blas_wins = [], backend == "numpy" or workload.blas_wins
    for dtype in dtypes:
        ranked = [(name, form) for form in forms for name in _backends(backend, device, blas_wins, form, dtype)]
        # Plain tiles are far slower than a fused kernel in either form, unless BLAS has most of the work.
        ranked.sort(key=lambda pair: pair[0] not in COMPILED and not (blas_wins and pair[1] == "dot"))
        found += [Route(name, dtype, form) for name, form in ranked]
    return found


def warn_if_slow(route: Route, workload: Workload) -> None:
    """Say so if `auto` came to plain tiles only because the fused engine is missing."""
    if route.backend in COMPILED or not workload.can_fuse:
        return
    if (reason := obstacle(workload.fused)) and not (route.form == "dot" and workload.blas_wins):
        message = f"{workload.fused} cannot run, so gpucg uses the much slower {route.backend}. {reason}."
        warnings.warn(message, BackendWarning, stacklevel=2)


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
