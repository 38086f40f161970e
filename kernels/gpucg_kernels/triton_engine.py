"""Backend `triton`: float32 products on tensor cores. Triton compiles, CuPy launches, so torch is never needed."""

import linecache
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from gpucg_kernels.arrays import Array, namespace, padded, round_up
from gpucg_kernels.launching import launches
from gpucg_kernels.problem import Problem, Progress
from gpucg_kernels.tracing import Formula

PADDING = 256
"""Point counts are padded to a multiple of every tile size, so the kernel needs no masks."""
SPAN = 16384
"""The most points one program streams. It bounds float32 sums, and makes programs small enough to balance."""
LAUNCH_WORK = 4e12
"""Entries times operand width in one launch: some tens of milliseconds on an H100."""


@dataclass(frozen=True)
class Layout:
    chunks: int = 0
    chunk: int = 0
    tail: int = 0
    features: int = 0
    isotropic: bool = False

    @property
    def width(self) -> int:
        return 3 * self.chunks * self.chunk + self.tail if self.tail else 16 * self.features


@dataclass(frozen=True)
class Tile:
    streamed: int
    resident: int
    warps: int
    stages: int
    trick: int = 1
    maxnreg: int | None = None
    offload: int = 0


@dataclass(frozen=True)
class Variant:
    formula: Formula
    layout: Layout
    columns: int
    symmetric: bool
    tile: Tile


def dot_layout(d: int) -> Layout:
    shapes = [(0, 0), (1, 16), (1, 32), (1, 64), (1, 128)] if d <= 148 else [(d // 64, 64), (d // 64 + 1, 64)]
    options = [Layout(chunks, chunk, tail) for chunks, chunk in shapes for tail in (16, 32, 64)]
    fitting = [o for o in options if 3 * (d - o.chunks * o.chunk) + 4 <= o.tail]
    return min(fitting, key=lambda o: o.width)


def split(x: Array) -> tuple[Array, Array]:
    high = x.astype(np.float16)
    return high, (x - high).astype(np.float16)


def pack_dot(problem: Problem, points: Array, layout: Layout, resident: bool) -> Array:
    xp = namespace(points)
    x, norms = problem.scaled(points, 2 * problem.formula.rate)
    high, low = split(x)
    out = xp.zeros((round_up(len(x), PADDING), 2 * layout.chunks * layout.chunk + layout.tail), np.float16)
    rows, chunked = out[: len(x)], layout.chunks * layout.chunk
    for start in range(0, chunked, layout.chunk or 1):
        for part, at in ((high, 2 * start), (low, 2 * start + layout.chunk)):
            block = part[:, start : start + layout.chunk]
            rows[:, at : at + block.shape[1]] = block
    high, low = high[:, chunked:], low[:, chunked:]
    norm_high, norm_low = split(-0.5 * norms[:, None])
    one = xp.ones_like(norm_high)
    parts = (high, low, norm_low, one, high, norm_high, one) if resident else (low, high, one, norm_low, high, one, norm_high)
    tail = xp.concatenate(parts, axis=1)
    rows[:, 2 * chunked : 2 * chunked + tail.shape[1]] = tail
    return out


@cache
def jit_profile(formula: Formula, offload) -> Any:
    import triton

    from gpucg_kernels import triton_kernel

    source = formula.python().replace('exp2', f'exp2_{offload}' if offload else 'exp2')
    name = f"<profile {hash(source)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope = dict(vars(triton_kernel))
    exec(compile(source, name, "exec"), scope)
    return triton.jit(scope["profile"])


def constants(variant: Variant) -> dict[str, Any]:
    layout = variant.layout
    return {
        "PROFILE": jit_profile(variant.formula, variant.tile.offload), "SYMMETRIC": variant.symmetric, "COLUMNS": variant.columns,
        "FEATURES": layout.features, "ISOTROPIC": layout.isotropic, "CHUNKS": layout.chunks, "CHUNK": layout.chunk,
        "TAIL": layout.tail, "BM": variant.tile.streamed, "BN": variant.tile.resident, "TRICK": variant.tile.trick,
    }


def compile_variant(variant: Variant, capability: int) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget

    from gpucg_kernels.triton_kernel import product

    points = "*fp16" if variant.layout.tail else "*fp32"
    types = [points, points, "*fp32", "*fp16" if variant.columns >= 16 else "*fp32", "*i64", *["i32"] * 4, "fp32"]
    fixed = constants(variant)
    signature = dict(zip(product.arg_names, types + ["constexpr"] * len(fixed), strict=True))
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(types) - 1)}
    options = {"num_warps": variant.tile.warps, "num_stages": variant.tile.stages, "enable_fp_fusion": True, "maxnreg": variant.tile.maxnreg}
    source = triton.compiler.ASTSource(product, signature, fixed, aligned)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


@cache
def load(variant: Variant, device: int) -> Any:
    import cupy

    compiled = compile_variant(variant, int(cupy.cuda.Device(device).compute_capability))
    kernel = cupy.RawModule(path=compiled.metadata_group["product.cubin"]).get_function("product")
    shared = kernel.max_dynamic_shared_size_bytes = compiled.metadata.shared
    block, no_scratch = (32 * compiled.metadata.num_warps,), (np.uint64(0), np.uint64(0))
    return lambda grid, arguments: kernel(grid, block, (*arguments, *no_scratch), shared_mem=shared)


class TritonEngine:
    def __init__(self, problem: Problem, layout=None) -> None:
        self.formula, self.symmetric, self.rows = problem.formula, problem.symmetric, len(problem.x)
        self.weights = problem.weights(self.formula.rate).astype(np.float32)
        d = problem.x.shape[1]
        if problem.form == "dot":
            self.layout = layout or dot_layout(d)
            self.resident = pack_dot(problem, problem.x, self.layout, True)
            self.streamed = pack_dot(problem, problem.columns, self.layout, False)
        else:
            self.layout = Layout(features=d, isotropic=problem.isotropic)
            self.resident, self.streamed = (padded(p.T, (d, round_up(len(p), PADDING)), np.float32) for p in (problem.x, problem.columns))

    def run(self, v, tile, symmetric=True, span=SPAN, progress=None):
        import cupy as xp
        ns, nr = round_up(v.shape[1], PADDING), round_up(self.rows, PADDING)
        c = len(v)
        unit = 2.0 ** (62 - ns.bit_length())
        if c >= 16:
            packed = padded(xp.concatenate(split(v.T * 2.0**14), axis=1), (ns, 2 * c), np.float16)
            k_unit = unit / 2.0**28
        else:
            packed, k_unit = padded(v, (c, ns), np.float32), unit
        out = xp.zeros((c, nr), np.int64)
        launch = load(Variant(self.formula, self.layout, c, symmetric, tile), 0)
        step = 1 << 30
        for first in launches(range(0, nr, step), progress):
            launch((min(step, nr - first) // tile.resident, -(-ns // span)), (self.streamed, self.resident, self.weights, packed, out, *map(np.int32, (ns, nr, first, span)), np.float32(k_unit)))
        return out[:, : self.rows] / unit
