"""What can run on this machine. Nothing is probed until it is asked for."""

import os
import sys
import warnings
from contextlib import suppress
from functools import cache
from glob import glob
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Literal, get_args

import numpy as np
import psutil

from gpucg.backends.limits import headroom

Backend = Literal["auto", "triton", "keops", "cupy", "numba", "numpy"]
BACKENDS: tuple[str, ...] = get_args(Backend)[1:]
CUDA_BACKENDS = BACKENDS[:3]
OLDEST_FOR_TRITON = 80
OLDEST_FOR_CUDA_13 = 75
"""Compute capabilities."""


class BackendError(RuntimeError):
    """A backend that was asked for cannot run."""


class BackendWarning(UserWarning):
    """`auto` had to settle for something much slower."""


def gpu_present() -> bool:
    """Whether this process is meant to see an NVIDIA GPU, judged without any CUDA library."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    return not hidden and bool(glob("/dev/nvidia[0-9]*") or glob("/usr/lib/wsl/lib/libcuda.so*"))


def capability() -> int:
    """Of the current GPU, such as 90 for an H100."""
    return int(sys.modules["cupy"].cuda.Device().compute_capability)


@cache
def obstacle(backend: str) -> str | None:
    """Why `backend` cannot run here and what to do about it, or None if it can."""
    if backend in ("triton", "keops") and (reason := obstacle("cupy")):
        return reason
    try:
        if backend == "cupy":
            float(import_module("cupy").arange(2.0).sum())  # needs the driver, a device and the compiler
        elif backend == "triton":
            import_module("triton")
            if capability() < OLDEST_FOR_TRITON:
                return "it needs compute capability 8.0 or more"
        elif backend == "keops" and not find_spec("keopscore"):  # importing it would probe CUDA and call g++
            raise ModuleNotFoundError("No module named 'keopscore'")
        elif backend == "numba":
            import_module("gpucg_kernels.numba_engine")
    except Exception as error:  # a broken installation can raise anything
        remedy = "Install it with `pip install numba`" if backend == "numba" else _cuda_remedy()
        if backend == "cupy" and not gpu_present():
            remedy += ", on a machine with an NVIDIA GPU"
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200].rstrip('.')}. {remedy}"
    return None


def _cuda_remedy() -> str:
    with suppress(Exception):  # without a working CuPy, the GPU's age is unknown
        if capability() < OLDEST_FOR_CUDA_13:
            return "CUDA 13 cannot compile for this GPU. Install gpucg with its extra `cuda12`, without cupy-cuda13x"
    return "Install gpucg with its extra `cuda13`, or `cuda12` for a driver before 580 or a GPU as old as the V100"


def array_module(backend: str) -> ModuleType:
    """`cupy` or `numpy`: where the arrays of `backend` live."""
    if backend == "auto":
        if not (reason := obstacle("cupy")):
            return sys.modules["cupy"]
        if gpu_present():
            message = f"This machine has a GPU, but gpucg is running on the CPU. {reason}, or set backend='numba'."
            warnings.warn(message, BackendWarning, stacklevel=3)
        return np
    if backend not in BACKENDS:
        raise ValueError(f"backend={backend!r} is not one of {', '.join(get_args(Backend))}")
    if reason := obstacle(backend):
        raise BackendError(f"backend={backend!r} cannot run here. {reason}.")
    return sys.modules["cupy"] if backend in CUDA_BACKENDS else np


def free_memory(xp: ModuleType) -> int:
    """Bytes that arrays of `xp` can still take."""
    if xp is not np:
        return int(xp.cuda.Device().mem_info[0] + xp.get_default_memory_pool().free_bytes())
    return max(0, min([int(psutil.virtual_memory().available), *headroom()]))


def describe(xp: ModuleType) -> str:
    """The hardware behind `xp`, in a few words."""
    from gpucg_kernels.threads import thread_count

    if xp is np:
        return f"CPU, {thread_count()} threads"
    return str(xp.cuda.runtime.getDeviceProperties(xp.cuda.Device().id)["name"].decode())
