"""Read a column of dates or times as days: since 1970 in UTC, or since midnight."""

from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpucg.tables import cells
from gpucg.tables.table import Remedy, Table
from gpucg_kernels.arrays import Array

ISO = "ISO8601"
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
SECOND = 10**6
DAY = 86_400 * SECOND
"""In microseconds, whose whole numbers a float holds exactly for centuries."""
CLOCK = (
    r"(?P<hour>\d+):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?[\s\x{202f}]?(?P<half>[AaPp]\.?[Mm]\.?)?"
    r"\s?(?:Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?"
)
WEEKDAY = r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? "
FORMATS = [
    *(
        separator.join([*day_and_month, year])
        for separator in "/-. "
        for day_and_month in (("%d", "%m"), ("%m", "%d"), ("%d", "%b"), ("%b", "%d"))
        for year in ("%Y", "%y")
    ),
    "%b %d, %Y",
    "%Y-%b-%d",
]
"""Of the day alone. The time after it is read apart, so cells need not agree on its form."""


def date_format(table: Table, name: str) -> str:
    """The one format that reads the column."""
    if not cells.is_text(table.column(name)):
        return table.notation.date_format or ISO
    table = table.whole
    written = cells.measures(table, name)
    if cells.matches(written.drop_null(), r"^\d{4}([-/.]\d|\d{4}$|\d{4}T)").sum() > len(written.drop_null()) / 2:
        year_first = table.notation.date_format or ""
        return year_first if year_first.startswith("%Y") and _reads(written.drop_null()[:1], year_first) else ISO
    if table.notation.date_format:
        return table.notation.date_format
    distinct = _day_and_clock(written)[0].drop_null().unique()
    examples = distinct[:: max(1, len(distinct) // 20)]
    counts = {form: _reads(distinct, form) for form in FORMATS if _reads(examples, form)}
    best = [form for form, count in counts.items() if count == max(counts.values())]
    best += _year_first_rivals(distinct, best)
    if len(best) == 1:
        return best[0]
    position = cells.is_null(written).argmin()
    if not best and cells.matches(written, r"^\d{5}(\.\d+)?$")[position]:
        raise table.error(name, position, "is not a date. If it is a spreadsheet's day number, format it as a date.")
    if not best:
        remedy = Remedy("In the codes of strptime, for example", "date_format", "%d.%m.%Y %Hh%M")
        raise table.error(name, position, "is not a date in a known form.", remedy)
    remedies = (Remedy(f"For {date(2031, 12, 25):{form}}", "date_format", form) for form in best)
    raise table.error(name, position, "is a date that can be read in more than one way.", *remedies)


def days(table: Table, name: str, form: str) -> Array:
    """NaN where a date is missing. `form` is the training file's, which another file need not share."""
    column = table.column(name)
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return _microseconds(column.cast(pa.timestamp("us", getattr(column.type, "tz", None)), safe=False)) / DAY
    written = cells.measures(table, name)
    moments = _moments(written, form)
    if np.isnan(moments).all() and written.null_count < len(written):
        form = date_format(table, name)
        moments = _moments(written, form)
    remedy = Remedy("If the column has another form, for example", "date_format", "%d/%m/%Y")
    _refuse_unread(table, name, written, moments, f"is not a date like {form}.", remedy)
    return moments / DAY


def times(table: Table, name: str) -> Array:
    """Times of day, and durations."""
    column = table.column(name)
    if pa.types.is_time(column.type) or pa.types.is_duration(column.type):
        unit = pa.time64("us") if pa.types.is_time(column.type) else pa.duration("us")
        return _microseconds(column.cast(unit, safe=False)) / DAY
    written = cells.measures(table, name)
    moments = _since_midnight(pc.extract_regex(written, f"^{CLOCK}$"))
    _refuse_unread(table, name, written, moments, "is not a time like 14:35.")
    return moments / DAY


def day_of(value: date | str, form: str) -> float:
    """What `days` gives for one value, without the cost of setting up a column. Raises ValueError if it cannot tell."""
    if isinstance(value, str):
        value = datetime.fromisoformat(value) if form == ISO else datetime.strptime(value, form)
    moment = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) / timedelta(days=1)


def _refuse_unread(table: Table, name: str, written: Any, moments: Array, problem: str, *remedies: Remedy) -> None:
    if (wrong := np.isnan(moments) & ~cells.is_null(written)).any():
        position = int(wrong.argmax())
        no_value = Remedy("If it means no value", "missing", [written[position].as_py()[:40]])
        raise table.error(name, position, problem, no_value, *remedies)


def _year_first_rivals(distinct: Any, forms: Iterable[str]) -> list[str]:
    """21/10/23 may start with its year. That is rare, so it counts only if it brings the dates closer together."""

    def span(form: str) -> float:
        return float(np.ptp(_moments(distinct, form)))

    day_first = [form for form in forms if form[:2] + form[3:5] + form[6:] == "%d%m%y"]
    rivals = {form: form[2].join(["%y", "%m", "%d"]) for form in day_first}
    return [rival for form, rival in rivals.items() if span(rival) < span(form)]


def _reads(written: Any, form: str) -> int:
    return int(np.isfinite(_moments(written, form)).sum())


def _moments(written: Any, form: str) -> Array:
    """Microseconds since 1970, with NaN for what does not fit. A time with no offset is in UTC."""
    import pandas as pd

    if any(code in form for code in ("%H", "%I", "%T", "%X", "%c", "%a", "%A")):
        day, since_midnight = written, 0.0
    else:
        day, since_midnight = _day_and_clock(written)
    if "%b" in form:
        day = pc.replace_substring_regex(day, r"([A-Za-z]{3})[a-z]+", r"\1")
    day = day.dictionary_encode()
    parsed = pd.to_datetime(day.dictionary.to_pandas(), format=form, errors="coerce", utc=True)
    moments = pa.array(parsed).cast(pa.timestamp("us", "UTC"), safe=False).take(day.indices)
    return _microseconds(moments) + since_midnight


def _day_and_clock(written: Any) -> tuple[Any, Array]:
    if cells.matches(written.drop_null()[:1], f"^{WEEKDAY}").any():
        written = pc.replace_substring_regex(written, f"^{WEEKDAY}", "")
    if not pc.any(pc.match_substring(written, ":")).as_py():
        return written, np.zeros(len(written))
    parts = pc.extract_regex(written, rf"^(?P<day>.*?)[T\s,]+{CLOCK}$")
    since_midnight = np.where(cells.is_null(parts), 0, _since_midnight(parts, most_hours=24))
    return pc.coalesce(pc.struct_field(parts, "day"), written), since_midnight


def _since_midnight(clock: Any, most_hours: float = np.inf) -> Array:
    """Microseconds, from the groups of CLOCK."""

    def number(group: str) -> Array:
        return pc.utf8_lpad(pc.struct_field(clock, group), 1, "0").cast(pa.float64()).to_numpy(zero_copy_only=False)

    hours, half = number("hour"), clock.field("half")
    on_a_dial = cells.matches(half, ".")
    hours = np.where(hours > np.where(on_a_dial, 12, most_hours), np.nan, hours)
    hours = np.where(on_a_dial, hours % 12 + 12 * cells.matches(half, "[Pp]"), hours)
    offset = (60 * number("zone_hour") + number("zone_minute")) * np.where(
        cells.matches(clock.field("sign"), "-"), -1, 1
    )
    minutes = 60 * hours + number("minute") - offset
    return np.round((60 * minutes + number("second")) * SECOND)


def _microseconds(values: Any) -> Array:
    return values.cast(pa.int64()).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
