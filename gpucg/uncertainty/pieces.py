"""Work on rows a piece at a time, so that temporaries stay in cache, or fill a device."""

from collections.abc import Callable

from gpucg_kernels.arrays import Array, namespace, on_device
from gpucg_kernels.threads import in_order

HOST_ENTRIES, DEVICE_ENTRIES = 2**18, 2**25


def pieces(x: Array, entries_per_row: int) -> list[slice]:
    step = max(1, (DEVICE_ENTRIES if on_device(x) else HOST_ENTRIES) // entries_per_row)
    return [slice(start, start + step) for start in range(0, x.shape[0], step)]


def in_pieces(function: Callable[[slice], Array], x: Array, entries_per_row: int) -> Array:
    return namespace(x).concatenate(list(in_order(function, pieces(x, entries_per_row), not on_device(x))))
