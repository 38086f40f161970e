"""Accept users' arrays and kernels, and refuse bad ones by name."""

import sys
from typing import Any

import numpy as np

from gpucg.backends.devices import array_module
from gpucg_kernels.arrays import Array, beside, is_sparse, move, namespace, on_device
from gpucg_kernels.blocks import CONVENTIONS, BlockKernel
from gpucg_kernels.formulas import NAMED, Polynomial, Profile
from gpucg_kernels.tracing import trace

CHECKED_AT_ONCE = 2**22
PROBES = (0.0, 0.01, 1.0, 100.0)
"""The values of r2 at which a user's profile is tried."""


def is_tensor(data: object) -> bool:
    return isinstance(data, getattr(sys.modules.get("torch"), "Tensor", ()))


def unwrap(data: Any) -> Any:
    """A torch tensor as a NumPy or CuPy array on the same memory. Anything else passes through."""
    if isinstance(data, np.ma.MaskedArray):
        if np.ma.is_masked(data):
            raise ValueError("An input has masked values. Fill them, or drop their rows.")
        return data.data
    if not is_tensor(data):
        return data
    data = data.detach()
    if data.is_floating_point() and data.element_size() < 4:
        data = data.float()
    return array_module("cupy").from_dlpack(data) if data.is_cuda else data.cpu().numpy()


def like(result: Array, original: Any) -> Any:
    """`result` in the kind of array that `original` is, and on its device."""
    if is_tensor(original):
        return sys.modules["torch"].from_dlpack(result).to(original.device)
    with beside(original):
        return move(result, namespace(original))


def numbers(data: Any, name: str, dimensions: tuple[int, ...]) -> Array:
    """`data` as a real, non-empty array, not copied if it already is one."""
    if is_sparse(data):
        raise TypeError(f"{name} is sparse, but must be dense. Use {name}.toarray().")
    data = unwrap(data)
    array = data if on_device(data) else np.asarray(data)
    if array.dtype == object:
        array = array.astype(float)
    _require_real(array, name, dimensions)
    return array


def sparse_points(data: Any, name: str) -> Array:
    """A SciPy or CuPy sparse matrix as a finite CSR copy with no repeated entries, in float32 if it was."""
    _require_real(data, name, (2,))
    points = data.tocsr().copy()
    if not on_device(points):
        points.check_format()  # an index out of range would take a compiled loop out of its arrays
    points = points.astype(np.float32 if data.dtype == np.float32 else np.float64)
    points.sum_duplicates()
    xp = namespace(points)
    finite = xp.isfinite(points.data)
    if not finite.all():
        entry = int(finite.argmin())
        row = int((points.indptr <= entry).sum()) - 1
        what = "NaN" if xp.isnan(points.data[entry]) else "infinity"
        raise ValueError(f"{name} contains {what} at row {row}, column {int(points.indices[entry])}")
    return points


def _require_real(array: Array, name: str, dimensions: tuple[int, ...]) -> None:
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
    if array.ndim not in dimensions or 0 in array.shape:
        allowed = " or ".join(f"{ndim}-D" for ndim in dimensions)
        raise ValueError(f"{name} must be a non-empty {allowed} array, but has shape {array.shape}")


def require_finite(array: Array, name: str, first_row: int = 0) -> None:
    """Name the first NaN or infinity. Goes in pieces, since `array` may be a mapped file larger than memory."""
    if array.dtype.kind != "f":
        return
    xp, step = namespace(array), max(1, CHECKED_AT_ONCE * len(array) // max(array.size, 1))
    for start in range(0, len(array), step):
        finite = xp.isfinite(array[start : start + step])
        if not finite.all():
            row, *column = (int(i) for i in np.unravel_index(int(finite.argmin()), finite.shape))
            what = "NaN" if xp.isnan(array[(start + row, *column)]) else "infinity"
            where = f"row {first_row + start + row}" + "".join(f", column {c}" for c in column)
            raise ValueError(f"{name} contains {what} at {where}")


def checked_lengthscale(lengthscale: Any, features: int) -> Array:
    """One positive length scale per feature, on the host."""
    try:
        scales = like(numbers(lengthscale, "lengthscale", (0, 1)), None).astype(float)
    except (TypeError, ValueError):
        scales = np.empty(0)
    if scales.size not in (1, features) or not (np.isfinite(scales) & (scales > 0)).all():
        raise ValueError(
            f"lengthscale={lengthscale!r} must be a positive number, or one for each of {features} features"
        )
    return np.broadcast_to(scales, features).copy()


def find_profile(kernel: Any, degree: int = 3, coef0: float = 1.0) -> Profile:
    """The profile of a named kernel or of the user's own, which is a formula in r² or gives blocks k(X, Z)."""
    if callable(getattr(kernel, "block", None)):
        return BlockKernel(kernel.block, bool(getattr(kernel, "on_device", False)))
    if not callable(kernel):
        named: dict[str, Profile] = {**NAMED, "polynomial": Polynomial(degree, coef0)}
        if not isinstance(kernel, str) or kernel not in named:
            raise ValueError(f"kernel={kernel!r} is not one of {', '.join(named)}, or a function (r2, m) or (X, Z)")
        return named[kernel]
    try:
        with np.errstate(all="ignore"):
            values = kernel(np.array(PROBES), np)
    except Exception:  # no formula in r², then. A function of two sets of points cannot work with a module for one
        return BlockKernel(kernel)
    try:
        trace(kernel)
    except Exception as error:
        raise ValueError(f"{CONVENTIONS} This one raised {type(error).__name__}: {error}") from error
    if not (np.isfinite(values).all() and values[0] > 0 and values[0] >= np.abs(values).max()):
        raise ValueError(f"A kernel must be finite and largest at r2 = 0, but at {PROBES} it gives {values}")
    profile: Profile = kernel
    return profile
