"""The few things that differ between NumPy and CuPy arrays."""

import sys
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy or a CuPy array."""


def on_device(array: object) -> bool:
    """Whether this is a CuPy array. Never imports CuPy."""
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def namespace(array: object) -> ModuleType:
    """The module, `numpy` or `cupy`, that operates on this array."""
    return sys.modules["cupy"] if on_device(array) else np


def beside(array: Array) -> AbstractContextManager[object]:
    """Makes the GPU that holds `array` the current one. CuPy computes on the current one, wherever its inputs are."""
    return sys.modules["cupy"].cuda.Device(array.device.id) if on_device(array) else nullcontext()


def to_host(array: Array) -> Array:
    """A NumPy array of the same values. Every copy from the device goes through here."""
    return array.get() if on_device(array) else np.asarray(array)


def move(array: Array, xp: ModuleType) -> Array:
    """The same values as an array of `xp`, copied only if they are elsewhere."""
    return to_host(array) if xp is np else xp.asarray(array)


def padded(array: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """A C-ordered copy, filled out to `shape` with zeros."""
    out = namespace(array).zeros(shape, dtype)
    out[tuple(slice(size) for size in array.shape)] = array
    return out


def squared_norms(rows: Array) -> Array:
    """NumPy's einsum needs no temporary, but CuPy's would launch one tiny matrix product for each row."""
    return (rows * rows).sum(axis=1) if on_device(rows) else np.einsum("ij,ij->i", rows, rows)


def cholesky(matrices: Array) -> Array:
    """Lower factors, over any batch axes. Raises `LinAlgError` where CuPy would by default return garbage."""
    with sys.modules["cupyx"].errstate(linalg="raise") if on_device(matrices) else nullcontext():
        return namespace(matrices).linalg.cholesky(matrices)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
