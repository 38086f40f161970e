"""Turn a profile into straight-line source that Python, Triton and CUDA C all read.

Constant factors are carried beside each value and folded, and the input is rescaled so that the first exponential
is a bare exp2. The engines fold that rescaling into the points, which saves a multiplication on every entry.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gpucg_kernels.formulas import Profile


@dataclass(frozen=True)
class Formula:
    """k as assignments in terms of `u` = `rate` · r². They call `sqrt`, `exp2`, `log2` and, on literals, `real`."""

    steps: tuple[tuple[str, str], ...]
    rate: float
    smooth: bool
    """False if k has a cusp at 0, where a rounding error δ in r² costs √δ."""

    def python(self) -> str:
        """The source of `def profile(u)`."""
        body = "".join(f"    {name} = {value}\n" for name, value in self.steps)
        return f"def profile(u):\n{body}    return k\n"

    def cuda(self) -> str:
        """The source of `real profile(real u)`."""
        body = "".join(f"  real {name} = {value};\n" for name, value in self.steps)
        return f"__device__ inline real profile(real u) {{\n{body}  return k;\n}}\n"


@lru_cache(maxsize=64)
def trace(profile: Profile) -> Formula:
    """Record what `profile` computes."""
    trial = _Tape()
    profile(_Term(trial, "u", 1.0, power=1.0), trial)
    rate = trial.rates[0] if trial.rates else 1.0

    tape = _Tape()
    result = str(profile(_Term(tape, "u", 1 / rate), tape))
    peak, near, nearer = profile(np.array([0.0, 1e-6, 1e-8]), np).tolist()
    # A smooth profile falls in proportion to r², so a hundred times less at the nearer point; a cusp only ten.
    smooth = abs(peak - nearer) <= abs(peak - near) / 50 + 1e-14 * abs(peak)
    return Formula((*((name, value) for value, name in tape.names.items()), ("k", result)), rate, smooth)


class _Tape:
    """Plays the part of `m`, and gives each distinct operation a name."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        self.rates: list[float] = []

    def record(self, value: str, factor: float = 1.0, power: float | None = None) -> _Term:
        return _Term(self, self.names.setdefault(value, f"t{len(self.names)}"), factor, power)

    def sqrt(self, x: _Term) -> _Term:
        size = abs(x.factor)
        return self.record(f"sqrt({x / size})", math.sqrt(size), x.power and x.power / 2)

    def exp(self, x: _Term) -> _Term:
        exponent = x * math.log2(math.e)
        if x.power:
            self.rates.append(abs(exponent.factor) ** (1 / x.power))
        return self.record(f"exp2({exponent})")

    def log(self, x: _Term) -> _Term:
        return self.record(f"log2({x})", math.log(2))


@dataclass(frozen=True)
class _Term:
    """`factor` times the named value, which is u to the `power` where that is known."""

    tape: _Tape
    name: str
    factor: float
    power: float | None = None

    def __str__(self) -> str:
        factor = round(self.factor) if math.isclose(abs(self.factor), 1, rel_tol=2e-15) else self.factor
        # Times −1 is free on a GPU, whereas Triton turns a minus sign into a subtraction.
        return self.name if factor == 1 else f"({_text(factor)} * {self.name})"

    def __mul__(self, other: _Term | float) -> _Term:
        if isinstance(other, _Term):
            return self.tape.record(f"{self.name} * {other.name}", self.factor * other.factor)
        return _Term(self.tape, self.name, self.factor * other, self.power)

    def __add__(self, other: _Term | float) -> _Term:
        return self.tape.record(f"{self} + {_text(other)}")

    def __neg__(self) -> _Term:
        return self * -1

    def __sub__(self, other: _Term | float) -> _Term:
        return self + -other

    def __rsub__(self, other: float) -> _Term:
        return -self + other

    def __truediv__(self, other: _Term | float) -> _Term:
        return self * (1 / other)

    def __rtruediv__(self, other: float) -> _Term:
        return self.tape.record(f"{_text(1)} / {self.name}", other / self.factor)

    def __pow__(self, exponent: float) -> _Term:
        if exponent < 0:
            return 1 / self**-exponent
        if exponent == 0.5:
            return self.tape.sqrt(self)
        if exponent == 1:
            return self
        if exponent % 2 == 0 and exponent:
            half = self ** (exponent / 2)
            return half * half
        if exponent > 1 and exponent % 0.5 == 0:
            return self * self ** (exponent - 1)
        return self.tape.exp(self.tape.log(self) * exponent)

    __radd__ = __add__
    __rmul__ = __mul__


def _text(value: _Term | float) -> str:
    return str(value) if isinstance(value, _Term) else f"real({float(value)!r})"
