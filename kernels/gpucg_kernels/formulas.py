"""The kernels, each written once.

A profile maps r2 = |x − z|² / lengthscale² to k(x, z). It has no branches and takes `exp`, `log` and `sqrt` from
`m`, so it runs as it is on NumPy and CuPy, and `tracing` can print it for the compiled engines.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Profile = Callable[[Any, Any], Any]


def gaussian(r2: Any, m: Any) -> Any:
    """exp(−r²/2)"""
    return m.exp(-0.5 * r2)


def matern12(r2: Any, m: Any) -> Any:
    """exp(−r)"""
    return m.exp(-m.sqrt(r2))


def matern32(r2: Any, m: Any) -> Any:
    """(1 + √3 r) exp(−√3 r)"""
    s = m.sqrt(3 * r2)
    return (1 + s) * m.exp(-s)


def matern52(r2: Any, m: Any) -> Any:
    """(1 + √5 r + 5r²/3) exp(−√5 r)"""
    s = m.sqrt(5 * r2)
    return (1 + s + 5 / 3 * r2) * m.exp(-s)


def cauchy(r2: Any, m: Any) -> Any:
    """1 / (1 + r²)"""
    return 1 / (1 + r2)


PROFILES: dict[str, Profile] = {f.__name__: f for f in (gaussian, matern12, matern32, matern52, cauchy)}


@dataclass(frozen=True)
class Polynomial:
    """(x·z + coef0)^degree. Its r2 is |x − z|² with the two norms left out, −2 x·z, so the same engines run it."""

    degree: int
    coef0: float

    def __call__(self, r2: Any, m: Any) -> Any:
        return (self.coef0 - 0.5 * r2) ** self.degree


LINEAR = Polynomial(1, 0.0)


def is_radial(profile: Profile) -> bool:
    return not isinstance(profile, Polynomial)
