"""The model file: NumPy arrays and one JSON header in an `.npz`, with no pickle. See docs/model-format.md."""

import json
import os
import zipfile
from dataclasses import asdict, fields, is_dataclass
from typing import Any

import numpy as np

import gpucg
from gpucg.backends.devices import free_memory
from gpucg.estimators.base import KernelCG
from gpucg.estimators.classifier import KernelCGClassifier
from gpucg.estimators.regressor import KernelCGRegressor
from gpucg.files import replacing
from gpucg.fitting.geometry import Geometry
from gpucg.fitting.model import Model
from gpucg.fitting.plan import Plan
from gpucg.fitting.settings import FIELDS, check_value
from gpucg.krylov.discrepancy import Discrepancy
from gpucg.operators.inputs import find_profile, like, numbers
from gpucg.tables.encoding import Encoding
from gpucg_kernels.arrays import Array
from gpucg_kernels.formulas import Profile

FORMAT, VERSION = "gpucg-model", 1
ESTIMATORS: dict[str, type[KernelCG]] = {"regressor": KernelCGRegressor, "classifier": KernelCGClassifier}
SHAPES = {
    "points": "md", "coefficients": "tm", "offset": "t", "stages": "stm", "residuals": "ht",
    "centre": "d", "scale": "d", "lengthscale": "d", "knots": "kd", "slopes": "jd", "mixing": "dd",
    "history_residual": "pt", "history_validation_rmse": "pt", "history_threshold": "t",
}  # fmt: skip
"""Each letter is a size that all arrays must agree on."""
KERNEL_PROBES = np.array([0.0, 0.01, 0.3, 1.0, 4.0, 30.0])


def save(estimator: KernelCG, path: str | os.PathLike[str]) -> None:
    model, facts = estimator.model_, dict(estimator._facts)
    arrays = {
        name: value
        for name, value in (vars(model) | vars(model.geometry)).items()
        if name in SHAPES and value is not None
    }
    arrays |= {f"history_{name}": values for name, values in facts.pop("history").items()}
    header = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": gpucg.__version__,
        "estimator": "classifier" if hasattr(estimator, "classes_") else "regressor",
        "parameters": {name: getattr(estimator, name) for name in FIELDS} | _unstorable(estimator),
        "facts": facts,
        "polynomial": vars(model.profile) if is_dataclass(model.profile) and not callable(facts["kernel"]) else {},
        "flat": estimator._flat,
        "features": estimator.n_features_in_,
        "feature_names": getattr(estimator, "feature_names_in_", None),
        "table": estimator.encoding_.model_dump() if hasattr(estimator, "encoding_") else None,
    }
    if callable(facts["kernel"]):
        header["kernel_values"] = facts["kernel"](KERNEL_PROBES, np)
    if hasattr(estimator, "classes_"):
        arrays["classes"] = estimator.classes_
        if estimator.classes_.dtype == object:
            header["object_classes"] = arrays.pop("classes").tolist()
            if not all(isinstance(label, (str, int, float, np.number)) for label in estimator.classes_):
                raise TypeError("Only text and number labels can be saved. Convert the labels, or pickle the model.")
    text = json.dumps(header, default=_plain, allow_nan=False)
    with replacing(path) as file:
        np.savez(file, header=np.frombuffer(text.encode(), np.uint8), **arrays)


def load(path: str | os.PathLike[str], *, kernel: Profile | None = None) -> Any:
    """Read a model written by `save` or by a job. One with your own kernel function needs it again, as `kernel`."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if sum(member.file_size for member in archive.infolist()) > free_memory(np):
                    raise ValueError("it would not fit in memory")
            file.seek(0)
            arrays = dict(np.load(file, allow_pickle=False))
            header = json.loads(arrays.pop("header").tobytes())
            if header["format"] != FORMAT or header["version"] < 1:
                raise ValueError("its header names another format")
            problem = _obstacle(header, kernel)
            if not problem:
                return _build(header, arrays, kernel)
        except Exception as error:  # a damaged archive can raise almost anything
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise ValueError(f"{path} is truncated, damaged or not a gpucg model: {cause}") from error
    raise ValueError(f"{path} {problem}")


def _obstacle(header: dict[str, Any], kernel: Profile | None) -> str | None:
    if header["version"] > VERSION:
        return f"has format version {header['version']}, which is newer than this gpucg reads. Upgrade gpucg."
    if "kernel_values" not in header:
        return None
    if kernel is None:
        return "uses a kernel function, which a model file cannot hold. Load it with gpucg.load(path, kernel=function)."
    same = np.allclose(kernel(KERNEL_PROBES, np), header["kernel_values"], rtol=1e-9, atol=1e-15)
    return None if same else "was fitted with a different kernel function"


def _build(header: dict[str, Any], arrays: dict[str, Array], kernel: Profile | None) -> KernelCG:
    parameters, facts = dict(header["parameters"]), dict(header["facts"])
    if "kernel_values" in header:
        parameters["kernel"] = facts["kernel"] = kernel
    for name, kind in (("stopping", Discrepancy), ("solver", Plan)):
        if isinstance(parameters[name], dict):
            parameters[name] = kind(**parameters[name])
    estimator = ESTIMATORS[header["estimator"]](
        **{name: check_value(name, value) for name, value in parameters.items()}
    )
    precomputed, classes = facts["kernel"] == "precomputed", arrays.pop("classes", None)
    sizes = _checked_sizes(arrays, {"m": header["features"], "d": 0} if precomputed else {"d": header["features"]})
    facts["plan"] = Plan(**facts["plan"])
    facts["history"] = {name: arrays[f"history_{name}"] for name in ("residual", "validation_rmse", "threshold")}
    if "stopping" in facts:
        facts["stopping"] = [Discrepancy(**constants) for constants in facts["stopping"]]
    geometry = Geometry(**{f.name: arrays[f.name] for f in fields(Geometry) if f.name in arrays})
    profile = None if precomputed else find_profile(facts["kernel"], **header["polynomial"])
    parts = (arrays[name] for name in ("points", "coefficients", "offset", "stages", "residuals"))
    model = Model(profile, geometry, *parts, dtype=facts["plan"].dtype)  # type: ignore[misc]

    estimator._flat, estimator.n_features_in_ = bool(header["flat"]), header["features"]
    if header["estimator"] == "classifier":
        estimator.classes_ = np.array(header["object_classes"], object) if classes is None else classes
    if header["feature_names"] is not None:
        estimator.feature_names_in_ = np.array(header["feature_names"], object)
    if header["table"] is not None:
        estimator.encoding_ = Encoding(**header["table"])
    if (
        (estimator._flat and sizes["t"] != 1)
        or (hasattr(estimator, "classes_") and estimator.classes_.shape != (max(sizes["t"], 2),))
        or (hasattr(estimator, "encoding_") and estimator.encoding_.spans[-1].stop != header["features"])
    ):
        raise ValueError("its header does not match its arrays")
    estimator._adopt(model, facts)
    return estimator


def _checked_sizes(arrays: dict[str, Array], sizes: dict[str, int]) -> dict[str, int]:
    for name, array in arrays.items():
        letters = SHAPES.get(name, "")
        shaped = array.ndim == len(letters) and all(
            sizes.setdefault(*pair) == pair[1] for pair in zip(letters, array.shape, strict=True)
        )
        if not (letters and shaped and array.dtype.kind == "f"):
            raise ValueError(f"its array {name!r} has an unexpected name, shape or type")
        if not name.startswith("history") and not np.isfinite(array).all():
            raise ValueError(f"its array {name!r} is not finite")
    if not (arrays["scale"] > 0).all() or not (arrays["lengthscale"] > 0).all():
        raise ValueError("its scales are not positive")
    if (
        len({name in arrays for name in ("knots", "slopes", "mixing")}) > 1
        or sizes.get("k", 1) != sizes.get("j", 0) + 1
    ):
        raise ValueError("its warp is incomplete")
    return sizes


def _unstorable(estimator: KernelCG) -> dict[str, Any]:
    """Objects that only matter for fitting again are left out."""
    simple = (int, np.integer, str)
    return {"comm": None} | {
        name: None for name in ("cv", "random_state") if not isinstance(getattr(estimator, name), simple)
    }


def _plain(value: Any) -> Any:
    if isinstance(value, (Plan, Discrepancy)):
        return asdict(value)
    if isinstance(value, (type, np.dtype)):
        return np.dtype(value).name
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist()
    return "function" if callable(value) else like(numbers(value, "lengthscale", (0, 1)), None).tolist()
