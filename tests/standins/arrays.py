"""A stand-in for CuPy that refuses what CuPy refuses: mixing with host arrays or with another device's, and implicit
copies to the host. It counts what would keep a real device waiting."""

import operator
from contextlib import suppress
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import scipy.linalg

from tests.standins import machine

real_cupy = None
with suppress(ImportError):
    import cupy as real_cupy

transfers = []
"""The size of every copy to the host."""
VIEWS = {"reshape", "swapaxes", "transpose", "broadcast_to", "diagonal", "ravel", "view", "empty", "empty_like"}
"""These launch nothing."""


def wrap(value, device=None):
    if isinstance(value, (np.ndarray, np.generic)):
        return ndarray(np.asarray(value), device or machine.Device())
    if isinstance(value, tuple):  # NumPy names the parts of a factorisation, and CuPy need not
        return tuple(map(wrap, value))
    return list(map(wrap, value)) if type(value) is list else value


def unwrap(value, host_allowed=False):
    if isinstance(value, np.ndarray) and value.ndim and not host_allowed:
        raise TypeError("a host array was mixed with device arrays")
    if type(value) in (list, tuple):
        return type(value)(unwrap(item, host_allowed) for item in value)
    if not isinstance(value, ndarray):
        return value
    if value.device != machine.Device():
        raise ValueError(f"an array on device {value.device.id} was used on device {machine.Device().id}")
    return value.values


def on_device(function):
    def call(*args, **kwargs):
        machine.launch(getattr(function, "__name__", "") not in VIEWS)
        with np.errstate(all="ignore"):
            return wrap(function(*unwrap(args), **{key: unwrap(value) for key, value in kwargs.items()}))

    return call


class ndarray:
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, values, device):
        self.values, self.device = values, device

    def get(self):
        transfers.append(self.values.size)
        machine.state.counts.update(downloads=1, downloaded_bytes=self.values.nbytes)
        return self.values.copy()

    def __array__(self, *args, **kwargs):
        raise TypeError("a device array was copied to the host implicitly")

    def __getattr__(self, name):
        if (
            name.startswith("_")
            or name in ("values", "tolist", "item")
            or (real_cupy and not hasattr(real_cupy.ndarray, name))
        ):
            raise AttributeError(name)
        value = getattr(self.values, name)
        if callable(value):
            return partial(on_device(getattr(np.ndarray, name)), self)
        return wrap(value, self.device)

    def __len__(self):
        return len(self.values)

    def __iter__(self):
        return (wrap(row, self.device) for row in self.values)

    def __getitem__(self, index):
        part = self.values[unwrap(index, host_allowed=True)]
        if np.isscalar(part) or np.may_share_memory(part, self.values):
            return wrap(part, self.device)
        machine.launch()
        return wrap(unwrap(self)[unwrap(index, host_allowed=True)])

    def __setitem__(self, index, value):
        machine.launch()
        unwrap(self)[unwrap(index, host_allowed=True)] = unwrap(value)

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
    _forward = on_device(getattr(operator, f"__{_name}__"))
    setattr(ndarray, f"__{_name}__", _forward)
    setattr(ndarray, f"__r{_name}__", lambda self, other, forward=_forward: forward(other, self))
    setattr(ndarray, f"__i{_name}__", on_device(getattr(operator, f"__i{_name}__")))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert"):
    setattr(ndarray, f"__{_name}__", on_device(getattr(operator, f"__{_name}__")))


class Module(ModuleType):
    def __init__(self, name, source, real):
        super().__init__(name)
        self._source, self._real = source, real

    def __getattr__(self, name):
        if name.startswith("_") or (self._real and not hasattr(self._real, name)):
            raise AttributeError(name)
        return on_device(getattr(self._source, name))


def array(value, dtype=None):
    """Like CuPy's, this copies from the host or from any device to the current one."""
    if isinstance(value, ndarray):
        machine.launch()
        return wrap(np.array(value.values, dtype))
    values = np.array(unwrap(value, host_allowed=True), dtype)
    machine.state.counts.update(uploads=1, uploaded_bytes=values.nbytes)
    return wrap(values)


def asarray(value, dtype=None):
    here = isinstance(value, ndarray) and value.device == machine.Device()
    return value if here and (dtype is None or value.dtype == dtype) else array(value, dtype)


def cholesky(matrices):
    """cuSOLVER stops at a bad pivot and leaves finite numbers behind. CuPy looks only if asked to, and then waits."""
    machine.state.counts.update(downloads=machine.state.linalg == "raise")
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        if machine.state.linalg == "raise":
            raise
        return np.tril(matrices)


@on_device
def solve_triangular(a, b, lower):
    """Unlike SciPy's, CuPy's does not broadcast, and computes in the precision of `a`."""
    assert a.shape[:-2] == b.shape[:-2], "incompatible batch count"
    out = np.empty(b.shape, a.dtype)
    for index in np.ndindex(a.shape[:-2]):
        out[index] = scipy.linalg.solve_triangular(a[index], b[index], lower=lower, check_finite=False)
    return out


def make_module():
    cupy = Module("cupy", np, real_cupy)
    cupy.ndarray, cupy.linalg = ndarray, Module("cupy.linalg", np.linalg, real_cupy and real_cupy.linalg)
    cupy.array, cupy.asarray, cupy.linalg.cholesky = array, asarray, on_device(cholesky)
    cupy.cuda = machine.cuda
    pool = SimpleNamespace(free_bytes=int, total_bytes=int, used_bytes=int, free_all_blocks=lambda: None)
    cupy.get_default_memory_pool = lambda: pool
    return cupy
