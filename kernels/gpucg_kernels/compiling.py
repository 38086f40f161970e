"""Compile with Numba, which is imported only when a compiled loop is first needed."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from gpucg_kernels.arrays import Array, on_device


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Machine code that releases the GIL and is kept on disk. Its sums may be reordered."""
    import numba

    options = {"nogil": True, "fastmath": {"reassoc"}, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        compiled: Callable[..., Any] = numba.njit(function, cache=True, **options)
    except RuntimeError:  # nowhere to write a cache
        compiled = numba.njit(function, **options)
    return compiled


def loops_for(array: Array) -> ModuleType | None:
    """The module `loops` if it can work on this array. Otherwise array operations must serve."""
    return None if on_device(array) else _loops()


@cache
def _loops() -> ModuleType | None:
    try:
        return import_module("gpucg_kernels.loops")
    except ImportError:  # the choice of backend warns of a broken Numba
        return None
