"""The model file: NumPy arrays and one JSON header in an `.npz`, with no pickle. See docs/model-format.md."""

import os
import zipfile
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator

import gpucg
from gpucg.backends.devices import free_memory
from gpucg.estimators.parameters import FIELDS, Parameters
from gpucg.files import replacing
from gpucg.fitting.plan import Plan
from gpucg.fitting.report import Report
from gpucg.krylov.discrepancy import Discrepancy
from gpucg.model.model import Model
from gpucg.operators.inputs import numbers
from gpucg.operators.lazy import USERS_OWN
from gpucg.runtime.records import pack
from gpucg.tables.encoding import Encoding
from gpucg_kernels.arrays import Array, to_host

FORMAT, VERSION = "gpucg-model", 2
KERNEL_PROBES = np.array([0.0, 0.01, 0.3, 1.0, 4.0, 30.0])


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
    """How the user's X and y map to the model's."""

    features: int
    flat: bool
    """Whether y was 1-D."""
    feature_names: Labels = None
    classes: Labels = None
    table: Encoding | None = None


@dataclass(frozen=True)
class Fitted:
    model: Model
    report: Report
    interface: Interface


def write(path: str | os.PathLike[str], fitted: Fitted, parameters: dict[str, Any], kernel: Any) -> None:
    header = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": gpucg.__version__,
        "estimator": "regressor" if fitted.interface.classes is None else "classifier",
        "parameters": parameters,
    }
    if callable(kernel):
        header["kernel_values"] = kernel_values(kernel)
    arrays = pack(fitted, Fitted, header)
    with replacing(path) as file:
        np.savez(file, **arrays)


def read_arrays(file: Any) -> dict[str, Array]:
    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > free_memory(np):
            raise ValueError("it would not fit in memory")
    file.seek(0)
    return dict(np.load(file, allow_pickle=False))


def kernel_values(kernel: Any) -> list[float]:
    """A file cannot hold a function, so it holds enough of its values to know it again."""
    return list(map(float, kernel(KERNEL_PROBES, np)))


def storable_parameters(parameters: Parameters) -> dict[str, Any]:
    """Objects that only matter for fitting again are left out."""
    given = {name: getattr(parameters, name) for name in FIELDS} | {"comm": None}
    for name in ("cv", "random_state"):
        if not isinstance(given[name], (int, np.integer, str)):
            given[name] = None
    return {name: _plain(value) for name, value in given.items()}


def _plain(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, (Plan, Discrepancy)):
        return {name: _plain(part) for name, part in asdict(value).items()}
    if isinstance(value, dict):
        return {name: _plain(part) for name, part in value.items()}
    if isinstance(value, (type, np.dtype)):
        return np.dtype(value).name
    if isinstance(value, np.generic):
        return value.item()
    return USERS_OWN if callable(value) else to_host(numbers(value, "lengthscale", (0, 1))).tolist()
