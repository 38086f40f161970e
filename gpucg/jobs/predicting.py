"""Predictions as a CSV file, for a job's test rows and for `gpucg predict`."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from gpucg.estimators.storage import load
from gpucg.files import replacing
from gpucg.jobs.jobfile import JobError
from gpucg.runtime.mpi import communicator_of, launched_world
from gpucg.tables.cells import NUMBER
from gpucg.tables.encoding import Column, Encoding
from gpucg.tables.reading import read_batches
from gpucg.tables.table import DataError, Notation, Table
from gpucg.tables.writing import write_csv
from gpucg_kernels.arrays import Array


def prediction_columns(
    estimator: Any,
    table: Table,
    encoding: Encoding,
    predicted: Array,
    coverage: float | None,
    actual: Array | None = None,
) -> list[tuple[str, Any]]:
    """The ID or else the row number, then what is known and predicted for each target."""
    columns = [("row", table.rows)] if encoding.id is None else [(encoding.id, table.column(encoding.id))]
    values = {"prediction": predicted} if actual is None else {"actual": actual, "prediction": predicted}
    if coverage:
        width = estimator.model_.half_width(coverage)
        values |= {"lower": predicted - width, "upper": predicted + width}
    if predicted.ndim == 1:
        return columns + list(values.items())
    names = encoding.targets or list(map(str, range(predicted.shape[1])))
    return columns + [(f"{kind}_{name}", array[:, i]) for i, name in enumerate(names) for kind, array in values.items()]


def predict_file(
    model: Path,
    data: Path,
    output: Path,
    identifier: str | None,
    coverage: float | None,
    notation: dict[str, Any],
    say: Callable[[str], None],
) -> int:
    """Returns the number of rows. The output appears only once all of them are done."""
    if any(output.exists() and path.exists() and output.samefile(path) for path in (model, data)):
        raise JobError(f"The output {output} is one of the inputs")
    estimator = load(model).set_params(comm=launched_world())
    communicator, notes, rows = communicator_of(estimator.comm), dict[str, None](), 0
    if coverage is not None:
        if hasattr(estimator, "classes_"):
            raise JobError("Intervals need a regression model")
        estimator.model_.half_width(coverage)
    names = list(vars(estimator).pop("feature_names_in_", []))
    encoding = getattr(estimator, "encoding_", Encoding(columns=[Column(name=name) for name in names]))
    # A units row belongs to the training file. Skipping it here unasked could drop a row of data.
    written = Notation(**(encoding.notation.model_dump() | {"skip_rows": 0, "delimiter": None} | notation))
    encoding = encoding.model_copy(update={"notation": written})
    with communicator.working(), replacing(output) if communicator.leads else nullcontext() as file:
        for table in read_batches(data, written, [column.name for column in encoding.columns], notes.setdefault):
            if not rows:
                encoding = _fitted_to(table, encoding, identifier, estimator.n_features_in_, notes.setdefault)
            predicted = estimator.predict(encoding.features(table, notes.setdefault))
            if file:
                write_csv(file, prediction_columns(estimator, table, encoding, predicted, coverage), header=not rows)
            rows += len(table)
    if communicator.leads:
        for note in notes:
            say(f"Note: {note}")
        say(f"Wrote {rows:,} predictions to {output}")
    return rows


def _fitted_to(
    table: Table, encoding: Encoding, identifier: str | None, features: int, note: Callable[[str], Any]
) -> Encoding:
    """Settle the ID column, and take the columns in order if the model knows no names."""
    if identifier is not None:
        identifier = table.find(identifier)
    elif encoding.id is not None:
        try:
            identifier = table.find(encoding.id)
        except DataError:
            note(f"{table.source} has no column {encoding.id!r}, so rows are numbered instead")
    columns = encoding.columns or [Column(name=name) for name in table.names if name != identifier]
    if not encoding.columns:
        if len(columns) != features:
            raise DataError(
                f"{table.source} has {len(columns)} columns, but the model takes {features} and knows no names for them"
            )
        numbered = table.names == list(map(str, range(features)))  # the header that pandas gives an array
        if table.lines is not None and not numbered and all(re.match(NUMBER, column.name) for column in columns):
            raise DataError(f"{table.source} needs a header, but its first row holds numbers")
    return encoding.model_copy(update={"id": identifier, "columns": columns})
