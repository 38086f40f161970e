"""One tile of the fused CPU kernel: distances, profile and sums, which never leave the registers.

Column points come in panels, feature-major, so that a tile is ROWS points against one panel. The numbers of
features and of product columns are run-time values, so one compiled kernel serves them all.
"""

import json
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

from gpucg_kernels.arrays import Array
from gpucg_kernels.formulas import Measure
from gpucg_kernels.simd import Simd, Vector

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
    entries: Array
    """[row, point]. Sparse points' inner products are read from here, and the output `entries` is written here."""


class _Tile:
    """Emits the code of one tile. Its values are lists with one vector for each row and part of the panel."""

    def __init__(self, spec: Spec, context: Any, builder: Any, memory_type: Any, arguments: Any) -> None:
        self.spec, self.context, self.builder = spec, context, builder
        self.simd = Simd(builder, np.dtype(spec.dtype), spec.lanes)
        memory, top, self.panel, self.slot, self.mirrored = arguments
        self.types = dict(zip(Memory._fields, memory_type, strict=True))
        self.arrays = {
            name: context.make_array(kind)(context, builder, builder.extract_value(memory, index))
            for index, (name, kind) in enumerate(self.types.items())
        }
        self.index = top.type
        self.rows = [builder.add(top, self.index(r)) for r in range(ROWS)]
        self.offsets = range(0, spec.panel, spec.lanes)

    def emit(self) -> None:
        scope: dict[str, Any] = {name: getattr(self.simd, name) for name in ("real", "sqrt", "exp2", "log2")}
        exec(self.spec.profile, scope)
        inputs = [self.by_differences()] if self.spec.encoding == "difference" else self.by_inner_products()
        k = [scope["profile"](*arguments) for arguments in zip(*inputs, strict=True)]
        {"product": self.add_products, "gap_product": self.add_gaps, "entries": self.store}[self.spec.output](k)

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

    def by_inner_products(self) -> list[list[Vector]]:
        """The profile's inputs. The operands begin with [|x|², 1] and [1, |z|²], and the ones need no multiplying."""
        simd, overlap, bits = self.simd, self.spec.measure == "overlap", self.spec.encoding == "bits"
        starts = [simd.real(0) if overlap else x + z for x, z in self.pairs(0, 1)]
        if self.spec.sparse:
            starts = [start + simd.load(entry) for start, entry in zip(starts, self.entries(), strict=True)]
        sums = [simd.variable(simd.real(0) if bits else start) for start in starts]
        with cgutils.for_range(self.builder, self.size("rows", 1), start=self.index(2)) as feature:
            for total, (x, z) in zip(sums, self.pairs(feature.index, feature.index), strict=True):
                if bits:
                    simd.count_common_bits(total, x, z)
                else:
                    simd.add_to(total, x * z)
        u, rate = [simd.load(total) for total in sums], simd.real(1)
        if bits:  # whole numbers, which are exact until they are scaled
            rate = self.shared_rate()
            u = [(start + simd.real(-2) * simd.counted(count)) * rate for start, count in zip(starts, u, strict=True)]
        return [u, [(x + z) * rate for x, z in self.pairs(0, 1)]] if overlap else [u]

    def add_products(self, k: list[Vector]) -> None:
        simd = self.simd
        with cgutils.for_range(self.builder, self.size("v", 1)) as column:
            self.add_to_rows(column.index, k, self.v(column.index) * ROWS)
            with self.builder.if_then(self.mirrored):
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

    def store(self, k: list[Vector]) -> None:
        for pointer, entry in zip(self.entries(), k, strict=True):
            self.simd.store(pointer, entry)

    def add_to_rows(self, output: Any, left: list[Vector], right: list[Vector]) -> None:
        terms, step = [a * b for a, b in zip(left, right, strict=True)], self.spec.vectors
        for r, row in enumerate(self.rows):
            sums = self.at("lane_sums", self.builder.urem(row, self.index(FLUSH_ROWS)), output, 0)
            self.simd.add_to(sums, *terms[r * step : (r + 1) * step])

    def pairs(self, row_feature: Any, column_feature: Any) -> list[tuple[Vector, Vector]]:
        xs = [self.simd.broadcast(self.at("rows", row, row_feature)) for row in self.rows]
        zs = [self.simd.load(self.at("panels", self.panel, column_feature, offset)) for offset in self.offsets]
        return [(x, z) for x in xs for z in zs]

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


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def tile(_: Any, spec: Any, memory: Any, top: Any, panel: Any, slot: Any, mirrored: Any) -> Any:
    """Run the rows from `top` against `panel`, whose place in `back` and `entries` is `slot`. `spec` is JSON."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        _Tile(Spec(**json.loads(spec.literal_value)), context, builder, memory, arguments[1:]).emit()

    return numba.void(spec, memory, numba.intp, numba.intp, numba.intp, numba.boolean), emit
