"""Which rows are held out. They are drawn first, so that nothing learned has seen the first fold."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.model_selection import GroupKFold, check_cv

from gpucg.data.rows import Data
from gpucg_kernels.arrays import Array, to_host

WANTED_HELD = 500
"""Tenths of the rows are held out, each as a fold, until they add up to this many."""
MOST_HELD, MOST_HELD_VALUES = 100_000, 2**23
MOST_FOLDS = 64


@dataclass(frozen=True)
class Fold:
    """Sorted row numbers: those that a run is scored on, and all those that it does not train on."""

    held: Array
    excluded: Array


def is_splitter(cv: Any) -> bool:
    """Whether `cv` names the rows of each fold itself."""
    return not (cv is None or isinstance(cv, (str, int, np.integer)))


def draw_folds(cv: Any, data: Data, seed: int) -> tuple[Fold, ...]:
    """A tenth of the rows or of their groups, and more such tenths while the data are small, unless `cv` says."""
    rows = len(data.y)
    if data.groups is not None and (data.groups == data.groups[0]).all():
        raise ValueError("groups must have at least 2 distinct values, so that one can be held out")
    if cv is None or isinstance(cv, str):
        return _random_tenths(data, seed)
    labels = data.labels() if data.classes else to_host(data.y[:, 0])
    if data.groups is None or is_splitter(cv):
        splitter = check_cv(cv, labels, classifier=data.classes)
    else:
        splitter = GroupKFold(cv, shuffle=True, random_state=seed)
    folds = []
    for train, test in splitter.split(np.empty((rows, 0)), labels, data.groups):
        folds.append(_checked_fold(train, test, rows, data.weight))
        if len(folds) > MOST_FOLDS:
            raise ValueError(f"cv has more than {MOST_FOLDS} splits, and each one is a column of every product")
    if not folds:
        raise ValueError("cv has no splits")
    return tuple(folds)


def _random_tenths(data: Data, seed: int) -> tuple[Fold, ...]:
    rows = len(data.y)
    units = None if data.groups is None else np.unique(data.groups, return_inverse=True)[1]
    usable: Array | None
    if units is not None:
        usable = np.flatnonzero(np.bincount(units, data.weight))
    else:
        usable = None if data.weight is None else np.flatnonzero(data.weight)
    count = rows if usable is None else len(usable)
    if count < 2:
        return ()
    tenths = min(10, -(-10 * WANTED_HELD // rows))
    most = max(min(MOST_HELD, MOST_HELD_VALUES // data.y.shape[1]) * (count if units is not None else rows) // rows, 1)
    size = count if tenths == 10 else min(tenths * max(count // 10, 1), most, count - 1)
    drawn = np.random.default_rng(seed).choice(rows if usable is None else usable, size, replace=False)
    parts = np.array_split(drawn, min(tenths, size))
    held = (np.sort(part) if units is None else np.flatnonzero(np.isin(units, part)) for part in parts)
    return tuple(Fold(members, members) for members in held)


def _checked_fold(train: Array, test: Array, rows: int, weight: Array | None) -> Fold:
    trained, held = np.zeros(rows, bool), np.zeros(rows, bool)
    try:
        trained[np.asarray(train)], held[np.asarray(test)] = True, True
    except IndexError as error:
        raise ValueError(f"Each split of cv must give training and test rows, numbered below {rows}") from error
    if (trained & held).any():
        raise ValueError(f"A split of cv has row {np.argmax(trained & held)} among both its training and test rows")
    if not all((mask if weight is None else weight[mask]).any() for mask in (trained, held)):
        raise ValueError("Each split of cv needs training rows and test rows of non-zero weight")
    return Fold(np.flatnonzero(held), np.flatnonzero(~trained))
