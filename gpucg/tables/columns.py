"""One column of a model: how its cells are read, and the features that they become."""

import math
import unicodedata
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from gpucg.tables import cells, dates
from gpucg.tables.frames import is_gap
from gpucg.tables.numerals import Numbers, numbers
from gpucg.tables.table import DecimalMark, Kind, Remedy, Table
from gpucg_kernels.arrays import Array, namespace

UNSEEN, GAP = -2, -1
"""Codes beside those of the categories. As indices, they pick the last two rows of a column's effects."""


class Column(BaseModel):
    """A cell is first read as a number, a number of days or a category's code. That reading gives its features."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    kind: Kind = "number"
    fill: FiniteFloat | None = None
    """Stands in for an empty cell. With None, one is an error."""
    marks_gaps: bool = False
    gap_share: float | None = Field(default=None, ge=0, le=1)
    """Of the training cells. Version 1 files do not have it."""
    decimal: DecimalMark | None = None
    percent: bool = False
    categories: list[str] = []
    effects: list[list[FiniteFloat]] = []
    """Features in place of an indicator for each category: a row for each, for UNSEEN and for GAP."""
    date_format: str = dates.ISO
    cycles: list[FiniteFloat] = []

    @model_validator(mode="after")
    def _effects_match(self) -> "Column":
        if self.effects and (len(self.effects) != len(self.categories) + 2 or len(set(map(len, self.effects))) > 1):
            raise ValueError("the effects do not match the categories")
        return self

    @property
    def width(self) -> int:
        if self.kind == "text":
            return len(self.effects[0] if self.effects else self.categories) + self.marks_gaps
        return 1 + 2 * len(self.cycles) + self.marks_gaps

    def __str__(self) -> str:
        kind = f"text, {len(self.categories):,} categories" if self.kind == "text" else self.kind
        return f"{self.name}: {kind}{', has empty cells' * self.marks_gaps}"

    def read(self, table: Table) -> Array:
        if self.kind == "text":
            return self.codes(cells.text(table, self.name, kept=self._like_gaps), table)
        if self.kind == "date":
            readings = dates.days(table, self.name, table.notation.date_format or self.date_format)
        elif self.kind == "time":
            readings = dates.times(table, self.name)
        else:
            found = numbers(table, self.name, usual=self.decimal)
            self._refuse_other_scale(table, found)
            readings = found.values
        if self.fill is None and (gaps := np.isnan(readings)).any():
            raise table.error(self.name, gaps.argmax(), "is empty, and this model has no value to fill it with.")
        return readings

    def read_plain(self, values: Sequence[Any]) -> Array | None:
        """The readings of a few Python objects, or None unless all are so plain that they need no `read`."""
        try:
            return np.array([self._read_one(value) for value in values])
        except (ValueError, OverflowError):
            return None

    def codes(self, labels: Any, table: Table) -> Array:
        """Each label's category, in another letter case if need be. A number also finds a code with leading zeros."""
        labels = labels.dictionary_encode()
        distinct = labels.dictionary.to_pylist()
        codes = [self._exact_codes.get(label, UNSEEN) for label in distinct]
        for index in np.flatnonzero(np.equal(codes, UNSEEN)):
            codes[index] = self._loose_codes.get(_loose(distinct[index]), UNSEEN)
        stored = table.type_of(self.name)
        if pa.types.is_integer(stored) or pa.types.is_floating(stored):
            for index in np.flatnonzero(np.equal(codes, UNSEEN)):
                codes[index] = self._numeric_codes.get(float(distinct[index]), UNSEEN)
        return np.array([*codes, GAP])[labels.indices.fill_null(-1).to_numpy()]

    def gaps(self, readings: Array) -> Array:
        return readings == GAP if self.kind == "text" else namespace(readings).isnan(readings)

    def write(self, readings: Array, out: Array) -> None:
        """Fill this column's features. Numbers may be on a device."""
        gaps = self.gaps(readings)
        if self.marks_gaps:
            out[:, -1] = gaps
        if self.kind != "text":
            out[:, 0] = readings = namespace(readings).where(gaps, self.fill or 0.0, readings)
            for index, cycle in enumerate(self.cycles):
                angle = 2 * np.pi * (readings % cycle) / cycle
                out[:, 1 + 2 * index], out[:, 2 + 2 * index] = np.cos(angle).round(9), np.sin(angle).round(9)
        elif self.effects:
            out[:, : len(self.effects[0])] = self._effects[readings]
        else:
            out[:, : len(self.categories)] = readings[:, None] == np.arange(len(self.categories))

    def _read_one(self, value: Any) -> float:
        if self.kind == "text":
            if isinstance(value, (str, int)) and (code := self._exact_codes.get(str(value))) is not None:
                return code
        elif self.kind == "number":
            if isinstance(value, (float, int, np.floating, np.integer)) and math.isfinite(value) and not self.percent:
                return float(value)
        elif self.kind == "date" and isinstance(value, (date, str)) and not is_gap(value):
            return dates.day_of(value, self.date_format)
        if is_gap(value) and (self.kind == "text" or self.fill is not None):
            return GAP if self.kind == "text" else math.nan
        raise ValueError(value)

    def _refuse_other_scale(self, table: Table, found: Numbers) -> None:
        """5% is read as 5. If only one of two files has the sign, the other may hold 0.05 for it."""
        sizes = np.abs(found.values[np.abs(found.values) > 0])
        if found.percent != self.percent and self.fill and sizes.size:
            ratio = np.median(sizes) / abs(self.fill)
            if ratio > 10 if found.percent else ratio < 0.1:  # nearer to the other scale, which is 100 times away
                advice = "Write fractions, as" if found.percent else "Write percentages with a % sign, as"
                position = (np.abs(found.values) > 0).argmax()
                raise table.error(self.name, position, f"seems to be on another scale. {advice} the training rows did.")

    @cached_property
    def _effects(self) -> Array:
        return np.array(self.effects)

    @cached_property
    def _exact_codes(self) -> dict[str, int]:
        return {label: code for code, label in enumerate(self.categories)}

    @cached_property
    def _loose_codes(self) -> dict[str, int]:
        return {_loose(label): code for label, code in reversed(self._exact_codes.items())}

    @cached_property
    def _numeric_codes(self) -> dict[float, int]:
        digits = (label for label in reversed(self.categories) if label.removesuffix(".0").isdecimal())
        return {float(label): self._exact_codes[label] for label in digits}

    @cached_property
    def _like_gaps(self) -> list[str]:
        return [label for label in self.categories if label.lower() in cells.MISSING]


def as_categories(name: str) -> Remedy:
    return Remedy("If the column holds categories", "types", {name: "text"})


def _loose(label: str) -> str:
    return unicodedata.normalize("NFC", label).lower()
