"""One reader per format. Each yields batches, so a file may be of any length."""

import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from gpucg.tables.delimited import read_delimited
from gpucg.tables.table import DataError, Notation, Table
from gpucg_kernels.arrays import Array

BATCH_ROWS = 2**17
Note = Callable[[str], None]


def read_batches(path: Path, notation: Notation, wanted: Sequence[str], note: Note) -> Iterator[Table]:
    """`wanted` names help to find the header of a text file."""
    suffix, empty = path.suffix.lower(), True
    with reading(path):
        if suffix in (".parquet", ".pq"):
            batches = _read_parquet(path)
        elif suffix in (".npy", ".npz"):
            batches = array_batches(str(path), read_arrays(path))
        else:
            batches = read_delimited(path, notation, wanted, note)
        for batch in filter(len, batches):
            empty = False
            yield batch
    if empty:
        raise DataError(f"{path} has no rows of data")


def read_table(path: Path, notation: Notation, wanted: Sequence[str], note: Note) -> Table:
    return Table.joined(list(read_batches(path, notation, wanted, note)))


def read_arrays(path: Path) -> dict[str, Array]:
    """An `.npy` file is mapped, and its array is called X."""
    with reading(path):
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {name: loaded[name] for name in loaded.dtype.names} if loaded.dtype.names else {"X": loaded}
        with loaded:
            return dict(loaded)


def array_batches(source: str, arrays: Mapping[str, Array], step: int = BATCH_ROWS) -> Iterator[Table]:
    """A vector is a column of its own name, and a matrix X gives X_0, X_1, …"""
    shapes = {name: array.shape for name, array in arrays.items()}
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
    if not path.is_file():
        raise DataError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    try:
        yield
    except DataError:
        raise
    except (pa.ArrowException, OSError, EOFError, ValueError, zipfile.BadZipFile, lzma.LZMAError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {error}") from error


def _read_parquet(path: Path) -> Iterator[Table]:
    with pyarrow.parquet.ParquetFile(path) as file:
        start, names = 1, [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        for batch in file.iter_batches(BATCH_ROWS, columns=names):
            yield Table(str(path), pa.Table.from_batches([batch]), start + np.arange(len(batch)))
            start += len(batch)
