"""The convergence plot."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted


def plot_convergence(model: Any, ax: Any = None, *, target: int = 0) -> Any:
    """Draw one target's discrepancy, its threshold, the held-out error and the stop. Returns the Matplotlib axes."""
    check_is_fitted(model, "history_")
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    residual, error = (
        np.reshape(model.history_[key], (len(model.history_[key]), -1))[:, target]
        for key in ("residual", "validation_rmse")
    )
    threshold, step, reason = (
        np.ravel(value)[target] for value in (model.history_["threshold"], model.n_iter_, model.stop_reason_)
    )
    lines = ax.plot(np.where(residual > 0, residual, np.nan), color="C0", label="discrepancy")
    if threshold > 0:
        lines.append(ax.axhline(threshold, color="C0", linestyle="--", label="threshold"))
    if np.isfinite(error).any():
        right = ax.twinx()
        lines += right.plot(error, color="C1", label="held-out RMSE")
        right.set_ylabel("held-out RMSE")
    lines.append(ax.axvline(step, color="0.3", linestyle=":", label=f"stop at step {step} ({reason})"))
    ax.set(xlabel="step", ylabel="discrepancy", yscale="log" if residual.any() else "linear")
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.legend(handles=lines, loc="upper right")
    return ax
