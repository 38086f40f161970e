"""Compile the GPU kernels without a device, and read their machine code.

Prints inner-loop instructions per matrix entry for Triton and KeOps. Then it checks that variants compile for each
architecture, fit in its shared memory and, in the dot form, use tensor cores. On an A100 or H100 they may not spill.
"""

import argparse
import re
import subprocess
import tempfile
from itertools import product
from typing import NamedTuple

import numpy as np
import triton
from cupy_backends.cuda.libs import nvrtc

from gpucg_kernels import keops_engine
from gpucg_kernels.formulas import NAMED, PROFILES
from gpucg_kernels.problem import Form
from gpucg_kernels.tracing import trace
from gpucg_kernels.triton_build import Layout, Variant, choose_tile, compile_variant

TARGETS = {3: 3, 8: None, 32: 10}
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
"""The most that a block may have, by compute capability."""
TUNED = (80, 90)
TENSOR_MEMORY_COLUMNS = 512
WIDTHS = (1, 2, 16, 32, 64)
Case = tuple[str, int, Form, int, bool]
"""A kernel, d, form, compiled width, and whether the product is symmetric."""


class Code(NamedTuple):
    per_entry: float
    """Instructions in the loop that evaluates the kernel, for each exponential in it."""
    registers: int
    spills: bool
    tensor_cores: bool


def read(cubin: bytes) -> Code:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin + bytes(64))
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = {int(address, 16): line for address, line in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", text)}
    jumps = ((int(match[1], 16), end) for end, line in lines.items() if (match := re.search(r"BRA.* 0x(\w+)", line)))
    loops = [[line for address, line in lines.items() if start <= address <= end] for start, end in jumps]
    counts = [(len(loop), sum("MUFU.EX2" in line for line in loop)) for loop in loops]
    per_entry = min((length / exponentials for length, exponentials in counts if exponentials), default=np.nan)
    registers = max(map(int, re.findall(r"REG:(\d+)", text)))
    return Code(per_entry, registers, bool(re.search(r"\b(STL|LDL)", text)), bool(re.search(r"\b(HG?|UTCH)MMA", text)))


def compile_keops(reduction: keops_engine.Reduction, capability: int) -> bytes:
    program = nvrtc.createProgram(keops_engine.source(reduction), "keops.cu", [], [])
    nvrtc.compileProgram(program, [*keops_engine.OPTIONS, f"-arch=sm_{capability}"])
    return bytes(nvrtc.getCUBIN(program))


def variant(kernel: str, d: int, form: Form, columns: int, symmetric: bool, capability: int = 90) -> Variant:
    layout = Layout.for_dot(d) if form == "dot" else Layout(features=d)
    return Variant(trace(NAMED[kernel]), layout, columns, symmetric, choose_tile(layout, columns, capability))


def compare() -> bool:
    met, formula = True, trace(PROFILES["gaussian"])
    print("Instructions per matrix entry, sm_90, float32 Gaussian")
    print("  d  KeOps differences  KeOps dot  Triton  ratio  target")
    for d, target in TARGETS.items():
        forms: tuple[tuple[Form, int], ...] = (("difference", d), ("dot", d + 2))
        reductions = [keops_engine.Reduction(formula, form, True, width, 1, np.dtype("f4")) for form, width in forms]
        keops = [read(compile_keops(reduction, 90)).per_entry for reduction in reductions]
        ours = read(compile_variant(variant("gaussian", d, "dot", 1, True), 90).asm["cubin"]).per_entry / 2
        print(f"{d:3} {keops[0]:18.1f} {keops[1]:10.1f} {ours:7.1f} {min(keops) / ours:6.1f} {target or '':>7}")
        met &= min(keops) / ours >= (target or 0)
    return met


def check(cases: list[Case], capability: int) -> bool:
    sound = True
    reductions: list[tuple[str, Form, str, bool]] = [
        ("matern52", "difference", "f4", False),
        ("matern52", "difference", "f8", False),
        ("laplacian", "difference", "f4", True),
        ("tanimoto", "dot", "f4", False),
    ]
    for kernel, form, dtype, gaps in reductions:
        reduction = keops_engine.Reduction(
            trace(NAMED[kernel]), form, False, 5, 1 if gaps else 2, np.dtype(dtype), gaps
        )
        sound &= read(compile_keops(reduction, capability)).registers > 0
    for case in cases:
        compiled = compile_variant(variant(*case, capability), capability)
        code, shared = read(compiled.asm["cubin"]), compiled.metadata.shared
        fits = shared <= SHARED_BYTES[capability] and (compiled.metadata.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS
        fine = fits and (code.tensor_cores or case[2] != "dot") and not (code.spills and capability in TUNED)
        print("ok " if fine else "BAD", *case, f"sm_{capability}", f"{shared} B shared", code, flush=True)
        sound &= fine
    return sound


def every_case() -> list[Case]:
    """Each layout at each width. Past 180 features, only the number of chunks in a loop changes."""
    largest = {Layout.for_dot(d): d for d in range(1, 181)}
    shapes: list[tuple[int, Form]] = [(d, "dot") for d in largest.values()]
    shapes.append((8, "difference"))
    cases: list[Case] = [(kernel, 8, "dot", 1, True) for kernel in PROFILES]
    for width in WIDTHS:
        cases += [("laplacian", 8, "difference", width, True), ("tanimoto", 2048, "dot", width, True)]
    return cases + [
        ("matern52", *shape, width, symmetric) for shape, width, symmetric in product(shapes, WIDTHS, (True, False))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="check every variant: two minutes for each architecture")
    parser.add_argument("--capability", type=int, nargs="+", choices=SHARED_BYTES, default=list(SHARED_BYTES))
    options = parser.parse_args()
    # A default fit's variant, and the one that needs the most shared memory.
    few: list[Case] = [("matern32", 8, "dot", 2, True), ("matern52", 84, "dot", 64, True)]
    cases = every_case() if options.all else few
    print(f"Triton {triton.__version__}")
    raise SystemExit(not all([compare(), *(check(cases, capability) for capability in options.capability)]))


if __name__ == "__main__":
    main()
