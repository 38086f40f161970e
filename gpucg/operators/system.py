"""All that the solver sees of a problem."""

from typing import Protocol

from gpucg_kernels.arrays import Array


class System(Protocol):
    """A grid of symmetric positive semi-definite systems A u = b that share their products.

    Vectors are float64, with shape (variants, problems, dimension).
    """

    rhs: Array
    rounding: float
    """The relative rounding error of A's entries."""

    def apply(self, u: Array) -> tuple[Array, Array]:
        """A u, and what the models `u` predict on each variant's held-out rows."""
        ...

    def coefficients(self, u: Array) -> Array:
        """Turn (stages, problems, dimension) solutions of variant 0 into the coefficients of k."""
        ...

    def read(self, numbers: Array) -> Array:
        """Bring a few numbers to the host, where they will decide what happens next."""
        ...
