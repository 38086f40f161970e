"""Cut a product into strips, run them, and add up their sums. The Numba and tiles engines both work this way."""

from collections.abc import Callable
from typing import NamedTuple

from gpucg_kernels.arrays import Array, namespace, on_device, round_up
from gpucg_kernels.problem import Problem, Progress
from gpucg_kernels.threads import in_order, thread_count

UNIT = 256
"""Strips begin at multiples of this."""
THREAD_WORTHY_ENTRIES = 2**21
BATCH_ENTRIES = 2**24


class Strip(NamedTuple):
    """Rows top:bottom and columns left:right. By symmetry, entries from column `mirror` on also serve as Kᵀ's."""

    top: int
    bottom: int
    left: int
    right: int
    mirror: int


def cut(problem: Problem, entries: int) -> list[Strip]:
    """This shard's strips, of about `entries` each: the upper triangle alone when K is symmetric."""
    n, m = len(problem.x), len(problem.columns)
    entries = min(entries, max(n * m // 32, 2**20))  # a small product still needs enough strips to balance
    height = min(round_up(max(entries // m, int(entries**0.5) // 8), UNIT), round_up(n, UNIT))
    width = max(round_up(entries // min(height, n), UNIT), height if problem.symmetric else UNIT)
    strips = []
    for top in range(0, n, height):
        bottom = min(top + height, n)
        for left in range(top if problem.symmetric else 0, m, width):
            right = min(left + width, m)
            strips.append(Strip(top, bottom, left, right, max(left, bottom) if problem.symmetric else right))
    if problem.shard.count > 1:
        strips.sort(key=lambda strip: (strip.top - strip.bottom) * (strip.right - strip.left))
    return strips[problem.shard.index :: problem.shard.count]


def add_up(
    strips: list[Strip], run: Callable[[Strip], tuple[Array, Array]], v: Array, rows: int, progress: Progress | None
) -> Array:
    """`run` gives a strip's sums for its rows and for its mirrored columns, one row of each per row of `v`."""
    out = namespace(v).zeros((len(v), rows))
    threaded = not on_device(v) and rows * v.size >= THREAD_WORTHY_ENTRIES
    # Handing work to a thread costs as much as a few hundred thousand entries, so small strips go in batches.
    size = (
        max(1, min(len(strips) // (6 * thread_count()), BATCH_ENTRIES * len(strips) // (rows * v.shape[1])))
        if threaded
        else 1
    )
    batches = [strips[start : start + size] for start in range(0, len(strips), size)]
    for done, results in enumerate(in_order(lambda batch: list(map(run, batch)), batches, threaded)):
        for (top, bottom, _, right, mirror), (sums, mirrored) in zip(batches[done], results, strict=True):
            out[:, top:bottom] += sums
            if mirror < right:
                out[:, mirror:right] += mirrored
        if progress:
            progress((done + 1) / len(batches))
    return out
