"""Rows of named columns, which know where they came from."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field

from gpucg_kernels.arrays import Array


class DataError(ValueError):
    """A table cannot be used as it is."""


class Notation(BaseModel):
    """How a file writes its values."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    encoding: str = "utf-8"
    delimiter: str | None = Field(default=None, min_length=1, max_length=1)
    decimal: Literal[".", ","] = "."
    thousands: Literal[",", ".", " ", "'", "_"] | None = None
    missing: list[str] = []
    date_format: str | None = None
    skip_rows: int = Field(default=0, ge=0)
    """Rows just below the header that hold no data, such as units."""


def plain(name: str) -> str:
    return " ".join(name.split()).casefold()


def nearest(name: str, options: Iterable[str]) -> str:
    by_plain = {plain(option): option for option in options}
    close = difflib.get_close_matches(plain(name), by_plain, 1, 0.5)
    listed = ", ".join(list(by_plain.values())[:30])
    return f"Did you mean {by_plain[close[0]]!r}?" if close else f"The choices are: {listed}"


@dataclass(frozen=True)
class Table:
    source: str
    cells: Any
    """A `pyarrow.Table`."""
    rows: Array
    """Each row's number among the file's data rows, from 1."""
    lines: Array | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def names(self) -> list[str]:
        return list(self.cells.column_names)

    def find(self, name: str | int) -> str:
        """The column of that name, in any letter case if there is only one. A number is a name, or else a position."""
        found = [n for n in self.names if n == str(name)] or [n for n in self.names if plain(n) == plain(str(name))]
        if len(found) > 1:
            raise DataError(f"{self.source} has {len(found)} columns called {name!r}. Give each its own name.")
        if not found and isinstance(name, int) and -len(self.names) <= name < len(self.names):
            return self.names[name]
        if not found:
            raise DataError(f"{self.source} has no column {name!r}. {nearest(str(name), self.names)}")
        return found[0]

    def column(self, name: str) -> Any:
        values = self.cells.column(self.find(name))
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
        return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values

    def take(self, positions: Array) -> "Table":
        lines = None if self.lines is None else self.lines[positions]
        return replace(self, cells=self.cells.take(positions), rows=self.rows[positions], lines=lines)

    def place(self, position: int) -> str:
        return f"row {self.rows[position]}" + ("" if self.lines is None else f" (line {self.lines[position]})")

    def error(self, name: str, position: int, problem: str) -> DataError:
        value = self.column(name)[int(position)].as_py()
        shown = repr(value) if len(repr(value)) < 60 else repr(value)[:57] + "..."
        return DataError(f"{self.source}, column {name!r}, {self.place(position)}: {shown} {problem}")

    @classmethod
    def joined(cls, parts: Sequence["Table"]) -> "Table":
        lines = None if parts[0].lines is None else np.concatenate([part.lines for part in parts])
        rows = np.concatenate([part.rows for part in parts])
        return cls(parts[0].source, pa.concat_tables(part.cells for part in parts), rows, lines)
