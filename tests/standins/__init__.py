"""A CUDA machine made of CPU parts: strict device arrays, KeOps' source under g++, and Triton's interpreter."""

import os
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

from gpucg.backends import devices, proof, verdicts
from gpucg.backends.verdicts import fault
from gpucg_kernels import triton_build
from tests.standins import arrays, kernels, machine, sparse


@contextmanager
def fake_cuda(capability=90, proving=False):
    """Triton's variants pass unproved unless `proving`, since each trial takes the interpreter several seconds."""
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
    cupy = arrays.make_module()
    cupy.RawKernel = kernels.RawKernel
    with ExitStack() as stack:
        stack.enter_context(_module("cupy", cupy))
        stack.enter_context(_module("cupyx", SimpleNamespace(errstate=machine.errstate)))
        stack.enter_context(_module("cupyx.scipy.sparse", sparse.module))
        stack.enter_context(_module("cupyx.scipy.linalg", SimpleNamespace(solve_triangular=arrays.solve_triangular)))
        stack.enter_context(mock.patch.object(machine.Device, "compute_capability", str(capability)))
        stack.enter_context(mock.patch.object(triton_build, "load", kernels.interpret))
        stack.enter_context(mock.patch.object(proof, "_faults", {}))
        stack.enter_context(mock.patch.object(verdicts, "fault", fault if proving else lambda *_: None))
        stack.enter_context(machine.Device(0))
        stack.callback(devices.obstacle.cache_clear)
        devices.obstacle.cache_clear()
        yield cupy


@contextmanager
def _module(name, module):
    real, sys.modules[name] = sys.modules.get(name), module
    try:
        yield
    finally:
        del sys.modules[name]
        if real:
            sys.modules[name] = real
