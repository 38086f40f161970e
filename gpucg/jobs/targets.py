"""Read a job's targets, as numbers or as class labels."""

from typing import Any, NamedTuple

import numpy as np

from gpucg.tables import cells
from gpucg.tables.kinds import kind_of
from gpucg.tables.numerals import TRUE_OR_FALSE, numbers
from gpucg.tables.table import DataError, Remedy, Table, nearest, plain
from gpucg_kernels.arrays import Array

MOST_CLASSES = 1000


class Targets(NamedTuple):
    values: Array
    present: Array
    """Which rows have them all."""


def read_values(table: Table, names: list[str]) -> Targets:
    columns = []
    for name in names:
        try:
            columns.append(numbers(table, name).values)
        except DataError as error:
            if kind_of(table, name) == "text":
                raise DataError(f"{error.problem} If these are labels, set task: classification.") from None
            raise
    y = np.column_stack(columns)
    return Targets(y[:, 0] if len(names) == 1 else y, ~np.isnan(y).any(axis=1))


def read_labels(table: Table, name: str, like: Array | None = None) -> Targets:
    """Text or whole numbers: as the training labels `like` are, or else as the column looks."""
    if _holds_words(table, name) if like is None else like.dtype == object:
        labels = cells.labels(table, name, must_know=like is None, kept=() if like is None else {"NA"} & set(like))
        y, present = labels.to_numpy(zero_copy_only=False), ~cells.is_null(labels)
    else:
        remedy = Remedy("If these are labels", "types", {name: "text"})
        y = numbers(table, name, remedy).values
        if (fractional := y % 1 > 0).any():
            raise table.error(name, fractional.argmax(), "is not a whole number.", remedy)
        y, present = np.nan_to_num(y).astype(int), ~np.isnan(y)
    if (classes := len(set(y[present]))) > MOST_CLASSES:
        raise DataError(
            f"{table.source}, column {name!r} has {classes:,} classes, but at most {MOST_CLASSES:,} are allowed"
        )
    return Targets(y, present)


def weights_by_label(weights: dict[str, Any], y: Array) -> dict[Any, Any]:
    """A job names its classes in text, and YAML does not keep the letter case of TRUE."""
    labels = {str(label): label for label in np.unique(y).tolist()}
    in_any_case = {plain(text): label for text, label in labels.items()}
    found = {}
    for key, weight in weights.items():
        label = labels.get(key, in_any_case.get(plain(key)))
        if label is None:
            raise DataError(f"model.class_weight: there is no class {key!r}. {nearest(key, labels)}")
        found[label] = weight
    return found


def _holds_words(table: Table, name: str) -> bool:
    """True and false stay words, as the file has them."""
    is_true_or_false = cells.is_text(table.column(name)) and cells.matches(table.column(name), TRUE_OR_FALSE).any()
    return bool(is_true_or_false) or kind_of(table, name) != "number"
