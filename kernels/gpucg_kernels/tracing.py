"""Turn a profile into straight-line source that Python, Triton and CUDA C all read.

Constant factors are carried beside each value and folded, and the input is rescaled so that the first exponential
is a bare exp2. The engines fold that rescaling into the points, which saves a multiplication on every entry.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gpucg_kernels.formulas import Measure, Profile, measure


@dataclass(frozen=True)
class Formula:
    """k as assignments in terms of `u` = `rate` · r². They call `sqrt`, `exp2`, `log2` and, on literals, `real`.

    Under the overlap measure they also read `norms`, which is scaled by the same rate.
    """

    steps: tuple[tuple[str, str], ...]
    rate: float
    smooth: bool
    """Whether k is a smooth function of r². At a cusp, a rounding error δ in r² costs √δ."""
    measure: Measure

    @property
    def inputs(self) -> tuple[str, ...]:
        return _inputs(self.measure)

    def python(self) -> str:
        """The source of `def profile(u)`."""
        body = "".join(f"    {name} = {value}\n" for name, value in self.steps)
        return f"def profile({', '.join(self.inputs)}):\n{body}    return k\n"

    def python_of_root(self) -> str | None:
        """If k takes √u, the source of `def profile(root)`, for an engine that finds the root beforehand."""
        source = self.python()
        if "sqrt(u)" not in source:
            return None
        return source.replace("sqrt(u)", "root").replace("profile(u):", "profile(root):\n    u = root * root")

    def cuda(self) -> str:
        """The source of `real profile(real u)`."""
        body = "".join(f"  real {name} = {value};\n" for name, value in self.steps)
        parameters = ", ".join(f"real {name}" for name in self.inputs)
        return f"__device__ inline real profile({parameters}) {{\n{body}  return k;\n}}\n"


@lru_cache(maxsize=64)
def trace(profile: Profile) -> Formula:
    """Record what `profile` computes."""
    kind = measure(profile)

    def run(rate: float) -> tuple[_Tape, str]:
        tape = _Tape()
        u, *norms = (_Term(tape, name, 1 / rate, power=1.0) for name in _inputs(kind))
        return tape, _text(profile(u, tape, *norms))

    rate = next(iter(run(1.0)[0].rates), 1.0)
    tape, result = run(rate)
    steps = (*((name, value) for value, name in tape.names.items()), ("k", result))
    return Formula(steps, rate, kind == "euclidean" and _is_smooth(profile), kind)


def _inputs(kind: Measure) -> tuple[str, ...]:
    return ("u", "norms") if kind == "overlap" else ("u",)


def _is_smooth(profile: Profile) -> bool:
    peak, near, nearer = profile(np.array([0.0, 1e-6, 1e-8]), np).tolist()
    # A smooth profile falls in proportion to r², so a hundred times less at the nearer point; a cusp only ten.
    return bool(abs(peak - nearer) <= abs(peak - near) / 50 + 1e-14 * abs(peak))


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
