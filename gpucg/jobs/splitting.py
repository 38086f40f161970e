"""Choose a job's test rows."""

import numpy as np

from gpucg.tables import dates
from gpucg.tables.kinds import kind_of
from gpucg.tables.numerals import numbers
from gpucg.tables.table import DataError, Table
from gpucg_kernels.arrays import Array


def moments(table: Table, name: str) -> Array:
    """A column of dates or numbers that puts the rows in order."""
    kind = kind_of(table, name)
    if kind == "date":
        values = dates.days(table, name, dates.date_format(table, name))
    else:
        values = dates.times(table, name) if kind == "time" else numbers(table, name).values
    if np.isnan(values).any():
        raise table.error(name, np.isnan(values).argmax(), "is empty, but every row needs a time.")
    return values


def latest_rows(times: Array, fraction: float) -> Array:
    """A mask of about this share of the rows. Those of one moment stay together."""
    return _last_blocks(np.unique(times, return_inverse=True)[1], fraction, "have one time")


def random_rows(blocks: Array, fraction: float, seed: int) -> Array:
    """A mask of about this share of the rows. Those with one number in `blocks` stay together."""
    turn = np.argsort(np.random.default_rng(seed).permutation(blocks.max() + 1)[::-1])
    return _last_blocks(turn[blocks], fraction, "are one group, or copies of one row")


def _last_blocks(blocks: Array, fraction: float, reason: str) -> Array:
    count = round(fraction * len(blocks))
    if not 0 < count < len(blocks):
        raise DataError(f"data.test: {fraction} of {len(blocks)} rows leaves none to {'train' if count else 'test'} on")
    rows_after = len(blocks) - np.cumsum(np.bincount(blocks))[:-1]
    if not len(rows_after):
        raise DataError(f"data.test: the rows cannot be split, since they all {reason}")
    return blocks > np.abs(rows_after - count).argmin()
