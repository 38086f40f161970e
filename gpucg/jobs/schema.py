"""What a job file may say."""

import math
from collections.abc import Iterator
from dataclasses import fields
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    create_model,
    model_validator,
)
from sklearn.model_selection import TimeSeriesSplit

from gpucg.estimators.parameters import FIELDS, Parameters, check_parameters, check_value
from gpucg.krylov.discrepancy import Discrepancy
from gpucg.tables.parquet import parts_of
from gpucg.tables.table import Kind, Notation, nearest

MOST_MEMBERS = 1000
FORWARD_FOLDS = 3
PARAMETERS = [name for name in FIELDS if name != "comm"]
"""The launcher, not the file, says which ranks there are."""


class UnknownKey(ValueError):
    def __init__(self, key: object, known: list[str]) -> None:
        super().__init__(f"unknown key. {nearest(str(key), known)}")
        self.key = str(key)


def refuse_unknown(mapping: Any, known: list[str]) -> Any:
    for key in mapping if isinstance(mapping, dict) else ():
        if key not in known:
            raise UnknownKey(key, known)
    return mapping


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        return refuse_unknown({} if value is None else value, list(cls.model_fields))


def _path(value: Any, info: ValidationInfo) -> Path:
    if not isinstance(value, (str, Path)) or not str(value).strip():
        raise ValueError(f"must be a path, not {value!r}")
    return Path((info.context or {}).get("folder", ".")) / Path(value).expanduser()


def _test(value: Any, info: ValidationInfo) -> float | Path | None:
    if value is None or isinstance(value, (str, Path)):
        return None if value is None else _path(value, info)
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 <= value < 1:
        raise ValueError(f"must be a fraction below 1 or a file, not {value!r}")
    return float(value) or None


def _name(value: Any) -> str | int:
    if value is None or isinstance(value, (dict, list)):
        raise ValueError(f"must be a column's name, not {value!r}")
    return value if type(value) is int else str(value)


def _parameter(name: str, value: Any) -> Any:
    if name == "stopping" and isinstance(value, (dict, str)) and value != "auto":
        constants = {} if value == "discrepancy" else value
        if isinstance(constants, dict):
            constants = (constants["discrepancy"] or {}) if list(constants) == ["discrepancy"] else constants
        if isinstance(constants, dict):
            value = Discrepancy(**refuse_unknown(constants, [constant.name for constant in fields(Discrepancy)]))
    if name == "class_weight" and isinstance(value, dict):  # keys of mixed types cannot be sorted for a fingerprint
        value = {str(label): weight for label, weight in value.items()}
    return check_value(name, value)


Name = Annotated[str | int, BeforeValidator(_name)]
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Names = Annotated[list[Name], OneOrMore]
Words = Annotated[list[str], OneOrMore]
RelativePath = Annotated[Path, BeforeValidator(_path)]


class DataSection(Section, Notation):
    train: RelativePath
    target: Annotated[Names, Field(min_length=1)]
    test: Annotated[float | Path | None, BeforeValidator(_test)] = None
    seed: int = Field(0, ge=0, lt=2**32)
    features: Names | None = None
    drop: Names = []
    id: Name | None = None
    weight: Name | None = None
    group: Name | None = None
    time: Name | None = None
    unlabeled: Annotated[bool | Path, BeforeValidator(lambda v, info: v if isinstance(v, bool) else _path(v, info))] = (
        False
    )
    types: dict[Name, Kind] = {}
    missing: Words = []
    not_missing: Words = []

    @model_validator(mode="after")
    def _consistent(self) -> "DataSection":
        if self.time is not None and self.group is not None:
            raise ValueError("time and group cannot both decide which rows are held out. Remove one.")
        if self.decimal and self.decimal == self.thousands:
            raise ValueError(f"decimal and thousands are both {self.decimal!r}")
        return self

    @property
    def notation(self) -> Notation:
        return Notation(**{name: getattr(self, name) for name in Notation.model_fields})

    @property
    def target_file(self) -> Path | None:
        """Targets may be in an `.npy` file of their own, beside the features'."""
        name = str(self.target[0])
        return self.train.parent / name if len(self.target) == 1 and name.endswith(".npy") else None

    @property
    def files(self) -> list[Path]:
        paths = (self.train, self.target_file, self.test, self.unlabeled)
        return [part for path in paths if isinstance(path, Path) for part in parts_of(path)]


_checked: dict[str, Any] = {name: Annotated[Any, AfterValidator(partial(_parameter, name))] for name in PARAMETERS}
_single: dict[str, Any] = {name: (kind, FIELDS[name].default) for name, kind in _checked.items()}
_lists: dict[str, Any] = {name: (Annotated[list[kind], Field(min_length=1)], None) for name, kind in _checked.items()}  # type: ignore[valid-type]
ModelSection: Any = create_model("ModelSection", __base__=Section, **_single)
SweepSection: Any = create_model("SweepSection", __base__=Section, **_lists)


def _flatten_sweep(value: Any) -> Any:
    """`kernel`, `model.kernel` and `model: {kernel: …}` all mean the same."""
    value = value["model"] if isinstance(value, dict) and list(value) == ["model"] else value
    return (
        {str(key).removeprefix("model."): values for key, values in value.items()} if isinstance(value, dict) else value
    )


class Job(Section):
    data: DataSection
    task: Literal["regression", "classification"] = "regression"
    model: ModelSection = ModelSection()
    sweep: Annotated[SweepSection, BeforeValidator(_flatten_sweep)] = SweepSection()
    coverage: float | None = Field(None, gt=0, lt=1)
    std: bool = False
    checkpoint_seconds: float = Field(30, ge=0)
    output: RelativePath | None = None

    @model_validator(mode="after")
    def _consistent(self) -> "Job":
        if self.task == "classification" and (len(self.data.target) > 1 or self.coverage or self.std):
            raise ValueError("task: classification takes one target, and no coverage or std")
        if self.task == "regression" and self.model.class_weight is not None:
            raise ValueError("model.class_weight needs task: classification")
        if self.std and self.model.kernel == "precomputed":
            raise ValueError("std needs k(x, x) at the test rows, which kernel: precomputed does not give")
        if (members := math.prod(map(len, self.grid.values()))) > MOST_MEMBERS:
            raise ValueError(f"the sweep has {members:,} combinations, but at most {MOST_MEMBERS:,} are allowed")
        if not self.grid:
            check_parameters(Parameters(**self.parameters), bool(self.data.unlabeled))
        return self

    @property
    def parameters(self) -> dict[str, Any]:
        given = {name: getattr(self.model, name) for name in PARAMETERS}
        if given["cv"] is None and (self.coverage or self.grid):  # both need held-out rows, whatever the rule
            given["cv"] = "auto"
        given["cv"] = self._folds(given["cv"])
        return given | ({} if "verbose" in self.model.model_fields_set else {"verbose": True})

    @property
    def grid(self) -> dict[str, list[Any]]:
        return {name: values for name in PARAMETERS if (values := getattr(self.sweep, name))}

    def members(self) -> Iterator[dict[str, Any]]:
        """What each combination of the sweep changes. A job without a sweep has one member, which changes nothing."""
        for values in product(*self.grid.values()):
            changes = dict(zip(self.grid, values, strict=True))
            yield changes | ({"cv": self._folds(changes["cv"])} if "cv" in changes else {})

    def _folds(self, cv: Any) -> Any:
        """Rows in time order are validated forwards."""
        if self.data.time is None or isinstance(cv, list):
            return cv
        return TimeSeriesSplit(cv if isinstance(cv, int) else FORWARD_FOLDS)
