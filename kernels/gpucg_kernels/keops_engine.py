"""Backend `keops`: KeOps generates the reduction, and CuPy compiles and launches it on its own arrays."""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from gpucg_kernels.arrays import Array, padded, round_up
from gpucg_kernels.launching import engine_errors, launches
from gpucg_kernels.problem import Form, Problem, Progress
from gpucg_kernels.tracing import Formula

SHARED_BYTES = 49152
MAX_BLOCK = 128
MAX_COLUMNS = 16
"""Each column costs a thread three registers, so wider products go in groups."""
BUSY_BLOCKS = 4096
"""With fewer blocks of rows than this, the sum over z is split as well, to fill the device."""
LAUNCH_WORK = 1e12
"""Entries times bytes per point in one launch: some tens of milliseconds on an H100."""
OPTIONS = ("--use_fast_math",)  # affects float32 only

PRELUDE = """
typedef {c_type} real;
#define abs(x) fabs(x)
#define sqrt(x) sqrt(fabs(x))
#define log2(x) log2(fabs(x))
"""
ENTRY = """
extern "C" __global__ void __launch_bounds__({block}) product(
    long long nx, long long stretch, real *out, real *x, real *z, real *v, real *w) {{
  long long part = blockIdx.y;
  real *arguments[] = {{x, z + part * stretch * {width}, v + part * stretch * {v_width}, w}};
  GpuConv1DOnDevice(nx, stretch, out + part * nx * {outputs}, arguments);
}}
"""


@dataclass(frozen=True)
class Reduction:
    """Everything that the generated source depends on."""

    formula: Formula
    form: Form
    isotropic: bool
    width: int
    columns: int
    dtype: np.dtype[Any]
    gaps: bool = False
    """Whether this is the gap product of one column."""

    @property
    def outputs(self) -> int:
        return self.width if self.gaps else self.columns

    @property
    def v_width(self) -> int:
        """Pads a point and its v to whole 16-byte loads from shared memory."""
        return round_up(self.width + self.columns, 16 // self.dtype.itemsize) - self.width

    @property
    def row_bytes(self) -> int:
        return (self.width + self.v_width) * self.dtype.itemsize

    @property
    def block(self) -> int:
        if self.row_bytes > SHARED_BYTES:
            raise ValueError(f"KeOps cannot hold a point of {self.width} features in shared memory")
        return min(MAX_BLOCK, 1 << (SHARED_BYTES // self.row_bytes).bit_length() - 1)

    def keops_formula(self) -> str:
        x, z = f"Var(0,{self.width},0)", f"Var(1,{self.width},1)"
        terms = f"Profile({self._profile_inputs(x, z)})*Extract(Var(2,{self.v_width},1),0,{self.columns})"
        if self.gaps:
            terms += f"*Sign({x}-{z})" if self.formula.measure == "manhattan" else f"*({x}-{z})"
        return f"Sum_Reduction({terms},0)"

    def _profile_inputs(self, x: str, z: str) -> str:
        if self.form == "dot":
            # The operands are [|x|², 1, x] and [1, |z|², −2z], so the ones need no multiplying.
            d = self.width - 2
            norms, cross = f"Elem({x},0)+Elem({z},1)", f"(Extract({x},2,{d})|Extract({z},2,{d}))"
            return f"{cross},{norms}" if self.formula.measure == "overlap" else f"{norms}+{cross}"
        weights = f"Var(3,{1 if self.isotropic else self.width},2)"
        if self.formula.measure == "manhattan":
            return f"{weights}*Sum(Abs({x}-{z}))" if self.isotropic else f"({weights}|Abs({x}-{z}))"
        return f"Square({weights})*SqDist({x},{z})" if self.isotropic else f"SqNorm2({weights}*({x}-{z}))"


@cache
def source(reduction: Reduction) -> str:
    """CUDA source whose entry point is `product`."""
    c_type = "float" if reduction.dtype == np.float32 else "double"
    script = Path(__file__).with_name("keops_codegen.py")
    with tempfile.TemporaryDirectory() as scratch:
        generated = subprocess.run(
            [sys.executable, "-P", script, reduction.keops_formula(), "4", c_type],
            env=os.environ | {"KEOPS_VERBOSE": "0", "KEOPS_CACHE_FOLDER": scratch},
            capture_output=True,
            text=True,
        )
    if generated.returncode:
        raise RuntimeError(f"KeOps could not generate its reduction: {generated.stderr.strip()[-500:]}")
    code = generated.stdout
    # z is padded to whole blocks, so the inner loop gets a fixed length, which lets the compiler unroll it.
    for old, new in {
        'extern "C" __global__': "__device__ inline",
        "extern __shared__": "extern __shared__ __align__(16)",
        "for (signed long int jrel = 0; (jrel < blockDim.x) && (jrel < ny - jstart);": (
            f"\n#pragma unroll {max(1, min(16, 128 // reduction.width))}\nfor (int jrel = 0; jrel < blockDim.x;"
        ),
        "blockDim.x": str(reduction.block),
    }.items():
        if old not in code:
            raise RuntimeError("KeOps generated source of an unknown shape; install keopscore==2.3")
        code = code.replace(old, new)
    entry = ENTRY.format(
        block=reduction.block, width=reduction.width, v_width=reduction.v_width, outputs=reduction.outputs
    )
    return PRELUDE.format(c_type=c_type) + reduction.formula.cuda() + code + entry


class KeOpsEngine:
    def __init__(self, problem: Problem) -> None:
        self.x, self.z = problem.operands(problem.formula.rate)
        self.reduction = Reduction(problem.formula, problem.form, problem.isotropic, self.x.shape[1], 1, problem.dtype)
        self.rows = range(len(self.x))[problem.shard.of(len(self.x))]
        self.weights = problem.weights(problem.formula.rate).astype(problem.dtype)
        blocks = round_up(len(self.z), MAX_BLOCK) // MAX_BLOCK
        launch_rows = min(len(self.x), int(LAUNCH_WORK / self.z.nbytes) + 1)
        self.parts = max(1, min(BUSY_BLOCKS * MAX_BLOCK // round_up(launch_rows, MAX_BLOCK), blocks // 4))
        self.stretch = -(-blocks // self.parts) * MAX_BLOCK
        self.z = padded(self.z, (self.parts * self.stretch, self.z.shape[1]), problem.dtype)

    def product(self, v: Array, progress: Progress | None = None) -> Array:
        return self._reduce(v, False, progress)

    def gap_product(self, v: Array) -> Array:
        return self._reduce(v, True, None).reshape(len(v), -1, len(self.x))

    def _reduce(self, v: Array, gaps: bool, progress: Progress | None) -> Array:
        import cupy

        together, each = (1, self.reduction.width) if gaps else (MAX_COLUMNS, 1)
        out, dtype = cupy.zeros((len(v) * each, len(self.x))), self.x.dtype
        step = round_up(int(LAUNCH_WORK / self.z.nbytes) + 1, MAX_BLOCK)
        work = [(c, i) for c in range(0, len(v), together) for i in self.rows[::step]]
        for c, i in launches(work, progress):
            group, x = v[c : c + together], self.x[i : min(i + step, self.rows.stop)]
            reduction = replace(self.reduction, columns=len(group), gaps=gaps)
            sums = cupy.empty((self.parts, len(x), reduction.outputs), dtype)
            packed = padded(group.T, (len(self.z), reduction.v_width), dtype)
            with engine_errors():
                cupy.RawKernel(source(reduction), "product", options=OPTIONS)(
                    (-(-len(x) // reduction.block), self.parts),
                    (reduction.block,),
                    (np.int64(len(x)), np.int64(self.stretch), sums, x, self.z, packed, self.weights),
                    shared_mem=reduction.block * reduction.row_bytes,
                )
            out[c * each : (c + together) * each, i : i + len(x)] = sums.sum(axis=0, dtype=np.float64).T
        return out
