"""The fused CPU kernel: the loops that take tiles over a strip, and move their sums to float64."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numba.core.registry import cpu_target

from gpucg_kernels import loops, numba_tile, simd
from gpucg_kernels.arrays import Array
from gpucg_kernels.compiling import jit
from gpucg_kernels.loops import sparse_inner_products
from gpucg_kernels.numba_tile import FLUSH_ROWS, ROWS, Memory, Spec, find_distances, finish_tile

FLUSH_COLUMNS = 4096
"""Rows' sums move to float64 after this many terms."""


def register_shape(dtype: np.dtype[Any]) -> tuple[int, int]:
    """Lanes and vectors for the CPU that Numba compiles for."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    size = 64 if "+avx512f" in features else 32 if "+avx" in features else 16
    return size // dtype.itemsize, 2 if "x86" in triple and size < 64 else 4


@cache
def compile_strip(spec: Spec) -> Callable[..., None]:
    text, lanes, panel = json.dumps(asdict(spec)), spec.lanes, spec.panel
    is_sparse, keeps_entries = spec.sparse, spec.output == "entries"

    def strip(
        memory: Memory, rare: Any, corner: tuple[int, int], first_mirrored: int, sums: Array, mirrored: Array
    ) -> None:
        """`rare` is the sparse part of all the points, among which this strip begins at `corner`."""
        count, panels, lane_sums, back = len(memory.rows), len(memory.panels), memory.lane_sums, memory.back
        block = len(back)  # as many panels as stay in cache while the rows pass by
        for top in range(0, count, FLUSH_ROWS):
            bottom, unflushed = min(top + FLUSH_ROWS, count), 0
            for left in range(0, panels, block):
                right = min(left + block, panels)
                for i in range(top, bottom, ROWS):
                    if is_sparse:
                        entries = memory.entries[i : i + ROWS] if keeps_entries else memory.entries
                        sparse_inner_products(entries, rare[0], rare[1], corner[0] + i, corner[1] + left * panel)
                    for p in range(left, right + 1):
                        if p < right:
                            find_distances(text, memory, i, p, p - left)
                        if p > left:
                            finish_tile(text, memory, i, p - 1, p - 1 - left, p > first_mirrored)
                for p in range(max(left, first_mirrored), right):
                    for c in range(len(sums)):
                        target, source = mirrored[c, (p - first_mirrored) * panel :], back[p - left, c]
                        for j in range(panel):
                            target[j] += source[j]
                            source[j] = 0
                unflushed += block * panel
                if unflushed >= FLUSH_COLUMNS or right == panels:
                    unflushed = 0
                    for i in range(top, bottom):
                        for c in range(len(sums)):
                            total = 0.0
                            for lane in range(lanes):
                                total += lane_sums[i - top, c, lane]
                            sums[c, i] += total
                    lane_sums[:] = 0

    # A name per spec gives each its own cache files, so processes that compile at once cannot mix them up.
    sources = b"".join(Path(str(module.__file__)).read_bytes() for module in (loops, numba_tile, simd))
    strip.__qualname__ = "strip_" + hashlib.sha256(text.encode() + sources).hexdigest()[:16]
    return jit(strip)
