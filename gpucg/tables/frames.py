"""The tables that a program holds: pandas, polars and Arrow ones, dicts, records and arrays of mixed cells."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from gpucg.tables.table import DataError, Notation, Table, plain

SOURCE = "X"


class Frame(Protocol):
    """Columns are converted only when asked for, so those that a model does not use cannot break it."""

    names: list[str]

    def __len__(self) -> int: ...

    def cells(self, position: int) -> Any:
        """One column, as an Arrow array."""

    def values(self, positions: Sequence[int]) -> list[Sequence[Any]]:
        """Some columns as Python objects, which is quicker for a few rows."""


def is_table(X: Any) -> bool:
    """Whether X names its columns."""
    is_records = isinstance(X, (list, tuple)) and bool(X) and isinstance(X[0], Mapping)
    is_dict = isinstance(X, Mapping) and not hasattr(X, "shape")  # one of SciPy's sparse formats is a dict
    return is_records or is_dict or isinstance(X, Table) or hasattr(X, "columns")


def frame_of(X: Any, used: Sequence[str] = ()) -> Frame:
    """X is a table, or a matrix whose columns are then called 0, 1, … The names `used` say how to take a dict."""
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    if pandas and isinstance(X, pandas.DataFrame):
        return _Pandas(X)
    if polars and isinstance(X, polars.DataFrame):
        return _Polars(X)
    if hasattr(X, "columns"):
        return _Arrow(X.to_arrow() if hasattr(X, "to_arrow") else pa.table(X))
    if isinstance(X, Mapping):
        return _of_dict(X, used)
    if is_table(X):
        names = dict.fromkeys(name for record in X for name in record)
        return _Columns({name: [record.get(name) for record in X] for name in names}, len(X))
    return _Columns(dict(enumerate(X.T)), len(X))


def table_of(frame: Frame, positions: Mapping[str, int], notation: Notation) -> Table:
    """The columns at these positions, under these names."""
    cells = pa.table([frame.cells(position) for position in positions.values()], names=list(positions))
    return Table(SOURCE, cells, np.arange(len(frame)), notation=notation, from_file=False)


def is_gap(value: Any) -> bool:
    return value is None or type(value).__name__ in ("NAType", "NaTType") or (np.isscalar(value) and value != value)


def _of_dict(X: Mapping[Any, Any], used: Sequence[str]) -> Frame:
    """Its values are columns, or else the cells of one record."""
    names = set(map(plain, used))
    columns = {name: values for name, values in X.items() if plain(str(name)) in names} or X
    if not all(map(_is_column, columns.values())):
        return _Columns({name: [value] for name, value in X.items()}, 1)
    rows = max(map(len, columns.values()), default=0)
    for name, values in columns.items():
        if len(values) < rows:
            raise DataError(f"{SOURCE}, column {name!r} has {len(values)} values, but another has {rows}")
    return _Columns(X, rows)


def _is_column(values: Any) -> bool:
    return hasattr(values, "__len__") and not isinstance(values, (str, bytes, Mapping))


def _arrow(values: Any, name: str) -> Any:
    """Cells of mixed types become text, as they would in a file."""
    try:
        cells = pa.array(values, from_pandas=True)
        labels = cells.dictionary if pa.types.is_dictionary(cells.type) else cells
        if not isinstance(labels, pa.ExtensionArray):
            return cells
    except (pa.ArrowException, TypeError, OverflowError):
        pass
    for row, value in enumerate(values):
        if _is_column(value) or isinstance(value, (Mapping, complex)):
            raise DataError(f"{SOURCE}, column {name!r}, row {row}: a {type(value).__name__} cannot be a feature")
    cells = pa.array([None if is_gap(value) else str(value) for value in values], pa.string())
    return cells.dictionary_encode() if getattr(values, "dtype", None) == "category" else cells


class _Pandas:
    def __init__(self, frame: Any) -> None:
        self.frame, self.names = frame, [str(name) for name in frame.columns.tolist()]

    def __len__(self) -> int:
        return len(self.frame)

    def cells(self, position: int) -> Any:
        column = self.frame.iloc[:, position]
        return _arrow(column.sparse.to_dense() if hasattr(column, "sparse") else column, self.names[position])

    def values(self, positions: Sequence[int]) -> list[Sequence[Any]]:
        # By rows, since converting the frame would convert all the categories of its types.
        rows = [self.frame.iloc[row].tolist() for row in range(len(self))]
        return [[row[position] for row in rows] for position in positions]


class _Polars:
    def __init__(self, frame: Any) -> None:
        self.frame, self.names = frame, frame.columns

    def __len__(self) -> int:
        return len(self.frame)

    def cells(self, position: int) -> Any:
        column = self.frame.to_series(position)
        if column.dtype.is_object() or str(column.dtype).endswith("Int128"):  # Arrow has neither
            return _arrow(column.to_list(), column.name)
        return column.to_arrow()

    def values(self, positions: Sequence[int]) -> list[Sequence[Any]]:
        return [self.frame.to_series(position).to_list() for position in positions]


class _Arrow:
    def __init__(self, table: Any) -> None:
        self.table, self.names = table, list(table.column_names)

    def __len__(self) -> int:
        return len(self.table)

    def cells(self, position: int) -> Any:
        return self.table.column(position)

    def values(self, positions: Sequence[int]) -> list[Sequence[Any]]:
        return [self.table.column(position).to_pylist() for position in positions]


class _Columns:
    def __init__(self, columns: Mapping[Any, Any], rows: int) -> None:
        self.columns, self.names, self.rows = list(columns.values()), [str(name) for name in columns], rows

    def __len__(self) -> int:
        return self.rows

    def cells(self, position: int) -> Any:
        return _arrow(self.columns[position], self.names[position])

    def values(self, positions: Sequence[int]) -> list[Sequence[Any]]:
        return [list(self.columns[position]) for position in positions]
