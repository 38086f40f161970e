"""Compile the GPU kernels without a device, and read their machine code.

Prints inner-loop instructions per matrix entry for Triton and KeOps. With --all, it also checks that every kind of
variant compiles for sm_80 and sm_90, fits in shared memory, spills nothing and, in the dot form, uses tensor cores.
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
from gpucg_kernels.formulas import PROFILES
from gpucg_kernels.problem import Form
from gpucg_kernels.tracing import trace
from gpucg_kernels.triton_build import Layout, Variant, choose_tile, compile_variant

TARGETS = {3: 3, 8: None, 32: 10}
SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}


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
    return Code(per_entry, registers, bool(re.search(r"\b(STL|LDL)", text)), bool(re.search(r"\bHG?MMA", text)))


def compile_keops(reduction: keops_engine.Reduction, capability: int) -> bytes:
    program = nvrtc.createProgram(keops_engine.source(reduction), "keops.cu", [], [])
    nvrtc.compileProgram(program, [*keops_engine.OPTIONS, f"-arch=sm_{capability}"])
    return bytes(nvrtc.getCUBIN(program))


def variant(kernel: str, d: int, form: Form, columns: int, symmetric: bool, capability: int = 90) -> Variant:
    layout = Layout.for_dot(d) if form == "dot" else Layout(features=d)
    return Variant(trace(PROFILES[kernel]), layout, columns, symmetric, choose_tile(layout, columns, capability))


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


def check(cases: list[tuple[str, int, Form, int, bool]]) -> bool:
    sound = True
    for kernel, capability in product(PROFILES, SHARED_BYTES):
        dtype = np.dtype("f4" if capability == 80 else "f8")
        reduction = keops_engine.Reduction(trace(PROFILES[kernel]), "difference", False, 5, 2, dtype)
        sound &= read(compile_keops(reduction, capability)).registers > 0
    for case, capability in product(cases, SHARED_BYTES):
        compiled = compile_variant(variant(*case, capability), capability)
        code, shared = read(compiled.asm["cubin"]), compiled.metadata.shared
        fine = shared <= SHARED_BYTES[capability] and not code.spills and (code.tensor_cores or case[2] != "dot")
        print("ok " if fine else "BAD", *case, f"sm_{capability}", f"{shared} B shared", code)
        sound &= fine
    return sound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="check many variants, which takes minutes")
    cases: list[tuple[str, int, Form, int, bool]] = [
        ("matern32", 8, "dot", 2, True),
        ("matern12", 8, "difference", 1, False),
        ("gaussian", 128, "dot", 1, True),
        ("matern32", 8, "difference", 2, True),
        ("matern32", 8, "dot", 16, True),
        ("cauchy", 200, "dot", 16, True),
    ]
    if parser.parse_args().all:
        shapes: list[tuple[int, Form]] = [
            (8, "dot"),
            (20, "dot"),
            (50, "dot"),
            (80, "dot"),
            (132, "dot"),
            (148, "dot"),
            (784, "dot"),
        ]
        shapes.append((8, "difference"))
        cases += [(kernel, 8, "dot", 1, True) for kernel in PROFILES]
        cases += [("matern52", *shape, c, s) for shape, c, s in product(shapes, (1, 2, 16, 32, 64), (True, False))]
    print(f"Triton {triton.__version__}")
    raise SystemExit(not all([compare(), check(cases)]))


if __name__ == "__main__":
    main()
