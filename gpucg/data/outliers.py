"""Gross outliers: where they begin, statistics that leave them out, and the warning about them."""

import warnings

import numpy as np

from gpucg_kernels.arrays import Array, move, namespace, to_host

GROSS = 10
"""A value is a gross outlier when it lies this many times the width of the others' range beyond that range."""


class OutlierWarning(UserWarning):
    """A target is so far from the rest that it will dominate the squared loss."""

    rows: Array
    """Which rows."""


def fences(values: Array) -> tuple[Array, Array]:
    """Per column, the bounds outside which values are gross outliers."""
    xp, trim = namespace(values), 1 + len(values) // 1000
    if len(values) < 10:
        return xp.full(values.shape[1], -np.inf), xp.full(values.shape[1], np.inf)
    ordered = xp.sort(values.T, axis=1)
    low, high = ordered[:, trim], ordered[:, -1 - trim]
    reach = xp.where(high > low, GROSS * (high - low), np.inf)
    return low - reach, high + reach


def centre_and_scale(x: Array, weight: Array) -> tuple[Array, Array]:
    """Each column's mean and standard deviation without its gross outliers. A constant column has scale 1."""
    xp, (low, high) = namespace(x), fences(x)
    usual = (x >= low) & (x <= high)
    anchor = x[usual.argmax(axis=0), xp.arange(x.shape[1])]  # makes a constant column exactly zero
    x = xp.where(usual, x - anchor, 0.0)
    size = xp.maximum(xp.abs(x).max(axis=0), 1e-300)
    x /= size
    total = weight @ usual
    mean = weight @ x / total
    spread = xp.sqrt(weight @ (usual * (x - mean) ** 2) / total) * size
    return to_host(anchor + mean * size), to_host(xp.where(spread > 0, spread, 1.0))


def warn_of_outliers(y: Array, weight: Array | None, usual: Array) -> None:
    """`usual` is a sample of the targets."""
    xp = namespace(y)
    low, high = (move(fence, xp) for fence in fences(usual))
    rows = to_host(xp.flatnonzero(((y < low) | (y > high)).any(axis=1)))
    rows = rows if weight is None else rows[weight[rows] > 0]
    if not len(rows):
        return
    examples = ", ".join(f"row {row} ({float(max(to_host(y[int(row)]), key=abs)):.6g})" for row in rows[:5])
    warning = OutlierWarning(
        f"y has {len(rows)} gross outlier{'s' * (len(rows) > 1)}, which squared loss cannot ignore: {examples}. "
        "Correct or drop such rows, or transform y."
    )
    warning.rows = rows
    warnings.warn(warning, stacklevel=2)
