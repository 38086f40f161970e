"""Cut a product into strips, run them, and add up their sums. The Numba and tiles engines both work this way."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpucg_kernels.arrays import Array, namespace, on_device, round_up
from gpucg_kernels.problem import Problem, Progress, Shard
from gpucg_kernels.threads import in_order, thread_count

UNIT = 256
"""Strips begin at multiples of this."""
ROWS_PER_OUTPUT = 64
THREAD_WORTHY_ENTRIES = 2**21
BATCH_ENTRIES = 2**24


class Strip(NamedTuple):
    """Rows top:bottom and columns left:right. By symmetry, entries from column `mirror` on also serve as Kᵀ's."""

    top: int
    bottom: int
    left: int
    right: int
    mirror: int


class Extent(NamedTuple):
    """As much of a problem as its strips depend on."""

    rows: int
    columns: int
    symmetric: bool
    shard: Shard

    @classmethod
    def of(cls, problem: Problem) -> "Extent":
        return cls(problem.x.shape[0], problem.columns.shape[0], problem.symmetric, problem.shard)

    def cut(self, entries: int, outputs: int) -> list[Strip]:
        """This shard's strips, of about `entries` each: the upper triangle alone when K is symmetric.

        A strip's sums cost in proportion to its width and to the `outputs`, so more of those make it squarer.
        """
        n, m, symmetric, shard = self
        entries = min(entries, max(n * m // 32, 2**20))  # a small product still needs enough strips to balance
        side = int(entries**0.5)
        height = max(entries // m, side // 8, min(ROWS_PER_OUTPUT * outputs, side, n // 8))
        height = min(round_up(height, UNIT), round_up(n, UNIT))
        width = max(round_up(entries // min(height, n), UNIT), height if symmetric else UNIT)
        strips = []
        for top in range(0, n, height):
            bottom = min(top + height, n)
            for left in range(top if symmetric else 0, m, width):
                right = min(left + width, m)
                strips.append(Strip(top, bottom, left, right, max(left, bottom) if symmetric else right))
        if shard.count > 1:
            strips.sort(key=lambda strip: (strip.top - strip.bottom) * (strip.right - strip.left))
        return strips[shard.index :: shard.count]


def by_tiles(
    tile: Callable[[slice, slice], Array],
    side: int,
    strips: list[Strip],
    v: Array,
    rows: int,
    progress: Progress | None,
) -> Array:
    """The product, by forming each square tile of K and leaving the rest to BLAS. `v` has the tiles' precision."""
    xp = namespace(v)

    def run(strip: Strip) -> tuple[Array, Array]:
        top, bottom, left, right, mirror = strip
        sums, mirrored = xp.zeros((len(v), bottom - top), v.dtype), xp.zeros((len(v), right - mirror), v.dtype)
        with np.errstate(all="ignore"):  # the guard finds overflow
            for i in range(top, bottom, side):
                band = slice(i, min(i + side, bottom))
                for begin, end in ((left, mirror), (mirror, right)):
                    for j in range(begin, end, side):
                        columns = slice(j, min(j + side, end))
                        entries = tile(band, columns)
                        sums[:, i - top : i - top + side] += v[:, columns] @ entries.T
                        if j >= mirror:
                            mirrored[:, j - mirror : j - mirror + side] += v[:, band] @ entries
        return sums, mirrored

    return add_up(strips, run, xp.zeros((len(v), rows)), progress)


def add_up(
    strips: list[Strip], run: Callable[[Strip], tuple[Array, Array]], out: Array, progress: Progress | None = None
) -> Array:
    """`run` gives a strip's sums for its rows and for its mirrored columns, one row of each per row of `out`."""
    entries = sum((strip.bottom - strip.top) * (2 * strip.right - strip.left - strip.mirror) for strip in strips)
    work = len(out) * entries
    threaded = not on_device(out) and work >= THREAD_WORTHY_ENTRIES
    # Handing work to a thread costs as much as a few hundred thousand entries, so small strips go in batches.
    size = max(1, min(len(strips) // (6 * thread_count()), BATCH_ENTRIES * len(strips) // work)) if threaded else 1
    batches = [strips[start : start + size] for start in range(0, len(strips), size)]
    for done, results in enumerate(in_order(lambda batch: list(map(run, batch)), batches, threaded)):
        for (top, bottom, _, right, mirror), (sums, mirrored) in zip(batches[done], results, strict=True):
            out[:, top:bottom] += sums
            if mirror < right:
                out[:, mirror:right] += mirrored
        if progress:
            progress((done + 1) / len(batches))
    return out
