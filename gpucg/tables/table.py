"""Rows of named columns, which know where they came from and how they are written."""

import difflib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field

from gpucg_kernels.arrays import Array

Kind = Literal["number", "date", "time", "text"]
DecimalMark = Literal[".", ","]
Note = Callable[[str], Any]
BATCH_ROWS = 2**17


class Notation(BaseModel):
    """How a file writes its values. What is None is taken from the file, if only one reading fits it."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    encoding: str = "utf-8"
    delimiter: str | None = Field(default=None, min_length=1, max_length=1)
    sheet: str | None = None
    decimal: DecimalMark | None = None
    thousands: Literal[",", ".", " ", "'", "_"] | None = None
    missing: list[str] = []
    not_missing: list[str] = []
    date_format: str | None = None
    skip_rows: int = Field(default=0, ge=0)
    """Rows just below the header that hold no data, such as units."""
    first_index: int | None = Field(default=None, ge=0, le=1)
    """Of an svmlight file's features."""


class Remedy(NamedTuple):
    condition: str
    setting: str
    """A key of a job's `data` section."""
    value: Any


class DataError(ValueError):
    """A table cannot be used as it is. The message ends with the settings that might put that right."""

    def __init__(self, problem: str, *remedies: Remedy) -> None:
        super().__init__(problem, *remedies)
        self.problem, self.remedies = problem, remedies

    def __str__(self) -> str:
        advice = [
            f"{condition}, set data.{setting}: {json.dumps(value, ensure_ascii=False)}."
            for condition, setting, value in self.remedies
        ]
        return " ".join([self.problem, *advice])


def plain(name: str) -> str:
    return " ".join(name.split()).casefold()


def nearest(name: str, options: Iterable[str]) -> str:
    by_plain = {plain(option): option for option in options}
    close = difflib.get_close_matches(plain(name), by_plain, 1, 0.5)
    listed = ", ".join(list(by_plain.values())[:30])
    return f"Did you mean {by_plain[close[0]]!r}?" if close else f"The choices are: {listed}"


class Header:
    """Finds columns by name, in any letter case if that leaves only one."""

    def __init__(self, source: str, names: Sequence[str]) -> None:
        self.source, self.names = source, names
        self._positions = defaultdict(list)
        for position, name in enumerate(names):
            self._positions[name].append(position)

    def position(self, name: str | int) -> int:
        """A number is a name, or else a position."""
        found = self._positions.get(str(name))
        found = found or [position for position, own in enumerate(self.names) if plain(own) == plain(str(name))]
        if len(found) > 1:
            raise DataError(f"{self.source} has {len(found)} columns called {name!r}. Give each its own name.")
        if not found and isinstance(name, int) and -len(self.names) <= name < len(self.names):
            return name
        if not found:
            raise DataError(f"{self.source} has no column {name!r}. {nearest(str(name), self.names)}")
        return found[0]


@dataclass(frozen=True)
class Table:
    source: str
    cells: Any
    """A `pyarrow.Table`."""
    rows: Array
    """Each row's number among the file's data rows, from 1. A program's own rows count from 0."""
    lines: Array | None = None
    notation: Notation = field(default_factory=Notation)
    kinds: Mapping[str, Kind] = field(default_factory=dict)
    """What columns were declared to be."""
    delimiter: str | None = None
    parts: Sequence[tuple[int, str]] = ()
    """Where rows come from several files, each one's first row and name."""
    context: "Table | None" = None
    """More of the same file, to settle what these cells alone leave ambiguous."""
    from_file: bool = True
    matrix: Any = None
    """The features, if they are sparse. The cells then hold only targets and the like."""
    open_ended: bool = False
    """Whether the matrix merely ends at the last feature that its file mentions."""

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def names(self) -> list[str]:
        return list(self.cells.column_names)

    @cached_property
    def header(self) -> Header:
        return Header(self.source, self.names)

    @cached_property
    def guessed_kinds(self) -> dict[str, Kind]:
        """Filled in as columns of text are looked at, which takes a pass over each."""
        return {}

    @property
    def whole(self) -> "Table":
        return self.context or self

    def find(self, name: str | int) -> str:
        return self.names[self.header.position(name)]

    def type_of(self, name: str) -> Any:
        return self.cells.field(self.header.position(name)).type

    def column(self, name: str) -> Any:
        values = self.cells.column(self.header.position(name))
        if pa.types.is_dictionary(values.type):
            labels = values.type.value_type
            if pa.types.is_string_view(labels):  # Arrow can compute almost nothing on views
                labels = pa.large_string()
            values = values.cast(pa.dictionary(pa.int32(), labels)).cast(labels)
        if pa.types.is_string_view(values.type):
            values = values.cast(pa.large_string())
        return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()

    def take(self, positions: Array) -> "Table":
        lines = None if self.lines is None else self.lines[positions]
        cells = self.cells.take(positions) if self.names else self.cells
        matrix = None if self.matrix is None else self.matrix[positions]
        return replace(self, cells=cells, rows=self.rows[positions], lines=lines, matrix=matrix, context=self.whole)

    def select(self, names: Sequence[str]) -> "Table":
        cells = self.cells.select([self.header.position(name) for name in names])
        return replace(self, cells=cells, context=self.whole)

    def beside(self, other: "Table") -> "Table":
        cells = pa.table(self.cells.columns + other.cells.columns, names=self.names + other.names)
        return replace(self, cells=cells)

    def place(self, position: int) -> str:
        row = self.rows[position]
        for first, name in reversed(self.parts):
            if first <= row:
                return f"row {row - first + 1} of {name}"
        return f"row {row}" + ("" if self.lines is None else f" (line {self.lines[position]})")

    def error(self, name: str, position: int, problem: str, *remedies: Remedy) -> DataError:
        value = self.column(name)[int(position)].as_py()
        shown = repr(value) if len(repr(value)) < 60 else repr(value)[:57] + "..."
        return self.advising(f"{self.source}, column {name!r}, {self.place(position)}: {shown} {problem}", *remedies)

    def advising(self, problem: str, *remedies: Remedy) -> DataError:
        """A program has no settings for its tables, but can convert them."""
        if remedies and not self.from_file:
            return DataError(f"{problem} Correct the column, or give it a numeric, date or categorical dtype.")
        return DataError(problem, *remedies)

    @classmethod
    def joined(cls, batches: Sequence["Table"]) -> "Table":
        lines = None if batches[0].lines is None else np.concatenate([batch.lines for batch in batches])
        rows = np.concatenate([batch.rows for batch in batches])
        cells = pa.concat_tables(batch.cells for batch in batches)
        return replace(batches[-1], cells=cells, rows=rows, lines=lines, context=None)
