"""Migrate a model file of version 1: restate its header and arrays as today's content."""

from typing import Any

import numpy as np

from gpucg_kernels.arrays import Array

Node = dict[str, Any]


def parameters(header: Node) -> Node:
    given = dict(header["parameters"])
    return given | ({"solver": _plan(given["solver"])} if isinstance(given["solver"], dict) else {})


def content(header: Node, arrays: dict[str, Array]) -> Node:
    facts = header["facts"]
    function = {name: arrays[name] for name in ("points", "coefficients", "stages")}
    function |= {"kind": "expansion", "kernel": _kernel(header, arrays), "dtype": facts["plan"]["dtype"]}
    report = {
        "plan": _plan(facts["plan"]),
        "backend": facts["plan"]["backend"],
        "passes": facts["n_passes"],
        "stops": [_stop(facts, arrays, target) for target in range(len(arrays["offset"]))],
        "alphas": facts.get("alpha"),
        "used_unlabelled": facts.get("used_unlabeled"),
        "discrepancies": facts.get("stopping"),
        "unlabelled_needed": facts.get("n_unlabeled_needed"),
    }
    interface = {name: header[name] for name in ("features", "flat", "feature_names", "table")}
    interface["classes"] = arrays.get("classes", header.get("object_classes"))
    model = {"function": function, "offset": arrays["offset"], "residuals": arrays["residuals"]}
    group = {"targets": list(range(len(arrays["offset"]))), "model": model, "report": report}
    return {"fit": {"groups": [group]}, "interface": interface}


def _kernel(header: Node, arrays: dict[str, Array]) -> Node:
    name = header["facts"]["kernel"]
    if name == "precomputed":
        return {"kind": "stored"}
    geometry = {field: arrays[field] for field in ("centre", "scale", "lengthscale")}
    if arrays.keys() & {"knots", "slopes", "mixing"}:
        geometry |= {"warp": {"knots": arrays["knots"][:-1], "slopes": arrays["slopes"]}, "mixing": arrays["mixing"]}
    profile = {"kernel": name, **header["polynomial"]}
    return {"kind": "linear" if name == "linear" else "lazy", "profile": profile, "geometry": geometry}


def _plan(old: Node) -> Node:
    sizes = {"preconditioned": {"rank": old["rank"], "leaf": old["leaf"]}, "projected": {"centres": old["n_centers"]}}
    return {
        "solver": {"name": old["solver"], **sizes.get(old["solver"], {})},
        "precision": "float64" if old["dtype"] == "float64" else "auto",
        "ridge": old["shift"],
        **{name: old[name] for name in ("rows", "expected_seconds", "reason")},
    }


def _stop(facts: Node, arrays: dict[str, Array], target: int) -> Node:
    rmse, threshold = facts["validation_rmse"][target], arrays["history_threshold"][target]
    return {
        "step": facts["n_iter"][target],
        "reason": facts["stop_reason"][target],
        "threshold": None if np.isnan(threshold) else float(threshold),
        "ridge": facts["plan"]["shift"],
        "residuals": arrays["history_residual"][:, target].tolist(),
        "errors": [] if rmse is None else (arrays["history_validation_rmse"][:, target] ** 2).tolist(),
        "error": None if rmse is None else rmse**2,
    }
