"""Turn a table's columns into features, with nothing but what the training rows showed. A model stores this."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, model_validator

from gpucg.tables.columns import UNSEEN, Column
from gpucg.tables.frames import SOURCE, Frame, frame_of, is_table, table_of
from gpucg.tables.table import DataError, Header, Notation, Table
from gpucg_kernels.arrays import Array, namespace, on_device
from gpucg_kernels.threads import in_order

FEW_ROWS = 16
"""Up to this many rows are read quicker cell by cell."""
THREADED_ROWS = 2000
FEW_BLANK_ROWS = 5
BLANK_BY_CHANCE = 1e-9
"""A column is lost if it is empty in more than a few rows, and its training cells make that less likely than this."""


@dataclass(frozen=True)
class Encoded:
    """Features that a model's encoding has made already, so that several calls can share them."""

    features: Array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.features, dtype)


class Encoding(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    columns: list[Column]
    """There are none for a job on a sparse matrix."""
    inputs: list[str] = []
    """Every column of the training table, in order."""
    named: bool = True
    """False if the model was fitted on a matrix, so that any table's columns are taken in order."""
    unused: dict[str, str] = {}
    """Why an input gives no feature."""
    notation: Notation = Notation()
    targets: list[str] = []
    id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, fields: Any) -> Any:
        """It stored a decimal point whether or not one had been asked for."""
        notation = fields.get("notation")
        if "inputs" not in fields and isinstance(notation, dict) and notation.get("decimal") == ".":
            return fields | {"notation": notation | {"decimal": None}}
        return fields

    @property
    def input_names(self) -> list[str]:
        return self.inputs or [column.name for column in self.columns]

    @property
    def spans(self) -> list[slice]:
        """Each column's features."""
        edges = list(accumulate((column.width for column in self.columns), initial=0))
        return list(map(slice, edges, edges[1:]))

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    def transform(self, X: Any) -> Array:
        """The features of a table, a dict, a list of records, or a matrix that has the inputs in order."""
        if isinstance(X, Encoded):
            return X.features
        if not self.columns:
            return X
        if isinstance(X, Table):
            return self.features(self.read(X))
        if not is_table(X):
            X = X if on_device(X) or isinstance(X, np.ndarray) else np.array(X, object)
            self._require_inputs(X.shape)
            if X.dtype.kind in "fiub" and all(column.kind == "number" for column in self.columns):
                return self._transform_numbers(X)
            if on_device(X):
                raise DataError(f"{SOURCE} is on a device, but the model has columns of text or dates. Pass a table.")
        frame = frame_of(X, [column.name for column in self.columns] if self.named else ())
        readings = self._read_frame(frame, by_name=self.named and is_table(X))
        return self._checked_features(readings)

    def read(self, table: Table) -> list[Array]:
        return list(in_order(lambda column: column.read(table), self.columns, len(table) > THREADED_ROWS))

    def features(self, readings: Sequence[Array]) -> Array:
        spans = self.spans
        out = namespace(readings[0]).empty((len(readings[0]), spans[-1].stop), order="F")
        for column, values, span in zip(self.columns, readings, spans, strict=True):
            column.write(values, out[:, span])
        return out

    def _checked_features(self, readings: Sequence[Array]) -> Array:
        if len(readings[0]) > FEW_BLANK_ROWS:
            Audit(self, SOURCE).add(readings).refuse_blank_columns()
        return self.features(readings)

    def _require_inputs(self, shape: tuple[int, ...]) -> None:
        expected = len(self.input_names)
        if len(shape) != 2:
            raise DataError(f"{SOURCE} must be a table or a matrix, not of shape {shape}. Reshape your data.")
        if shape[1] != expected:
            raise DataError(
                f"{SOURCE} has {shape[1]} features, but the model is expecting {expected} features as input"
            )

    def _positions(self, names: Sequence[str]) -> list[int]:
        header = Header(SOURCE, names)
        return [header.position(column.name) for column in self.columns]

    def _transform_numbers(self, X: Array) -> Array:
        if X.shape[1] == len(self.columns) == self.width and not has_gaps(X):
            return X
        readings = [X[:, position].astype(float) for position in self._positions(self.input_names)]
        return self._checked_features(readings)

    def _read_frame(self, frame: Frame, by_name: bool) -> list[Array]:
        if not by_name:
            self._require_inputs((len(frame), len(frame.names)))
        positions = self._positions(frame.names if by_name else self.input_names)
        plain: list[Array | None] = [None] * len(positions)
        if 0 < len(frame) <= FEW_ROWS and not self.notation.missing:
            plain = list(map(Column.read_plain, self.columns, frame.values(positions)))
        if all(readings is not None for readings in plain):
            return plain
        rest = {
            column.name: position
            for column, position, readings in zip(self.columns, positions, plain, strict=True)
            if readings is None
        }
        table = table_of(frame, rest, self.notation)
        if len(rest) == len(positions):
            return self.read(table)
        return [column.read(table) if own is None else own for column, own in zip(self.columns, plain, strict=True)]


def has_gaps(X: Array) -> bool:
    """Without a temporary as large as X."""
    return bool(X.dtype.kind == "f" and X.size and namespace(X).isnan(X.min()))


class Audit:
    """Counts the cells of new rows that the training rows did not prepare a model for."""

    def __init__(self, encoding: Encoding, source: str) -> None:
        self.columns, self.source, self.rows = encoding.columns, source, 0
        self.gaps, self.unseen = [0] * len(self.columns), [0] * len(self.columns)

    def add(self, readings: Sequence[Array]) -> "Audit":
        self.rows += len(readings[0])
        for index, (column, values) in enumerate(zip(self.columns, readings, strict=True)):
            self.gaps[index] += int(column.gaps(values).sum())
            self.unseen[index] += int((values == UNSEEN).sum()) if column.kind == "text" else 0
        return self

    def refuse_blank_columns(self) -> None:
        """A column that an export has lost would be filled, and spoil every prediction."""
        for column, gaps in zip(self.columns, self.gaps, strict=True):
            share = 0.5 * column.marks_gaps if column.gap_share is None else column.gap_share
            if gaps == self.rows > FEW_BLANK_ROWS and share**self.rows < BLANK_BY_CHANCE:
                raise DataError(
                    f"{self.source}, column {column.name!r} is empty in all {self.rows:,} rows, but the model was "
                    "fitted with its values. Restore them, or fit a model without this column."
                )

    def notes(self) -> list[str]:
        found = []
        for column, gaps, unseen in zip(self.columns, self.gaps, self.unseen, strict=True):
            where = f"{self.source}, column {column.name!r}"
            if gaps and not column.marks_gaps:
                filled = "count as 'other'" if column.kind == "text" else "were filled with its median"
                found.append(f"{where}: {gaps:,} of {self.rows:,} cells are empty and {filled}; training had none")
            if unseen:
                found.append(f"{where}: {unseen:,} of {self.rows:,} values are new, and count as 'other'")
        return found
