"""One reader per format. Each yields batches, so a file may be of any length."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from gpucg.tables.delimited import read_delimited
from gpucg.tables.parquet import is_parquet, parts_of, read_parquet
from gpucg.tables.sparse import MATRIX_ARRAYS, holds_matrix, is_svmlight, matrix_of, read_svmlight
from gpucg.tables.table import BATCH_ROWS, DataError, Notation, Note, Table
from gpucg.tables.workbook import WORKBOOKS, read_workbook
from gpucg_kernels.arrays import Array

NAMES = "feature_names"


def read_batches(path: Path, notation: Notation, wanted: Sequence[str], note: Note) -> Iterator[Table]:
    """`wanted` names help to find the header of a text file, and the sheet of a workbook."""
    suffix, first = path.suffix.lower(), None
    with reading(path):
        if is_parquet(path):
            batches = read_parquet(path)
        elif suffix in (".npy", ".npz"):
            batches = _read_numpy(path, wanted, note)
        elif is_svmlight(path):
            batches = iter([read_svmlight(path, notation)])
        else:
            batches = (read_workbook if suffix in WORKBOOKS else read_delimited)(path, notation, wanted, note)
        for batch in filter(len, batches):
            batch = replace(batch, notation=notation)
            # A short last batch must be read as the first was.
            yield batch if first is None else replace(batch, context=Table.joined([first, batch]))
            first = first or batch
    if first is None:
        raise DataError(f"{path} has no rows of data")


def read_table(path: Path, notation: Notation, wanted: Sequence[str], note: Note) -> Table:
    return Table.joined(list(read_batches(path, notation, wanted, note)))


def read_arrays(path: Path) -> dict[str, Array]:
    """An `.npy` file is mapped, and its array is called X. Arrays of Python objects, which need pickle, are None."""
    with reading(path):
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {name: loaded[name] for name in loaded.dtype.names} if loaded.dtype.names else {"X": loaded}
        arrays = dict.fromkeys(loaded)
        with loaded:
            for name in arrays:
                try:
                    arrays[name] = loaded[name]
                except ValueError as error:
                    if "allow_pickle" not in str(error):
                        raise
        return arrays


def _read_numpy(path: Path, wanted: Sequence[str], note: Note) -> Iterator[Table]:
    """The arrays that have as many rows as the largest are columns. If NAMES fits its width, those are its names."""
    arrays = read_arrays(path)
    if holds_matrix(arrays):
        matrix = matrix_of(path, arrays)
        rows, others = matrix.shape[0], {name: array for name, array in arrays.items() if name not in MATRIX_ARRAYS}
        columns = _with_rows(others, rows, path, wanted, note)
        cells = next(array_batches(str(path), columns, rows)).cells if columns and rows else pa.table({})
        return iter([Table(str(path), cells, 1 + np.arange(rows), matrix=matrix)])
    sizes = {name: array.size for name, array in arrays.items() if np.ndim(array) and name != NAMES}
    if not sizes:
        raise DataError(f"{path} holds no array of numbers or text")
    largest = max(sizes, key=sizes.__getitem__)
    rows, names = len(arrays[largest]), [str(name) for name in np.ravel(arrays.get(NAMES, [])) if name is not None]
    are_new_names = len(set(names) - set(arrays)) == len(names) > 0
    if are_new_names and arrays[largest].shape[1:] == (len(names),):
        del arrays[NAMES]
        arrays = dict(zip(names, arrays.pop(largest).T, strict=True)) | arrays
    return array_batches(str(path), _with_rows(arrays, rows, path, wanted, note))


def _with_rows(
    arrays: Mapping[str, Array], rows: int, path: Path, wanted: Sequence[str], note: Note
) -> dict[str, Array]:
    columns = {name: array for name, array in arrays.items() if np.shape(array)[:1] == (rows,) and name != NAMES}
    for name in (name for name in arrays if name not in columns):
        fault = "holds Python objects" if arrays[name] is None else f"has shape {arrays[name].shape}, for {rows:,} rows"
        if name in wanted:
            raise DataError(f"{path}: the array {name!r} {fault}")
        note(f"{path}: the array {name!r} {fault}, so it is ignored")
    return columns


def array_batches(source: str, arrays: Mapping[str, Array], step: int = BATCH_ROWS) -> Iterator[Table]:
    """A vector is a column of its own name, and a matrix X gives X_0, X_1, …"""
    shapes = {name: np.shape(array) for name, array in arrays.items()}
    if len({shape[:1] for shape in shapes.values()}) != 1 or any(len(shape) not in (1, 2) for shape in shapes.values()):
        raise DataError(f"{source} must hold vectors and matrices with equally many rows, but has shapes {shapes}")
    for start in range(0, len(next(iter(arrays.values()))), step):
        columns: dict[str, Array] = {}
        for name, array in arrays.items():
            part = array[start : start + step].astype(array.dtype.newbyteorder("="), copy=False)
            columns |= {name: part} if part.ndim == 1 else {f"{name}_{i}": column for i, column in enumerate(part.T)}
        yield Table(source, pa.table(columns), start + 1 + np.arange(len(part)))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    parts_of(path)
    try:
        yield
    except DataError:
        raise
    except (pa.ArrowException, OSError, EOFError, ValueError, zipfile.BadZipFile, lzma.LZMAError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {error}") from error
