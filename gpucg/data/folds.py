"""Which rows are held out. They are drawn first, so that nothing learned has seen the first fold."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.model_selection import GroupKFold, check_cv

from gpucg.data.rows import Data
from gpucg_kernels.arrays import Array, to_host

WANTED_HELD = 500
"""Tenths of the rows are held out, each as a fold, until they add up to this many."""
MOST_HELD = 100_000
MOST_FOLDS = 64


@dataclass(frozen=True)
class Fold:
    """Sorted row numbers: those that a run is scored on, and all those that it does not train on."""

    held: Array
    excluded: Array


def draw_folds(cv: Any, data: Data, seed: int, classes: bool) -> tuple[Fold, ...]:
    """A tenth of the rows, and more such tenths while the data are small, unless the user has chosen."""
    cv = None if isinstance(cv, str) else cv
    rows = len(data.y)
    tenths = min(10, -(-10 * WANTED_HELD // rows))
    if cv is None and data.groups is None:
        return _random_tenths(tenths, rows, data.weight, seed)
    y = to_host(data.y)
    labels = y.argmax(axis=1) if classes and y.shape[1] > 1 else y[:, 0]
    if data.groups is not None and (cv is None or isinstance(cv, (int, np.integer))):
        distinct = len(np.unique(data.groups))
        if distinct < 2:
            raise ValueError("groups must have at least 2 distinct values, so that one can be held out")
        splitter = GroupKFold(cv or min(10, distinct), shuffle=True, random_state=seed)
    else:
        splitter = check_cv(cv, labels, classifier=classes)
    folds = []
    for train, test in splitter.split(np.empty((rows, 0)), labels, data.groups):
        folds.append(_checked_fold(train, test, rows, data.weight))
        if cv is None and len(folds) == tenths:
            break
        if len(folds) > MOST_FOLDS:
            raise ValueError(f"cv has more than {MOST_FOLDS} splits, and each one is a column of every product")
    if not folds:
        raise ValueError("cv has no splits")
    return tuple(folds)


def _random_tenths(tenths: int, rows: int, weight: Array | None, seed: int) -> tuple[Fold, ...]:
    usable = rows if weight is None else np.flatnonzero(weight)
    count = rows if weight is None else int(np.count_nonzero(weight))
    if count < 2:
        return ()
    size = count if tenths == 10 else min(tenths * max(count // 10, 1), MOST_HELD, count - 1)
    drawn = np.random.default_rng(seed).choice(usable, size, replace=False)
    return tuple(Fold(held, held) for held in map(np.sort, np.array_split(drawn, min(tenths, size))))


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
