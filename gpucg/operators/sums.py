"""A kernel that is a weighted sum of a few parts, each with its own profile and geometry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from gpucg.backends.guard import Product
from gpucg.backends.routes import Route
from gpucg.operators.geometry import Geometry
from gpucg.operators.lazy import LazyKernel, LinearKernel
from gpucg_kernels.arrays import Array, namespace, to_host
from gpucg_kernels.formulas import LINEAR, Profile
from gpucg_kernels.problem import Progress, Shard


class Part(NamedTuple):
    weight: float
    profile: Profile
    geometry: Geometry


@dataclass(frozen=True)
class SumRoute(Route):
    """It reads as the route of the least precise part, which sets the rounding error of the sum."""

    parts: tuple[Route, ...] = ()


class SumOperator:
    def __init__(self, products: list[Product], weights: tuple[float, ...]) -> None:
        self.products, self.weights = products, weights

    @property
    def route(self) -> SumRoute:
        roughest = self._roughest.route
        return SumRoute(roughest.backend, roughest.dtype, roughest.form, tuple(each.route for each in self.products))

    @property
    def reason(self) -> str:
        return self._roughest.reason

    @property
    def nbytes(self) -> int:
        return sum(product.nbytes for product in self.products)

    def __call__(self, v: Array, progress: Progress | None = None) -> Array:
        total: Array = 0.0
        for index, (weight, product) in enumerate(zip(self.weights, self.products, strict=True)):
            total += weight * product(v, progress and _within(progress, index, len(self.products)))
        return total

    def prepare(self, columns: int) -> None:
        for product in self.products:
            product.prepare(columns)

    def settle(self) -> None:
        for product in self.products:
            product.settle()

    @property
    def _roughest(self) -> Product:
        return min(self.products, key=lambda product: np.dtype(product.route.dtype).itemsize)


@dataclass(frozen=True)
class SumKernel:
    """A point is the parts' points side by side, each times the root of its weight.

    With that factor, points that are near each other are those that the sum finds alike.
    """

    parts: Annotated[tuple[Annotated[LazyKernel | LinearKernel, Field(discriminator="kind")], ...], Field(min_length=1)]
    weights: tuple[float, ...]
    kind: Literal["sum"] = "sum"

    def __post_init__(self) -> None:
        if len(self.weights) != len(self.parts) or not all(0 < weight < np.inf for weight in self.weights):
            raise ValueError("its parts do not each have a positive weight")

    @property
    def name(self) -> str:
        return " + ".join(part.name for part in self.parts)

    @property
    def lengthscale(self) -> Array:
        """From the weighted mean of the radial parts' inverse squares."""
        weights = [weight * part.stationary for weight, part in zip(self.weights, self.parts, strict=True)]
        return np.average([part.lengthscale**-2 for part in self.parts], axis=0, weights=weights) ** -0.5

    @property
    def stationary(self) -> bool:
        return all(part.stationary for part in self.parts)

    def points(self, X: Array) -> Array:
        points = namespace(X).empty((X.shape[0], sum(part.geometry.width for part in self.parts)))
        for weight, part, span in zip(self.weights, self.parts, self._spans, strict=True):
            points[:, span] = part.points(X) * weight**0.5
        return points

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
    ) -> SumOperator:
        routes = route.parts if isinstance(route, SumRoute) else [None] * len(self.parts)
        columns = [None] * len(self.parts) if z is None else self._split(z)
        products = [
            part.operator(own_x, own_z, backend, precision, own_route, shard)
            for part, own_x, own_z, own_route in zip(self.parts, self._split(x), columns, routes, strict=True)
        ]
        return SumOperator(products, self.weights)

    def block(self, x: Array, z: Array, dtype: str = "float64") -> Array:
        return self._total(lambda part, own_x, own_z: part.block(own_x, own_z, dtype), x, z)

    def exact_block(self, x: Array, z: Array) -> Array:
        return self._total(LazyKernel.exact_block, x, z)

    def diagonal(self, x: Array) -> Array:
        return self._total(LazyKernel.diagonal, x)

    def gradient(self, X: Array, support: Array, coefficients: Array, backend: str, precision: str) -> Array:
        return self._total(lambda part, own: part.gradient(X, own, coefficients, backend, precision), support)

    def row_bytes(self, X: Array, xp: ModuleType) -> int:
        return sum(part.row_bytes(X, xp) + 8 * part.geometry.width for part in self.parts)  # and its own columns

    def entry_work(self, rows: int, columns: int) -> float:
        return sum(part.entry_work(rows, columns) for part in self.parts)

    @property
    def _spans(self) -> list[slice]:
        ends = accumulate((part.geometry.width for part in self.parts), initial=0)
        return [slice(start, stop) for start, stop in pairwise(ends)]

    def _split(self, points: Array) -> list[Array]:
        return [points[..., span] / weight**0.5 for weight, span in zip(self.weights, self._spans, strict=True)]

    def _total(self, function: Callable[..., Array], *points: Array) -> Array:
        """The weighted sum of function(part, *that part's points)."""
        total: Array = 0.0
        for weight, part, *own in zip(self.weights, self.parts, *map(self._split, points), strict=True):
            total += weight * function(part, *own)
        return total


def weighted_sum(parts: Sequence[Part]) -> LazyKernel | SumKernel:
    """A single part, whose weight must then be 1, is a kernel by itself."""
    kernels = tuple((LinearKernel if part.profile == LINEAR else LazyKernel)(*part[1:]) for part in parts)
    return kernels[0] if len(parts) == 1 else SumKernel(kernels, tuple(float(part.weight) for part in parts))


def parts_of(kernel: LazyKernel | SumKernel) -> list[Part]:
    terms = zip(kernel.weights, kernel.parts, strict=True) if isinstance(kernel, SumKernel) else [(1.0, kernel)]
    return [Part(weight, part.profile, part.geometry) for weight, part in terms]


def _within(progress: Progress, index: int, count: int) -> Progress:
    return lambda fraction: progress((index + fraction) / count)
