"""All that the solver sees of a problem."""

from typing import NamedTuple, Protocol

from gpucg_kernels.arrays import Array


class Image(NamedTuple):
    """What one pass finds out about the models `u`."""

    product: Array
    """A u."""
    predictions: Array
    """On each variant's held-out rows."""
    dual: Array = None
    fitted: Array = None
    agreement: Array = None
    """The coefficients α, the values K α and their inner product with y. Only a whitened full system gives these."""


class System(Protocol):
    """A grid of symmetric positive semi-definite systems A u = b that share their products.

    Vectors are float64, with shape (variants, problems, dimension).
    """

    rhs: Array
    rounding: float
    """The relative rounding error of A's entries."""

    def apply(self, u: Array) -> Image: ...

    def coefficients(self, u: Array) -> Array:
        """Turn (stages, problems, dimension) models of variant 0 into the coefficients of k.

        They are combinations of the images' `dual` where there is one, and of the vectors `u` otherwise.
        """
        ...

    def read(self, numbers: Array) -> Array:
        """Bring a few numbers to the host, where they will decide what happens next."""
        ...
