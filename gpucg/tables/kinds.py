"""Tell what a column holds from what most of it looks like, so that a stray cell is reported and changes nothing."""

from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpucg.tables import cells
from gpucg.tables.dates import CLOCK, WEEKDAY
from gpucg.tables.numerals import TRUE_OR_FALSE, WITH_UNIT, plain_numbers, well_formed
from gpucg.tables.table import Kind, Table
from gpucg_kernels.arrays import Array

DECORATED = r"^['<>~=\"]+\s?-?[\d.,]+\"?$"
"""Such as <0.5. A column of these is meant as numbers, though it cannot be read."""
DATES = (
    r"\d{4}[-/.](\d\d?|[A-Za-z]{3})[-/.]\d\d?",
    r"\d{4}-(0[1-9]|1[0-2])",
    r"\d\d?[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ](\d\d|\d{4})",
    r"[A-Za-z]{3,9}[-/ ]\d\d?(, |[-/ ])\d{4}",
)
DATE_LIKE = rf"^({WEEKDAY})?({'|'.join(DATES)})([T\s,]|$)"
CODE = r"^([A-Z].*\d|\d+[A-Z]\w*$|\d+[-/]\d+$)"
"""Such as PC 17599, 85123A or 12-345."""
FEW_VALUES = 20
"""Up to this many distinct values are categories, whatever they look like."""
FEWEST_CODES = 3
"""Fewer odd cells than this among whole numbers are taken for slips."""


def declared_kind(table: Table, name: str) -> Kind | None:
    """By a job's settings, or by a categorical type."""
    return table.kinds.get(name) or ("text" if pa.types.is_dictionary(table.type_of(name)) else None)


def kind_of(table: Table, name: str) -> Kind:
    if declared := declared_kind(table, name):
        return declared
    stored = table.type_of(name)
    if pa.types.is_timestamp(stored) or pa.types.is_date(stored):
        return "date"
    if pa.types.is_time(stored) or pa.types.is_duration(stored):
        return "time"
    if pa.types.is_binary(stored) or pa.types.is_large_binary(stored):
        return "text"
    whole = table.whole
    if not cells.is_text(whole.column(name)):
        return "number"
    if name not in whole.guessed_kinds:
        whole.guessed_kinds[name] = "number" if _are_plain_numbers(whole.column(name)) else _kind_of_text(whole, name)
    return whole.guessed_kinds[name]


def _are_plain_numbers(values: Any) -> bool:
    """None has the leading zero of a code."""
    values = values.cast(pa.string())
    if plain_numbers(values) is None:
        return False
    return not cells.matches(values.filter(pc.starts_with(values, "0")), r"^0\d").any()


def _kind_of_text(table: Table, name: str) -> Kind:
    counts = pc.value_counts(cells.measures(table, name).drop_null())
    distinct, weights = counts.field("values"), counts.field("counts").to_numpy()

    def mostly(matching: Array) -> bool:
        return bool(2 * matching.sum() >= len(matching) or 2 * weights[matching].sum() >= weights.sum())

    matches = partial(cells.matches, distinct)
    if matches(TRUE_OR_FALSE).all():
        return "number"
    if mostly(matches(DATE_LIKE)):
        return "date"
    if mostly(matches(f"^{CLOCK}$")):
        return "time"
    is_number, is_few = well_formed(distinct), len(distinct) <= FEW_VALUES
    if mostly(matches(r"^\d+$")) and not matches(r"^-\d+$|^\d*[.,]\d+$").any():
        are_codes = matches(r"^0\d+$").any() or matches(CODE).sum() >= FEWEST_CODES
        are_grades = is_few and weights[~is_number].sum() >= FEWEST_CODES  # such as 1, 2, 3 and 4+
        if are_codes or are_grades:
            return "text"
    if mostly(is_number):
        return "number"
    return "number" if not is_few and mostly(is_number | matches(WITH_UNIT) | matches(DECORATED)) else "text"
