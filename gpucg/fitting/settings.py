"""The estimators' parameters. This one list serves Python, job files and saved models."""

import reprlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from pydantic import ByteSize, TypeAdapter

from gpucg.backends.devices import BACKENDS
from gpucg.fitting.plan import Plan
from gpucg.krylov.discrepancy import Discrepancy
from gpucg.operators.inputs import checked_lengthscale
from gpucg_kernels.formulas import PROFILES, Profile

Check = Callable[[Any], bool]


class Values(NamedTuple):
    description: str
    check: Check


def to_bytes(size: float | str) -> int:
    return int(TypeAdapter(ByteSize).validate_python(size) if isinstance(size, str) else size)


def _whole(least: int, most: int = 2**62) -> Values:
    description = f"an integer of at least {least}" if most == 2**62 else f"an integer from {least} to {most}"
    return Values(
        description, lambda v: isinstance(v, (int, np.integer)) and not isinstance(v, bool) and least <= int(v) <= most
    )


def _positive(description: str, parse: Callable[[Any], Any]) -> Values:
    def check(value: Any) -> bool:
        try:
            return not isinstance(value, bool) and bool(np.all(np.isfinite(parsed := parse(value)) & (parsed > 0)))
        except (TypeError, ValueError, OverflowError):
            return False

    return Values(description, check)


def _instance(description: str, *kinds: type) -> Values:
    return Values(description, lambda value: isinstance(value, kinds))


def _setting(meaning: str, default: Any, *choices: str | Values | None) -> Any:
    return field(default=default, metadata={"meaning": meaning, "choices": choices})


NUMBER = _positive("a positive number", lambda v: float(v) if isinstance(v, Real) else 0)
ZERO = Values("0", lambda v: isinstance(v, Real) and v == 0)
FLAG = Values("true or false", lambda v: isinstance(v, (int, np.integer, np.bool_)))
KERNELS: tuple[str | Values, ...] = (
    *PROFILES,
    "linear",
    "polynomial",
    "precomputed",
    "auto",
    Values("a function (r2, m)", callable),
)
SCALES = _positive("a positive number or one per feature", lambda v: checked_lengthscale(v, np.size(v)))
SIZE = _positive("a number of bytes or a size such as '4GB'", to_bytes)
NUMPY_FLOAT = Values("", lambda v: isinstance(v, (type, np.dtype)) and v in (np.float32, np.float64))
SOLVERS = ("auto", "plain", "preconditioned", "projected", _instance("a model's plan_", Plan))
SPLITS = Values(
    "a splitter or a list of (train, test) rows",
    lambda v: not isinstance(v, (str, bytes, dict)) and (hasattr(v, "split") or isinstance(v, Iterable)),
)
RANKS = Values("an mpi4py communicator", lambda v: hasattr(v, "Allreduce"))


@dataclass(eq=False, repr=False)
class Settings:
    kernel: str | Profile = _setting("The kernel", "matern32", *KERNELS)
    lengthscale: Any = _setting("Length scales, learned or given", "auto", "auto", "per_feature", "shared", SCALES)
    stopping: str | int | Discrepancy = _setting(
        "When to stop", "auto", "auto", _whole(0), _instance("a Discrepancy", Discrepancy)
    )
    max_iter: int | None = _setting("The most steps: by default 1000, or as many as asked for", None, None, _whole(1))
    backend: str = _setting("The engine for kernel products", "auto", "auto", *BACKENDS)
    dtype: Any = _setting("The precision of kernel products", "auto", "auto", "float32", "float64", NUMPY_FLOAT)
    standardize: bool = _setting("Whether to standardise X and centre y", True, FLAG)
    random_state: Any = _setting("The seed", 0, None, _whole(0), _instance("", np.random.RandomState))
    verbose: bool | int = _setting("Whether to show progress", False, FLAG)
    method: str = _setting("The iterate", "cg", "cg", "pls", "ridge")
    alpha: float | str | None = _setting("The penalty of ridge", "auto", "auto", None, NUMBER)
    tol: float | str = _setting("The relative residual at which ridge stops", "auto", "auto", NUMBER)
    solver: str | Plan = _setting("The operator under the iteration", "auto", *SOLVERS)
    n_centers: int | str = _setting("Centres for the projected solver", "auto", "auto", _whole(1))
    max_time: float | None = _setting("Seconds for the fit", None, None, NUMBER)
    max_memory: int | str | None = _setting("Memory for the fit", None, None, SIZE)
    cv: Any = _setting("The rows to hold out", None, None, "auto", _whole(2), SPLITS)
    degree: int = _setting("The polynomial kernel's degree", 3, _whole(1, 64))
    coef0: float = _setting("The polynomial kernel's constant", 1.0, ZERO, NUMBER)
    comm: Any = _setting("The ranks that share the fit", None, None, RANKS)


FIELDS = {setting.name: setting for setting in fields(Settings)}


def allowed(name: str) -> str:
    words = [c.description if isinstance(c, Values) else repr(c) for c in FIELDS[name].metadata["choices"]]
    *first, last = filter(None, words)
    return f"{', '.join(first)} or {last}" if first else last


def check_value(name: str, value: Any) -> Any:
    for choice in FIELDS[name].metadata["choices"]:
        if choice.check(value) if isinstance(choice, Values) else isinstance(value, type(choice)) and value == choice:
            return value
    raise ValueError(f"{name}={reprlib.repr(value)} is not allowed. It must be {allowed(name)}.")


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
