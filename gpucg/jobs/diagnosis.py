"""Say when a model does much worse on the test rows than its held-out rows promised, and why that may be."""

from typing import Any

import numpy as np

from gpucg.jobs.dataset import Dataset
from gpucg.jobs.predictions import Predictions
from gpucg.tables.columns import UNSEEN
from gpucg_kernels.arrays import Array

WORSE_ERROR = 1.5
LOST_COVERAGE = 0.1
STANDARD_ERRORS = 2
"""A shortfall must also be too large for the luck of a small test set."""
UNFAMILIAR_SHARE = 0.25
"""A column is blamed if this share of the test rows have values that training did not."""


def broken_promises(
    actual: Array, predicted: Predictions, held_out_rmse: float | None, coverage: dict[str, float] | None
) -> list[str]:
    """`coverage` is what `scoring.coverage` gives."""
    found, squares = [], _squared_errors(actual, predicted)
    if held_out_rmse is not None:
        error, doubt = squares.mean(), STANDARD_ERRORS * squares.std() / np.sqrt(len(squares))
        if error > (WORSE_ERROR * held_out_rmse) ** 2 and error - doubt > held_out_rmse**2:
            measure = "RMSE" if predicted.classes is None else "RMSE of the class scores"
            found.append(f"test {measure} is {error**0.5:.4g}, far above the held-out {held_out_rmse:.4g}")
    if coverage:
        promised, achieved = coverage["promised"], coverage["achieved"]
        doubt = STANDARD_ERRORS * np.sqrt(promised * (1 - promised) / coverage["rows"])
        if promised - achieved > max(LOST_COVERAGE, doubt):
            found.append(f"{promised:.0%} intervals cover only {achieved:.0%} of the test rows")
    return found


def likely_cause(dataset: Dataset, time: Any) -> str:
    """`time` is the job's `data.time`."""
    if time is not None:
        return "Later rows seem to follow other rules than earlier ones. Refit often, or add columns that explain it."
    shares = _unfamiliar_shares(dataset)
    blamed = [column for column in dataset.encoding.columns if shares[column.name] > UNFAMILIAR_SHARE]
    if blamed:
        column = max(blamed, key=lambda column: (column.kind == "date", shares[column.name]))
        fact = f"In column {column.name!r}, {shares[column.name]:.0%} of the test rows"
        if column.kind == "text":
            return f"{fact} have new values. Set data.group to it, so that held-out rows do too."
        condition = "To" if column.kind == "date" else "If it puts the rows in order, then to"
        return f"{fact} lie outside the training range. {condition} validate on later rows, set data.time to it."
    if dataset.weight is not None:
        return "Held-out figures count each row by its weight, and test figures do not."
    return (
        "The test rows may come from another source or period, or related training rows may be on both sides of the "
        "held-out split. Set data.time or data.group if a column tells."
    )


def _squared_errors(actual: Array, predicted: Predictions) -> Array:
    """Each row's, in the units of held-out error: for classes, of indicators of ±1."""
    if predicted.classes is None:
        errors = actual - predicted.values
    else:
        errors = 2 * ((actual[:, None] == predicted.classes) - predicted.probabilities)
    return (errors.reshape(len(errors), -1) ** 2).mean(axis=1)


def _unfamiliar_shares(dataset: Dataset) -> dict[str, float]:
    assert dataset.test is not None
    shares = {}
    for column, span in zip(dataset.encoding.columns, dataset.encoding.spans, strict=True):
        readings, training = column.read(dataset.test), dataset.X[:, span.start]
        is_new = (
            readings == UNSEEN if column.kind == "text" else (readings < training.min()) | (readings > training.max())
        )
        shares[column.name] = float(is_new.mean())
    return shares
