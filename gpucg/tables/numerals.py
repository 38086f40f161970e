"""Read a column as numbers. A cell that does not fit is an error, never a category or a gap."""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpucg.tables import cells
from gpucg.tables.table import DecimalMark, Remedy, Table
from gpucg_kernels.arrays import Array

NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
TRUE_OR_FALSE = r"(?i)^(true|false)$"
SPACES = r" \x{a0}\x{202f}"
CURRENCY = r"[A-Z]{0,3}\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|BRL|kr\.?|zł|Kč"
AMOUNT = (
    rf"^(?P<opening>[-+−(]?)(?P<before>{CURRENCY})?[{SPACES}]*(?P<sign>[-+−(]?)(?P<digits>[\d.,](?:.*\d)?\.?)"
    rf"(?P<minus>-?)\)?[{SPACES}]*(?P<after>%|{CURRENCY})?\)?$"
)
WITH_UNIT = r"^[-+]?\d([\d.,]*\d)?\s?[^\d\s]{1,6}$"
VOTERS = 400
"""This many cells of a column are enough to show its decimal mark."""
STRAY_SHARE = 0.05
"""Fewer of a column's cells than this could be slips, so the rest of the file outvotes them."""


class Numbers(NamedTuple):
    values: Array
    """Float64, with NaN where a value is missing."""
    decimal: DecimalMark | None = None
    """The mark that the file was seen to use, unless it is only the usual one of a comma-separated file."""
    percent: bool = False


def numbers(table: Table, name: str, *remedies: Remedy, usual: DecimalMark | None = None) -> Numbers:
    """`usual` is the decimal mark to take if nothing in the table shows it."""
    column = table.column(name)
    if cells.is_text(column):
        found = _parse(table, name, usual, remedies)
    else:
        try:
            found = Numbers(_floats(column))
        except pa.ArrowException as error:
            raise cells.wrong_type(table, name) from error
    if (infinite := np.isinf(found.values)).any():
        position = infinite.argmax()
        remedy = Remedy("If it means no value", "missing", [str(column[int(position)])])
        raise table.error(name, position, "is infinite.", remedy)
    if marks := [float(word) for word in table.notation.missing if re.match(NUMBER, word)]:
        return found._replace(values=np.where(np.isin(found.values, marks), np.nan, found.values))
    return found


def plain_numbers(values: Any) -> Array | None:
    """The quick way, for text that holds nothing but numbers as a program writes them."""
    try:
        _floats(values[:VOTERS])  # Arrow takes far longer to refuse a column of words than to read one of numbers
        return _floats(values)
    except pa.ArrowInvalid:
        return None


def well_formed(values: Any) -> Array:
    """Which cells are numbers under one decimal mark or the other."""
    return np.logical_or(*_fits(values))


def _fits(values: Any) -> tuple[Array, Array]:
    """Which cells fit a decimal point, and which a decimal comma."""
    digits = pc.struct_field(pc.extract_regex(pc.utf8_trim_whitespace(values), AMOUNT), "digits")
    return cells.matches(digits, _digits(".")), cells.matches(digits, _digits(","))


def _floats(values: Any) -> Array:
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _parse(table: Table, name: str, usual: DecimalMark | None, remedies: tuple[Remedy, ...]) -> Numbers:
    decimal = _decimal_mark(table, name, usual)
    seen = None if decimal == "." and table.delimiter == "," else decimal
    if decimal != "," and not table.notation.missing and (values := plain_numbers(table.column(name))) is not None:
        return Numbers(values, seen)
    written = cells.measures(table, name)
    if decimal != "," and (values := plain_numbers(written)) is not None:
        return Numbers(values, seen)
    gaps = cells.is_null(written)
    if (cells.matches(written, TRUE_OR_FALSE) | gaps).all():
        return Numbers(_floats(pc.equal(pc.utf8_lower(written), "true")))

    parts = pc.extract_regex(written, AMOUNT)
    digits = pc.struct_field(parts, "digits")
    if (wrong := ~cells.matches(digits, _digits(decimal or ".", table.notation.thousands)) & ~gaps).any():
        position = int(wrong.argmax())
        if cells.matches(written, WITH_UNIT)[position]:
            raise table.error(name, position, "is not a number. A unit belongs in the header.", *remedies)
        raise table.error(name, position, "is not a number.", *_remedies(table, written, position), *remedies)
    units = pc.binary_join_element_wise(parts.field("before"), parts.field("after"), "")
    percent = _one_unit(table, name, units, gaps) == "%"
    digits = pc.replace_substring_regex(digits, rf"[^\deE+\-{decimal or '.'}]", "")
    values = _floats(pc.replace_substring(digits, ",", "."))
    signs = pc.binary_join_element_wise(*map(parts.field, ("opening", "sign", "minus")), "")
    return Numbers(np.where(cells.matches(signs, "[-−(]"), -values, values), seen, percent)


def _digits(decimal: DecimalMark, thousands: str | None = None) -> str:
    """The pattern of a number without its sign or unit."""
    others = f"{'.' if decimal == ',' else ','}'’_{SPACES}"
    separator = f"[{SPACES if thousands == ' ' else thousands or others}]"
    grouped = rf"[1-9]\d{{0,2}}({separator}\d{{2,3}})*{separator}\d{{3}}"
    return rf"^(({grouped}|\d+)([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?$"


def _one_unit(table: Table, name: str, units: Any, gaps: Array) -> str:
    """Plain numbers may stand among amounts of one currency, but 0.05 beside 5% has no one meaning."""
    units = units.to_numpy(zero_copy_only=False)
    marked = (units != "") & ~gaps
    unit = str(units[marked.argmax()]) if marked.any() else ""
    if (others := (units != unit) & (~gaps if unit == "%" else marked)).any():
        raise table.error(name, others.argmax(), f"is not in {unit}, as other cells are. Use one unit in a column.")
    return unit


def _remedies(table: Table, written: Any, position: int) -> list[Remedy]:
    value = written[position].as_py()
    point, comma = _fits(written[position : position + 1])
    if point[0] or comma[0]:
        mark = "," if comma[0] else "."
        return [Remedy(f"If {mark!r} is the decimal mark of the whole file", "decimal", mark)]
    no_value = Remedy("If it means no value", "missing", [value[:40]])
    if table.rows[position] == 1 and table.lines is not None and not re.search(r"^#|\d\d", value):
        return [Remedy("If this row holds units", "skip_rows", 1), no_value]
    return [no_value]


class _Votes(NamedTuple):
    """How many of a column's cells fit only a decimal point, only a decimal comma, or both with different values."""

    point: int = 0
    comma: int = 0
    either: int = 0

    def winner(self, least_share: float = 0.0) -> DecimalMark | None:
        if max(self.point, self.comma) <= least_share * self.either:
            return None
        return "," if self.comma > self.point else "."


def _votes(values: Any) -> _Votes:
    if not cells.is_text(values):
        return _Votes()
    values = values.cast(pa.string())
    content = bytes(values.buffers()[2] or b"")
    if b"." not in content and b"," not in content:
        return _Votes()
    voters = _marked(values[:: max(1, len(values) // VOTERS)])
    if len(voters) < STRAY_SHARE * VOTERS:
        voters = _marked(values)[:VOTERS]
    point, comma = _fits(voters)
    return _Votes(int((point & ~comma).sum()), int((comma & ~point).sum()), int((point & comma).sum()))


def _marked(values: Any) -> Any:
    return values.filter(pc.or_(pc.match_substring(values, "."), pc.match_substring(values, ",")))


def _decimal_mark(table: Table, name: str, usual: DecimalMark | None) -> DecimalMark | None:
    """From the settings, or else the column, or else the file's other columns. None if the column has no marks."""
    notation, whole = table.notation, table.whole
    if notation.decimal or notation.thousands in (".", ","):
        return notation.decimal or ("," if notation.thousands == "." else ".")
    own = _votes(whole.column(name))
    if not any(own):
        return None
    if mark := own.winner(STRAY_SHARE):
        return mark
    shown = {_votes(column.combine_chunks()).winner(STRAY_SHARE) for column in whole.cells.columns} - {None}
    if len(shown) == 1:
        return shown.pop()
    if mark := own.winner() or usual:
        return mark
    # What remains is like 2.626 or 2,626 throughout.
    written = cells.measures(whole, name)
    has_commas = cells.matches(written, ",").any()
    padded_and_bare = cells.matches(written, r"\.\d\d0").any() and cells.matches(written, r"^[^.]*$").any()
    if has_commas:
        has_currency_sign = cells.matches(written, r"^-?[$£]").any()
        is_clear = table.delimiter == "," or has_currency_sign
    else:  # whatever writes a decimal 2.620 would not write 732
        is_clear = table.delimiter != ";" and not padded_and_bare
    if is_clear and not shown:
        return "."
    remedies = Remedy("For a decimal point", "decimal", "."), Remedy("For a decimal comma", "decimal", ",")
    position = cells.matches(written, "[.,]").argmax()
    raise whole.error(name, position, "is ambiguous: its mark may separate thousands or decimals.", *remedies)
