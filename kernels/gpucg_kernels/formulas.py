"""The kernels, each written once.

A profile maps r2 = |x − z|² / lengthscale² to k(x, z). It has no branches and takes `exp`, `log` and `sqrt` from
`m`, so it runs as it is on NumPy and CuPy, and `tracing` can print it for the compiled engines. A few profiles are
functions of something other than r², which their `measure` names.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Profile = Callable[..., Any]

Measure = Literal["euclidean", "manhattan", "inner", "overlap", "block"]
"""What a profile is given, with x and z divided by the length scales.

euclidean  |x − z|²
manhattan  Σ|x − z|
inner      −2 x·z, which is |x − z|² with the two norms left out, so that the same engines find it
overlap    −2 x·z, and after `m` the norms |x|² + |z|²
block      the points themselves: see `blocks.BlockKernel`
"""

NEGLIGIBLE = 1e-30
"""A square that is lost beside any real one, and whose reciprocal float32 still holds."""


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
"""The families that are functions of the Euclidean distance."""


def laplacian(distance: Any, m: Any) -> Any:
    """exp(−Σ|x − z|)"""
    return m.exp(-distance)


def tanimoto(cross: Any, m: Any, norms: Any) -> Any:
    """x·z / (|x|² + |z|² − x·z). All points share one negligible feature, so that two empty rows are alike."""
    shared = NEGLIGIBLE - 0.5 * cross
    return shared / (norms + 2 * NEGLIGIBLE - shared)


@dataclass(frozen=True)
class Polynomial:
    """(x·z + coef0)^degree"""

    degree: int
    coef0: float
    measure = "inner"

    def __call__(self, cross: Any, m: Any) -> Any:
        return (self.coef0 - 0.5 * cross) ** self.degree


LINEAR = Polynomial(1, 0.0)

NAMED: dict[str, Profile] = {**PROFILES, "laplacian": laplacian, "tanimoto": tanimoto, "linear": LINEAR}
"""Every kernel that has no parameters."""

_MEASURES: dict[Profile, Measure] = {laplacian: "manhattan", tanimoto: "overlap"}


def measure(profile: Profile) -> Measure:
    found: Measure = getattr(profile, "measure", None) or _MEASURES.get(profile, "euclidean")
    return found


def is_radial(profile: Profile) -> bool:
    """Whether k is a function of a distance, and so ignores a shift of all the points."""
    return measure(profile) in ("euclidean", "manhattan")
