"""Read a column as numbers, dates or text. A cell that does not fit is an error, never a category or a gap."""

import re
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from gpucg.tables.table import DataError, Notation, Table
from gpucg_kernels.arrays import Array

Kind = Literal["number", "date", "text"]

MISSING = ("", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "\\n")
MISSING_NUMBER = ("none", "nil", "-", "--", "–", "—", "?", ".")
"""These could be real labels, but not real numbers or dates."""
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
NUMBER_LIKE = (
    r"^['(<>~=\"]*[-+−]?\p{Sc}?\s?[-+−]?[.,]?\d[\d.,'’_\s\x{a0}\x{202f}]*([eE][+-]?\d+)?[\s\x{a0}]?[%\p{Sc})\"-]?$"
)
WITH_UNIT = r"^[-+]?\d[\d.,]*\s?[^\d\s]{1,6}$"
DATES = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d{4}-(0[1-9]|1[0-2])",
    r"\d\d?[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ](\d\d|\d{4})",
    r"[A-Za-z]{3,9} \d\d?, \d{4}",
)
DATE_LIKE = rf"^({'|'.join(DATES)})([T\s]|$)"


def is_text(values: Any) -> bool:
    return bool(
        pa.types.is_string(values.type) or pa.types.is_large_string(values.type) or pa.types.is_null(values.type)
    )


def text(table: Table, name: str, notation: Notation, missing: Sequence[str] = ()) -> Any:
    """Trimmed strings, with nulls for every spelling of a missing value."""
    try:
        values = pc.utf8_trim_whitespace(table.column(name).cast(pa.string()))
    except pa.ArrowException as error:
        raise DataError(
            f"{table.source}, column {name!r} is of type {table.column(name).type}. List it in data.drop."
        ) from error
    spellings = pa.array([*MISSING, *missing, *(word.strip().lower() for word in notation.missing)])
    return pc.if_else(pc.is_in(pc.utf8_lower(values), spellings), None, values)


def kind_of(table: Table, name: str, notation: Notation) -> Kind:
    """What most of the column looks like, so that a stray cell is reported and does not change its kind."""
    values = table.column(name)
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        return "date"
    if not is_text(values):
        return "number"
    if _clean_numbers(values) is not None:
        return "number"
    counts = pc.value_counts(text(table, name, notation, MISSING_NUMBER).drop_null())
    distinct, weights = counts.field("values"), counts.field("counts").to_numpy()

    def mostly(pattern: str) -> bool:
        matches = _matches(distinct, pattern)
        return bool(2 * matches.sum() >= len(matches) or 2 * weights[matches].sum() >= weights.sum())

    if len(distinct) and mostly(DATE_LIKE):
        return "date"
    return "number" if mostly(NUMBER_LIKE) or (len(distinct) > 20 and mostly(WITH_UNIT)) else "text"


def numbers(table: Table, name: str, notation: Notation, remedy: str = "") -> Array:
    """Float64, with NaN where a value is missing."""
    values = table.column(name)
    if is_text(values):
        values = _parse_numbers(table, name, notation, remedy)
    try:
        result = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowException as error:
        raise DataError(
            f"{table.source}, column {name!r} is of type {values.type}, not numbers. List it in data.drop."
        ) from error
    if np.isinf(result).any():
        raise table.error(name, np.isinf(result).argmax(), "is infinite. Correct it, or list it in data.missing.")
    marks = [float(word) for word in notation.missing if re.match(NUMBER, word)]
    return np.where(np.isin(result, marks), np.nan, result) if marks else result


def _clean_numbers(values: Any) -> Any:
    """The quick way, for a column of nothing but numbers."""
    try:
        return values.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _parse_numbers(table: Table, name: str, notation: Notation, remedy: str) -> Any:
    usual = notation.decimal == "." and not notation.thousands and not notation.missing
    if usual and (clean := _clean_numbers(table.column(name))) is not None:
        return clean
    values = pc.replace_substring(text(table, name, notation, MISSING_NUMBER), "−", "-")
    if mark := notation.thousands:
        group = r"[ \x{a0}\x{202f}]" if mark == " " else re.escape(mark)
        grouped = pc.match_substring_regex(
            values, rf"^[+-]?\d{{1,3}}({group}\d{{2,3}})*{group}\d{{3}}([{notation.decimal}]\d*)?$"
        )
        values = pc.if_else(grouped, pc.replace_substring_regex(values, group, ""), values)
    if notation.decimal == ",":
        values = pc.replace_substring(pc.replace_substring(values, ".", "·"), ",", ".")
    wrong = ~_matches(values.fill_null("0"), NUMBER)
    if wrong.any():
        position = int(wrong.argmax())
        raise table.error(name, position, f"is not a number. {_advice(table, name, position, notation)}{remedy}")
    return pc.utf8_ltrim(values, "+")


def _advice(table: Table, name: str, position: int, notation: Notation) -> str:
    value, options = str(table.column(name)[position].as_py()), []
    if re.fullmatch(r"[-+]?[\d. ']*,\d+([eE][-+]?\d+)?", value) and notation.decimal == ".":
        options.append('for a decimal comma, set data.decimal: ","')
    if re.fullmatch(r"[-+]?\d*\.\d+([eE][-+]?\d+)?", value) and notation.decimal == ",":
        options.append('for a decimal point, set data.decimal: "."')
    if match := re.fullmatch(r"[-+]?\d{1,3}([,.'_\s])\d{3}(\1\d{3})*([.,]\d+)?", value):
        options.append(f'for a thousands separator, set data.thousands: "{match[1].strip() or " "}"')
    if not options:
        if table.rows[position] == 1 and table.lines is not None and not re.search(r"^#|\d\d", value):
            options.append("if this row holds units, set data.skip_rows: 1")
        options.append(f"correct it or, if it means no value, set data.missing: [{value[:40]!r}]")
    advice = "; ".join(options)
    return f"{advice[0].upper()}{advice[1:]}."


def date_format(table: Table, name: str, notation: Notation) -> str:
    """The one format that reads the column."""
    if not is_text(table.column(name)):
        return notation.date_format or "ISO8601"
    values = text(table, name, notation, MISSING_NUMBER)
    position = int(_matches(values.fill_null(""), DATE_LIKE).argmax())
    example, distinct = values[position].as_py() or "", values.drop_null().unique().to_pandas()
    if re.match(r"\d{4}[-/.]", example) and not _parse_dates(pd.Series([example]), "ISO8601").isna().any():
        return "ISO8601"
    if notation.date_format:
        return notation.date_format
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        formats = sorted({guess_datetime_format(example, dayfirst=first) or "" for first in (False, True)} - {""})
    failures = [int(_parse_dates(distinct, candidate).isna().sum()) for candidate in formats]
    best = [candidate for candidate, count in zip(formats, failures, strict=True) if count == min(failures)]
    if len(best) != 1:
        choices = " or ".join(map(repr, best or ["%d/%m/%y"]))
        raise table.error(
            name, position, f"is a date that can be read in more than one way. Set data.date_format, such as {choices}."
        )
    return str(best[0])


def days(table: Table, name: str, notation: Notation, form: str) -> Array:
    """Days since 1970 in UTC, with NaN where a date is missing."""
    if is_text(table.column(name)):
        values = text(table, name, notation, MISSING_NUMBER).to_pandas()
        moments = _parse_dates(values, form)
        if (wrong := (moments.isna() & values.notna()).to_numpy()).any():
            raise table.error(
                name, wrong.argmax(), f"is not a date like {form}. Correct it, or set data.date_format or data.missing."
            )
    else:
        moments = pd.to_datetime(table.column(name).to_pandas(), utc=True)
    return ((moments - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)


def _parse_dates(values: Any, form: str) -> Any:
    return pd.to_datetime(values, format=form, errors="coerce", utc=True)


def _matches(values: Any, pattern: str) -> Array:
    return pc.match_substring_regex(values, pattern).to_numpy(zero_copy_only=False)
