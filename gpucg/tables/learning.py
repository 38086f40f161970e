"""Learn an encoding from the training rows."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from gpucg.data.copies import find_copies
from gpucg.tables import cells, dates
from gpucg.tables.columns import Column, as_categories
from gpucg.tables.crossfitting import blocks_of, cross_folds
from gpucg.tables.effects import Factor, binned, effect_width, learn_effects
from gpucg.tables.encoding import THREADED_ROWS, Encoding, has_gaps
from gpucg.tables.frames import SOURCE, frame_of, is_table, table_of
from gpucg.tables.kinds import FEW_VALUES, declared_kind, kind_of
from gpucg.tables.numerals import numbers
from gpucg.tables.table import DataError, Header, Notation, Table
from gpucg_kernels.arrays import Array, namespace, to_host
from gpucg_kernels.threads import in_order

MOST_ONE_HOT = 12
ID_SHARE = 0.95
"""Text with more distinct values than this share of its cells names rows, and says nothing about new ones."""
CYCLES = (365.2425, 7.0, 1.0)
"""A date also gives its place in the year, the week and the day, where the training rows span two of them."""
EFFECT_DIGITS = 6


class Learned(NamedTuple):
    column: Column
    readings: Array


def encode_training(
    X: Any,
    y: Array,
    weight: Array | None = None,
    groups: Array | None = None,
    seed: int = 0,
    *,
    ordered: bool = False,
) -> tuple[Encoding | None, Array]:
    """The encoding of X, and its features for a fit. A matrix of numbers with no NaN is its own features.

    y has a column for each target. No row's features depend on its own target, or on those of its copies or of its
    group. If the rows are `ordered` in time, they do not depend on later targets either. So they differ from what
    `Encoding.transform` gives for the same rows, which is for new ones.
    """
    if is_table(X) or X.dtype.kind not in "fiub":
        table = X if isinstance(X, Table) else _whole_table(X)
        names, source, notation = table.names, table.source, table.notation
        found = _learn_all(table)
    elif has_gaps(X):
        names, source, notation = list(map(str, range(X.shape[1]))), SOURCE, Notation()
        found = [_learn_measure(Column(name=name), X[:, int(name)].astype(float)) for name in names]
    else:
        return None, X
    unused = {name: reason for name, reason in zip(names, found, strict=True) if isinstance(reason, str)}
    learned = [item for item in found if isinstance(item, Learned)]
    if not learned:
        reasons = "".join(f" {name!r} {reason}." for name, reason in list(unused.items())[:5])
        raise DataError(f"{source} has no column left to use as a feature.{reasons}")
    columns, readings = [item.column for item in learned], [item.readings for item in learned]
    for name, values in (("y", y), ("sample_weight", weight), ("groups", groups)):
        if values is not None and len(values) != len(readings[0]):
            counts = f"X has {len(readings[0])} rows, but {name} has {len(values)}"
            raise DataError(f"Found inconsistent numbers of samples: {counts}")

    cross_fitted = _add_effects(columns, readings, y, weight, groups, seed, ordered)
    encoding = Encoding(columns=columns, inputs=names, named=is_table(X), unused=unused, notation=notation)
    features, spans = encoding.features(readings), encoding.spans
    for index, effects in cross_fitted.items():
        features[:, spans[index]][:, : effects.shape[1]] = effects
    return encoding, features


def comparable(table: Table) -> Array:
    """A number for each cell of the usable columns, by which rows can be compared before any is used to learn."""
    learned = [item for item in _learn_all(table) if isinstance(item, Learned)]
    if not learned:
        return np.arange(len(table))[:, None]
    return _side_by_side([item.column for item in learned], [item.readings for item in learned])


def _side_by_side(columns: list[Column], readings: list[Array]) -> Array:
    filled = [np.nan_to_num(values, nan=column.fill or 0) for column, values in zip(columns, readings, strict=True)]
    return np.array(filled, float).T


def _learn_all(table: Table) -> list[Learned | str]:
    return list(in_order(lambda name: _learn(table, name), table.names, len(table) > THREADED_ROWS))


def _whole_table(X: Any) -> Table:
    frame = frame_of(X)
    if not len(frame):
        raise DataError(f"{SOURCE} has 0 rows, but a fit needs at least 1")
    header = Header(SOURCE, frame.names)
    return table_of(frame, {name: header.position(name) for name in frame.names}, Notation())


def _learn(table: Table, name: str) -> Learned | str:
    """The column, or why it is of no use."""
    kind = kind_of(table, name)
    if kind == "text":
        return _learn_categories(table, name)
    if kind == "number":
        values, decimal, percent = numbers(table, name, as_categories(name))
        return _learn_measure(Column(name=name, decimal=decimal, percent=percent), values)
    if kind == "time":
        values = dates.times(table, name)
        return _learn_measure(Column(name=name, kind=kind, cycles=[] if (values > 1).any() else [1.0]), values)
    form = dates.date_format(table, name)
    values = dates.days(table, name, form)
    known = values[~np.isnan(values)]
    cycles = [cycle for cycle in CYCLES if known.size and np.ptp(known) >= 2 * cycle and np.ptp(known % cycle) > 1e-6]
    return _learn_measure(Column(name=name, kind=kind, date_format=form, cycles=cycles), values)


def _learn_measure(column: Column, values: Array) -> Learned | str:
    xp = namespace(values)
    known = values[xp.isfinite(values)]
    if not len(known):
        return "is empty"
    gaps = len(values) - len(known)
    facts = {"fill": float(xp.median(known)), "marks_gaps": gaps > 0, "gap_share": gaps / len(values)}
    return Learned(column.model_copy(update=facts), values)


def _learn_categories(table: Table, name: str) -> Learned | str:
    labels = cells.labels(table, name)
    distinct = labels.unique().drop_null()
    if not len(distinct):
        return "is empty"
    is_id = len(distinct) > max(FEW_VALUES, ID_SHARE * (len(labels) - labels.null_count))
    if is_id and not declared_kind(table, name):
        return f"looks like an ID ({len(distinct):,} distinct values)"
    column = Column(
        name=name,
        kind="text",
        categories=distinct.take(pc.sort_indices(distinct)).to_pylist(),
        marks_gaps=labels.null_count > 0,
        gap_share=labels.null_count / len(labels),
    )
    return Learned(column, column.codes(labels, table))


def _beyond_one_hot(columns: list[Column], rows: int, targets: int) -> list[int]:
    """The positions of the columns that get effects.

    Those with the fewest categories get indicators, up to √n in all: few rows cannot tell which of more matter.
    """
    sizes = np.array([len(column.categories) for column in columns])
    order = np.argsort(sizes, kind="stable")
    too_many = (sizes[order] > MOST_ONE_HOT) | (np.cumsum(sizes[order]) > np.sqrt(rows))
    return sorted(order[too_many & (sizes[order] > effect_width(targets) + 1)].tolist())


def _factor(column: Column, readings: Array) -> Factor:
    levels = len(column.categories) + 2
    return Factor(readings % levels, levels) if column.kind == "text" else binned(readings)


def _add_effects(
    columns: list[Column],
    readings: list[Array],
    y: Array,
    weight: Array | None,
    groups: Array | None,
    seed: int,
    ordered: bool,
) -> dict[int, Array]:
    """Give the columns of many categories their effects. Returns the training rows' own, by the column's position."""
    wanted = _beyond_one_hot(columns, *y.shape)
    if not wanted:
        return {}
    y = to_host(y)
    if not np.isfinite(y).all():
        raise DataError(f"y has NaN or infinity at row {np.isfinite(y).all(axis=1).argmin()}")
    factors = list(map(_factor, columns, readings))
    copies = find_copies(_side_by_side(columns, readings), y, seed)
    folds = cross_folds(blocks_of(len(y), copies, groups), seed, ordered)
    weight = np.ones(len(y)) if weight is None else weight
    if copies:  # a set of copies is one observation
        counted = np.flatnonzero(weight)
        once = counted[np.unique(copies.group[counted], return_index=True)[1]]
        weight = np.bincount(once, weight[once], len(y))
    cross_fitted = {}
    for index, effects in zip(wanted, learn_effects(factors, wanted, y, weight, folds, seed), strict=True):
        # What is constant for the training rows must stay so for new ones.
        of_levels = np.where(np.ptp(effects.of_rows, axis=0) > 0, effects.of_levels, effects.of_rows[0])
        columns[index] = columns[index].model_copy(update={"effects": of_levels.round(EFFECT_DIGITS).tolist()})
        cross_fitted[index] = effects.of_rows
    return cross_fitted
