"""Turn columns into features, with nothing but what the training rows showed. A job stores this in its model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, ConfigDict, FiniteFloat

from gpucg.tables import cells
from gpucg.tables.cells import Kind
from gpucg.tables.table import DataError, Notation, Table
from gpucg_kernels.arrays import Array
from gpucg_kernels.threads import in_order

MOST_CATEGORIES = 64
CYCLES = (365.2425, 7.0, 1.0)
"""A date also gives its place in the year, the week and the day, where the training rows span two of them."""


class Column(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    kind: Kind = "number"
    fill: FiniteFloat | None = None
    """Stands in for an empty cell. With None, one is an error."""
    marks_gaps: bool = False
    categories: list[str] = []
    date_format: str = "ISO8601"
    cycles: list[FiniteFloat] = []

    @property
    def width(self) -> int:
        return self.marks_gaps + (len(self.categories) if self.kind == "text" else 1 + 2 * len(self.cycles))

    def __str__(self) -> str:
        kind = f"text, {len(self.categories)} categories" if self.kind == "text" else self.kind
        return f"{self.name}: {kind}{', has empty cells' * self.marks_gaps}"

    def write(self, table: Table, notation: Notation, out: Array) -> str | None:
        """Fill this column's features. Returns a remark for the user, if there is one."""
        remark = None
        if self.kind == "text":
            values = cells.text(table, self.name, notation)
            codes, gaps = self._codes(values), values.is_null().to_numpy(zero_copy_only=False)
            out[np.flatnonzero(codes >= 0), codes[codes >= 0]] = 1
            if ((codes < 0) & ~gaps).any():
                remark = f"{table.source}, column {self.name!r}: values outside its categories count as 'other'"
        else:
            values = _values(table, self.name, self.kind, notation, self.date_format)
            gaps = np.isnan(values)
            if self.fill is None and gaps.any():
                raise table.error(self.name, gaps.argmax(), "is empty, and this model has no value to fill it with.")
            out[:, 0] = values = np.where(gaps, self.fill or 0.0, values)
            for index, cycle in enumerate(self.cycles):
                angle = 2 * np.pi * (values % cycle) / cycle
                out[:, 1 + 2 * index], out[:, 2 + 2 * index] = np.cos(angle).round(9), np.sin(angle).round(9)
        if self.marks_gaps:
            out[:, -1] = gaps
        return remark

    def _codes(self, values: Any) -> Array:
        """Each value's category, in another letter case if need be, or −1."""
        known = pa.array(self.categories, pa.string())
        codes = pc.index_in(values, known)
        if codes.null_count > values.null_count:
            codes = pc.coalesce(codes, pc.index_in(pc.utf8_lower(values), pc.utf8_lower(known)))
        return codes.fill_null(-1).to_numpy()


class Encoding(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    columns: list[Column]
    notation: Notation = Notation()
    targets: list[str] = []
    id: str | None = None

    @property
    def spans(self) -> list[slice]:
        """Each column's features."""
        ends = np.cumsum([column.width for column in self.columns]).tolist()
        return [slice(end - column.width, end) for column, end in zip(self.columns, ends, strict=True)]

    def features(self, table: Table, note: Callable[[str], None] = lambda _: None) -> Array:
        spans = self.spans
        out = np.zeros((len(table), spans[-1].stop), order="F")

        def write(index: int) -> str | None:
            return self.columns[index].write(table, self.notation, out[:, spans[index]])

        for remark in filter(None, in_order(write, range(len(spans)), len(table) > 2000)):
            note(remark)
        return out

    def transform(self, frame: Any) -> Array:
        """The features of a pandas DataFrame that has the original columns."""
        table = pa.Table.from_pandas(frame, preserve_index=False)
        return self.features(Table("The DataFrame", table, 1 + np.arange(len(frame))))


def learn_columns(
    table: Table, names: Sequence[str], kinds: Mapping[str, Kind], notation: Notation, note: Callable[[str], None]
) -> list[Column]:
    columns = [_learn(table, name, kinds.get(name), notation, note) for name in names]
    if not any(columns):
        raise DataError(f"{table.source} has no column left to use as a feature")
    return [column for column in columns if column]


def _learn(
    table: Table, name: str, declared: Kind | None, notation: Notation, note: Callable[[str], None]
) -> Column | None:
    kind, where = declared or cells.kind_of(table, name, notation), f"{table.source}, column {name!r}"
    if kind == "text":
        values = cells.text(table, name, notation)
        counts = sorted((-pair["counts"], pair["values"]) for pair in pc.value_counts(values.drop_null()).to_pylist())
        if not declared and len(counts) > max(20, (len(values) - values.null_count) / 2):
            note(
                f"{where} looks like an ID ({len(counts):,} distinct values), so it is not a feature. "
                "Name it in data.id or data.drop."
            )
            return None
        if len(counts) > MOST_CATEGORIES:
            note(f"{where} has {len(counts):,} distinct values. Only the {MOST_CATEGORIES} commonest are told apart.")
        categories = sorted(value for _, value in counts[:MOST_CATEGORIES])
        return Column(name=name, kind=kind, categories=categories, marks_gaps=values.null_count > 0)
    form = cells.date_format(table, name, notation) if kind == "date" else "ISO8601"
    values = _values(table, name, kind, notation, form)
    known = values[~np.isnan(values)]
    if not known.size:
        note(f"{where} is empty, so it is not a feature")
        return None
    cycles = [c for c in CYCLES if kind == "date" and np.ptp(known) >= 2 * c and np.ptp(known % c) > 1e-6]
    return Column(
        name=name,
        kind=kind,
        fill=np.median(known),
        marks_gaps=len(known) < len(values),
        date_format=form,
        cycles=cycles,
    )


def _values(table: Table, name: str, kind: Kind, notation: Notation, form: str) -> Array:
    if kind == "date":
        return cells.days(table, name, notation, form)
    return cells.numbers(table, name, notation, f" If the column holds categories, set data.types: {{{name!r}: text}}.")
