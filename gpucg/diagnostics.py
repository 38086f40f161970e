"""What `gpucg info` shows."""

import numpy as np

import gpucg
from gpucg.backends.devices import BACKENDS, array_module, describe, obstacle


def show_info(check: bool) -> None:
    xp = array_module("auto")
    print(f"gpucg {gpucg.__version__} on {describe(xp)}")
    for backend in BACKENDS:
        print(f"  {backend:7}{f'unavailable: {reason}' if (reason := obstacle(backend)) else 'available'}")
    operator = gpucg.KernelOperator(np.random.default_rng(0).standard_normal((512, 8), np.float32))
    device = "there is no usable CUDA device" if xp is np else "there is a CUDA device"
    print(f"auto will use {operator.backend}: {device}, and on trial data {operator.reason}.")
