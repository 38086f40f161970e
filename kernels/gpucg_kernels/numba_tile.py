"""One tile of the fused CPU kernel, in two stages: its distances, and then its profile and sums.

Column points come in panels, feature-major, so that a tile is ROWS points against one panel. The numbers of
features and of product columns are run-time values, so one compiled kernel serves them all.

The distances are found one tile ahead. The profile is a long chain of dependent steps, and the CPU fills its waits
with the next tile's work.
"""

import json
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from gpucg_kernels.arrays import Array
from gpucg_kernels.formulas import Measure
from gpucg_kernels.simd import Simd, Vector

CACHE_LINE = 64
ROWS = 4
FLUSH_ROWS = 256
"""Mirrored sums move to float64 after this many terms."""

Encoding = Literal["dot", "bits", "difference"]
"""The problem's form, or the dot form on binary features that are packed into words."""
Output = Literal["product", "gap_product", "entries"]


@dataclass(frozen=True)
class Spec:
    """Everything that the machine code depends on."""

    profile: str
    rooted: bool
    """Whether `profile` takes √u. A root is slow, so it is found a tile ahead, with the distances."""
    measure: Measure
    dtype: str
    encoding: Encoding
    isotropic: bool
    sparse: bool
    lanes: int
    vectors: int
    """Per row of a tile. The tile takes half the registers."""
    output: Output = "product"

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors


class Memory(NamedTuple):
    """The arrays that tiles work on. An output is a column of the product, or a column and feature of a gap product."""

    rows: Array
    """[row, feature]"""
    panels: Array
    """[panel, feature, point]"""
    weights: Array
    """[feature]"""
    v: Array
    """[panel, column, point]"""
    v_rows: Array
    """[column, row], for the mirrored sums."""
    lane_sums: Array
    """[row, output, lane]"""
    back: Array
    """[slot, column, point]: the mirrored sums."""
    distances: Array
    """[2, row, point]: this tile's and the next one's."""
    entries: Array
    """[row, point]. Sparse points' inner products are read from here, and the output `entries` is written here."""


class _Tile:
    """Emits the code of one tile. Its values are lists with one vector for each row and part of the panel."""

    def __init__(self, literal: Any, context: Any, builder: Any, memory_type: Any, arguments: Any) -> None:
        spec = Spec(**json.loads(literal.literal_value))
        self.spec, self.context, self.builder = spec, context, builder
        self.simd = Simd(builder, np.dtype(spec.dtype), spec.lanes)
        memory, top, self.panel, self.slot = arguments
        self.types = dict(zip(Memory._fields, memory_type, strict=True))
        self.arrays = {
            name: context.make_array(kind)(context, builder, builder.extract_value(memory, index))
            for index, (name, kind) in enumerate(self.types.items())
        }
        self.index = top.type
        self.rows = [builder.add(top, self.index(r)) for r in range(ROWS)]
        self.offsets = range(0, spec.panel, spec.lanes)

    def find_distances(self) -> None:
        _align_stack(self.builder)
        u = self.by_differences() if self.spec.encoding == "difference" else self.by_dot()
        self.store(self.distances(), [self.simd.sqrt(square) for square in u] if self.spec.rooted else u)

    def finish(self, mirrored: Any) -> None:
        simd = self.simd
        scope: dict[str, Any] = {name: getattr(simd, name) for name in ("real", "sqrt", "exp2", "log2")}
        exec(self.spec.profile, scope)
        inputs = [[simd.load(pointer) for pointer in self.distances()]]
        if self.spec.measure == "overlap":
            rate = self.shared_rate() if self.spec.encoding == "bits" else simd.real(1)
            inputs.append([norms * rate for norms in self.norms()])
        k = [scope["profile"](*arguments) for arguments in zip(*inputs, strict=True)]
        if self.spec.output == "product":
            self.add_products(k, mirrored)
        elif self.spec.output == "gap_product":
            self.add_gaps(k)
        else:
            self.store(self.entries(), k)

    def by_differences(self) -> list[Vector]:
        simd, manhattan = self.simd, self.spec.measure == "manhattan"
        sums = [simd.variable(simd.real(0)) for _ in range(ROWS * self.spec.vectors)]
        with cgutils.for_range(self.builder, self.size("rows", 1)) as feature:
            weight = simd.real(1) if self.spec.isotropic else self.weight(feature.index)
            for total, (x, z) in zip(sums, self.pairs(feature.index, feature.index), strict=True):
                gap = x - z
                simd.add_to(total, abs(gap) * weight if manhattan else (gap * weight).squared())
        rate = self.shared_rate() if self.spec.isotropic else simd.real(1)
        return [simd.load(total) * rate for total in sums]

    def by_dot(self) -> list[Vector]:
        simd, bits = self.simd, self.spec.encoding == "bits"
        starts = [simd.real(0) if self.spec.measure == "overlap" else norms for norms in self.norms()]
        if self.spec.sparse:
            starts = [start + simd.load(entry) for start, entry in zip(starts, self.entries(), strict=True)]
        sums = [simd.variable(simd.real(0) if bits else start) for start in starts]
        with cgutils.for_range(self.builder, self.size("rows", 1), start=self.index(2)) as feature:
            for total, (x, z) in zip(sums, self.pairs(feature.index, feature.index), strict=True):
                if bits:
                    simd.count_common_bits(total, x, z)
                else:
                    simd.add_to(total, x * z)
        if not bits:
            return [simd.load(total) for total in sums]
        cross = [simd.real(-2) * simd.counted(simd.load(total)) for total in sums]
        # Whole numbers are exact, so they are scaled last.
        return [(start + term) * self.shared_rate() for start, term in zip(starts, cross, strict=True)]

    def add_products(self, k: list[Vector], mirrored: Any) -> None:
        simd = self.simd
        with cgutils.for_range(self.builder, self.size("v", 1)) as column:
            self.add_to_rows(column.index, k, self.v(column.index) * ROWS)
            with self.builder.if_then(mirrored):
                values = [simd.broadcast(self.at("v_rows", column.index, row)) for row in self.rows]
                for part, offset in enumerate(self.offsets):
                    terms = (a * b for a, b in zip(k[part :: self.spec.vectors], values, strict=True))
                    simd.add_to(self.at("back", self.slot, column.index, offset), *terms)

    def add_gaps(self, k: list[Vector]) -> None:
        builder, features = self.builder, self.size("rows", 1)
        with cgutils.for_range(builder, self.size("v", 1)) as column:
            weighted = [entry * value for entry, value in zip(k, self.v(column.index) * ROWS, strict=True)]
            with cgutils.for_range(builder, features) as feature:
                gaps = [x - z for x, z in self.pairs(feature.index, feature.index)]
                if self.spec.measure == "manhattan":
                    gaps = [self.simd.sign(gap) for gap in gaps]
                self.add_to_rows(builder.add(builder.mul(column.index, features), feature.index), weighted, gaps)

    def store(self, pointers: list[Any], values: list[Vector]) -> None:
        for pointer, value in zip(pointers, values, strict=True):
            self.simd.store(pointer, value)

    def add_to_rows(self, output: Any, left: list[Vector], right: list[Vector]) -> None:
        terms, step = [a * b for a, b in zip(left, right, strict=True)], self.spec.vectors
        for r, row in enumerate(self.rows):
            sums = self.at("lane_sums", self.builder.urem(row, self.index(FLUSH_ROWS)), output, 0)
            self.simd.add_to(sums, *terms[r * step : (r + 1) * step])

    def pairs(self, row_feature: Any, column_feature: Any) -> list[tuple[Vector, Vector]]:
        xs = [self.simd.broadcast(self.at("rows", row, row_feature)) for row in self.rows]
        zs = [self.simd.load(self.at("panels", self.panel, column_feature, offset)) for offset in self.offsets]
        return [(x, z) for x in xs for z in zs]

    def norms(self) -> list[Vector]:
        """The dot form's operands begin with [|x|², 1] and [1, |z|²], and the ones need no multiplying."""
        return [x + z for x, z in self.pairs(0, 1)]

    def distances(self) -> list[Any]:
        parity = self.builder.and_(self.slot, self.index(1))
        first = self.at("distances", parity, 0, 0)  # constant offsets from one pointer spare the registers
        return [self.builder.gep(first, [self.index(i * self.spec.lanes)]) for i in range(ROWS * self.spec.vectors)]

    def v(self, column: Any) -> list[Vector]:
        return [self.simd.load(self.at("v", self.panel, column, offset)) for offset in self.offsets]

    def entries(self) -> list[Any]:
        """Pointers to the tile's place in `entries`, which holds only these rows unless it is the output."""
        left = self.builder.mul(self.slot, self.index(self.spec.panel))
        rows = self.rows if self.spec.output == "entries" else range(ROWS)
        columns = [self.builder.add(left, self.index(offset)) for offset in self.offsets]
        return [self.at("entries", row, column) for row in rows for column in columns]

    def weight(self, feature: Any) -> Vector:
        return self.simd.broadcast(self.at("weights", feature))

    def shared_rate(self) -> Vector:
        """What the one weight of all features does to their sum."""
        return self.weight(0) if self.spec.measure == "manhattan" else self.weight(0).squared()

    def at(self, name: str, *indices: Any) -> Any:
        indices = tuple(self.index(index) if isinstance(index, int) else index for index in indices)
        return cgutils.get_item_pointer(self.context, self.builder, self.types[name], self.arrays[name], indices)

    def size(self, name: str, axis: int) -> Any:
        return self.builder.extract_value(self.arrays[name].shape, axis)


def _align_stack(builder: Any) -> None:
    """Without an aligned local, LLVM lets spilled vectors straddle cache lines, which costs up to a tenth."""
    local = cgutils.alloca_once(builder, ir.IntType(8))
    local.align = CACHE_LINE
    keep = ir.FunctionType(ir.VoidType(), [local.type])
    with builder.goto_entry_block():
        builder.asm(keep, "", "r", [local], side_effect=True)  # empty, but the optimiser must assume that it is read


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def find_distances(_: Any, spec: Any, memory: Any, top: Any, panel: Any, slot: Any) -> Any:
    """Begin the rows from `top` against `panel`, whose place in `back` and `entries` is `slot`. `spec` is JSON."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        _Tile(spec, context, builder, memory, arguments[1:]).find_distances()

    return numba.void(spec, memory, numba.intp, numba.intp, numba.intp), emit


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def finish_tile(_: Any, spec: Any, memory: Any, top: Any, panel: Any, slot: Any, mirrored: Any) -> Any:
    """Take a tile from its distances to its output. If `mirrored`, its transpose is summed into `back` too."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        _Tile(spec, context, builder, memory, arguments[1:-1]).finish(arguments[-1])

    return numba.void(spec, memory, numba.intp, numba.intp, numba.intp, numba.boolean), emit
