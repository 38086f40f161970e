"""The paper's algorithm in one call."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpucg.krylov.discrepancy import Discrepancy
from gpucg.krylov.iterates import from_name, residual_unit
from gpucg.krylov.lanczos import Lanczos
from gpucg.krylov.loop import DEFAULT_MAX_ITER, chosen_coefficients, iterate
from gpucg.krylov.stopping import Converged, FixedSteps, Rule, Threshold
from gpucg_kernels.arrays import Array, beside, namespace, to_host


class KernelCGResult(NamedTuple):
    coefficients: Array
    """Shaped like y and beside it. The fitted values are `K @ coefficients`."""
    history: dict[str, Any]
    """The `residual` from step 0 on, in the paper's norm, the `threshold` if there is one, and the chosen `step`."""
    stop_reason: Any
    """One for each column, if y has columns."""


def kernel_cg(
    K: Any,
    y: Any,
    *,
    stopping: int | float | Discrepancy,
    method: str = "cg",
    alpha: float | None = None,
    kappa: float | None = None,
    max_iter: int | None = None,
) -> KernelCGResult:
    """Run kernel conjugate gradient on a positive semi-definite K: an array, or any operator with `shape` and `@`.

    `stopping` is a number of steps, a `Discrepancy`, or the fraction of the first residual at which to stop.
    `method` is "cg", "pls", or "ridge" with its penalty `alpha`. `kappa` bounds K's diagonal for a `Discrepancy`:
    by default it comes from `K.diagonal()`, or is 1 if K has no such method.
    """
    xp = namespace(y)
    with beside(y):
        y = xp.asarray(y, dtype=float)
        _check(K, y, method, alpha)
        targets = xp.ascontiguousarray(y.reshape(len(y), -1).T)
        rules = [_rule(stopping, method, K, target, kappa) for target in targets]
        most_steps = max_iter or max(DEFAULT_MAX_ITER, int(stopping) if isinstance(rules[0], FixedSteps) else 0)  # type: ignore[arg-type]
        dtype = "float32" if getattr(K, "dtype", None) == np.float32 else "float64"

        def multiply(v: Array) -> Array:
            return (K @ v[0].T.astype(dtype)).T.astype(float, order="C")[None]

        lanczos = Lanczos(multiply, targets[None], dtype)
        iterates = from_name(method, xp.full(1, alpha or 0.0))
        stopped = iterate(lanczos, iterates, rules, most_steps, residual_unit(method, len(y)))
        stages, _ = chosen_coefficients(lanczos, iterates, stopped.choices)
        coefficients = lanczos.basis.combine(stages[:, :, -1:])[0, :, 0] if stages.size else 0 * targets

    def by_column(values: list[Any]) -> Any:
        return values[0] if y.ndim == 1 else np.stack(values, axis=-1)

    history = {
        "residual": by_column([history.residual[:, 0, 0] for history in stopped.histories]),
        "threshold": by_column([choice.threshold or np.nan for choice in stopped.choices]),
        "step": by_column([choice.step for choice in stopped.choices]),
    }
    reasons = by_column([str(choice.reason) for choice in stopped.choices])
    return KernelCGResult(coefficients.T.reshape(y.shape), history, reasons)


def _check(K: Any, y: Array, method: str, alpha: float | None) -> None:
    if y.ndim not in (1, 2) or not y.size:
        raise ValueError(f"y must be a non-empty 1-D or 2-D array, but has shape {y.shape}")
    if (shape := getattr(K, "shape", None)) != (len(y), len(y)):
        raise ValueError(f"y has {len(y)} rows, so K must have shape {(len(y), len(y))}, not {shape}")
    if not namespace(y).isfinite(y).all():
        raise ValueError("y contains NaN or infinity")
    if method not in ("cg", "pls", "ridge"):
        raise ValueError(f"method={method!r} is not one of 'cg', 'pls' or 'ridge'")
    if (method == "ridge") != (alpha is not None and alpha > 0):
        raise ValueError(f"method='ridge' needs a positive alpha, and the others take none, but alpha={alpha!r}")


def _rule(stopping: Any, method: str, K: Any, target: Array, kappa: float | None) -> Rule:
    if isinstance(stopping, Discrepancy):
        if method != "cg":
            raise ValueError("A Discrepancy needs method='cg'")
        stopping.check(len(target), unlabelled=False)
        if kappa is None:
            kappa = float(K.diagonal().max()) if hasattr(K, "diagonal") else 1.0
        bound = stopping.M or float(np.abs(to_host(target)).max()) or 1.0
        return Threshold(replace(stopping, M=bound).threshold(len(target), kappa))
    if isinstance(stopping, (int, np.integer)) and stopping >= 0:
        return FixedSteps(int(stopping))
    if isinstance(stopping, (float, np.floating)) and 0 < stopping < 1:
        return Converged(float(stopping))
    raise ValueError(f"stopping={stopping!r} must be a number of steps, a Discrepancy or a fraction between 0 and 1")
