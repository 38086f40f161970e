"""Check what `fit` is given, and refuse bad input by name."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_array

from gpucg.data.outliers import warn_of_outliers
from gpucg.data.rows import Data, take
from gpucg.operators.inputs import numbers, require_finite, unwrap
from gpucg.runtime.runtime import Runtime
from gpucg_kernels.arrays import Array, on_device, to_host

USUAL_VALUES = 2**17
"""Outliers are judged against this many of the targets."""


def as_matrix(X: Any, estimator: Any) -> Array:
    """X as a 2-D array of real numbers, not copied if it already is one."""
    X = unwrap(X)
    if on_device(X):
        return numbers(X, "X", (2,))
    if isinstance(X, np.ndarray) and type(X) is not np.matrix and X.ndim == 2 and X.size and X.dtype.kind in "fiub":
        return X
    return check_array(X, ensure_all_finite=False, estimator=estimator, input_name="X")


def as_data(X: Array, y: Array, sample_weight: Any, groups: Any, unlabelled: Array | None) -> Data:
    weight = None
    if sample_weight is not None:
        weight = to_host(numbers(sample_weight, "sample_weight", (0, 1))).astype(float)
        weight = weight if weight.ndim else np.full(len(X), weight)
    groups = None if groups is None else to_host(unwrap(groups))
    for name, values in (("y", y), ("sample_weight", weight), ("groups", groups)):
        if values is not None and len(values) != len(X):
            raise ValueError(
                f"Found inconsistent numbers of samples: X has {len(X)} rows, but {name} has {len(values)}"
            )
    if weight is not None:
        require_finite(weight, "sample_weight")
        if weight.min() < 0:
            raise ValueError(f"sample_weight is negative at row {weight.argmin()}")
        if not weight.any():
            raise ValueError("Every sample weight is zero")
    return Data(X, y.reshape(len(y), -1), weight, groups, unlabelled)


def check_values(data: Data, seed: int, runtime: Runtime) -> None:
    """Each rank reads only its own rows of X, which may be a mapped file."""
    rows = runtime.comm.shard.of(len(data.y))
    require_finite(data.X[rows], "X", rows.start)
    require_finite(data.y[rows, 0] if data.y.shape[1] == 1 else data.y[rows], "y", rows.start)
    if data.unlabelled is not None:
        require_finite(data.unlabelled, "X_unlabeled")
    runtime.comm.gather(None)  # no rank goes on to sample rows that another has yet to check
    if runtime.comm.leads and data.y.dtype != np.int8:  # which can hold no gross outlier worth the name
        count = max(4096, min(USUAL_VALUES // data.y.shape[1], runtime.most_drawn))
        warn_of_outliers(data.y, data.weight, take(data.y, data.draw(seed, count)).astype(float))


def check_gram(K: Array) -> None:
    if K.shape[0] != K.shape[1]:
        raise ValueError(f"With kernel='precomputed', X must be a square matrix, but it has shape {K.shape}")
    step = -(-len(K) // 256)
    sample = to_host(K[::step, ::step]).astype(float)
    if np.abs(sample - sample.T).max() > 1e-4 * np.abs(sample).max():
        raise ValueError("With kernel='precomputed', X must be symmetric")
