"""Write a commented job file for a table."""

import json
import os
import re
from pathlib import Path

import numpy as np

from gpucg.estimators.parameters import FIELDS, allowed
from gpucg.files import write_text
from gpucg.jobs.jobfile import JobError
from gpucg.jobs.schema import PARAMETERS
from gpucg.jobs.splitting import moments
from gpucg.tables.kinds import kind_of
from gpucg.tables.numerals import numbers
from gpucg.tables.reading import read_batches
from gpucg.tables.table import DataError, Notation, Table

STEPS_PER_RESTART = 10
UNCERTAINTY = ["# coverage: 0.9  # adds intervals to the predictions", "# std: true  # adds standard deviations"]


def write_starter(data: Path, targets: list[str], path: Path, notation: Notation) -> str | None:
    """Returns the column that puts the rows in time order, if there is one."""
    if path.exists():
        raise JobError(f"{path} exists already. Remove it, or name another file with -o.")
    table = next(read_batches(data, notation, targets, lambda _: None))
    if len(targets) == 1 and targets[0].endswith(".npy"):  # a job looks for it beside the features
        file = next((own for own in (Path(targets[0]), data.parent / targets[0]) if own.exists()), Path(targets[0]))
        labels = next(read_batches(file, notation, [], lambda _: None))
        targets = [os.path.relpath(file.resolve(), data.resolve().parent)]
    else:
        targets = [table.find(int(name) if re.fullmatch(r"-?\d+", name) else name) for name in targets]
        labels = table.select(targets)
    kinds = {name: kind_of(table, name) for name in table.names[:100]}
    classify = len(labels.names) == 1 and _holds_classes(labels, labels.names[0])
    time = next((name for name, kind in kinds.items() if kind == "date" and _runs_in_order(table, name)), None)
    settings = []
    for name in (name for name in PARAMETERS if name != "verbose"):
        settings.append(f"  # {FIELDS[name].metadata['meaning']}. It takes {allowed(name).replace('None', 'null')}.")
        settings.append(f"  # {name}: {_yaml(FIELDS[name].default)}")
    lines = [
        "# Check this job with `gpucg run FILE --dry-run`. Paths are relative to this file.",
        "data:",
        f"  train: {_yaml(os.path.relpath(data.resolve(), path.resolve().parent))}",
        f"  target: {_yaml(targets[0] if len(targets) == 1 else targets)}",
        "  test: 0.2  # a fraction of the rows, or a file",
        *(f"  {name}: {_yaml(value)}" for name, value in notation.model_dump(exclude_defaults=True).items()),
        f"  {'# ' * (time is None)}time: {_yaml(time)}  # a column of dates: test and validate on later rows",
        "  # drop: []  # columns to leave out",
        "  # id: null  # a column to copy into the predictions",
        "  # weight: null  # a column of sample weights",
        "  # group: null  # a column whose rows must be held out together",
        "  # The columns look like this:",
        *(f"  #   {_yaml(name)}: {kind}" for name, kind in kinds.items()),
        f"task: {'classification' if classify else 'regression'}  # regression or classification",
        *([] if classify else UNCERTAINTY),
        "model:  # the defaults need no tuning",
        *settings,
        "# sweep:  # fits every combination, and ranks them by validation error",
        "#   kernel: [gaussian, matern32]",
        f"output: {_yaml(f'runs/{path.stem}')}",
    ]
    write_text(path, "\n".join(lines) + "\n")
    return time


def _holds_classes(table: Table, name: str) -> bool:
    """Words, or nothing but true and false, 0 and 1, or −1 and 1."""
    kind = kind_of(table, name)
    try:
        values = numbers(table, name).values if kind == "number" else np.empty(0)
    except DataError:  # the job itself reports this
        return False
    return kind == "text" or np.unique(values[~np.isnan(values)]).tolist() in ([0, 1], [-1, 1])


def _runs_in_order(table: Table, name: str) -> bool:
    """Forwards or backwards. It may start again now and then, as it does for each shop of a chain."""
    try:
        steps = np.diff(moments(table, name))
    except DataError:  # the job itself reports this, if it matters
        return False
    forwards, backwards = (steps > 0).sum(), (steps < 0).sum()
    return bool(max(forwards, backwards) >= STEPS_PER_RESTART * max(1, min(forwards, backwards)))


def _yaml(value: object) -> str:
    """JSON is YAML, and its quoting keeps any name on one line."""
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)
