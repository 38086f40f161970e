"""The estimators' parameters. This one list serves Python, job files and saved models."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

import numpy as np
from pydantic import ByteSize, TypeAdapter

from gpucg.backends.devices import BACKENDS
from gpucg.fitting.plan import Plan
from gpucg.krylov.discrepancy import Discrepancy
from gpucg.operators.inputs import checked_lengthscale
from gpucg_kernels.formulas import PROFILES, Profile

Check = Callable[[Any], bool]


def _whole(least: int) -> Check:
    return lambda value: isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _positive(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < value < 1e300  # type: ignore[operator]


def _parses(parse: Callable[[Any], Any]) -> Check:
    def check(value: Any) -> bool:
        try:
            return not isinstance(value, bool) and bool(np.all(parse(value) > 0))
        except (TypeError, ValueError, OverflowError):
            return False

    return check


def to_bytes(size: float | str) -> int:
    return int(TypeAdapter(ByteSize).validate_python(size) if isinstance(size, str) else size)


def _setting(default: Any, meaning: str, *names: str | None, other: str = "", check: Check = lambda _: False) -> Any:
    """A parameter that takes one of `names`, or `other` values that pass `check`."""
    return field(default=default, metadata={"meaning": meaning, "names": names, "other": other, "check": check})


@dataclass(eq=False, repr=False)
class Settings:
    kernel: str | Profile = _setting(
        "matern32", "The kernel", *PROFILES, "linear", "polynomial", "precomputed", "auto",
        other="a function (r2, m)", check=callable,
    )  # fmt: skip
    lengthscale: Any = _setting(
        "auto", "Length scales, learned or given", "auto", "per_feature", "shared",
        other="a positive number or one per feature", check=_parses(lambda v: checked_lengthscale(v, np.size(v))),
    )  # fmt: skip
    stopping: str | int | Discrepancy = _setting(
        "auto", "When to stop", "auto",
        other="a number of steps or a Discrepancy", check=lambda v: _whole(0)(v) or isinstance(v, Discrepancy),
    )  # fmt: skip
    max_iter: int | None = _setting(None, "The most steps: by default 1000, or as many as asked for", None, other="an integer of at least 1", check=_whole(1))
    backend: str = _setting("auto", "The engine for kernel products", "auto", *BACKENDS)
    dtype: Any = _setting(
        "auto", "The precision of kernel products", "auto", "float32", "float64",
        check=lambda v: isinstance(v, (type, np.dtype)) and v in (np.float32, np.float64),
    )  # fmt: skip
    standardize: bool = _setting(
        True, "Whether to standardise X and centre y", other="true or false", check=lambda v: isinstance(v, (bool, np.bool_))
    )
    random_state: Any = _setting(
        0, "The seed", None,
        other="an integer of at least 0", check=lambda v: _whole(0)(v) or isinstance(v, np.random.RandomState),
    )  # fmt: skip
    verbose: bool | int = _setting(
        False, "Whether to show progress", other="true or false", check=lambda v: isinstance(v, (Integral, np.bool_))
    )
    method: str = _setting("cg", "The iterate", "cg", "pls", "ridge")
    alpha: float | str | None = _setting("auto", "The penalty of ridge", "auto", None, other="a positive number", check=_positive)
    tol: float | str = _setting("auto", "The relative residual at which ridge stops", "auto", other="a positive number", check=_positive)
    solver: str | Plan = _setting(
        "auto", "The operator under the iteration", "auto", "plain", "preconditioned", "projected",
        other="a model's plan_", check=lambda v: isinstance(v, Plan),
    )  # fmt: skip
    n_centers: int | str = _setting("auto", "Centres for the projected solver", "auto", other="an integer of at least 1", check=_whole(1))
    max_time: float | None = _setting(None, "Seconds for the fit", None, other="a positive number", check=_positive)
    max_memory: int | str | None = _setting(
        None, "Memory for the fit", None, other="a number of bytes or a size such as '4GB'", check=_parses(to_bytes)
    )
    cv: Any = _setting(
        None, "Which rows to hold out; 'auto' holds some out under any rule", None, "auto", other="at least 2 folds, a splitter or a list of (train, test) rows",
        check=lambda v: not isinstance(v, (str, dict)) and (_whole(2)(v) or hasattr(v, "split") or isinstance(v, Iterable)),
    )  # fmt: skip
    degree: int = _setting(3, "The polynomial kernel's degree", other="an integer from 1 to 64", check=lambda v: _whole(1)(v) and v <= 64)
    coef0: float = _setting(1.0, "The polynomial kernel's constant", other="a number of at least 0", check=lambda v: _positive(v) or v in (0,))
    comm: Any = _setting(None, "The ranks that share the fit", None, other="an mpi4py communicator", check=lambda v: hasattr(v, "Allreduce"))


FIELDS = {setting.name: setting for setting in fields(Settings)}


def allowed(name: str) -> str:
    names, other = FIELDS[name].metadata["names"], FIELDS[name].metadata["other"]
    *first, last = [*map(repr, names), *filter(None, [other])]
    return f"{', '.join(first)} or {last}" if first else last


def check_value(name: str, value: Any) -> Any:
    rules = FIELDS[name].metadata
    if not (((value is None or isinstance(value, str)) and value in rules["names"]) or rules["check"](value)):
        raise ValueError(f"{name}={value!r} is not allowed. It must be {allowed(name)}.")
    return value


def fixed_ridge(settings: Settings) -> bool:
    return settings.method == "ridge" and settings.alpha not in ("auto", None)


def precision(settings: Settings) -> str:
    return settings.dtype if isinstance(settings.dtype, str) else np.dtype(settings.dtype).name


def solver_name(settings: Settings) -> str:
    if isinstance(settings.solver, Plan):
        return settings.solver.solver
    return "projected" if settings.solver == "auto" and settings.n_centers != "auto" else settings.solver


def needs_plain(settings: Settings, unlabelled: bool) -> str | None:
    """The setting, if any, that defines an estimator which only the plain solver computes."""
    for applies, cause in (
        (isinstance(settings.stopping, Discrepancy), "a Discrepancy"),
        (settings.method == "pls", "method='pls'"),
        (settings.method == "ridge" and not fixed_ridge(settings), "the ridge path"),
        (settings.kernel in ("precomputed", "linear"), f"kernel={settings.kernel!r}"),
        (unlabelled, "X_unlabeled"),
    ):
        if applies:
            return cause
    return None


def check_settings(settings: Settings, unlabelled: bool = False) -> None:
    """Refuse bad values, and settings that contradict one another."""
    for name in FIELDS:
        check_value(name, getattr(settings, name))
    solver, cause, ridge = solver_name(settings), needs_plain(settings, unlabelled), settings.method == "ridge"
    for wrong, message in (
        (cause and solver not in ("auto", "plain"), f"{cause} needs solver='plain', but the solver is {solver!r}"),
        (ridge and solver == "projected", "method='ridge' solves for all rows, so it cannot use the projected solver"),
        (settings.n_centers != "auto" and solver != "projected", f"n_centers needs solver='projected', not {solver!r}"),
        (isinstance(settings.stopping, Discrepancy) and settings.method != "cg", "a Discrepancy needs method='cg'"),
        (ridge and settings.stopping != "auto" and not fixed_ridge(settings), "the ridge path needs stopping='auto'"),
        (unlabelled and ridge, "X_unlabeled needs method='cg' or 'pls'"),
        (unlabelled and settings.kernel == "precomputed", "X_unlabeled cannot be used with kernel='precomputed'"),
    ):
        if wrong:
            raise ValueError(f"These settings conflict: {message}")
