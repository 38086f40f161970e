"""The derivative of a profile, found by running the profile itself on dual numbers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gpucg_kernels.formulas import NEGLIGIBLE, Measure, Profile, measure


@dataclass(frozen=True)
class Slope:
    """The derivative of `profile` by its first argument, or by the norms. It is a profile too, so engines run it."""

    profile: Profile
    by_norms: bool = False

    @property
    def measure(self) -> Measure:
        return measure(self.profile)

    def __call__(self, argument: Any, m: Any, *norms: Any) -> Any:
        if self.measure == "euclidean":
            # The slope is infinite at a cusp. Just beside it, it is finite, and x − z = 0 then cancels it.
            argument = argument + NEGLIGIBLE
        varied = [_Dual(argument, float(not self.by_norms)), *(_Dual(n, float(self.by_norms)) for n in norms)]
        slope = self.profile(varied[0], _DualFunctions(m), *varied[1:]).slope
        return 0 * argument + slope if isinstance(slope, float) else slope  # a constant, in the argument's shape


@dataclass(frozen=True)
class _DualFunctions:
    """Plays the part of `m`."""

    m: Any

    def exp(self, x: _Dual) -> _Dual:
        value = self.m.exp(x.value)
        return _Dual(value, value * x.slope)

    def log(self, x: _Dual) -> _Dual:
        return _Dual(self.m.log(x.value), x.slope / x.value)

    def sqrt(self, x: _Dual) -> _Dual:
        value = self.m.sqrt(x.value)
        return _Dual(value, 0.5 * x.slope / value)


@dataclass(frozen=True)
class _Dual:
    """A value and its derivative. Each may be an array or a traced term."""

    value: Any
    slope: Any

    def __add__(self, other: _Dual | float) -> _Dual:
        if isinstance(other, _Dual):
            return _Dual(self.value + other.value, self.slope + other.slope)
        return _Dual(self.value + other, self.slope)

    def __mul__(self, other: _Dual | float) -> _Dual:
        if isinstance(other, _Dual):
            return _Dual(self.value * other.value, self.slope * other.value + self.value * other.slope)
        return _Dual(self.value * other, self.slope * other)

    def __neg__(self) -> _Dual:
        return self * -1

    def __sub__(self, other: _Dual | float) -> _Dual:
        return self + -other

    def __rsub__(self, other: float) -> _Dual:
        return -self + other

    def __truediv__(self, other: _Dual | float) -> _Dual:
        if not isinstance(other, _Dual):
            return self * (1 / other)
        ratio = self.value / other.value
        return _Dual(ratio, (self.slope - ratio * other.slope) / other.value)

    def __rtruediv__(self, other: float) -> _Dual:
        ratio = other / self.value
        return _Dual(ratio, -ratio * self.slope / self.value)

    def __pow__(self, exponent: float) -> _Dual:
        if exponent == 1:
            return self
        if exponent == 0:
            return self * 0 + 1
        return _Dual(self.value**exponent, exponent * self.value ** (exponent - 1) * self.slope)

    __radd__ = __add__
    __rmul__ = __mul__
