"""CSV and TSV, read by Arrow with every cell as text, so that nothing is guessed or dropped."""

import csv
import io
import lzma
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import webencodings

from gpucg.tables.table import DataError, Notation, Note, Remedy, Table, plain

HEAD_BYTES = 2**20
BATCH_BYTES = 2**23
HEAD_ROWS = 200
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}


class Layout(NamedTuple):
    delimiter: str
    header: list[str]
    header_line: int
    width: int
    """Cells in most data rows, which a trailing separator can make differ from the header's."""


def read_delimited(
    path: Path, notation: Notation, wanted: Sequence[str], note: Note, content: bytes | None = None
) -> Iterator[Table]:
    """`content` stands in for the file's own."""
    with _open(path, content) as file:
        head = file.read(HEAD_BYTES)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DataError(f"{path} is a workbook or an archive, not text. Give it its own extension, such as .xlsx.")
    text, encoding = webencodings.decode(head, webencodings.lookup(notation.encoding) or _unknown(notation.encoding))
    if "\ufffd" in text[:-1] or "\0" in text:
        raise _not_text(path, notation, ": it holds a NUL character" * ("\0" in text))
    layout = _find_layout(text, notation, wanted)
    if not layout:
        raise DataError(f"{path} is empty")
    if len(head) < HEAD_BYTES and len(text.rstrip().splitlines()) <= layout.header_line + notation.skip_rows:
        return
    if layout.header_line > 1:
        note(f"{path}: the header is on line {layout.header_line}, and what is above it is ignored")
    if notation.skip_rows:
        note(f"{path}: the first {notation.skip_rows} of the rows below the header are left out, as asked")
    skipped: list[int] = []
    malformed: list[Any] = []

    def on_malformed(row: Any) -> str:
        blank = not row.text.strip(layout.delimiter + " \t\x1a")
        (skipped if blank else malformed).append(row.number if blank else row)
        return "skip" if blank else "error"

    names, above = [str(i) for i in range(layout.width)], layout.header_line + notation.skip_rows
    options = {
        "read_options": pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=BATCH_BYTES,
            skip_rows_after_names=above,
            column_names=names,
            encoding=encoding.codec_info.name,
        ),
        "parse_options": pyarrow.csv.ParseOptions(
            delimiter=layout.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_malformed,
        ),
        "convert_options": pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    }
    read = rows = 0
    try:
        with _open(path, content) as file:
            for batch in pyarrow.csv.open_csv(file, **options):
                lines = above + 1 + read + np.arange(len(batch))
                lines += np.searchsorted(np.array(skipped) - np.arange(len(skipped)), lines, side="right")
                table = _named(path, batch, layout, lines, rows, note)
                read, rows = read + len(batch), rows + len(table)
                yield table
    except (pa.ArrowInvalid, UnicodeError) as error:
        if malformed:
            row = malformed[0]
            raise DataError(
                f"{path}, line {row.number}: {row.actual_columns} cells where {row.expected_columns} were expected, in "
                f"{row.text[:80]!r}. Look for a cut-off line, a footer, a stray quote or a stray separator."
            ) from error
        raise _not_text(path, notation) if isinstance(error, UnicodeError) or "UTF8" in str(error) else error from error


def _named(path: Path, batch: Any, layout: Layout, lines: Any, rows_before: int, note: Note) -> Table:
    """Name the columns, and leave out rows and unnamed columns that hold nothing."""
    columns = [pc.utf8_trim_whitespace(column) for column in batch.columns]
    filled = np.array([pc.binary_length(column).to_numpy() > 0 for column in columns])
    for index, column in enumerate(batch.columns):
        if b"\n" in column.buffers()[2].to_pybytes():
            _refuse_swallowed_rows(path, column, layout, lines)
        if filled[index].any() and index >= len(layout.header):
            raise DataError(
                f"{path}, line {lines[filled[index].argmax()]}: {len(columns)} cells, but the header names "
                f"{len(layout.header)}. Look for a missing name, or an unquoted {layout.delimiter!r} within numbers."
            )
        if filled[index].any() and not layout.header[index]:
            note(f"{path}: column {index + 1} has no name, so it is ignored")
    named = [index for index, name in enumerate(layout.header) if name]
    cells, kept = pa.table([columns[i] for i in named], names=[layout.header[i] for i in named]), filled.any(axis=0)
    if not kept.all():
        cells, lines = cells.filter(kept), lines[kept]
    return Table(str(path), cells, rows_before + 1 + np.arange(len(lines)), lines, delimiter=layout.delimiter)


def _refuse_swallowed_rows(path: Path, column: Any, layout: Layout, lines: Any) -> None:
    """A quote that is never closed, or closed by another stray one, makes the rows after it part of one cell."""
    separators = pc.count_substring(column, layout.delimiter).to_numpy()
    breaks = pc.count_substring(column, "\n").to_numpy()
    if (swallowing := (breaks > 0) & (separators >= (layout.width - 1) * np.maximum(breaks - 1, 1))).any():
        raise DataError(f"{path}, line {lines[swallowing.argmax()]}: a stray quote joins the next rows to one cell")


def _find_layout(text: str, notation: Notation, wanted: Sequence[str]) -> Layout | None:
    """The header is the row that has the most of the wanted names, and is as wide as the rows below it."""
    best, best_score, names = None, (-1, False, False, 0), {plain(name) for name in wanted}
    for delimiter in notation.delimiter or ",;\t|":
        try:
            rows = list(islice(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), HEAD_ROWS))
        except csv.Error:  # a quote that only the right delimiter closes
            rows = [line.split(delimiter) for line in text.splitlines()[:HEAD_ROWS]]
        rows = [[cell.strip() for cell in row] for row in rows]
        used = [(line, row) for line, row in enumerate(rows, 1) if any(row)]
        for position, (line, row) in enumerate(used[:50]):
            width = Counter(len(below) for _, below in used[position + 1 :] or [(0, row)]).most_common(1)[0][0]
            named = max(index for index, cell in enumerate(row, 1) if cell)
            score = (
                len(names & set(map(plain, row))),
                2 * sum(map(bool, row)) > width > 1,
                abs(len(row) - width) <= 1,
                width,
            )
            if score[:3] > best_score[:3] or (score > best_score and best and delimiter != best.delimiter):
                best, best_score = (
                    Layout(delimiter, row[: max(named, min(width, len(row)))], line, max(width, named)),
                    score,
                )
    return best


def _open(path: Path, content: bytes | None) -> Any:
    suffix = path.suffix.lower()
    if content is not None:
        return pa.BufferReader(content)
    if suffix == ".zip":
        archive = zipfile.ZipFile(path)
        members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(members) != 1:
            raise DataError(f"{path} must hold exactly one file, but holds {len(members)}")
        return archive.open(members[0])
    return lzma.open(path) if suffix == ".xz" else pa.input_stream(path, COMPRESSIONS.get(suffix))


def _not_text(path: Path, notation: Notation, detail: str = "") -> DataError:
    remedy = Remedy("If it is in another encoding, for example", "encoding", "windows-1252")
    return DataError(f"{path} is not {notation.encoding} text{detail}.", remedy)


def _unknown(encoding: str) -> NoReturn:
    raise DataError(f"The encoding {encoding!r} is unknown. Try utf-8, utf-16 or windows-1252.")
