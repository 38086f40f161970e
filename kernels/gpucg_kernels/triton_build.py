"""Choose and compile a variant of the Triton kernel. Triton compiles and CuPy launches, so torch is never needed."""

import hashlib
import linecache
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpucg_kernels.tracing import Formula

MANY_COLUMNS = 16
Launch = Callable[[tuple[int, int], tuple[Any, ...]], None]


@dataclass(frozen=True)
class Layout:
    """How a point is stored. The dot form splits numbers into float16 halves; the difference form has `features`.

    A chunk holds the high and low halves of some features and takes three products. The tail takes one: it holds
    the other features three times over, and the squared norms, so that little of its width is padding.
    """

    chunks: int = 0
    chunk: int = 0
    tail: int = 0
    features: int = 0
    isotropic: bool = False

    @classmethod
    def for_dot(cls, d: int) -> "Layout":
        shapes = [(0, 0), (1, 16), (1, 32), (1, 64), (1, 128)] if d <= 132 else [(d // 32, 32), (d // 32 + 1, 32)]
        options = (cls(chunks, chunk, tail) for chunks, chunk in shapes for tail in (16, 32, 64))
        return min((o for o in options if 3 * (d - o.chunks * o.chunk) + 4 <= o.tail), key=lambda o: o.work)

    @property
    def work(self) -> int:
        """Tensor-core multiplications per entry, or their equal in time."""
        return 3 * self.chunks * self.chunk + self.tail if self.tail else 32 * self.features


class Tile(NamedTuple):
    streamed: int
    resident: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Variant:
    formula: Formula
    layout: Layout
    columns: int
    symmetric: bool
    tile: Tile

    def constants(self) -> dict[str, Any]:
        shape = {name.upper(): value for name, value in vars(self.layout).items()}
        tile = {"BM": self.tile.streamed, "BN": self.tile.resident}
        kind = {"MANHATTAN": self.formula.measure == "manhattan", "OVERLAP": self.formula.measure == "overlap"}
        return {
            "PROFILE": _jit(self.formula),
            **kind,
            "SYMMETRIC": self.symmetric,
            "COLUMNS": self.columns,
            **shape,
            **tile,
        }


def choose_tile(layout: Layout, columns: int, capability: int) -> Tile:
    """The fastest tile on an H100 that keeps its sums in registers. Other devices get smaller ones."""
    hopper = capability == 90  # its tensor cores read shared memory, so operands take no registers
    if columns >= MANY_COLUMNS:
        if hopper and columns == MANY_COLUMNS and layout.tail and layout.chunk <= 16:
            return Tile(64, 128, 4, 3)
        width = layout.chunk + columns  # the resident points and their V must fit in 99 kB on the smallest devices
        if not hopper and width >= 128:
            return Tile(16, 64, 4, 2)
        crowded = layout.chunk > 32 or columns > 32 or (not hopper and width >= 64)
        return Tile(32, 128, 8, 2) if crowded else Tile(64, 128, 8, 2)
    resident = min(128 // columns, 128 if hopper else 64 if layout.chunk < 128 else 32)
    if not layout.tail:
        return Tile(64, resident, 4, 1)
    if layout.chunks > 1:
        return Tile(128, resident, 8, 4 if hopper else 2)
    return Tile(64, resident, 4, 3 if layout.chunk < 64 else 1)


def compile_variant(variant: Variant, capability: int) -> Any:
    """Needs no device."""
    import triton
    from triton.backends.compiler import GPUTarget

    from gpucg_kernels.triton_kernel import product

    points = "*fp16" if variant.layout.tail else "*fp32"
    aligned = [points, points, "*fp32", "*fp16" if variant.columns >= MANY_COLUMNS else "*fp32", "*i64", *["i32"] * 3]
    constants = variant.constants()
    types = [*aligned, "i32", "i32", "fp32", "fp32", *["constexpr"] * len(constants)]
    hints = {(index,): [["tt.divisibility", 16]] for index in range(len(aligned))}
    source = triton.compiler.ASTSource(product, dict(zip(product.arg_names, types, strict=True)), constants, hints)
    options = {"num_warps": variant.tile.warps, "num_stages": variant.tile.stages, "enable_fp_fusion": True}
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


@cache
def load(variant: Variant, device: int) -> Launch:
    import cupy

    compiled = compile_variant(variant, int(cupy.cuda.Device(device).compute_capability))
    kernel = cupy.RawModule(path=compiled.metadata_group["product.cubin"]).get_function("product")
    shared = kernel.max_dynamic_shared_size_bytes = compiled.metadata.shared
    # Triton appends two pointers to scratch memory, which this kernel does not use.
    block, scratch = (32 * compiled.metadata.num_warps,), (np.uint64(0), np.uint64(0))
    return lambda grid, arguments: kernel(grid, block, (*arguments, *scratch), shared_mem=shared)


@cache
def _jit(formula: Formula) -> Any:
    import triton

    from gpucg_kernels import triton_kernel

    source = formula.python()
    name = f"<profile {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)  # Triton reads the source
    scope = dict(vars(triton_kernel))
    exec(compile(source, name, "exec"), scope)
    return triton.jit(scope["profile"])
