"""The public lazy kernel matrix."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from gpucg.backends.devices import Backend, array_module
from gpucg.backends.guard import Product
from gpucg.operators.inputs import (
    checked_lengthscale,
    find_profile,
    is_tensor,
    like,
    numbers,
    require_finite,
    sparse_points,
    unwrap,
)
from gpucg_kernels import dense, sparse
from gpucg_kernels.arrays import Array, beside, is_sparse, move, on_device, to_host


class KernelOperator(LinearOperator):  # type: ignore[misc]
    """The matrix k(x_i, z_j), which is never stored. `K @ V` takes one column or many.

    X and Z may be sparse. `kernel` is a name, a function (r2, m) or (X, Z), or an object with a method block(X, Z).
    Results have X's precision (float64 unless X is float32 or narrower) and come back in V's kind of array.
    `backend` names the engine in use, and `reason` says why it was chosen.
    """

    def __init__(
        self,
        X: Any,
        Z: Any = None,
        *,
        kernel: Any = "gaussian",
        lengthscale: Any = 1.0,
        backend: Backend = "auto",
        degree: int = 3,
        coef0: float = 1.0,
    ) -> None:
        self._arrays = array_module(backend)
        with beside(unwrap(X)):
            self._x = self._points(X, "X")
            self._z = None if Z is None or Z is X else self._points(Z, "Z")
        features = self._x.shape[1]
        if self._z is not None and self._z.shape[1] != features:
            raise ValueError(f"X has {features} features, but Z has {self._z.shape[1]}")
        shape = (self._x.shape[0], (self._x if self._z is None else self._z).shape[0])
        super().__init__(np.float32 if self._x.dtype == np.float32 else np.float64, shape)
        precision = "auto" if self.dtype == np.float32 else "float64"
        self._profile, self._scales = find_profile(kernel, degree, coef0), checked_lengthscale(lengthscale, features)
        self._settings = (self._profile, self._scales, backend, precision)
        with beside(self._x):
            self._product = Product(self._x, self._z, *self._settings)

    @property
    def backend(self) -> str:
        return self._product.route.backend

    @property
    def reason(self) -> str:
        return self._product.reason

    def diagonal(self) -> Array:
        """k(x_i, x_i), as a NumPy array."""
        if self._z is not None:
            raise ValueError("Only the kernel matrix of X with itself has a diagonal, but Z was given")
        with beside(self._x):
            points = sparse.weighted(self._x, self._arrays.asarray(1 / self._scales))
            return to_host(dense.diagonal(self._profile, points)).astype(self.dtype)

    def dot(self, V: Any) -> Any:
        if isinstance(V, LinearOperator) or np.isscalar(V):
            return super().dot(V)
        return self._matmat(V)

    def matvec(self, v: Any) -> Any:
        return self._matmat(v) if on_device(v) or is_tensor(v) else super().matvec(v)

    def _matmat(self, V: Any) -> Any:
        return self._multiply(self._product, V, self.shape[1])

    def _rmatmat(self, V: Any) -> Any:
        return self._multiply(self._transposed, V, self.shape[0])

    _matvec, _rmatvec = _matmat, _rmatmat

    @cached_property
    def _transposed(self) -> Product:
        with beside(self._x):
            return self._product if self._z is None else Product(self._z, self._x, *self._settings)

    def _multiply(self, product: Product, V: Any, rows: int) -> Any:
        v = numbers(V, "V", (1, 2))
        if len(v) != rows:
            raise ValueError(f"K has shape {self.shape}, so V must have {rows} rows, not {len(v)}")
        with beside(self._x):
            by_column = self._arrays.ascontiguousarray(move(v, self._arrays).reshape(rows, -1).T)
            result = product(by_column).T.astype(self.dtype, order="C")
            return like(result[:, 0] if v.ndim == 1 else result, V)

    def _points(self, data: Any, name: str) -> Array:
        if is_sparse(data):
            return move(sparse_points(data, name), self._arrays)
        points = numbers(data, name, (2,))
        require_finite(points, name)
        single = points.dtype.kind == "f" and points.itemsize <= 4
        # Bytes, such as fingerprints' bits, would take eight times the memory as floats.
        dtype = np.float32 if single else points.dtype if points.itemsize == 1 else np.float64
        return move(points, self._arrays).astype(dtype, order="C")
