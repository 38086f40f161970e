"""How the user's X and y map to the features and targets that the model sees."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator
from sklearn.model_selection import TimeSeriesSplit

from gpucg.estimators.inputs import as_matrix
from gpucg.operators.inputs import unwrap
from gpucg.tables.columns import Column
from gpucg.tables.encoding import Encoding, has_gaps
from gpucg.tables.frames import is_table
from gpucg_kernels.arrays import Array, is_sparse, to_host

MEDIAN_ROWS = 1024


def _storable_labels(labels: Array | None) -> Any:
    """An array of Python objects becomes a list."""
    if labels is None or labels.dtype != object:
        return labels
    if not all(isinstance(label, (str, int, float, np.number)) for label in labels):
        raise TypeError("Only text and number labels can be saved. Convert the labels, or pickle the model.")
    return labels.tolist()


def _restored_labels(stored: Any) -> Array | None:
    labels = np.array(stored, object) if isinstance(stored, list) else stored
    if labels is not None and not (isinstance(labels, np.ndarray) and labels.ndim == 1):
        raise ValueError("must be a list of labels")
    return labels


Labels = Annotated[Any, PlainValidator(_restored_labels), PlainSerializer(_storable_labels)]


@dataclass(frozen=True)
class Interface:
    features: int
    """Columns of the user's X."""
    flat: bool
    """Whether y was 1-D."""
    feature_names: Labels = None
    classes: Labels = None
    table: Encoding | None = None
    """None if X was a matrix with no missing value."""
    medians: list[float] | None = None
    """Of such a matrix's columns. They fill missing values in later ones."""

    @property
    def width(self) -> int:
        """Features that the model sees."""
        return self.table.width if self.table and self.table.columns else self.features

    @property
    def encoding(self) -> Encoding:
        """How to read a table for this model, whatever it was fitted on."""
        if self.table is not None:
            return self.table
        if self.feature_names is not None:  # a version 1 model knows the names, but has no table
            return Encoding(columns=[Column(name=name) for name in self.feature_names])
        columns = [Column(name=str(index), fill=median) for index, median in enumerate(self.medians or [])]
        return Encoding(columns=columns, named=False)

    def by_feature(self, lengthscale: Any) -> Any:
        """Length scales for the user's columns serve all the features that each column gives."""
        table = self.table
        if table is None or np.shape(lengthscale) != (self.features,) or self.features == self.width:
            return lengthscale
        scales = dict(zip(table.input_names, to_host(unwrap(lengthscale)), strict=True))
        return np.repeat([scales[column.name] for column in table.columns], [column.width for column in table.columns])

    def filled(self, matrix: Array) -> Array:
        if self.medians is None or is_sparse(matrix) or not has_gaps(matrix):
            return matrix
        return self.encoding.transform(matrix)


def learn_interface(
    X: Any, targets: Array, classes: Array | None, weight: Array | None, groups: Array | None, seed: int, estimator: Any
) -> tuple[Interface, Array]:
    """The interface, and the features to fit on."""
    from gpucg.tables.learning import encode_training  # prediction has no use for its imports

    stored, flat = estimator.kernel == "precomputed", targets.ndim == 1
    X = unwrap(X)
    if stored or not (is_table(X) or _holds_cells(X)):
        X = as_matrix(X, estimator)
    if stored or is_sparse(X):
        return Interface(X.shape[1], flat, classes=classes), X
    encoding = None
    if not isinstance(X, np.memmap):  # it may be too large to encode, or for every rank to read
        ordered = isinstance(estimator.cv, TimeSeriesSplit)
        cells = X if is_table(X) or hasattr(X, "dtype") else np.array(X, object)
        encoding, X = encode_training(cells, targets.reshape(len(targets), -1), weight, groups, seed, ordered=ordered)
    if encoding is None:
        medians = np.nan_to_num(np.median(to_host(X[:: -(-len(X) // MEDIAN_ROWS)]).astype(float), axis=0))
        return Interface(X.shape[1], flat, classes=classes, medians=medians.tolist()), X
    names = np.array(encoding.input_names, object) if encoding.named and _has_names(cells) else None
    return Interface(len(encoding.input_names), flat, names, classes, encoding), X


def _holds_cells(X: Any) -> bool:
    """Whether this is a matrix with text or empty cells in it."""
    if isinstance(X, (list, tuple)):
        return any(isinstance(row, (list, tuple)) and any(map(_is_not_number, row)) for row in X)
    return isinstance(X, np.ndarray) and X.ndim == 2 and bool(X.size) and X.dtype.kind in "OU"


def _is_not_number(cell: Any) -> bool:
    return cell is None or isinstance(cell, str)


def _has_names(table: Any) -> bool:
    """A pandas frame's columns may be mere numbers."""
    return not hasattr(table, "iloc") or all(isinstance(name, str) for name in table.columns)
