"""A stand-in for CuPy that refuses what CuPy refuses: mixing with host arrays, and implicit copies to the host."""

import operator
from contextlib import suppress
from types import ModuleType, SimpleNamespace

import numpy as np

real_cupy = None
with suppress(ImportError):
    import cupy as real_cupy

transfers = []
"""The size of every copy to the host."""


def wrap(value):
    if isinstance(value, (np.ndarray, np.generic)):
        return ndarray(np.asarray(value))
    return type(value)(map(wrap, value)) if type(value) in (list, tuple) else value


def unwrap(value, host_allowed=False):
    if isinstance(value, np.ndarray) and value.ndim and not host_allowed:
        raise TypeError("a host array was mixed with device arrays")
    if type(value) in (list, tuple):
        return type(value)(unwrap(item, host_allowed) for item in value)
    return value.values if isinstance(value, ndarray) else value


def on_device(function):
    def call(*args, **kwargs):
        with np.errstate(all="ignore"):
            return wrap(function(*unwrap(args), **{key: unwrap(value) for key, value in kwargs.items()}))

    return call


class ndarray:
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, values):
        self.values = values

    def get(self):
        transfers.append(self.values.size)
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
        return on_device(value) if callable(value) else wrap(value)

    def __len__(self):
        return len(self.values)

    def __iter__(self):
        return map(wrap, self.values)

    def __getitem__(self, index):
        return wrap(self.values[unwrap(index, host_allowed=True)])

    def __setitem__(self, index, value):
        self.values[unwrap(index, host_allowed=True)] = unwrap(value)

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


def make_module():
    cupy = Module("cupy", np, real_cupy)
    cupy.ndarray, cupy.linalg = ndarray, Module("cupy.linalg", np.linalg, real_cupy and real_cupy.linalg)
    cupy.array = lambda value, dtype=None: wrap(np.array(unwrap(value, host_allowed=True), dtype))
    cupy.asarray = lambda value, dtype=None: (
        value if isinstance(value, ndarray) and dtype is None else cupy.array(value, dtype)
    )
    waiting = SimpleNamespace(synchronize=lambda: None)
    device = SimpleNamespace(id=0, compute_capability="90", mem_info=(2**33, 2**33), use=lambda: None, **vars(waiting))
    cupy.cuda = SimpleNamespace(
        Device=lambda *_: device,
        get_current_stream=lambda: SimpleNamespace(record=lambda: waiting, **vars(waiting)),
        runtime=SimpleNamespace(getDeviceCount=lambda: 1, getDeviceProperties=lambda _: {"name": b"stand-in"}),
    )
    pool = SimpleNamespace(free_bytes=lambda: 0, total_bytes=lambda: 0, free_all_blocks=lambda: None)
    cupy.get_default_memory_pool = lambda: pool
    return cupy
