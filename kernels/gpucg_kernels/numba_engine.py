"""Backend `numba`: lays the points out for the fused CPU kernel and runs it on strips."""

import math
from typing import Any

import numpy as np

from gpucg_kernels.arrays import Array, padded, round_up
from gpucg_kernels.numba_kernel import FLUSH_ROWS, ROWS, Spec, compile_strip, register_shape
from gpucg_kernels.problem import Problem, Progress
from gpucg_kernels.strips import Strip, add_up, cut

CACHE_BYTES = 24 * 1024
"""Most of a first-level cache."""
STRIP_WORK = 2**29
"""Entries times operations per entry: some milliseconds, so that threads balance and Ctrl-C is prompt."""


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Zeros that begin on a cache line, since a vector that straddles two costs double."""
    size = math.prod(shape)
    raw = np.zeros(size + 64 // dtype.itemsize, dtype)
    start = -raw.ctypes.data % 64 // dtype.itemsize
    return raw[start : start + size].reshape(shape)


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
        self.count = len(problem.x)
        self.spec = Spec(formula.python(), dtype.name, problem.form, problem.isotropic, *register_shape(dtype))
        x, z = problem.operands(formula.rate)
        self.rows = padded(x, (round_up(len(x), ROWS), x.shape[1]), dtype) if len(x) % ROWS else x
        self.panels = to_panels(z, self.spec.panel, dtype)
        self.weights = problem.weights(formula.rate).astype(dtype)
        self.strips = cut(problem, STRIP_WORK // min(x.shape[1] + 12, 128))

    def product(self, v: Array, progress: Progress | None = None) -> Array:
        kernel, dtype, panel = compile_strip(self.spec), self.rows.dtype, self.spec.panel
        v_panels = to_panels(v.T, panel, dtype)
        column_bytes = (self.rows.shape[1] + 2 * len(v)) * dtype.itemsize
        block = max(1, CACHE_BYTES // column_bytes // panel)

        def run(strip: Strip) -> tuple[Array, Array]:
            top, bottom, left, right, mirror = strip
            rows = self.rows[top : round_up(bottom, ROWS)]
            first, first_mirrored, end = (-(-column // panel) for column in (left, mirror, right))
            sums, mirrored = np.zeros((len(v), len(rows))), np.zeros((len(v), (end - first_mirrored) * panel))
            v_rows = v[:, top : bottom if mirror < right else top].astype(dtype, order="C")
            scratch = (
                aligned_zeros((min(FLUSH_ROWS, len(rows)), len(v), self.spec.lanes), dtype),
                aligned_zeros((block, len(v), panel), dtype),
            )
            points = rows, self.panels[first:end], self.weights
            kernel(*points, v_panels[first:end], v_rows, *scratch, first_mirrored - first, sums, mirrored)
            return sums[:, : bottom - top], mirrored[:, : right - mirror]

        return add_up(self.strips, run, v, self.count, progress)
