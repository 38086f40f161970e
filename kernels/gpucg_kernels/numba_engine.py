"""Backend `numba`: lays the points out for the fused CPU kernel and runs it on strips."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpucg_kernels.arrays import Array, padded, round_up
from gpucg_kernels.numba_kernel import compile_strip, register_shape
from gpucg_kernels.numba_operands import operands
from gpucg_kernels.numba_tile import CACHE_LINE, FLUSH_ROWS, ROWS, Memory, Spec
from gpucg_kernels.problem import Problem, Progress
from gpucg_kernels.strips import Extent, Strip, add_up, by_tiles

CACHE_BYTES = 24 * 1024
"""Most of a first-level cache."""
STRIP_WORK = 2**29
"""Entries times operations per entry: some milliseconds, so that threads balance and Ctrl-C is prompt."""
PROFILE_OPERATIONS = 10
LEAST_STRIP = 2048**2
"""Entries. However costly each is, a strip needs this many to repay its own sums."""
SPARSE_COLUMNS, SPARSE_BYTES = 2**14, 2**21
"""A sparse row searches the postings once for each block of columns, so those are as large as outer caches allow."""
BLAS_COLUMNS = 64
"""From this many columns on, their sums outgrow the first-level cache, and it is faster to hand tiles of K to BLAS."""
BLAS_SIDE = 512
GAP_OUTPUTS = 128
"""Columns times features in one pass of a gap product."""


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array that begins on a cache line, since a vector that straddles two costs double."""
    size = math.prod(shape)
    raw = np.empty(size + CACHE_LINE // dtype.itemsize, dtype)
    start = -raw.ctypes.data % CACHE_LINE // dtype.itemsize
    return raw[start : start + size].reshape(shape)


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    zeros = aligned_empty(shape, dtype)
    zeros.fill(0)
    return zeros


def to_panels(points: Array, panel: int, dtype: np.dtype[Any]) -> Array:
    """[panel, feature, point in the panel], filled out with zeros."""
    whole, rest = divmod(len(points), panel)
    width = points.shape[1]
    out = aligned_zeros((whole + bool(rest), width, panel), dtype)
    out[:whole] = points[: whole * panel].reshape(whole, panel, width).swapaxes(1, 2)
    if rest:
        out[whole, :, :rest] = points[whole * panel :].T
    return out


class NumbaEngine:
    def __init__(self, problem: Problem) -> None:
        formula, dtype = problem.formula, problem.dtype
        encoding, x, z, weights, self.rare = operands(problem)
        layout = (encoding, problem.isotropic, bool(self.rare), *register_shape(dtype))
        of_root = formula.python_of_root()
        self.spec = Spec(of_root or formula.python(), bool(of_root), formula.measure, dtype.name, *layout)
        self.tile_spec = replace(self.spec, output="entries")
        self.count, self.dtype, self.weights = len(x), dtype, weights.astype(dtype)
        self.rows = padded(x, (round_up(len(x), ROWS), x.shape[1]), dtype) if len(x) % ROWS else x
        self.panels = to_panels(z, self.spec.panel, dtype)
        self.extent = Extent.of(problem)

    def product(self, v: Array, progress: Progress | None = None) -> Array:
        strips = self._strips(len(v))
        if len(v) >= BLAS_COLUMNS:
            return by_tiles(self._tile, BLAS_SIDE, strips, v.astype(self.dtype), self.count, progress)
        run = partial(self._sums, self.spec, v, to_panels(v.T, self.spec.panel, self.dtype), len(v))
        return add_up(strips, run, np.zeros((len(v), self.count)), progress)

    def gap_product(self, v: Array) -> Array:
        spec, features = replace(self.spec, output="gap_product"), self.rows.shape[1]
        out, step = np.zeros((len(v), features, self.count)), max(1, GAP_OUTPUTS // features)
        for first in range(0, len(v), step):
            group = v[first : first + step]
            run = partial(self._sums, spec, group, to_panels(group.T, spec.panel, self.dtype), len(group) * features)
            add_up(self._strips(len(group)), run, out[first : first + step].reshape(-1, self.count))
        return out

    def _strips(self, columns: int) -> list[Strip]:
        operations = self.rows.shape[1] + PROFILE_OPERATIONS + 2 * columns
        return self.extent.cut(max(STRIP_WORK // operations, LEAST_STRIP), columns)

    def _sums(self, spec: Spec, v: Array, v_panels: Array, outputs: int, strip: Strip) -> tuple[Array, Array]:
        top, bottom, left, right, mirror = strip
        dtype, panel = self.dtype, spec.panel
        rows = self.rows[top : round_up(bottom, ROWS)]
        first, first_mirrored, end = (-(-column // panel) for column in (left, mirror, right))
        column_bytes = (rows.shape[1] + 2 * len(v)) * dtype.itemsize
        block_columns = CACHE_BYTES // column_bytes
        if spec.sparse:
            block_columns = min(SPARSE_COLUMNS, SPARSE_BYTES // column_bytes)
        block = max(1, min(block_columns // panel, end - first))
        memory = Memory(
            rows,
            self.panels[first:end],
            self.weights,
            v_panels[first:end],
            v_rows=v[:, top : bottom if mirror < right else top].astype(dtype, order="C"),
            lane_sums=aligned_zeros((min(FLUSH_ROWS, len(rows)), outputs, spec.lanes), dtype),
            back=aligned_zeros((block, len(v), panel), dtype),
            distances=aligned_empty((2, ROWS, panel), dtype),
            entries=aligned_empty((ROWS, block * panel * spec.sparse), dtype),
        )
        sums, mirrored = np.zeros((outputs, len(rows))), np.zeros((outputs, (end - first_mirrored) * panel))
        compile_strip(spec)(memory, self.rare, (top, left), first_mirrored - first, sums, mirrored)
        return sums[:, : bottom - top], mirrored[:, : right - mirror]

    def _tile(self, rows: slice, columns: slice) -> Array:
        spec = self.tile_spec
        x = self.rows[rows.start : round_up(rows.stop, ROWS)]
        panels = self.panels[columns.start // spec.panel : -(-columns.stop // spec.panel)]
        entries = aligned_empty((len(x), len(panels) * spec.panel), self.dtype)
        no_v, no_sums = np.empty((len(panels), 0, spec.panel), self.dtype), np.empty((0, 0))
        distances = aligned_empty((2, ROWS, spec.panel), self.dtype)
        memory = Memory(x, panels, self.weights, no_v, entries[:0], no_v, no_v, distances, entries)
        compile_strip(spec)(memory, self.rare, (rows.start, columns.start), len(panels), no_sums, no_sums)
        return entries[: rows.stop - rows.start, : columns.stop - columns.start]
