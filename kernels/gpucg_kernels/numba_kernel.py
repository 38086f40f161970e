"""The fused CPU kernel: distances, profile and both sums for a tile that never leaves the registers.

Column points come in panels, feature-major, so that a tile is ROWS points against one panel. The numbers of
features and of product columns are run-time values, so one compiled kernel serves them all.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from gpucg_kernels import simd as simd_module
from gpucg_kernels.simd import Simd

ROWS = 4
FLUSH_ROWS, FLUSH_COLUMNS = 256, 4096
"""Sums move to float64 after this many terms."""


@dataclass(frozen=True)
class Spec:
    """Everything that the machine code depends on."""

    profile: str
    dtype: str
    form: str
    isotropic: bool
    lanes: int
    vectors: int
    """Per row of a tile. The tile takes half the registers."""

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors


def register_shape(dtype: np.dtype[Any]) -> tuple[int, int]:
    """Lanes and vectors for the CPU that Numba compiles for."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    size = 64 if "+avx512f" in features else 32 if "+avx" in features else 16
    return size // dtype.itemsize, 2 if "x86" in triple and size < 64 else 4


def emit_tile(spec: Spec, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    simd = Simd(builder, np.dtype(spec.dtype), spec.lanes)
    rows, panels, weights, v, v_rows, lane_sums, back = range(7)
    i, p, q, mirror = arguments[8:]
    arrays = [
        context.make_array(kind)(context, builder, value)
        for kind, value in zip(signature.args[1:8], arguments[1:8], strict=True)
    ]

    def at(array: int, *indices: Any) -> Any:
        indices = tuple(i.type(index) if isinstance(index, int) else index for index in indices)
        return cgutils.get_item_pointer(context, builder, signature.args[array + 1], arrays[array], indices)

    def size(array: int, axis: int) -> Any:
        return builder.extract_value(arrays[array].shape, axis)

    row_indices = [builder.add(i, i.type(r)) for r in range(ROWS)]
    offsets = range(0, spec.panel, spec.lanes)

    def operands(row_feature: Any, column_feature: Any) -> list[Any]:
        xs = [simd.broadcast(at(rows, row, row_feature)) for row in row_indices]
        zs = [simd.load(at(panels, p, column_feature, offset)) for offset in offsets]
        return [(x, z) for x in xs for z in zs]

    dot = spec.form == "dot"
    # The dot form's operands begin with [|x|², 1] and [1, |z|²], and the ones need no multiplying.
    distances = [simd.variable(x + z if dot else simd.real(0)) for x, z in operands(0, int(dot))]
    with cgutils.for_range(builder, size(rows, 1), start=i.type(2 * dot)) as feature:
        for u, (x, z) in zip(distances, operands(feature.index, feature.index), strict=True):
            if not dot:
                x = z = x - z if spec.isotropic else (x - z) * simd.broadcast(at(weights, feature.index))
            simd.store(u, simd.load(u) + x * z)

    scope: dict[str, Any] = {name: getattr(simd, name) for name in ("real", "sqrt", "exp2", "log2")}
    exec(spec.profile, scope)
    weight = simd.broadcast(at(weights, 0))
    rate = weight * weight if spec.isotropic and not dot else simd.real(1)
    entries = [scope["profile"](simd.load(u) * rate) for u in distances]
    k = [entries[r * spec.vectors : (r + 1) * spec.vectors] for r in range(ROWS)]

    with cgutils.for_range(builder, size(v, 1)) as column:
        c = column.index
        values = [simd.load(at(v, p, c, offset)) for offset in offsets]
        for r in range(ROWS):
            sums = at(lane_sums, builder.urem(row_indices[r], i.type(FLUSH_ROWS)), c, 0)
            simd.store(sums, sum((a * b for a, b in zip(k[r], values, strict=True)), simd.load(sums)))
        with builder.if_then(mirror):
            values = [simd.broadcast(at(v_rows, c, row)) for row in row_indices]
            for j, offset in enumerate(offsets):
                sums = at(back, q, c, offset)
                simd.store(sums, sum((k[r][j] * values[r] for r in range(ROWS)), simd.load(sums)))


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def tile(_: Any, spec: Any, rows: Any, panels: Any, weights: Any, v: Any, v_rows: Any, lane_sums: Any, back: Any,
         i: Any, p: Any, q: Any, mirror: Any) -> Any:  # fmt: skip
    """Add rows i… against panel p into `lane_sums` and, if `mirror`, the transposed tile into `back[q]`."""
    indices = (numba.intp, numba.intp, numba.intp, numba.boolean)
    signature = numba.void(spec, rows, panels, weights, v, v_rows, lane_sums, back, *indices)
    return signature, lambda *emitting: emit_tile(Spec(**json.loads(spec.literal_value)), *emitting)


@cache
def compile_strip(spec: Spec) -> Callable[..., None]:
    text, lanes, panel = json.dumps(asdict(spec)), spec.lanes, spec.panel

    def strip(rows: Any, panels: Any, weights: Any, v: Any, v_rows: Any, lane_sums: Any, back: Any,
              first_mirrored: int, sums: Any, mirrored: Any) -> None:  # fmt: skip
        block = len(back)  # as many panels as stay in the first-level cache while the rows pass by
        for top in range(0, len(rows), FLUSH_ROWS):
            bottom, unflushed = min(top + FLUSH_ROWS, len(rows)), 0
            for left in range(0, len(panels), block):
                right = min(left + block, len(panels))
                for i in range(top, bottom, ROWS):
                    for p in range(left, right):
                        tile(
                            text, rows, panels, weights, v, v_rows, lane_sums, back, i, p, p - left, p >= first_mirrored
                        )
                for p in range(max(left, first_mirrored), right):
                    for c in range(len(sums)):
                        target, source = mirrored[c, (p - first_mirrored) * panel :], back[p - left, c]
                        for j in range(panel):
                            target[j] += source[j]
                            source[j] = 0
                unflushed += block * panel
                if unflushed >= FLUSH_COLUMNS or right == len(panels):
                    unflushed = 0
                    for i in range(top, bottom):
                        for c in range(len(sums)):
                            total = 0.0
                            for lane in range(lanes):
                                total += lane_sums[i - top, c, lane]
                                lane_sums[i - top, c, lane] = 0
                            sums[c, i] += total

    # A name per spec gives each its own cache files, so processes that compile at once cannot mix them up.
    sources = Path(simd_module.__file__).read_bytes()
    strip.__qualname__ = "strip_" + hashlib.sha256(text.encode() + sources).hexdigest()[:16]
    options = {"nogil": True, "fastmath": {"reassoc"}, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        compiled: Callable[..., None] = numba.njit(strip, cache=True, **options)
    except RuntimeError:  # nowhere to write a cache
        compiled = numba.njit(strip, **options)
    return compiled
