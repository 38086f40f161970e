"""Predictions as a CSV file, for a job's test rows and for `gpucg predict`."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

from gpucg.estimators.storage import load
from gpucg.files import replacing
from gpucg.jobs.jobfile import JobError
from gpucg.runtime.mpi import communicator_of, launched_world
from gpucg.tables.columns import Column
from gpucg.tables.encoding import Audit, Encoding
from gpucg.tables.numerals import NUMBER
from gpucg.tables.parquet import parts_of
from gpucg.tables.reading import read_batches
from gpucg.tables.table import DataError, Notation, Table
from gpucg.tables.writing import write_csv
from gpucg_kernels.arrays import Array

QUOTED = r'(?:[^"]|"")*'
OWN_HEADER = rf'"{QUOTED}"(,"(prediction|lower|upper|std|probability)(_{QUOTED})?")+\n'
HEADER_BYTES = 2**20
OF_ONE_FILE = {"skip_rows", "delimiter", "sheet"}
"""What held for the training file need not for another. Skipping a row of units unasked could drop a row of data."""


def prediction_columns(
    estimator: Any,
    table: Table,
    encoding: Encoding,
    X: Any,
    predicted: Array,
    coverage: float | None,
    actual: Array | None = None,
) -> list[tuple[str, Any]]:
    """The ID or else the row number, then what is known and predicted for each target."""
    columns = [("row", table.rows)] if encoding.id is None else [(encoding.id, table.column(encoding.id))]
    values = {"prediction": predicted} if actual is None else {"actual": actual, "prediction": predicted}
    if coverage is not None:
        values["lower"], values["upper"] = estimator.predict_interval(X, coverage)
    if predicted.ndim == 1:
        return columns + list(values.items())
    names = encoding.targets or list(map(str, range(predicted.shape[1])))
    return columns + [(f"{kind}_{name}", array[:, i]) for i, name in enumerate(names) for kind, array in values.items()]


def check_output(output: Path, inputs: list[Path], overwrite: bool) -> None:
    """Only an empty file, or one that is headed like earlier predictions, may be replaced unasked."""
    if not output.is_file():
        return
    if any(output.samefile(part) for path in inputs for part in parts_of(path)):
        raise JobError(f"The output {output} is one of the inputs")
    with open(output, "rb") as file:
        head = file.read(HEADER_BYTES).decode(errors="replace")
    if head and not overwrite and not re.match(OWN_HEADER, head):
        raise JobError(f"{output} exists, and `gpucg predict` did not write it. Pass --overwrite to replace it.")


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
    estimator = load(model).set_params(comm=launched_world())
    communicator, notes, rows = communicator_of(estimator.comm), dict[str, None](), 0
    if coverage is not None and hasattr(estimator, "classes_"):
        raise JobError("Intervals need a regression model")
    names = list(vars(estimator).pop("feature_names_in_", []))
    encoding = getattr(estimator, "encoding_", Encoding(columns=[Column(name=name) for name in names]))
    written = Notation(**(encoding.notation.model_dump(exclude=OF_ONE_FILE) | notation))
    batches = read_batches(data, written, [column.name for column in encoding.columns], notes.setdefault)
    first = next(batches)
    encoding = _fitted_to(first, encoding, identifier, estimator.n_features_in_, notes.setdefault)
    audit = Audit(encoding, first.source)
    with communicator.working(), replacing(output) if communicator.leads else nullcontext() as file:
        for table in chain([first], batches):
            readings = encoding.read(table)
            audit.add(readings)
            X = encoding.features(readings)
            columns = prediction_columns(estimator, table, encoding, X, estimator.predict(X), coverage)
            if file:
                write_csv(file, columns, header=not rows)
            rows += len(table)
        audit.refuse_blank_columns()
    if communicator.leads:
        for note in [*notes, *audit.notes()]:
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
