"""Run the real GPU kernels on the CPU, with the arguments and grids that the engines give them."""

import ctypes
import subprocess
import tempfile
from functools import cache

import numpy as np

from tests.standins import machine
from tests.standins.arrays import ndarray, unwrap

# Each CUDA thread is a fibre, and __syncthreads hands over to the next one.
BEFORE = """
#include <cmath>
#include <ucontext.h>
#include <vector>
using std::exp2; using std::fabs; using std::log2; using std::sqrt;
#define __global__
#define __device__
#define __shared__
#define __align__(n)
#define __launch_bounds__(n)
static struct { int x, y; } threadIdx, blockIdx;
static ucontext_t scheduler, fibres[128];
static void __syncthreads() { swapcontext(&fibres[threadIdx.x], &scheduler); }
"""
AFTER = """
real yj[49152 / sizeof(real)];
static long long *a;
static int running;
static void thread() {
  product(a[0], a[1], (real *)a[2], (real *)a[3], (real *)a[4], (real *)a[5], (real *)a[6]);
  running--;
}
extern "C" void launch(int grid_x, int grid_y, int block, long long *arguments) {
  const int stack = 1 << 17;
  static std::vector<char> stacks(128 * stack);
  a = arguments;
  for (blockIdx.y = 0; blockIdx.y < grid_y; blockIdx.y++)
    for (blockIdx.x = 0; blockIdx.x < grid_x; blockIdx.x++) {
      for (int t = 0; t < block; t++) {
        getcontext(&fibres[t]);
        fibres[t].uc_stack.ss_sp = &stacks[t * stack];
        fibres[t].uc_stack.ss_size = stack;
        fibres[t].uc_link = &scheduler;
        makecontext(&fibres[t], thread, 0);
      }
      for (running = block; running;)
        for (threadIdx.x = 0; threadIdx.x < block; threadIdx.x++) swapcontext(&scheduler, &fibres[threadIdx.x]);
    }
}
"""


@cache
def _build(source):
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        command = ["g++", "-O1", "-w", "-shared", "-fPIC", "-x", "c++", "-", "-o", library.name]
        subprocess.run(command, input=BEFORE + source + AFTER, text=True, check=True)
        return ctypes.CDLL(library.name)


def _memory(argument):
    assert isinstance(argument, ndarray), "a kernel was given a host array"
    assert argument.values.flags.c_contiguous, "a kernel was given a strided array"
    return unwrap(argument)


class RawKernel:
    def __init__(self, source, name, options):
        self.library = _build(source)

    def __call__(self, grid, block, arguments, shared_mem):
        assert shared_mem <= 49152
        machine.launch()
        words = [int(a) if isinstance(a, np.int64) else _memory(a).ctypes.data for a in arguments]
        self.library.launch(*grid, *block, (ctypes.c_longlong * len(words))(*words))


class Pointer:
    """As much of a tensor as Triton's interpreter looks at."""

    def __init__(self, values):
        self.dtype, self.data_ptr = values.dtype, lambda: values.ctypes.data

    def __getattr__(self, name):
        if name in ("untyped_storage", "cpu", "new_empty", "set_", "storage_offset", "size", "stride", "copy_"):
            return lambda *args, **kwargs: self
        raise AttributeError(name)


def interpret(variant, device):
    from gpucg_kernels.triton_kernel import product

    def launch(grid, arguments):
        assert machine.Device().id == device, "a kernel was launched on a device that has not loaded it"
        machine.launch()
        product[grid](
            *(a.item() if isinstance(a, np.generic) else Pointer(_memory(a)) for a in arguments), **variant.constants()
        )

    return launch
