"""A CUDA machine made of CPU parts: strict device arrays, KeOps' source under g++, and Triton's interpreter."""

import os
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

from gpucg.backends import devices
from gpucg_kernels import triton_build
from tests.standins import arrays, kernels


@contextmanager
def fake_cuda():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
    cupy, real = arrays.make_module(), sys.modules.get("cupy")
    cupy.RawKernel = kernels.RawKernel
    with ExitStack() as stack:
        stack.callback(devices.obstacle.cache_clear)
        stack.callback(lambda: sys.modules.update(cupy=real) if real else sys.modules.pop("cupy"))
        stack.enter_context(mock.patch.object(triton_build, "load", kernels.interpret))
        sys.modules["cupy"] = cupy
        devices.obstacle.cache_clear()
        yield cupy
