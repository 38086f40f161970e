"""SIMD registers as Python values, for use inside a Numba intrinsic.

LLVM's own vectoriser cannot keep a tile of distances in registers through the profile and both sums, so the Numba
engine spells its vectors out. The operations compile for any CPU: all but `_scaled` are LLVM's portable ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

FUSED = ("contract", "nsz")
AVX512_BITS = 512


@dataclass(frozen=True)
class Vector:
    simd: Simd
    value: Any

    def _apply(self, operation: Callable[..., Any], other: Vector) -> Vector:
        return Vector(self.simd, operation(self.value, other.value, flags=FUSED))

    def __add__(self, other: Vector) -> Vector:
        return self._apply(self.simd.builder.fadd, other)

    def __sub__(self, other: Vector) -> Vector:
        return self._apply(self.simd.builder.fsub, other)

    def __mul__(self, other: Vector) -> Vector:
        return self._apply(self.simd.builder.fmul, other)

    def __truediv__(self, other: Vector) -> Vector:
        return self._apply(self.simd.builder.fdiv, other)

    def __abs__(self) -> Vector:
        return Vector(self.simd, self.simd.call("fabs", self.value))

    def squared(self) -> Vector:
        return self * self


class Simd:
    """Emits operations on vectors of `lanes` floats. Its `real`, `sqrt`, `exp2` and `log2` run a traced formula."""

    def __init__(self, builder: Any, dtype: np.dtype[Any], lanes: int) -> None:
        self.builder, self.lanes, self.info = builder, lanes, np.finfo(dtype)
        self.single = dtype == np.float32
        self.floats = ir.VectorType(ir.FloatType() if self.single else ir.DoubleType(), lanes)
        self.integers = ir.VectorType(ir.IntType(self.info.bits), lanes)

    def real(self, number: float) -> Vector:
        return Vector(self, ir.Constant(self.floats, [float(number)] * self.lanes))

    def load(self, pointer: Any) -> Vector:
        return Vector(self, self.builder.load(self._as_vector(pointer), typ=self.floats, align=self.info.bits // 8))

    def store(self, pointer: Any, x: Vector) -> None:
        self.builder.store(x.value, self._as_vector(pointer), align=self.info.bits // 8)

    def broadcast(self, pointer: Any) -> Vector:
        first = self.builder.insert_element(self.real(0).value, self.builder.load(pointer), ir.IntType(32)(0))
        zeros = ir.Constant(ir.VectorType(ir.IntType(32), self.lanes), None)
        return Vector(self, self.builder.shuffle_vector(first, first, zeros))

    def variable(self, x: Vector) -> Any:
        """A register that a loop may update, through `load` and `store`."""
        pointer = cgutils.alloca_once(self.builder, self.floats)
        self.store(pointer, x)
        return pointer

    def add_to(self, pointer: Any, *terms: Vector) -> None:
        self.store(pointer, sum(terms, self.load(pointer)))

    def count_common_bits(self, pointer: Any, x: Vector, z: Vector) -> None:
        """Add to the integers at `pointer`, which `counted` turns into floats."""
        common = self.call("ctpop", self.builder.and_(self._bits(x), self._bits(z)))
        total = self.builder.add(self._bits(self.load(pointer)), common)
        self.store(pointer, Vector(self, self.builder.bitcast(total, self.floats)))

    def counted(self, counts: Vector) -> Vector:
        integers = self._bits(counts)
        if not self.single:  # before AVX-512, only 32-bit integers convert in one instruction
            integers = self.builder.trunc(integers, ir.VectorType(ir.IntType(32), self.lanes))
        return Vector(self, self.builder.sitofp(integers, self.floats))

    def sign(self, x: Vector) -> Vector:
        nonzero = self.builder.fcmp_unordered("!=", x.value, self.real(0).value)
        unit = self.call("copysign", self.real(1).value, x.value)
        return Vector(self, self.builder.select(nonzero, unit, self.real(0).value))

    def sqrt(self, x: Vector) -> Vector:
        # The dot form can round a zero distance below zero.
        return Vector(self, self.call("sqrt", self._bounded(x, "<", 0).value))

    def exp2(self, x: Vector) -> Vector:
        """2^whole · 2^rest with |rest| ≤ 1/2. Tiny results become 0, as subnormal numbers are very slow."""
        mantissa = self.info.nmant
        lowest = self.info.minexp + mantissa + 3
        rounder = 1.5 * 2.0**mantissa  # adding it rounds a number, and leaves the result in the low bits
        if self.lanes * self.info.bits == AVX512_BITS:
            whole = (x + self.real(rounder)) - self.real(rounder)
            visible = self.builder.fcmp_unordered(">", x.value, self.real(lowest).value)
            return self._scaled(self._exp2_near_zero(x - whole, 1.0), whole, visible)
        decay = self._bounded(x * self.real(-1), ">", -lowest)  # a kernel's exponent is negated, so this is free
        origin = self.real(rounder - lowest)
        shifted = origin - decay
        # With whole − lowest as its exponent field, `power` is exactly 0 at the bound, and too small by `lift`.
        power = self.builder.bitcast(self.builder.shl(self._bits(shifted), self._integer(mantissa)), self.floats)
        lift = 2.0 ** (self.info.maxexp - 1 + lowest)
        return Vector(self, power) * self._exp2_near_zero((origin - shifted) - decay, lift)

    def log2(self, x: Vector) -> Vector:
        """whole + log2(rest) with rest within a factor √2 of 1, by the series for artanh."""
        builder, mantissa, one = self.builder, self._integer(self.info.nmant), self.real(1)
        bits = self._bits(abs(x))
        whole = builder.ashr(builder.sub(bits, self._bits(self.real(math.sqrt(0.5)))), mantissa)
        rest = Vector(self, builder.bitcast(builder.sub(bits, builder.shl(whole, mantissa)), self.floats))
        t = (rest - one) / (rest + one)
        series = [2 / math.log(2) / odd for odd in range(1, 10 if self.single else 22, 2)]
        result = Vector(self, builder.sitofp(whole, self.floats)) + t * self._polynomial(t * t, series)
        zero = builder.icmp_signed("==", bits, self._integer(0))
        return Vector(self, builder.select(zero, self.real(-math.inf).value, result.value))

    def call(self, name: str, *values: Any) -> Any:
        """One of LLVM's intrinsics, on vectors of floats or of integers."""
        kind = "f" if values[0].type == self.floats else "i"
        return self._intrinsic(f"{name}.v{self.lanes}{kind}{self.info.bits}", values)

    def _exp2_near_zero(self, x: Vector, factor: float) -> Vector:
        nodes = np.polynomial.chebyshev.chebpts1(64) / 2
        powers = range(1, 6 if self.single else 10)  # errors of 1e-7 and 2e-14
        series = np.polynomial.polynomial.polyfit(nodes, np.expm1(nodes * math.log(2)), powers, w=2**-nodes)
        return self._polynomial(x, [factor, *(factor * series[1:])])

    def _scaled(self, x: Vector, exponent: Vector, kept: Any) -> Vector:
        """x · 2^exponent where `kept`, and 0 elsewhere, in one AVX-512 instruction."""
        mask, usual_rounding = self.builder.bitcast(kept, ir.IntType(self.lanes)), ir.IntType(32)(4)
        values = (x.value, exponent.value, self.real(0).value, mask, usual_rounding)
        return Vector(self, self._intrinsic(f"x86.avx512.mask.scalef.{'ps' if self.single else 'pd'}.512", values))

    def _intrinsic(self, name: str, values: tuple[Any, ...]) -> Any:
        signature = ir.FunctionType(values[0].type, [value.type for value in values])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}"), values)

    def _bounded(self, x: Vector, beyond: str, bound: float) -> Vector:
        """`bound` wherever x is `beyond` it. This is one instruction, and NaN stays NaN."""
        limit = self.real(bound).value
        return Vector(self, self.builder.select(self.builder.fcmp_ordered(beyond, x.value, limit), limit, x.value))

    def _polynomial(self, x: Vector, coefficients: list[float]) -> Vector:
        result = self.real(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = result * x + self.real(coefficient)
        return result

    def _as_vector(self, pointer: Any) -> Any:
        return self.builder.bitcast(pointer, self.floats.as_pointer())

    def _bits(self, x: Vector) -> Any:
        return self.builder.bitcast(x.value, self.integers)

    def _integer(self, number: int) -> Any:
        return ir.Constant(self.integers, [int(number)] * self.lanes)
