"""Write CSV in which users' text stays text when a spreadsheet opens it."""

from collections.abc import Sequence
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpucg.tables.cells import is_text
from gpucg.tables.numerals import NUMBER


def defused(values: Any) -> Any:
    """An apostrophe goes before whatever a spreadsheet would run as a formula."""
    values = values if isinstance(values, pa.Array) else pa.array(values)
    if not is_text(values):
        return values
    values = values.cast(pa.string())
    marked = pc.replace_substring_regex(values, r"^(\s*[=+\-@]|[\t\r])", r"'\1", max_replacements=1)
    return pc.if_else(pc.match_substring_regex(values, NUMBER), values, marked)


def write_csv(file: BinaryIO, columns: Sequence[tuple[str, Any]], header: bool = True) -> None:
    names = defused([name for name, _ in columns]).to_pylist()
    table = pa.table([defused(values) for _, values in columns], names=names)
    pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=header))
