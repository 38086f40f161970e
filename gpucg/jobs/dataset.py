"""Load a job's files once, split the rows, and read every cell, so that a bad one is found before any fit."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.preprocessing import LabelBinarizer

from gpucg.data.copies import find_copies
from gpucg.jobs.schema import DataSection, Job
from gpucg.jobs.splitting import latest_rows, moments, random_rows
from gpucg.jobs.targets import Targets, read_labels, read_values
from gpucg.tables import cells
from gpucg.tables.columns import Column
from gpucg.tables.crossfitting import blocks_of
from gpucg.tables.encoding import Audit, Encoding
from gpucg.tables.learning import comparable, encode_training
from gpucg.tables.numerals import numbers
from gpucg.tables.reading import array_batches, read_arrays, read_table
from gpucg.tables.sparse import first_index, sparse_features
from gpucg.tables.table import DataError, Table
from gpucg_kernels.arrays import Array

MAPPED_BYTES = 2**26
"""A larger `.npy` file stays on disk, if the job uses a run of its columns and all of its rows."""


@dataclass
class Dataset:
    """An estimator encodes `rows` itself, as it would for a script. X and X_test serve the baselines."""

    encoding: Encoding
    """It has no columns if X is sparse."""
    X: Array
    y: Array
    place: Callable[[int], str]
    """Where a training row is in its file."""
    weight: Array | None = None
    groups: Array | None = None
    rows: Table | None = None
    """The training rows' feature columns. None if X is mapped or sparse, and so is the estimator's input too."""
    unlabelled: Table | Array | None = None
    test: Table | None = None
    X_test: Array | None = None
    y_test: Array | None = None
    scored: Array | None = None
    """Which test rows have a target."""
    without_target: int = 0
    notes: list[str] = field(default_factory=list)

    def fit_arguments(self, estimator: Any) -> dict[str, Any]:
        X = self.X if self.rows is None or estimator.kernel == "precomputed" else self.rows
        return {
            "X": X,
            "y": self.y,
            "sample_weight": self.weight,
            "X_unlabeled": self.unlabelled,
            "groups": self.groups,
        }

    def encoding_for(self, estimator: Any) -> Encoding:
        """The fitted estimator's, with the job's names for its targets and ID."""
        learned: Encoding = getattr(estimator, "encoding_", self.encoding)
        return learned.model_copy(update={"targets": self.encoding.targets, "id": self.encoding.id})


def load_dataset(job: Job) -> Dataset:
    loader = _Loader(job.data, job.task == "classification")
    dataset = loader.mapped() or loader.tabled()
    names = [column.name for column in dataset.encoding.columns]
    if isinstance(job.data.test, Path):
        dataset.test = loader.read(job.data.test, names)
    if dataset.test is not None:
        dataset.X_test = loader.features(dataset, dataset.test)
        try:
            targets = [dataset.test.find(name) for name in dataset.encoding.targets]
        except DataError:
            loader.note(f"{dataset.test.source} has no target column, so there are predictions but no test metrics")
        else:
            dataset.y_test, dataset.scored = loader.targets(dataset.test, targets, dataset.y)
            if unscored := (~dataset.scored).sum():
                loader.note(f"{dataset.test.source}: {unscored:,} rows have no target, so they are not scored")
    if isinstance(job.data.unlabeled, Path):
        loader.add_unlabelled(dataset, loader.read(job.data.unlabeled, names))
    dataset.notes = list(loader.notes)
    return dataset


class _Loader:
    def __init__(self, data: DataSection, classify: bool) -> None:
        self.data, self.notation, self.classify = data, data.notation, classify
        self.notes: dict[str, None] = {}

    def note(self, message: str) -> None:
        self.notes[message] = None

    def read(self, path: Path, wanted: list[str]) -> Table:
        return read_table(path, self.notation, wanted, self.note)

    def features(self, dataset: Dataset, table: Table) -> Array:
        if not dataset.encoding.columns:
            return sparse_features(table, dataset.X.shape[1])
        readings = dataset.encoding.read(table)
        audit = Audit(dataset.encoding, table.source).add(readings)
        audit.refuse_blank_columns()
        self.notes |= dict.fromkeys(audit.notes())
        return dataset.encoding.features(readings)

    def add_unlabelled(self, dataset: Dataset, table: Table) -> None:
        features = self.features(dataset, table)
        dataset.unlabelled = features if dataset.rows is None else table

    def targets(self, table: Table, names: list[str], like: Array | None = None) -> Targets:
        return read_labels(table, names[0], like) if self.classify else read_values(table, names)

    def tabled(self) -> Dataset:
        data, table = self.data, self._training_table()
        targets, features = self._roles(table)
        y, labelled = self.targets(table, targets)
        if not labelled.any():
            raise DataError(f"{table.source}: no row has a value for {', '.join(targets)}")
        if not labelled.all():
            use = "are used as unlabelled rows" if data.unlabeled is True else "are left out"
            self.note(
                f"{table.source}: {(~labelled).sum():,} rows have no target and {use}; "
                f"the first is {table.place(labelled.argmin())}"
            )
        groups = None if data.group is None else self._groups(table, table.find(data.group))
        train, test = self._split(table, features, y, np.flatnonzero(labelled), groups)
        rows, y, groups = table.take(train), y[train], None if groups is None else groups[train]
        weight = None if data.weight is None else self._weights(rows, table.find(data.weight))
        if table.matrix is None:
            rows, ordered = rows.select(features), data.time is not None
            encoding, X = encode_training(rows, self._regressed(y), weight, groups, ordered=ordered)
            assert encoding is not None
        else:
            encoding, X = Encoding(columns=[], notation=self.notation), sparse_features(rows)
        for name, reason in encoding.unused.items():
            self.note(f"{table.source}, column {name!r} {reason}, so it is not a feature")
        encoding = encoding.model_copy(update={"targets": targets, "id": self._identifier(table)})
        dataset = Dataset(encoding, X, y, rows.place, weight, groups, without_target=int((~labelled).sum()))
        dataset.rows = rows if table.matrix is None else None
        dataset.test = table.take(test) if len(test) else None
        if data.unlabeled is True and not labelled.all():
            self.add_unlabelled(dataset, table.take(np.flatnonzero(~labelled)))
        return dataset

    def mapped(self) -> Dataset | None:
        data = self.data
        picks_rows = isinstance(data.test, float) or data.unlabeled is True or data.time is not None
        reads_cells = data.types or data.missing or self.classify or data.weight is not None or data.group is not None
        is_large = data.train.suffix == ".npy" and data.train.is_file() and data.train.stat().st_size >= MAPPED_BYTES
        if picks_rows or reads_cells or not is_large:
            return None
        arrays = read_arrays(data.train) | self._target_arrays()
        head = next(array_batches(str(data.train), arrays, 1))
        targets, features = self._roles(head)
        own, wanted = (list(map(head.header.position, names)) for names in (features, targets))
        if "X" not in arrays or not all((np.diff(positions) == 1).all() for positions in (own, wanted)):
            return None
        y = arrays["y"] if data.target_file else arrays["X"][:, wanted[0] : wanted[-1] + 1]
        encoding = Encoding(
            columns=[Column(name=name) for name in features], targets=targets, id=self._identifier(head)
        )
        X = arrays["X"][:, own[0] : own[-1] + 1]
        return Dataset(encoding, X, y[:, 0] if y.shape[1:] == (1,) else y, lambda row: f"row {row + 1}")

    def _training_table(self) -> Table:
        data = self.data
        table = self.read(data.train, list(map(str, data.target)))
        if data.target_file:
            targets = Table.joined(list(array_batches(str(data.target_file), self._target_arrays())))
            if len(targets) != len(table):
                raise DataError(f"{table.source} has {len(table):,} rows, but {targets.source} has {len(targets):,}")
            table = table.beside(targets)
        if table.open_ended:  # the test file must count its features as this one does
            self.notation = self.notation.model_copy(update={"first_index": first_index(table)})
        kinds = {**table.kinds, **{table.find(name): kind for name, kind in data.types.items()}}
        return replace(table, notation=self.notation, kinds=kinds)

    def _target_arrays(self) -> dict[str, Array]:
        file = self.data.target_file
        return {"y": next(iter(read_arrays(file).values()))} if file else {}

    def _regressed(self, y: Array) -> Array:
        return LabelBinarizer(neg_label=-1).fit_transform(y) if self.classify else y.reshape(len(y), -1)

    def _identifier(self, table: Table) -> str | None:
        return None if self.data.id is None else table.find(self.data.id)

    def _roles(self, table: Table) -> tuple[list[str], list[str]]:
        """The targets and the features."""
        data = self.data
        targets = _expand(table, ["y"] if data.target_file else data.target)
        if table.matrix is not None:
            if data.features is not None or data.drop:
                raise DataError(f"{table.source} is sparse, so data.features and data.drop cannot choose among it")
            return targets, []
        others = _expand(table, [name for name in (data.id, data.weight, data.group) if name is not None] + data.drop)
        features = table.names if data.features is None else _expand(table, data.features)
        if data.features is not None and (leaked := set(features) & set(targets)):
            raise DataError(f"{leaked.pop()!r} is both a target and in data.features")
        features = [name for name in features if name not in targets + others]
        if not features:
            raise DataError(
                f"{table.source} has no column left to use as a feature. Its columns are: {', '.join(table.names)}"
            )
        return targets, features

    def _split(
        self, table: Table, features: list[str], y: Array, rows: Array, groups: Array | None
    ) -> tuple[Array, Array]:
        """The training rows, in time order if there is one, and the test rows."""
        data = self.data
        if data.time is not None:
            times = moments(table.take(rows), table.find(data.time))
            rows = rows[np.argsort(times, kind="stable")]
        if not isinstance(data.test, float):
            return rows, rows[:0]
        if data.time is not None:
            tested = latest_rows(np.sort(times), data.test)
        else:
            X = comparable(table.select(features)) if table.matrix is None else table.matrix
            copies = find_copies(X[rows], self._regressed(y[rows]), data.seed)
            blocks = blocks_of(len(rows), copies, None if groups is None else groups[rows])
            tested = random_rows(blocks, data.test, data.seed)
        return rows[~tested], rows[tested]

    def _groups(self, table: Table, name: str) -> Array:
        values = cells.labels(table, name, kept=["NA"])
        if values.null_count:
            raise table.error(name, cells.is_null(values).argmax(), "is empty, but every row needs a group.")
        return values.dictionary_encode().indices.to_numpy()

    def _weights(self, table: Table, name: str) -> Array:
        weight = numbers(table, name).values
        if not (weight >= 0).all():
            raise table.error(name, (weight >= 0).argmin(), "is not a weight. Weights must be numbers of at least 0.")
        return weight


def _expand(table: Table, names: list[str | int]) -> list[str]:
    """A matrix's name stands for all its columns."""
    found = []
    for name in names:
        matrix = [own for own in table.names if re.fullmatch(rf"{re.escape(str(name))}_\d+", own)]
        found += matrix if matrix and name not in table.names else [table.find(name)]
    return list(dict.fromkeys(found))
