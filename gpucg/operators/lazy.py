"""Kernels that are a formula on mapped points, and are never stored."""

from dataclasses import dataclass
from types import ModuleType
from typing import Annotated, Any, Literal

from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from gpucg.backends.gradient import gradient_product
from gpucg.backends.guard import Product
from gpucg.backends.routes import Route
from gpucg.operators.geometry import Geometry
from gpucg.operators.inputs import find_profile
from gpucg.operators.stored import STREAMED_WORK
from gpucg_kernels import dense
from gpucg_kernels.arrays import Array, to_host
from gpucg_kernels.formulas import LINEAR, NAMED, Polynomial, Profile, is_radial
from gpucg_kernels.problem import Shard

USERS_OWN = "function"
"""Stands for the user's kernel in a record. The reader's context must supply it."""
PROFILE_WORK, COLUMN_WORK = 12, 3.5
"""What an entry's formula, and each column that it multiplies, cost beside one feature of its distance."""


def profile_name(profile: Profile) -> str:
    if isinstance(profile, Polynomial):
        return "linear" if profile == LINEAR else "polynomial"
    return next((name for name, known in NAMED.items() if known is profile), USERS_OWN)


def _describe(profile: Profile) -> dict[str, Any]:
    constants = {"degree": profile.degree, "coef0": profile.coef0} if isinstance(profile, Polynomial) else {}
    return {"kernel": profile_name(profile), **constants}


def _find(description: dict[str, Any], info: ValidationInfo) -> Profile:
    if description["kernel"] == USERS_OWN:
        return find_profile((info.context or {})[USERS_OWN])
    return find_profile(**description)


@dataclass(frozen=True)
class LazyKernel:
    profile: Annotated[Profile, PlainValidator(_find), PlainSerializer(_describe)]
    geometry: Geometry
    kind: Literal["lazy"] = "lazy"

    @property
    def name(self) -> str:
        return profile_name(self.profile)

    @property
    def lengthscale(self) -> Array:
        return self.geometry.feature_lengthscales

    @property
    def stationary(self) -> bool:
        return is_radial(self.profile)

    def points(self, X: Array) -> Array:
        return self.geometry(X)

    def support(self, points: Array) -> Array:
        return to_host(points)

    def operator(
        self,
        x: Array,
        z: Array | None,
        backend: str,
        precision: str,
        route: Route | None = None,
        shard: Shard = Shard(),
    ) -> Product:
        return Product(x, z, self.profile, 1.0, backend, precision, route, shard)

    def block(self, x: Array, z: Array, dtype: str = "float64") -> Array:
        return dense.block(self.profile, x, z, dtype)

    def exact_block(self, x: Array, z: Array) -> Array:
        return dense.exact_block(self.profile, x, z)

    def diagonal(self, x: Array) -> Array:
        return dense.diagonal(self.profile, x)

    def gradient(self, X: Array, support: Array, coefficients: Array, backend: str, precision: str) -> Array:
        by_point = gradient_product(self.points(X), support, self.profile, coefficients, 1.0, backend, precision)
        return self.geometry.feature_gradient(X, by_point.swapaxes(0, 1))

    def row_bytes(self, X: Array, xp: ModuleType) -> int:
        return 4 * 8 * (self.geometry.width + 2)  # the points, their scaled copy, and the engine's rows and columns

    def entry_work(self, rows: int, columns: int) -> float:
        return self.geometry.width + PROFILE_WORK + COLUMN_WORK * columns


@dataclass(frozen=True)
class LinearKernel(LazyKernel):
    """x·z. Its operator is X (Zᵀ v), which visits no entry."""

    kind: Literal["linear"] = "linear"  # type: ignore[assignment]

    def entry_work(self, rows: int, columns: int) -> float:
        return STREAMED_WORK * self.geometry.width / rows
