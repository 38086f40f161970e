"""The estimators' parameters. This one list serves Python, job files and saved models."""

import reprlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import numpy as np
from pydantic import ByteSize, TypeAdapter
from sklearn.model_selection import TimeSeriesSplit

from gpucg.backends.devices import BACKENDS
from gpucg.fitting.plan import Plan
from gpucg.fitting.settings import Settings, SolverRequest, StoppingRequest
from gpucg.krylov.discrepancy import Discrepancy
from gpucg.metric.learning import KernelRequest
from gpucg.operators.inputs import checked_lengthscale
from gpucg_kernels.formulas import NAMED, Profile

T = TypeVar("T")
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
    *NAMED,
    "polynomial",
    "precomputed",
    "auto",
    Values("a function (r2, m) or (X, Z)", lambda v: callable(v) or hasattr(v, "block")),
)
SCALES = _positive("a positive number or one per feature", lambda v: checked_lengthscale(v, np.size(v)))
SIZE = _positive("a number of bytes or a size such as '4GB'", to_bytes)
NUMPY_FLOAT = Values("", lambda v: isinstance(v, (type, np.dtype)) and v in (np.float32, np.float64))
SOLVERS = (
    "auto",
    "plain",
    "preconditioned",
    "projected",
    "local",
    "direct",
    "factorised",
    _instance("a model's plan_", Plan),
)
ON_CENTRES = ("projected", "local", "factorised")
SPLITS = Values(
    "a splitter or a list of (train, test) rows",
    lambda v: not isinstance(v, (str, bytes, dict)) and (hasattr(v, "split") or isinstance(v, Iterable)),
)
RANKS = Values("an mpi4py communicator", lambda v: hasattr(v, "Allreduce"))


@dataclass(eq=False, repr=False)
class Parameters:
    kernel: str | Profile = _setting("The kernel", "auto", *KERNELS)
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
    class_weight: Any = _setting("The classes' weights", None, None, "balanced", _instance("a weight for each", dict))
    warm_start: bool = _setting("Whether a fit on more rows starts from the last one", False, FLAG)


FIELDS = {setting.name: setting for setting in fields(Parameters)}


def allowed(name: str) -> str:
    words = [c.description if isinstance(c, Values) else repr(c) for c in FIELDS[name].metadata["choices"]]
    *first, last = filter(None, words)
    return f"{', '.join(first)} or {last}" if first else last


def check_value(name: str, value: Any) -> Any:
    for choice in FIELDS[name].metadata["choices"]:
        if choice.check(value) if isinstance(choice, Values) else isinstance(value, type(choice)) and value == choice:
            return value
    raise ValueError(f"{name}={reprlib.repr(value)} is not allowed. It must be {allowed(name)}.")


def check_parameters(parameters: Parameters, unlabelled: bool = False) -> None:
    """Refuse bad values, and values that contradict one another."""
    for name in FIELDS:
        check_value(name, getattr(parameters, name))
    solver, rule = _solver_request(parameters, unlabelled), parameters.stopping
    cause, ridge, stored = solver.needs_plain, parameters.method == "ridge", parameters.kernel == "precomputed"
    discrepancy = isinstance(rule, Discrepancy)
    open_constants = isinstance(rule, Discrepancy) and None in (rule.s, rule.D)
    for wrong, message in (
        (cause and solver.name not in ("auto", "plain"), f"{cause} needs solver='plain', not {solver.name!r}"),
        (ridge and solver.name in ON_CENTRES, f"method='ridge' solves for all rows at once, unlike {solver.name!r}"),
        (solver.centres and solver.name not in ON_CENTRES, f"n_centers needs solver='projected', not {solver.name!r}"),
        (rule != "auto" and solver.name in ("direct", "factorised"), f"solver={solver.name!r} takes no steps"),
        (discrepancy and parameters.method != "cg", "a Discrepancy needs method='cg'"),
        (ridge and rule != "auto" and not solver.fixed_ridge, "the ridge path needs stopping='auto'"),
        (unlabelled and ridge, "X_unlabeled needs method='cg' or 'pls'"),
        (unlabelled and stored, "X_unlabeled cannot be used with kernel='precomputed'"),
        (open_constants and stored, "with kernel='precomputed', Discrepancy needs s and D"),
    ):
        if wrong:
            raise ValueError(f"These settings conflict: {message}")


def to_settings(parameters: Parameters, seed: int, unlabelled: bool) -> Settings:
    """The values that the fit works from."""
    p = parameters
    solver, forward = _solver_request(p, unlabelled), isinstance(p.cv, TimeSeriesSplit)
    # Length scales that are given go with one kernel, known in advance.
    family = "matern32" if p.kernel == "auto" and not isinstance(p.lengthscale, str) else p.kernel
    kernel = KernelRequest(family, p.lengthscale, bool(p.standardize), int(p.degree), float(p.coef0), forward)
    kernel = replace(kernel, dense_points=solver.name not in ("auto", "plain", "direct"))
    stopping = StoppingRequest(
        method=p.method,
        rule=p.stopping if isinstance(p.stopping, Discrepancy) else _unless_auto(p.stopping, int),
        alpha=_alpha(p),
        tolerance=_unless_auto(p.tol, float),
        most_steps=p.max_iter,
    )
    factorises = solver.name in ("auto", "direct", "projected") and stopping.is_default and not solver.needs_plain
    kernel = replace(kernel, may_interpolate=factorises and solver.precision != "float32" and p.backend != "triton")
    plan = p.solver if isinstance(p.solver, Plan) else None
    return Settings(kernel, solver, stopping, seed, p.cv, plan)


def _solver_request(parameters: Parameters, unlabelled: bool) -> SolverRequest:
    name = parameters.solver.solver.name if isinstance(parameters.solver, Plan) else parameters.solver
    centres = _unless_auto(parameters.n_centers, int)
    return SolverRequest(
        name="projected" if name == "auto" and centres else name,
        centres=centres,
        precision=parameters.dtype if isinstance(parameters.dtype, str) else np.dtype(parameters.dtype).name,
        needs_plain=_needs_plain(parameters, unlabelled),
        fixed_steps=parameters.stopping != "auto",
        fixed_ridge=_alpha(parameters) is not None,
    )


def _needs_plain(parameters: Parameters, unlabelled: bool) -> str | None:
    causes = {
        "a Discrepancy": isinstance(parameters.stopping, Discrepancy),
        "method='pls'": parameters.method == "pls",
        "the ridge path": parameters.method == "ridge" and _alpha(parameters) is None,
        f"kernel={parameters.kernel!r}": parameters.kernel in ("precomputed", "linear"),
        "X_unlabeled": unlabelled,
    }
    return next((cause for cause, applies in causes.items() if applies), None)


def _alpha(parameters: Parameters) -> float | None:
    return _unless_auto(parameters.alpha, float) if parameters.method == "ridge" else None


def _unless_auto(value: Any, kind: Callable[[Any], T]) -> T | None:
    return None if value in ("auto", None) else kind(value)
