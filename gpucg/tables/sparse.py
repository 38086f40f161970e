"""Sparse matrices: SciPy's `.npz`, and svmlight. A table carries one whole, beside any columns of its own."""

import bz2
import codecs
import gzip
import io
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from gpucg.tables.table import DataError, Notation, Remedy, Table
from gpucg_kernels.arrays import Array

SVMLIGHT = {".svm", ".svmlight", ".libsvm"}
MATRIX_ARRAYS = {"data", "indices", "indptr", "row", "col", "coords", "offsets", "shape", "format", "_is_array"}
SVMLIGHT_ROW = rb"([ \t\r]*(#.*)?\n)*[-+]?\d[\d.eE+-]*([ \t]+(qid|[1-9]\d*|0):[-+]?[\d.][\d.eE+-]*)+[ \t]*(#|\r?\n|\Z)"
"""Comments, then a label and its features. No table's header looks like this."""
FIRST_ROW_BYTES = 2**20
OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}


def is_svmlight(path: Path) -> bool:
    """By its name, or else by its first row, since most such files are called a9a or train.txt."""
    if SVMLIGHT & {suffix.lower() for suffix in path.suffixes[-2:]}:
        return True
    with _open(path) as file:
        return bool(re.match(SVMLIGHT_ROW, file.read(FIRST_ROW_BYTES).removeprefix(codecs.BOM_UTF8)))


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

    with _open(path) as file:
        lines = file.read().removeprefix(codecs.BOM_UTF8).splitlines()

    def parse(some: list[bytes]) -> Any:
        return load_svmlight_file(io.BytesIO(b"\n".join(some)), zero_based=True, query_id=True)

    try:
        matrix, y, queries = parse(lines)
    except (ValueError, OverflowError) as error:
        line = _first_refused(lines, parse)
        shown = lines[line][:60].decode(errors="replace")
        raise DataError(f"{path}, line {line + 1}: {shown!r} is not like '1 3:0.5 7:2': {error}") from error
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


def _open(path: Path) -> Any:
    return OPENERS.get(path.suffix.lower(), open)(path, "rb")


def _first_refused(lines: list[bytes], parse: Callable[[list[bytes]], Any]) -> int:
    """By halving, since scikit-learn's errors give no line."""
    start, stop = 0, len(lines)
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            parse(lines[start:middle])
            start = middle
        except (ValueError, OverflowError):
            stop = middle
    return start
