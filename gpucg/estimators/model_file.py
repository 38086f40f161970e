"""The model file: NumPy arrays and one JSON header in an `.npz`, with no pickle. See docs/model-format.md."""

import os
import zipfile
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

import gpucg
from gpucg.backends.devices import free_memory
from gpucg.estimators.interface import Interface
from gpucg.estimators.parameters import FIELDS, Parameters
from gpucg.files import replacing
from gpucg.fitting.fit import Fit
from gpucg.fitting.plan import Plan
from gpucg.krylov.discrepancy import Discrepancy
from gpucg.operators.inputs import find_profile, numbers
from gpucg.operators.lazy import USERS_OWN
from gpucg.runtime.records import pack
from gpucg_kernels.arrays import Array, to_host
from gpucg_kernels.dense import exact_block
from gpucg_kernels.formulas import measure

FORMAT, VERSION = "gpucg-model", 2
KERNEL_PROBES = np.array([0.0, 0.01, 0.3, 1.0, 4.0, 30.0])


@dataclass(frozen=True)
class Fitted:
    fit: Fit
    interface: Interface


def write(path: str | os.PathLike[str], fitted: Fitted, parameters: dict[str, Any], kernel: Any) -> None:
    header = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": gpucg.__version__,
        "estimator": "regressor" if fitted.interface.classes is None else "classifier",
        "parameters": parameters,
    }
    if not isinstance(kernel, str):
        header |= {"kernel_values": kernel_values(kernel, fitted.interface.width), "width": fitted.interface.width}
    arrays = pack(fitted, Fitted, header)
    with replacing(path) as file:
        np.savez(file, **arrays)


def read_arrays(file: Any) -> dict[str, Array]:
    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > free_memory(np):
            raise ValueError("it would not fit in memory")
    file.seek(0)
    return dict(np.load(file, allow_pickle=False))


def kernel_values(kernel: Any, features: int) -> list[float]:
    """A file cannot hold a function, so it holds enough of its values to know it again."""
    profile = find_profile(kernel)
    if measure(profile) != "block":
        return list(map(float, profile(KERNEL_PROBES, np)))
    points = np.abs(np.random.default_rng(0).standard_normal((3, features)))
    return list(map(float, exact_block(profile, points, points).ravel()))


def storable_parameters(parameters: Parameters) -> dict[str, Any]:
    """Objects that only matter for fitting again are left out."""
    given = {name: getattr(parameters, name) for name in FIELDS} | {"comm": None}
    if isinstance(given["class_weight"], dict):  # JSON would turn its labels into text
        given["class_weight"] = None
    for name in ("cv", "random_state"):
        if not isinstance(given[name], (int, np.integer, str)):
            given[name] = None
    return {name: _plain(value) for name, value in given.items()}


def _plain(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, (Plan, Discrepancy)):
        return {name: _plain(part) for name, part in asdict(value).items()}
    if isinstance(value, (list, tuple)):
        return [_plain(part) for part in value]
    if isinstance(value, dict):
        return {name: _plain(part) for name, part in value.items()}
    if isinstance(value, (type, np.dtype)):
        return np.dtype(value).name
    if isinstance(value, np.generic):
        return value.item()
    return (
        USERS_OWN
        if callable(value) or hasattr(value, "block")
        else to_host(numbers(value, "lengthscale", (0, 1))).tolist()
    )
