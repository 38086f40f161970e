"""What an engine is asked to compute."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from gpucg_kernels import sparse
from gpucg_kernels.arrays import Array, is_sparse, namespace, on_device, squared_norms
from gpucg_kernels.formulas import Profile, is_radial, measure
from gpucg_kernels.tracing import Formula, trace

Form = Literal["dot", "difference"]
"""How r² is found. |x|² + |z|² − 2x·z is faster, but loses digits far from the centre; Σ(x − z)² does not."""

Progress = Callable[[float], None]
"""Called during a product with the fraction done."""

CENTRE_ROWS = 255


class EngineError(RuntimeError):
    """An engine could not compile or launch its kernel."""


@dataclass(frozen=True)
class Shard:
    """One of `count` equal parts of a product. Their results add up to the whole."""

    index: int = 0
    count: int = 1

    def of(self, size: int) -> slice:
        """This part's stretch of `size` items."""
        return slice(size * self.index // self.count, size * (self.index + 1) // self.count)


@dataclass(frozen=True)
class Problem:
    """The matrix k(x_i, z_j), with x and z as the user gave them. `z` is None for the symmetric k(x_i, x_j)."""

    x: Array
    z: Array | None
    profile: Profile
    lengthscale: Array
    """One per feature, on the host."""
    centre: Array
    """The origin of the dot form, beside the points. Sparse points have none."""
    dtype: np.dtype[Any]
    """The precision of the arithmetic."""
    form: Form
    shard: Shard = Shard()
    bit_level: float | None = None
    """Set if the CPU should pack the points into bits: they hold only 0 and this, and share one length scale."""

    @property
    def symmetric(self) -> bool:
        return self.z is None

    @property
    def columns(self) -> Array:
        return self.x if self.z is None else self.z

    @property
    def has_sparse_points(self) -> bool:
        return is_sparse(self.x) or is_sparse(self.z)

    @property
    def formula(self) -> Formula:
        return trace(self.profile)

    @property
    def isotropic(self) -> bool:
        """Whether one weight serves all features, so that it can be applied after the sum over them."""
        return self.form == "dot" or bool((self.lengthscale == self.lengthscale[0]).all())

    def weights(self, rate: float) -> Array:
        """Float64 factors w with Σ (w (x − z))² = rate · r², or the same of the Manhattan distance."""
        factor = rate if measure(self.profile) == "manhattan" else np.sqrt(rate)
        return namespace(self.x).asarray(factor / self.lengthscale)

    def needed_weights(self) -> Array | None:
        """The weights for `dense.exact_block`."""
        return None if (self.lengthscale == 1).all() else self.weights(1.0)

    def scaled(self, points: Array, rate: float) -> tuple[Array, Array]:
        """Centred and weighted points with their squared norms, in float64 so that an offset costs no digits."""
        scaled = points - self.centre if is_radial(self.profile) else points.astype(float)
        scaled *= self.weights(rate)
        return scaled, namespace(points).zeros(len(points)) if measure(self.profile) == "inner" else squared_norms(
            scaled
        )

    def squared_radii(self, points: Array) -> Array:
        """The norms from `scaled`, found in pieces. Sparse points are not centred."""
        if is_sparse(points):
            return squared_norms(sparse.weighted(points, self.needed_weights()))
        step = max(1, values_at_once(points) // points.shape[1])
        pieces = [self.scaled(points[i : i + step], 1.0)[1] for i in range(0, len(points), step)]
        return namespace(points).concatenate(pieces)

    def operands(self, rate: float) -> tuple[Array, Array]:
        """Row and column points for this form. In the dot form their inner products are rate · r²."""
        if self.form == "difference":
            rows = self.x.astype(self.dtype, order="C")
            return rows, rows if self.z is None else self.z.astype(self.dtype, order="C")
        xp = namespace(self.x)
        points, norms = self.scaled(self.x, rate)
        rows = xp.ones((len(points), points.shape[1] + 2), self.dtype)
        rows[:, 2:], rows[:, 0] = points, norms
        if self.z is not None:
            points, norms = self.scaled(self.z, rate)
        columns = xp.ones((len(points), points.shape[1] + 2), self.dtype)
        points *= -2
        columns[:, 2:], columns[:, 1] = points, norms
        return rows, columns


def values_at_once(points: Array) -> int:
    """How much float64 scratch to use on these points: enough to fill a GPU, or little enough for a CPU's cache."""
    return 2**24 if on_device(points) else 2**18


def median_point(points: Array) -> Array:
    """A centre that outliers do not move, from rows spread over the dense `points`."""
    return namespace(points).median(points[:: -(-len(points) // CENTRE_ROWS)].astype(float), axis=0)


class Engine(Protocol):
    """Holds one problem's points in its own layout."""

    def product(self, v: Array, progress: Progress | None = None) -> Array:
        """K applied to each row of `v`, whose entries are at most 1 in size. The result is float64."""
        ...


class GapEngine(Protocol):
    """An engine of the difference form, between two sets of points, that can also find gradients."""

    def gap_product(self, v: Array) -> Array:
        """Σ_j v_j K_ij (x_i − z_j) as [row of v, feature, i]. The Manhattan measure takes the sign of x_i − z_j."""
        ...
