"""Sparse matrices: SciPy's `.npz`, and svmlight. A table carries one whole, beside any columns of its own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from gpucg.tables.table import DataError, Notation, Remedy, Table
from gpucg_kernels.arrays import Array

SVMLIGHT = {".svm", ".svmlight", ".libsvm"}
MATRIX_ARRAYS = {"data", "indices", "indptr", "row", "col", "coords", "offsets", "shape", "format", "_is_array"}


def holds_matrix(arrays: Mapping[str, Array]) -> bool:
    return {"data", "shape"} <= set(arrays) and ("format" in arrays or "indptr" in arrays)


def matrix_of(path: Path, arrays: Mapping[str, Array]) -> Any:
    """As `scipy.sparse.save_npz` writes it, or as the arrays of a CSR matrix."""
    if "format" in arrays:
        matrix = scipy.sparse.load_npz(path)
    else:
        matrix = scipy.sparse.csr_array((arrays["data"], arrays["indices"], arrays["indptr"]), tuple(arrays["shape"]))
    if hasattr(matrix, "check_format"):  # SciPy's loops trust the indices
        matrix.check_format()
    return scipy.sparse.csr_array(matrix)


def read_svmlight(path: Path, notation: Notation) -> Table:
    """Its labels are the column y. The matrix has each feature at the index that the file gives it."""
    from sklearn.datasets import load_svmlight_file

    matrix, y, queries = load_svmlight_file(str(path), zero_based=True, query_id=True)
    cells = pa.table({"y": y} | ({"qid": queries} if len(queries) == len(y) else {}))
    rows = 1 + np.arange(len(y))
    return Table(str(path), cells, rows, notation=notation, matrix=scipy.sparse.csr_array(matrix), open_ended=True)


def first_index(table: Table, width: int | None = None) -> int:
    """Whether an svmlight file counts from 0 or from 1. For a model of a known `width`, a guess will not do."""
    if table.notation.first_index is not None:
        return table.notation.first_index
    if (table.matrix.indices == 0).any():
        return 0
    if width is None or table.matrix.shape[1] == width + 1:
        return 1
    remedies = Remedy("If from 1", "first_index", 1), Remedy("If from 0, as scikit-learn does", "first_index", 0)
    raise DataError(f"{table.source} does not show whether it counts features from 0 or from 1.", *remedies)


def sparse_features(table: Table, width: int | None = None) -> Any:
    """An svmlight file has no width of its own, and its features that training never saw are left out."""
    matrix = table.matrix
    if matrix is None:
        raise DataError(f"{table.source} must hold a sparse matrix, as the training file does")
    if table.open_ended:
        matrix = matrix[:, first_index(table, width) :]
        matrix.resize(len(table), width or matrix.shape[1])
    if width not in (None, matrix.shape[1]):
        raise DataError(f"{table.source} has {matrix.shape[1]:,} features, but the model takes {width:,}")
    return matrix
