"""Spreadsheets, read by calamine. A sheet then goes the way of the CSV file that it would be saved as."""

import csv
import io
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from gpucg.tables.delimited import HEAD_ROWS, read_delimited
from gpucg.tables.table import DataError, Notation, Note, Table, nearest, plain

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_workbook(path: Path, notation: Notation, wanted: Sequence[str], note: Note) -> Iterator[Table]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with open(path, "rb") as file:
            sheet = _choose_sheet(CalamineWorkbook.from_filelike(file), path, notation.sheet, wanted, note)
        rows = sheet.to_python(skip_empty_area=False)
    except CalamineError as error:
        raise DataError(f"{path} cannot be read as a workbook: {error}") from error
    saved = io.StringIO()
    csv.writer(saved).writerows([_text(cell, notation.decimal or ".") for cell in row] for row in rows)
    as_csv = notation.model_copy(update={"delimiter": ",", "encoding": "utf-8"})
    return read_delimited(path, as_csv, wanted, note, saved.getvalue().encode())


def _choose_sheet(book: Any, path: Path, name: str | None, wanted: Sequence[str], note: Note) -> Any:
    """The one asked for, or else the first of those that have the most of the wanted names."""
    if name is not None:
        if name not in book.sheet_names:
            raise DataError(f"{path} has no sheet {name!r}. {nearest(name, book.sheet_names)}")
        return book.get_sheet_by_name(name)
    names = set(map(plain, wanted))

    def found(sheet: Any) -> int:
        return len(names & {plain(str(cell)) for row in sheet.to_python(nrows=HEAD_ROWS) for cell in row})

    best = max(map(book.get_sheet_by_name, book.sheet_names), key=found)
    if len(book.sheet_names) > 1:
        note(f"{path}: of its {len(book.sheet_names)} sheets, {best.name!r} is read")
    return best


def _text(cell: Any, decimal: str) -> str:
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(cell.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
    if not isinstance(cell, float):
        return str(cell)
    digits = repr(cell).removesuffix(".0")
    if len(digits.partition(".")[2]) == 3 and "e" not in digits:  # 2.626 could be taken for thousands
        digits += "0"
    return digits.replace(".", decimal)
