"""Turn a model file back into an estimator."""

import os
from typing import Any

import numpy as np

from gpucg.estimators import version1
from gpucg.estimators.base import KernelCG
from gpucg.estimators.classifier import KernelCGClassifier
from gpucg.estimators.model_file import FORMAT, VERSION, Fitted, kernel_values, read_arrays
from gpucg.estimators.parameters import check_value
from gpucg.estimators.regressor import KernelCGRegressor
from gpucg.fitting.plan import Plan
from gpucg.krylov.discrepancy import Discrepancy
from gpucg.operators.lazy import USERS_OWN
from gpucg.runtime.communicator import Communicator
from gpucg.runtime.records import build, header_of, unpack
from gpucg.tables.encoding import Encoding
from gpucg_kernels.arrays import Array
from gpucg_kernels.formulas import Profile

ESTIMATORS: dict[str, type[KernelCG]] = {"regressor": KernelCGRegressor, "classifier": KernelCGClassifier}


def load(path: str | os.PathLike[str], *, kernel: Profile | None = None) -> Any:
    """Read a model written by `save` or by a job. One with your own kernel function needs it again, as `kernel`."""
    with open(path, "rb") as file:
        try:
            arrays = read_arrays(file)
            header = header_of(arrays)
            if header["format"] != FORMAT or header["version"] < 1:
                raise ValueError("its header names another format")
            problem = _obstacle(header, kernel)
            if not problem:
                return _estimator(header, arrays, kernel)
        except Exception as error:  # a damaged archive can raise almost anything
            cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
            raise ValueError(f"{path} is truncated, damaged or not a gpucg model: {cause}") from error
    raise ValueError(f"{path} {problem}")


def encoding_of(estimator: KernelCG) -> Encoding:
    """How to read a table for a fitted estimator. Unlike `encoding_`, every model has one."""
    return estimator._fitted.interface.encoding


def _obstacle(header: dict[str, Any], kernel: Profile | None) -> str | None:
    if header["version"] > VERSION:
        return f"has format version {header['version']}, which is newer than this gpucg reads. Upgrade gpucg."
    if "kernel_values" not in header:
        return None
    if kernel is None:
        return "uses a kernel function, which a model file cannot hold. Load it with gpucg.load(path, kernel=function)."
    same = np.allclose(kernel_values(kernel, header.get("width", 1)), header["kernel_values"], rtol=1e-9, atol=1e-15)
    return None if same else "was fitted with a different kernel function"


def _estimator(header: dict[str, Any], arrays: dict[str, Array], kernel: Profile | None) -> KernelCG:
    context = {USERS_OWN: kernel}
    if header["version"] == 1:
        parameters, fitted = version1.parameters(header), build(version1.content(header, arrays), Fitted, context)
    else:
        parameters, fitted = dict(header["parameters"]), unpack(arrays, Fitted, context)
    _check_agreement(fitted, header["estimator"] == "classifier")
    if parameters["kernel"] == USERS_OWN:
        parameters["kernel"] = kernel
    for name, kind in (("stopping", Discrepancy), ("solver", Plan)):
        if isinstance(parameters[name], dict):
            parameters[name] = build(parameters[name], kind)
    checked = {name: check_value(name, value) for name, value in parameters.items()}
    return ESTIMATORS[header["estimator"]](**checked).adopt(fitted)


def _check_agreement(fitted: Fitted, classifier: bool) -> None:
    """Each part has been checked alone."""
    interface, groups = fitted.interface, fitted.fit.groups
    targets, row = sorted(target for group in groups for target in group.targets), np.zeros((1, interface.width))
    agreements = [
        targets == list(range(max(len(targets), 1))),
        len(targets) == 1 or not interface.flat,
        len(interface.classes) == max(len(targets), 2) if classifier else interface.classes is None,
        *(len(group.targets) == len(group.report.stops) == len(group.model.offset) for group in groups),
        *(group.model.function(row, "numpy", Communicator()).shape == (1, len(group.targets)) for group in groups),
    ]
    if not all(agreements):
        raise ValueError("its header does not match its arrays")
