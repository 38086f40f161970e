"""Read a column as text, and tell which of its cells hold no value."""

from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpucg.tables.table import DataError, Remedy, Table
from gpucg_kernels.arrays import Array

MISSING = ("", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "\\n")
MISSING_NUMBER = ("none", "nil", "-", "--", "–", "—", "?", ".")
"""These could be real labels, but not real numbers or dates."""
NAMES = ("Na", "Nan", "Nat")
"""People write these, for sodium or a name. No program writes them for a missing value."""


def is_text(values: Any) -> bool:
    return bool(
        pa.types.is_string(values.type) or pa.types.is_large_string(values.type) or pa.types.is_null(values.type)
    )


def matches(values: Any, pattern: str) -> Array:
    """False where a value is missing."""
    return pc.match_substring_regex(values, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def is_null(values: Any) -> Array:
    return values.is_null().to_numpy(zero_copy_only=False)


def wrong_type(table: Table, name: str) -> DataError:
    problem = f"{table.source}, column {name!r} is of type {table.column(name).type}, which cannot be used here."
    return table.advising(problem, Remedy("To leave it out", "drop", [name]))


def trimmed(table: Table, name: str) -> Any:
    try:
        return pc.utf8_trim_whitespace(table.column(name).cast(pa.string()))
    except pa.ArrowException as error:
        raise wrong_type(table, name) from error


def text(table: Table, name: str, missing: Sequence[str] = (), kept: Sequence[str] = ()) -> Any:
    """Trimmed strings, with nulls for every spelling of a missing value but those `kept`."""
    values, declared = trimmed(table, name), [word.strip().lower() for word in table.notation.missing]
    gaps = pc.is_in(pc.utf8_lower(values), pa.array([*MISSING, *missing, *declared]))
    if kept := [word for word in kept if word.lower() not in declared]:
        gaps = pc.and_not(gaps, pc.is_in(values, pa.array(kept)))
    return pc.if_else(gaps, None, values)


def measures(table: Table, name: str) -> Any:
    """The text of a column of numbers, dates or times."""
    return text(table, name, MISSING_NUMBER)


def labels(table: Table, name: str, must_know: bool = False, kept: Iterable[str] = ()) -> Any:
    """The text of a column of categories, in which NA may be Namibia or North America.

    Among features little hangs on that, since no value is a category too. With `must_know`, doubt is an error.
    """
    kept = [*kept, *NAMES, *table.notation.not_missing]
    spelled = pc.index(trimmed(table, name), "NA").as_py()
    if spelled < 0 or "NA" in kept or "na" in (word.strip().lower() for word in table.notation.missing):
        return text(table, name, kept=kept)
    is_label = _na_is_label(table.whole, name)
    if is_label is None and must_know:
        remedies = Remedy("If it is a label", "not_missing", ["NA"]), Remedy("If not", "missing", ["NA"])
        raise table.error(name, spelled, "may be a label, or mean no value.", *remedies)
    return text(table, name, kept=[*kept, "NA"] if is_label else kept)


def _na_is_label(table: Table, name: str) -> bool | None:
    distinct = trimmed(table, name).unique().fill_null("")
    if matches(distinct, "^$").any():  # a file has one way to write no value
        return True
    two_capitals = matches(distinct, "^[A-Z]{2}$")
    if two_capitals.sum() > 2 and two_capitals.mean() > 0.5:
        return True
    for other in dict.fromkeys(table.names):
        if table.names.count(other) == 1 and is_text(table.column(other)):
            distinct = trimmed(table, other).unique()
            if matches(distinct, "^NA$").any() and matches(distinct, r"^[-+]?\d[\d.,]*$").mean() > 0.5:
                return False
    return None
