"""Load a job's files once: split the rows, learn the encoding from the training rows, and make the arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from sklearn.model_selection import GroupShuffleSplit

from gpucg.jobs.schema import DataSection, Job
from gpucg.tables import cells
from gpucg.tables.encoding import Column, Encoding, learn_columns
from gpucg.tables.reading import array_batches, read_arrays, read_table
from gpucg.tables.table import DataError, Table
from gpucg_kernels.arrays import Array

MAPPED_BYTES = 2**26
"""A larger `.npy` file stays on disk, if the job uses a run of its columns and all of its rows."""
MOST_CLASSES = 1000


@dataclass
class Dataset:
    encoding: Encoding
    X: Array
    y: Array
    place: Callable[[int], str]
    """Where a training row is in its file."""
    weight: Array | None = None
    groups: Array | None = None
    unlabelled: Array | None = None
    test: Table | None = None
    X_test: Array | None = None
    y_test: Array | None = None
    scored: Array | None = None
    """Which test rows have a target."""
    without_target: int = 0
    notes: list[str] = field(default_factory=list)


def load_dataset(job: Job) -> Dataset:
    loader = _Loader(job.data, job.task == "classification")
    dataset = loader.mapped() or loader.tabled()
    if isinstance(job.data.test, Path):
        dataset.test = loader.read(job.data.test, [column.name for column in dataset.encoding.columns])
    if dataset.test is not None:
        dataset.X_test = dataset.encoding.features(dataset.test, loader.note)
        try:
            names = [dataset.test.find(name) for name in dataset.encoding.targets]
        except DataError:
            loader.note(f"{dataset.test.source} has no target column, so there are predictions but no test metrics")
        else:
            dataset.y_test, dataset.scored = loader.targets(dataset.test, names, dataset.y.dtype == object)
            if not dataset.scored.all():
                loader.note(
                    f"{dataset.test.source}: {(~dataset.scored).sum():,} rows have no target, so they are not scored"
                )
    if isinstance(job.data.unlabeled, Path):
        table = loader.read(job.data.unlabeled, [column.name for column in dataset.encoding.columns])
        dataset.unlabelled = dataset.encoding.features(table, loader.note)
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

    def tabled(self) -> Dataset:
        data = self.data
        if data.target_file:
            table = Table.joined(list(array_batches(str(data.train), self._arrays())))
        else:
            table = self.read(data.train, list(map(str, data.target)))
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
        train, test = self._split(np.flatnonzero(labelled), groups)
        rows = table.take(train)
        kinds = {table.find(name): kind for name, kind in data.types.items()}
        columns = learn_columns(rows, features, kinds, self.notation, self.note)
        identifier = None if data.id is None else table.find(data.id)
        encoding = Encoding(columns=columns, notation=self.notation, targets=targets, id=identifier)
        dataset = Dataset(
            encoding, encoding.features(rows), y[train], rows.place, without_target=int((~labelled).sum())
        )
        dataset.groups = None if groups is None else groups[train]
        dataset.weight = None if data.weight is None else self._weights(rows, table.find(data.weight))
        dataset.test = table.take(test) if len(test) else None
        if data.unlabeled is True and not labelled.all():
            dataset.unlabelled = encoding.features(table.take(np.flatnonzero(~labelled)), self.note)
        return dataset

    def mapped(self) -> Dataset | None:
        data = self.data
        simple = not (
            isinstance(data.test, float) or data.types or data.missing or self.classify or data.unlabeled is True
        )
        simple = simple and data.weight is None and data.group is None and data.train.suffix == ".npy"
        if not simple or not data.train.is_file() or data.train.stat().st_size < MAPPED_BYTES:
            return None
        arrays = self._arrays()
        head = next(array_batches(str(data.train), arrays, 4096))
        targets, features = self._roles(head)
        own, wanted = ([head.names.index(name) for name in names] for names in (features, targets))
        if "X" not in arrays or not all((np.diff(positions) == 1).all() for positions in (own, wanted)):
            return None
        y = arrays["y"] if data.target_file else arrays["X"][:, wanted[0] : wanted[-1] + 1]
        encoding = Encoding(columns=[Column(name=name) for name in features], targets=targets)
        X = arrays["X"][:, own[0] : own[-1] + 1]
        return Dataset(encoding, X, y[:, 0] if y.shape[1:] == (1,) else y, lambda row: f"row {row + 1}")

    def targets(self, table: Table, names: list[str], as_text: bool | None = None) -> tuple[Array, Array]:
        """The values, and which rows have them all."""
        if self.classify and as_text is None:
            declared = {table.find(name): kind for name, kind in self.data.types.items()}
            as_text = (declared.get(names[0]) or cells.kind_of(table, names[0], self.notation)) != "number"
        if as_text:
            labels = cells.text(table, names[0], self.notation)
            y, present = labels.to_numpy(zero_copy_only=False), labels.is_valid().to_numpy(zero_copy_only=False)
        else:
            setting = f"data.types: {{{names[0]!r}: text}}" if self.classify else "task: classification"
            remedy = f" If these are labels, set {setting}."
            y = np.column_stack([cells.numbers(table, name, self.notation, remedy) for name in names])
            y, present = y[:, 0] if len(names) == 1 else y, ~np.isnan(y).any(axis=1)
            if self.classify:
                if (y[present] % 1).any():
                    raise table.error(names[0], (present & (y % 1 != 0)).argmax(), f"is not a whole number.{remedy}")
                y = np.nan_to_num(y).astype(int)
        if self.classify and (classes := len(set(y[present]))) > MOST_CLASSES:
            raise DataError(
                f"{table.source}, column {names[0]!r} has {classes:,} classes, but at most {MOST_CLASSES:,} are allowed"
            )
        return y, present

    def _arrays(self) -> dict[str, Array]:
        file = self.data.target_file
        return read_arrays(self.data.train) | ({"y": next(iter(read_arrays(file).values()))} if file else {})

    def _roles(self, table: Table) -> tuple[list[str], list[str]]:
        """The targets and the features."""
        data = self.data

        def expand(names: list[str | int]) -> list[str]:  # a matrix's name stands for all its columns
            matrices = [
                [n for n in table.names if n.rpartition("_")[0] == name and n.rpartition("_")[2].isdecimal()]
                for name in names
            ]
            found = (
                matrix if matrix and name not in table.names else [table.find(name)]
                for name, matrix in zip(names, matrices, strict=True)
            )
            return list(dict.fromkeys(name for group in found for name in group))

        targets = expand(["y"] if data.target_file else data.target)
        others = expand([name for name in (data.id, data.weight, data.group) if name is not None] + data.drop)
        features = table.names if data.features is None else expand(data.features)
        if data.features is not None and (leaked := set(features) & set(targets)):
            raise DataError(f"{leaked.pop()!r} is both a target and in data.features")
        features = [name for name in features if name not in targets + others]
        if not features:
            raise DataError(
                f"{table.source} has no column left to use as a feature. Its columns are: {', '.join(table.names)}"
            )
        return targets, features

    def _split(self, rows: Array, groups: Array | None) -> tuple[Array, Array]:
        fraction = self.data.test
        if not isinstance(fraction, float):
            return rows, rows[:0]
        count = round(fraction * len(rows))
        if not 0 < count < len(rows):
            raise DataError(
                f"data.test: {fraction} of {len(rows)} rows leaves none to {'train' if count else 'test'} on"
            )
        if groups is not None:
            train, test = next(
                GroupShuffleSplit(1, test_size=fraction, random_state=self.data.seed).split(rows, groups=groups[rows])
            )
            return rows[train], rows[test]
        order = np.random.default_rng(self.data.seed).permutation(rows)
        return np.sort(order[count:]), np.sort(order[:count])

    def _groups(self, table: Table, name: str) -> Array:
        values = cells.text(table, name, self.notation)
        if values.null_count:
            raise table.error(
                name, values.is_null().to_numpy(zero_copy_only=False).argmax(), "is empty, but every row needs a group."
            )
        return pc.dictionary_encode(values).indices.to_numpy()

    def _weights(self, table: Table, name: str) -> Array:
        weight = cells.numbers(table, name, self.notation)
        if not (weight >= 0).all():
            raise table.error(name, (weight >= 0).argmin(), "is not a weight. Weights must be numbers of at least 0.")
        return weight
