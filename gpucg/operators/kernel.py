"""The public lazy kernel matrix."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from gpucg.backends.devices import Backend, array_module
from gpucg.backends.guard import Product
from gpucg.operators.inputs import checked_lengthscale, find_profile, is_tensor, like, numbers, require_finite
from gpucg_kernels.arrays import Array, move, on_device
from gpucg_kernels.formulas import Profile


class KernelOperator(LinearOperator):  # type: ignore[misc]
    """The matrix k(x_i, z_j), which is never stored. `K @ V` takes one column or many.

    Results have X's precision (float64 unless X is float32 or narrower) and come back in V's kind of array.
    `backend` names the engine in use, and `reason` says why it was chosen.
    """

    def __init__(
        self,
        X: Any,
        Z: Any = None,
        *,
        kernel: str | Profile = "gaussian",
        lengthscale: Any = 1.0,
        backend: Backend = "auto",
        degree: int = 3,
        coef0: float = 1.0,
    ) -> None:
        self._arrays = array_module(backend)
        self._x = self._points(X, "X")
        self._z = None if Z is None or Z is X else self._points(Z, "Z")
        features = self._x.shape[1]
        if self._z is not None and self._z.shape[1] != features:
            raise ValueError(f"X has {features} features, but Z has {self._z.shape[1]}")
        super().__init__(self._x.dtype, (len(self._x), len(self._x if self._z is None else self._z)))
        precision = "auto" if self.dtype == np.float32 else "float64"
        profile = find_profile(kernel, degree, coef0)
        self._settings = (profile, checked_lengthscale(lengthscale, features), backend, precision)
        self._product = Product(self._x, self._z, *self._settings)

    @property
    def backend(self) -> str:
        return self._product.route.backend

    @property
    def reason(self) -> str:
        return self._product.reason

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
        return self._product if self._z is None else Product(self._z, self._x, *self._settings)

    def _multiply(self, product: Product, V: Any, rows: int) -> Any:
        v = move(numbers(V, "V", (1, 2)), self._arrays)
        if len(v) != rows:
            raise ValueError(f"K has shape {self.shape}, so V must have {rows} rows, not {len(v)}")
        result = product(self._arrays.ascontiguousarray(v.reshape(rows, -1).T)).T.astype(self.dtype, order="C")
        return like(result[:, 0] if v.ndim == 1 else result, V)

    def _points(self, data: Any, name: str) -> Array:
        points = numbers(data, name, (2,))
        require_finite(points, name)
        single = points.dtype.kind == "f" and points.itemsize <= 4
        return move(points, self._arrays).astype(np.float32 if single else np.float64, order="C")
