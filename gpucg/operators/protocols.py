"""What the solvers and the model ask of a kernel, whether it is a formula, a low-rank product or a stored matrix."""

from types import ModuleType
from typing import Protocol

from gpucg.backends.routes import Route
from gpucg_kernels.arrays import Array
from gpucg_kernels.problem import Progress, Shard


class Operator(Protocol):
    """The matrix k(x_i, z_j), or one shard of it."""

    @property
    def route(self) -> Route: ...

    @property
    def reason(self) -> str:
        """Why that route."""

    @property
    def nbytes(self) -> int: ...

    def __call__(self, v: Array, progress: Progress | None = None) -> Array:
        """The matrix times each row of `v`, in float64."""

    def prepare(self, columns: int) -> None:
        """Make sure of a route for products with that many columns."""

    def settle(self) -> None:
        """Keep to this route, and let go of all that only another would need."""


class Kernel(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def lengthscale(self) -> Array:
        """One for each feature, on the host."""

    @property
    def stationary(self) -> bool:
        """Whether k(x, x) is the same everywhere, so that rounding is as well."""

    def points(self, X: Array) -> Array:
        """The user's rows as the other methods take them, beside X."""

    def support(self, points: Array) -> Array:
        """As much of the training points as prediction needs, on the host."""

    def operator(
        self,
        x: Array,
        z: Array | None,
        backend: str,
        precision: str,
        route: Route | None = None,
        shard: Shard = Shard(),
    ) -> Operator:
        """With no `z`, it is x against itself. A `route` that is given is used unchecked."""

    def block(self, x: Array, z: Array, dtype: str = "float64") -> Array:
        """k(x_i, z_j), quickly, over any leading batch axes."""

    def exact_block(self, x: Array, z: Array) -> Array:
        """The same for two lists of points, to float64's precision."""

    def diagonal(self, x: Array) -> Array: ...

    def gradient(self, X: Array, support: Array, coefficients: Array, backend: str, precision: str) -> Array:
        """Of Σ_j coefficients_tj k(x, support_j) at the user's rows X, as (rows, targets, features)."""

    def row_bytes(self, X: Array, xp: ModuleType) -> int:
        """What the points and their operator take for each row of X, beyond X itself."""

    def entry_work(self, rows: int, columns: int) -> float:
        """Multiply-adds, or their equal in time, for each entry of a product with that many columns."""
