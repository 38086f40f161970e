"""Load a job's files once: split the rows, learn the encoding from the training rows, and make the arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from sklearn.model_selection import GroupShuffleSplit
from sklearn.preprocessing import LabelBinarizer

from gpucg.jobs.schema import DataSection, Job
from gpucg.tables import cells
from gpucg.tables.columns import Column
from gpucg.tables.encoding import Audit, Encoding
from gpucg.tables.kinds import kind_of
from gpucg.tables.learning import encode_training
from gpucg.tables.numerals import TRUE_OR_FALSE, numbers
from gpucg.tables.reading import array_batches, read_arrays, read_table
from gpucg.tables.table import DataError, Remedy, Table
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
        dataset.X_test = loader.features(dataset.encoding, dataset.test)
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
        dataset.unlabelled = loader.features(dataset.encoding, table)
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

    def features(self, encoding: Encoding, table: Table) -> Array:
        readings = encoding.read(table)
        audit = Audit(encoding, table.source).add(readings)
        audit.refuse_blank_columns()
        self.notes |= dict.fromkeys(audit.notes())
        return encoding.features(readings)

    def tabled(self) -> Dataset:
        data = self.data
        if data.target_file:
            table = Table.joined(list(array_batches(str(data.train), self._arrays())))
        else:
            table = self.read(data.train, list(map(str, data.target)))
        kinds = {**table.kinds, **{table.find(name): kind for name, kind in data.types.items()}}
        table = replace(table, notation=self.notation, kinds=kinds)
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
        y, groups = y[train], None if groups is None else groups[train]
        weight = None if data.weight is None else self._weights(rows, table.find(data.weight))
        regressed = LabelBinarizer(neg_label=-1).fit_transform(y) if self.classify else y.reshape(len(y), -1)
        encoding, X = encode_training(rows.select(features), regressed, weight, groups)
        assert encoding is not None
        for name, reason in encoding.unused.items():
            self.note(f"{table.source}, column {name!r} {reason}, so it is not a feature")
        encoding = encoding.model_copy(update={"targets": targets, "id": self._identifier(table)})
        dataset = Dataset(encoding, X, y, rows.place, weight, groups, without_target=int((~labelled).sum()))
        dataset.test = table.take(test) if len(test) else None
        if data.unlabeled is True and not labelled.all():
            dataset.unlabelled = self.features(encoding, table.take(np.flatnonzero(~labelled)))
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
        encoding = Encoding(
            columns=[Column(name=name) for name in features], targets=targets, id=self._identifier(head)
        )
        X = arrays["X"][:, own[0] : own[-1] + 1]
        return Dataset(encoding, X, y[:, 0] if y.shape[1:] == (1,) else y, lambda row: f"row {row + 1}")

    def targets(self, table: Table, names: list[str], as_text: bool | None = None) -> tuple[Array, Array]:
        """The values, and which rows have them all."""
        if self.classify and as_text is None:
            as_text = self._holds_labels(table, names[0])
        if as_text:
            labels = cells.labels(table, names[0], must_know=True)
            y, present = labels.to_numpy(zero_copy_only=False), labels.is_valid().to_numpy(zero_copy_only=False)
        else:
            remedy = Remedy("If these are labels", "types", {names[0]: "text"})
            try:
                y = np.column_stack([numbers(table, name).values for name in names])
            except DataError as error:
                if self.classify:
                    raise DataError(error.problem, *error.remedies, remedy) from None
                labelled = kind_of(table, names[0]) == "text"
                raise (
                    DataError(f"{error.problem} For labels, set task: classification.") if labelled else error
                ) from None
            y, present = y[:, 0] if len(names) == 1 else y, ~np.isnan(y).any(axis=1)
            if self.classify:
                if (y[present] % 1).any():
                    raise table.error(names[0], (present & (y % 1 != 0)).argmax(), "is not a whole number.", remedy)
                y = np.nan_to_num(y).astype(int)
        if self.classify and (classes := len(set(y[present]))) > MOST_CLASSES:
            raise DataError(
                f"{table.source}, column {names[0]!r} has {classes:,} classes, but at most {MOST_CLASSES:,} are allowed"
            )
        return y, present

    def _holds_labels(self, table: Table, name: str) -> bool:
        """True and false stay words, as the file has them."""
        is_words = cells.is_text(table.column(name)) and cells.matches(cells.trimmed(table, name), TRUE_OR_FALSE).any()
        return bool(is_words) or kind_of(table, name) != "number"

    def _identifier(self, table: Table) -> str | None:
        return None if self.data.id is None else table.find(self.data.id)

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
        values = cells.text(table, name, kept=["NA", *cells.NAMES, *self.notation.not_missing])
        if values.null_count:
            raise table.error(
                name, values.is_null().to_numpy(zero_copy_only=False).argmax(), "is empty, but every row needs a group."
            )
        return pc.dictionary_encode(values).indices.to_numpy()

    def _weights(self, table: Table, name: str) -> Array:
        weight = numbers(table, name).values
        if not (weight >= 0).all():
            raise table.error(name, (weight >= 0).argmin(), "is not a weight. Weights must be numbers of at least 0.")
        return weight
