"""Check what `fit` is given, and refuse bad input by name."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_array

from gpucg.data.outliers import warn_of_outliers
from gpucg.data.rows import Data, take
from gpucg.operators.inputs import numbers, require_finite, unwrap
from gpucg.runtime.runtime import Runtime
from gpucg_kernels.arrays import Array, is_sparse, namespace, on_device, to_host

USUAL_VALUES = 2**17
"""Outliers are judged against this many of the targets."""


def as_matrix(X: Any, estimator: Any) -> Array:
    """X as a 2-D array of real numbers, not copied if it already is one."""
    X = unwrap(X)
    if is_sparse(X):
        return _canonical(X)
    if on_device(X):
        return numbers(X, "X", (2,))
    if isinstance(X, np.ndarray) and type(X) is not np.matrix and X.ndim == 2 and X.size and X.dtype.kind in "fiub":
        return X
    return check_array(X, ensure_all_finite=False, estimator=estimator, input_name="X")


def as_weights(sample_weight: Any, rows: int) -> Array | None:
    if sample_weight is None:
        return None
    weight = to_host(numbers(sample_weight, "sample_weight", (0, 1))).astype(float)
    weight = weight if weight.ndim else np.full(rows, weight)
    if len(weight) != rows:
        raise ValueError(
            f"Found inconsistent numbers of samples: y has {rows} rows, but sample_weight has {len(weight)}"
        )
    require_finite(weight, "sample_weight")
    if weight.min() < 0:
        raise ValueError(f"sample_weight is negative at row {weight.argmin()}")
    if not weight.any():
        raise ValueError("Every sample weight is zero")
    return weight


def check_lengths(data: Data) -> None:
    rows = data.X.shape[0]
    for name, values in (("y", data.y), ("groups", data.groups)):
        if values is not None and len(values) != rows:
            raise ValueError(f"Found inconsistent numbers of samples: X has {rows} rows, but {name} has {len(values)}")


def check_finite(X: Array, name: str, first_row: int = 0) -> None:
    if not is_sparse(X):
        require_finite(X, name, first_row)
    elif not namespace(X.data).isfinite(X.data).all():
        entry = int(namespace(X.data).isfinite(X.data).argmin())
        row = first_row + int(np.searchsorted(to_host(X.indptr), entry, "right")) - 1
        raise ValueError(f"{name} is sparse, and contains NaN or infinity at row {row}, column {int(X.indices[entry])}")


def check_values(data: Data, seed: int, runtime: Runtime) -> None:
    """Each rank reads only its own rows of X, which may be a mapped file."""
    rows = runtime.comm.shard.of(len(data.y))
    check_finite(data.X[rows], "X", rows.start)
    if data.unlabelled is not None:
        check_finite(data.unlabelled, "X_unlabeled")
    runtime.comm.gather(None)  # no rank goes on to sample rows that another has yet to check
    if runtime.comm.leads and data.y.dtype != np.int8:  # which can hold no gross outlier worth the name
        count = max(4096, min(USUAL_VALUES // data.y.shape[1], runtime.most_drawn))
        warn_of_outliers(data.y, data.weight, take(data.y, data.draw(seed, count)).astype(float))


def check_gram(K: Array) -> None:
    if is_sparse(K):
        raise TypeError("With kernel='precomputed', X must be dense, not sparse")
    if K.shape[0] != K.shape[1]:
        raise ValueError(f"With kernel='precomputed', X must be a square matrix, but it has shape {K.shape}")
    step = -(-len(K) // 256)
    sample = to_host(K[::step, ::step]).astype(float)
    if np.abs(sample - sample.T).max() > 1e-4 * np.abs(sample).max():
        raise ValueError("With kernel='precomputed', X must be symmetric")


def _canonical(X: Any) -> Array:
    """CSR with no repeated entries. The user's matrix is left as it is."""
    if X.ndim != 2 or not all(X.shape) or X.dtype.kind not in "fiub":
        raise ValueError(f"X must be a non-empty 2-D matrix of real numbers, but is {X.dtype} of shape {X.shape}")
    X = X.tocsr()
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X
