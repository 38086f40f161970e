"""`gpucg predict`: a saved model's predictions for a file, as a CSV file."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

from gpucg.estimators.storage import encoding_of, load
from gpucg.files import replacing
from gpucg.jobs.jobfile import JobError
from gpucg.jobs.predictions import HEADER, predict
from gpucg.runtime.mpi import communicator_of, launched_world
from gpucg.tables.columns import Column
from gpucg.tables.encoding import Audit, Encoded, Encoding
from gpucg.tables.numerals import NUMBER
from gpucg.tables.parquet import parts_of
from gpucg.tables.reading import read_batches
from gpucg.tables.sparse import sparse_features
from gpucg.tables.table import DataError, Notation, Note, Table
from gpucg.tables.writing import write_csv

HEADER_BYTES = 2**20
OF_ONE_FILE = {"skip_rows", "delimiter", "sheet"}
"""What held for the training file need not for another. Skipping a row of units unasked could drop a row of data."""


def check_output(output: Path, inputs: list[Path], overwrite: bool) -> None:
    """Only an empty file, or one that is headed like earlier predictions, may be replaced unasked."""
    if not output.is_file():
        return
    if any(output.samefile(part) for path in inputs for part in parts_of(path)):
        raise JobError(f"The output {output} is one of the inputs")
    with open(output, "rb") as file:
        head = file.read(HEADER_BYTES).decode(errors="replace")
    if head and not overwrite and not re.match(HEADER, head):
        raise JobError(f"{output} exists, and `gpucg predict` did not write it. Pass --overwrite to replace it.")


def predict_file(
    model: Path,
    data: Path,
    output: Path,
    identifier: str | None,
    coverage: float | None,
    std: bool,
    notation: dict[str, Any],
    say: Callable[[str], None],
) -> None:
    """The output appears only once all the rows are done."""
    estimator = load(model).set_params(comm=launched_world())
    communicator, notes, rows = communicator_of(estimator.comm), dict[str, None](), 0
    if hasattr(estimator, "classes_") and (std or coverage is not None):
        raise JobError("Intervals and standard deviations need a regression model")
    encoding = encoding_of(estimator)
    names = [column.name for column in encoding.columns if encoding.named]
    written = Notation(**(encoding.notation.model_dump(exclude=OF_ONE_FILE) | notation))
    batches = read_batches(data, written, names, notes.setdefault)
    first = next(batches)
    identifier = first.find(identifier) if identifier is not None else _own_id(first, encoding, notes.setdefault)
    if first.matrix is None and not names:
        encoding = _by_position(first, encoding, identifier, estimator.n_features_in_)
    audit = Audit(encoding, first.source)
    with communicator.working(), replacing(output) if communicator.leads else nullcontext() as file:
        for table in chain([first], batches):
            if table.matrix is None:
                readings = encoding.read(table)
                audit.add(readings)
                X: Any = Encoded(encoding.features(readings))
            else:
                X = sparse_features(table, estimator.n_features_in_)
            predicted = predict(estimator, X, coverage, std)
            if file:
                write_csv(file, predicted.columns(table, identifier, encoding.targets), header=not rows)
            rows += len(table)
        audit.refuse_blank_columns()
    if communicator.leads:
        for note in [*notes, *audit.notes()]:
            say(f"Note: {note}")
        say(f"Wrote {rows:,} predictions to {output}")


def _own_id(table: Table, encoding: Encoding, note: Note) -> str | None:
    """The job's ID column, if this table has it."""
    try:
        return None if encoding.id is None else table.find(encoding.id)
    except DataError:
        note(f"{table.source} has no column {encoding.id!r}, so rows are numbered instead")
        return None


def _by_position(table: Table, encoding: Encoding, identifier: str | None, width: int) -> Encoding:
    """For a model that knows no names, give its columns the table's, in order."""
    names = [name for name in table.names if name != identifier]
    if len(names) != width:
        raise DataError(f"{table.source} has {len(names)} columns, but the model takes {width} and knows no names")
    numbered = table.names == list(map(str, range(width)))  # the header that pandas gives an array
    if table.lines is not None and not numbered and all(re.match(NUMBER, name) for name in names):
        raise DataError(f"{table.source} needs a header, but its first row holds numbers")
    columns = [column.model_copy(update={"name": names[int(column.name)]}) for column in encoding.columns]
    return encoding.model_copy(update={"columns": columns or [Column(name=name) for name in names]})
