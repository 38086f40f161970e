"""The CPU product's arithmetic limit: `python -m bench.limit ROWS` prints, for each d, what `bench.products` shows.

An entry of the upper triangle takes d + 7 fused multiply-adds: d for its distance, 5 for the polynomial in the
exponential, and 2 for the sums of its row and its column. The limit is the speed if the cores did nothing else,
at the rate that they reach on multiply-adds alone. It runs as a process of its own, since Numba reads its choice of
instructions only once.
"""

import json
import sys
from functools import partial
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

from bench.baseline_product import gaussian_product
from bench.common import best_time
from bench.products import ours
from gpucg_kernels.numba_kernel import register_shape
from gpucg_kernels.simd import Simd
from gpucg_kernels.threads import in_order, thread_count

FEATURES = (3, 8, 26)
OTHER_MULTIPLY_ADDS = 7
CHAINS = 12
"""Independent sums: enough to hide the latency, and few enough for 16 registers."""
LANES = register_shape(np.dtype(np.float32))[0]
BASELINE_ROWS = 10_000


@intrinsic  # type: ignore[untyped-decorator]
def _multiply_adds(_: Any, values: Any, steps: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        simd, data = (
            Simd(builder, np.dtype(np.float32), LANES),
            context.make_array(values)(context, builder, arguments[0]).data,
        )
        places = [builder.gep(data, [arguments[1].type(chain * LANES)]) for chain in range(CHAINS)]
        sums = [simd.variable(simd.load(place)) for place in places]
        with cgutils.for_range(builder, arguments[1]):
            for total in sums:
                simd.store(total, simd.load(total) * simd.real(-0.999) + simd.real(0.3))
        for place, total in zip(places, sums, strict=True):
            simd.store(place, simd.load(total))

    return numba.void(values, steps), emit


def peak_rate(steps: int) -> float:
    """Float32 multiply-adds a second, on all threads."""
    run = numba.njit(lambda values: _multiply_adds(values, steps), nogil=True)
    work = list(np.random.default_rng(0).random((16 * thread_count(), CHAINS * LANES), np.float32))
    return len(work) * CHAINS * LANES * steps / best_time(lambda: list(in_order(run, work)), 6)


def measure(n: int) -> list[tuple[int, float, float, float]]:
    """For each d: entries of K a second, their limit, and the speed as a multiple of the baseline's."""
    rate, results = peak_rate(steps=20 * n), []
    for d in FEATURES:
        product, X, V = ours(n, d)
        speed, rows = n * n / best_time(product, 6), min(n, BASELINE_ROWS)
        baseline = rows * rows / best_time(partial(gaussian_product, X[:rows], V[:rows, 0], d**0.5))
        results.append((d, speed, 2 * rate / (d + OTHER_MULTIPLY_ADDS), speed / baseline))
    return results


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]))))
