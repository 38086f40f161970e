"""The few things that differ between NumPy and CuPy arrays, and between those and their CSR matrices."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy or a CuPy array. Points may also be a SciPy or CuPy CSR matrix."""


def is_sparse(array: object) -> bool:
    return _is_sparse_in("scipy.sparse", array) or _is_sparse_in("cupyx.scipy.sparse", array)


def on_device(array: object) -> bool:
    """Whether this is a CuPy array or matrix. Never imports CuPy."""
    cupy = sys.modules.get("cupy")
    return cupy is not None and (isinstance(array, cupy.ndarray) or _is_sparse_in("cupyx.scipy.sparse", array))


def namespace(array: object) -> ModuleType:
    """The module, `numpy` or `cupy`, that operates on this array."""
    return sys.modules["cupy"] if on_device(array) else np


def beside(array: Array) -> AbstractContextManager[object]:
    """Makes the GPU that holds `array` the current one. CuPy computes on the current one, wherever its inputs are."""
    return sys.modules["cupy"].cuda.Device(array.device.id) if on_device(array) else nullcontext()


def to_host(array: Array) -> Array:
    """The same values in NumPy, or in SciPy if sparse. Every copy from the device goes through here."""
    if on_device(array):
        return array.get()
    return array if is_sparse(array) else np.asarray(array)


def snapshot(array: Array) -> Callable[[], Array]:
    """Gives the present values on the host when called, from any thread. The device computes on during that copy."""
    copy = array.copy()
    if not on_device(array):
        return lambda: copy
    cuda = sys.modules["cupy"].cuda
    copied = cuda.get_current_stream().record()

    def fetch() -> Array:
        with beside(copy), cuda.Stream(non_blocking=True) as stream:
            stream.wait_event(copied)
            return to_host(copy)

    return fetch


def move(array: Array, xp: ModuleType) -> Array:
    """The same values as an array of `xp`, copied only if they are elsewhere."""
    if xp is np:
        return to_host(array)
    if is_sparse(array):
        return array if on_device(array) and array.device == xp.cuda.Device() else csr_type(xp)(to_host(array))
    return xp.asarray(array)


def csr_type(xp: ModuleType) -> Any:
    return import_module("scipy.sparse").csr_array if xp is np else import_module("cupyx.scipy.sparse").csr_matrix


def with_values(matrix: Array, values: Array) -> Array:
    """A CSR matrix of the same pattern. SciPy sorts indices in place, even in `astype`, so they are not shared."""
    return csr_type(namespace(matrix))((values, matrix.indices.copy(), matrix.indptr.copy()), shape=matrix.shape)


def padded(array: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """A C-ordered copy, filled out to `shape` with zeros."""
    out = namespace(array).zeros(shape, dtype)
    out[tuple(slice(size) for size in array.shape)] = array
    return out


def squared_norms(rows: Array) -> Array:
    """Of each row of floats, over any leading batch axes."""
    if is_sparse(rows):
        return with_values(rows, rows.data.astype(float) ** 2) @ namespace(rows).ones(rows.shape[1])
    # NumPy's einsum needs no temporary, but CuPy's would launch one tiny matrix product for each row.
    return (rows * rows).sum(axis=-1) if on_device(rows) else np.einsum("...j,...j->...", rows, rows)


def cholesky(matrices: Array) -> Array:
    """Lower factors, over any batch axes. Raises `LinAlgError` where CuPy would by default return garbage."""
    with sys.modules["cupyx"].errstate(linalg="raise") if on_device(matrices) else nullcontext():
        return namespace(matrices).linalg.cholesky(matrices)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _is_sparse_in(library: str, array: object) -> bool:
    """A library that is not loaded has made no matrices."""
    issparse = getattr(sys.modules.get(library), "issparse", None)
    return bool(issparse and issparse(array))
