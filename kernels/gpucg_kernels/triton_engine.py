"""Backend `triton`: float32 products whose distances come from the tensor cores."""

import math

import numpy as np

from gpucg_kernels import triton_build
from gpucg_kernels.arrays import Array, namespace, padded, round_up
from gpucg_kernels.dense import diagonal
from gpucg_kernels.formulas import is_radial
from gpucg_kernels.launching import engine_errors, launches
from gpucg_kernels.problem import Problem, Progress
from gpucg_kernels.triton_build import MANY_COLUMNS, Launch, Layout, Tile, Variant

PADDING = 256
"""Point counts are padded to a multiple of every tile size, so the kernel needs no masks."""
SPAN = 16384
"""The most points that one program streams. It bounds the float32 sums."""
PROGRAMS = 8192
"""Work is cut into at least this many programs where it can be, so that they balance."""
LAUNCH_WORK = 3e13
"""Entries times `Layout.work` in one launch: about a tenth of a second on an H100."""
HALF_RANGE = 2.0**14
"""Lifts values of at most 1 clear of float16's subnormals before they are split."""
PACKED_AT_ONCE = 2**24


def split(x: Array) -> tuple[Array, Array]:
    high = x.astype(np.float16)
    return high, (x - high).astype(np.float16)


def pack_dot(problem: Problem, points: Array, layout: Layout, resident: bool) -> Array:
    """Float16 rows such that a resident one times a streamed one is −u, to float32's accuracy."""
    norm_factor = -0.5 if is_radial(problem.profile) else 0.0  # other measures leave the norms out of u
    xp, chunked = namespace(points), layout.chunks * layout.chunk
    out = xp.zeros((round_up(len(points), PADDING), 2 * chunked + layout.tail), np.float16)
    step = max(1, PACKED_AT_ONCE // points.shape[1])
    for start in range(0, len(points), step):
        x, norms = problem.scaled(points[start : start + step], 2 * problem.formula.rate)
        rows, (high, low), (norm_high, norm_low) = (
            out[start : start + len(x)],
            split(x),
            split(norm_factor * norms[:, None]),
        )
        if chunked:
            halves = [padded(half[:, :chunked], (len(x), chunked), np.float16) for half in (high, low)]
            pairs = xp.stack([half.reshape(len(x), layout.chunks, layout.chunk) for half in halves], axis=2)
            rows[:, : 2 * chunked] = pairs.reshape(len(x), -1)
        high, low, one = high[:, chunked:], low[:, chunked:], xp.ones_like(norm_high)
        small = (high, low, norm_low, one) if resident else (low, high, one, norm_low)
        large = (high, norm_high, one) if resident else (high, one, norm_high)
        tail = xp.concatenate(small + large, axis=1)
        rows[:, 2 * chunked : 2 * chunked + tail.shape[1]] = tail
    return out


def column_groups(columns: int) -> list[tuple[int, int]]:
    """The first column and the compiled width of each launch."""
    if columns <= 2:
        return [(0, columns)]
    return [(c, max(MANY_COLUMNS, 1 << (min(columns - c, 64) - 1).bit_length())) for c in range(0, columns, 64)]


class TritonEngine:
    tile: Tile | None = None
    """Set to try a tile other than the usual choice."""

    def __init__(self, problem: Problem) -> None:
        self.formula, self.symmetric, self.shard = problem.formula, problem.symmetric, problem.shard
        (self.rows, d), sides = problem.x.shape, (problem.x, problem.columns)
        self.weights = problem.weights(self.formula.rate).astype(np.float32)
        if problem.form == "dot":
            self.layout = Layout.for_dot(d)
            self.resident, self.streamed = (pack_dot(problem, sides[i], self.layout, i == 0) for i in range(2))
            if self.formula.measure == "overlap":
                norms = (self.formula.rate * problem.squared_radii(points) for points in sides)
                padded_norms = [padded(part, (round_up(len(part), PADDING),), np.float32) for part in norms]
                self.weights = namespace(problem.x).concatenate(padded_norms)
        else:
            self.layout = Layout(features=d, isotropic=problem.isotropic)
            self.resident, self.streamed = (padded(p.T, (d, round_up(len(p), PADDING)), np.float32) for p in sides)
        extremes = [np.zeros((1, 1))] if is_radial(problem.profile) else [problem.scaled(p, 1.0)[0] for p in sides]
        largest = max(float(abs(diagonal(problem.profile, points)).max()) for points in extremes)
        self.peak = 2.0 ** math.ceil(math.log2(largest or 1))
        self.resolution = self.peak * 2.0**-39 * len(problem.columns) ** 0.5
        """The absolute error that float16's range leaves in a sum, however small the entries are."""

    def variant(self, width: int) -> Variant:
        import cupy

        tile = self.tile or triton_build.choose_tile(self.layout, width, int(cupy.cuda.Device().compute_capability))
        return Variant(self.formula, self.layout, width, self.symmetric, tile)

    def load(self, variant: Variant, device: int) -> Launch:
        return triton_build.load(variant, device)

    def prepare(self, columns: int) -> list[Launch]:
        """Compile what a product with this many columns will launch."""
        import cupy

        with engine_errors():
            return [self.load(self.variant(width), cupy.cuda.Device().id) for _, width in column_groups(columns)]

    def product(self, v: Array, progress: Progress | None = None) -> Array:
        import cupy

        n_resident, n_streamed = round_up(self.rows, PADDING), round_up(v.shape[1], PADDING)
        unit = 2.0 ** (62 - n_streamed.bit_length()) / self.peak
        groups, work = column_groups(len(v)), []
        out = cupy.zeros((sum(groups[-1]), n_resident), np.int64)
        for (first, width), launch in zip(groups, self.prepare(len(v)), strict=True):
            group, tile = v[first : first + width], self.variant(width).tile
            if width >= MANY_COLUMNS:
                packed = cupy.concatenate(split(padded(group.T * HALF_RANGE, (n_streamed, width), float)), axis=1)
                scalars = (unit * self.peak / HALF_RANGE**2, HALF_RANGE / self.peak)
            else:
                packed, scalars = padded(group, (width, n_streamed), np.float32), (unit, 1.0)
            # Every launch, and every rank, takes blocks from all over the triangle, so they have equal work.
            blocks = n_resident // tile.resident
            cost = n_resident * n_streamed * (self.layout.work + 128 + 8 * width) / (1 + self.symmetric)
            stride = self.shard.count * math.ceil(cost / LAUNCH_WORK / self.shard.count)
            span = min(round_up(-(-blocks // stride) * n_streamed // PROGRAMS + 1, PADDING), SPAN)
            for block in range(self.shard.index, min(stride, blocks), self.shard.count):
                grid = (len(range(block, blocks, stride)), -(-n_streamed // span))
                arrays = (self.streamed, self.resident, self.weights, packed, out[first : first + width])
                sizes = map(np.int32, (n_streamed, n_resident, span, block, stride))
                work.append((launch, grid, (*arrays, *sizes, *map(np.float32, scalars))))
        for launch, grid, arguments in launches(work, progress):
            with engine_errors():
                launch(grid, arguments)
        return out[: len(v), : self.rows] / unit
