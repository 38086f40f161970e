import os
import sys

import numpy as np
import pytest
from hypothesis import settings

from gpucg.backends import devices
from tests.standins import fake_cuda

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# Tests start more ranks than there may be cores, and MPICH's waiting ranks would spin.
os.environ |= {"MPIR_CVAR_POLLS_BEFORE_YIELD": "1", "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"}

HAS_GPU = devices.obstacle("cupy") is None


@pytest.fixture(params=["stand-in", pytest.param("device", marks=pytest.mark.gpu)])
def cupy(request):
    """CuPy itself on a machine with a GPU, and the stand-in on any other."""
    if (request.param == "device") != HAS_GPU:
        pytest.skip("the real device runs this" if HAS_GPU else "needs a CUDA device")
    if HAS_GPU:
        yield sys.modules["cupy"]
    else:
        with fake_cuda() as module:
            yield module


@pytest.fixture
def stand_in():
    if HAS_GPU:
        pytest.skip("Triton cannot both interpret and compile in one process")
    with fake_cuda() as module:
        yield module


@pytest.fixture
def random():
    return np.random.default_rng(0)
