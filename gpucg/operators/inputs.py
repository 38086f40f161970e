"""Accept users' arrays and kernels, and refuse bad ones by name."""

import sys
from typing import Any

import numpy as np
import scipy.sparse

from gpucg.backends.devices import array_module
from gpucg_kernels.arrays import Array, beside, move, namespace, on_device
from gpucg_kernels.formulas import LINEAR, PROFILES, Polynomial, Profile
from gpucg_kernels.tracing import trace

CHECKED_AT_ONCE = 2**22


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
    if scipy.sparse.issparse(data):
        raise TypeError(f"{name} is sparse, but gpucg needs dense data. Use {name}.toarray().")
    data = unwrap(data)
    array = data if on_device(data) else np.asarray(data)
    if array.dtype == object:
        array = array.astype(float)
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
    if array.ndim not in dimensions or not array.size:
        allowed = " or ".join(f"{ndim}-D" for ndim in dimensions)
        raise ValueError(f"{name} must be a non-empty {allowed} array, but has shape {array.shape}")
    return array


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


def find_profile(kernel: str | Profile, degree: int = 3, coef0: float = 1.0) -> Profile:
    """The profile of a named kernel, or the user's own once it is known to trace."""
    named: dict[str, Profile] = {**PROFILES, "linear": LINEAR, "polynomial": Polynomial(degree, coef0)}
    if not callable(kernel):
        if kernel not in named:
            raise ValueError(f"kernel={kernel!r} is not one of {', '.join(named)}, or a function (r2, m)")
        return named[kernel]
    try:
        trace(kernel)
        with np.errstate(all="ignore"):
            values = kernel(np.array([0.0, 0.01, 1.0, 100.0]), np)
    except Exception as error:
        raise ValueError(
            "A kernel function takes (r2, m), and may use only arithmetic, constant powers, m.exp, m.log and m.sqrt. "
            f"This one raised {type(error).__name__}: {error}"
        ) from error
    if not (np.isfinite(values).all() and values[0] > 0 and values[0] >= np.abs(values).max()):
        raise ValueError(f"A kernel must be finite and largest at r2 = 0, but at 0, 0.01, 1 and 100 it gives {values}")
    return kernel
