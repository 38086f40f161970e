"""What a model says about some rows, and the columns in which that is written."""

from dataclasses import dataclass
from typing import Any

from gpucg.tables.table import Table
from gpucg_kernels.arrays import Array

QUOTED = r'(?:[^"]|"")*'
HEADER = rf'"{QUOTED}"(,"(prediction|std|lower|upper|probability)(_{QUOTED})?")+\n'
"""The pattern of the first line that `gpucg predict` writes."""


@dataclass(frozen=True)
class Predictions:
    values: Array
    std: Array | None = None
    lower: Array | None = None
    upper: Array | None = None
    probabilities: Array | None = None
    classes: Array | None = None

    def take(self, rows: Array) -> "Predictions":
        by_row = (self.values, self.std, self.lower, self.upper, self.probabilities)
        return Predictions(*(None if array is None else array[rows] for array in by_row), classes=self.classes)  # type: ignore[misc]

    def columns(
        self, table: Table, identifier: str | None, targets: list[str], actual: Array | None = None
    ) -> list[tuple[str, Any]]:
        """The ID or else the row number, then what is known and predicted for each target."""
        columns = [("row", table.rows)] if identifier is None else [(identifier, table.column(identifier))]
        kinds = {"actual": actual, "prediction": self.values, "std": self.std, "lower": self.lower, "upper": self.upper}
        arrays = [(kind, array) for kind, array in kinds.items() if array is not None]
        if self.values.ndim > 1:
            names = targets or list(map(str, range(self.values.shape[1])))
            return columns + [(f"{kind}_{name}", array[:, i]) for i, name in enumerate(names) for kind, array in arrays]
        if self.probabilities is not None and self.classes is not None:
            arrays += [(f"probability_{label}", self.probabilities[:, i]) for i, label in enumerate(self.classes)]
        return columns + arrays


def predict(estimator: Any, X: Any, coverage: float | None = None, std: bool = False) -> Predictions:
    if hasattr(estimator, "classes_"):
        if hasattr(estimator, "model_") and estimator.model_.labels is None:  # a version 1 file has no probabilities
            return Predictions(estimator.predict(X), classes=estimator.classes_)
        probabilities = estimator.predict_proba(X)
        labels = estimator.classes_[probabilities.argmax(axis=1)]
        return Predictions(labels, probabilities=probabilities, classes=estimator.classes_)
    lower, upper = (None, None) if coverage is None else estimator.predict_interval(X, coverage)
    values, deviations = estimator.predict(X, return_std=True) if std else (estimator.predict(X), None)
    return Predictions(values, deviations, lower, upper)
