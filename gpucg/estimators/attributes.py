"""The fitted attributes, each read from the model or from its report."""

from typing import Any, TypeVar

import numpy as np

from gpucg.estimators.parameters import Parameters
from gpucg.fitting.plan import Plan
from gpucg.fitting.report import Report
from gpucg.model.model import Model
from gpucg.operators.lazy import USERS_OWN
from gpucg.solvers.projected import Projected
from gpucg_kernels.arrays import Array

T = TypeVar("T")


class FittedAttributes(Parameters):
    """Those that do not apply to a fit are absent, as are all of them before it. docs/api.md describes them."""

    model_: Model
    _report: Report
    _flat: bool
    """Whether y was 1-D."""

    @property
    def dual_coef_(self) -> Array:
        return self._shaped(self.model_.function.coefficients.T)

    @property
    def intercept_(self) -> Any:
        return self._shaped(self.model_.offset)[()]

    @property
    def kernel_(self) -> Any:
        name = self.model_.function.kernel.name
        return self.kernel if name == USERS_OWN else name

    @property
    def lengthscale_(self) -> Any:
        scales = self.model_.function.kernel.lengthscale
        one_number = np.ndim(self.lengthscale) == 0 and not isinstance(self.lengthscale, str)
        return float(scales[0]) if one_number and scales.size else scales

    @property
    def plan_(self) -> Plan:
        return self._report.plan

    @property
    def solver_(self) -> str:
        return self.plan_.solver.name

    @property
    def backend_(self) -> str:
        return self._report.backend

    @property
    def dtype_(self) -> str:
        return self.model_.function.dtype

    @property
    def n_centers_(self) -> int:
        return _present(len(self.model_.function.points) if isinstance(self.plan_.solver, Projected) else None)

    @property
    def n_passes_(self) -> int:
        return self._report.passes

    @property
    def n_iter_(self) -> Any:
        return self._by_target([stop.step for stop in self._report.stops])

    @property
    def stop_reason_(self) -> Any:
        return self._by_target([str(stop.reason) for stop in self._report.stops])

    @property
    def validation_rmse_(self) -> Any:
        return self._by_target([None if stop.error is None else stop.error**0.5 for stop in self._report.stops])

    @property
    def history_(self) -> dict[str, Any]:
        stops = self._report.stops
        steps = max(len(stop.residuals) for stop in stops)

        def columns(series: list[list[float]]) -> Array:
            """A target whose passes ended sooner keeps its last value."""
            return self._shaped(np.stack([np.pad(own, (0, steps - len(own)), "edge") for own in series], axis=-1))

        return {
            "residual": columns([stop.residuals for stop in stops]),
            "validation_rmse": np.sqrt(columns([stop.errors or [np.nan] for stop in stops])),
            "threshold": self._by_target([np.nan if stop.threshold is None else stop.threshold for stop in stops]),
        }

    @property
    def alpha_(self) -> Any:
        return self._by_target(_present(self._report.alphas))

    @property
    def used_unlabeled_(self) -> Any:
        return self._by_target(_present(self._report.used_unlabelled))

    @property
    def stopping_(self) -> Any:
        return self._by_target(_present(self._report.discrepancies))

    @property
    def n_unlabeled_needed_(self) -> Any:
        return self._by_target(_present(self._report.unlabelled_needed))

    def _by_target(self, values: list[Any]) -> Any:
        return values[0] if self._flat else np.array(values)

    def _shaped(self, values: Array) -> Array:
        return values[..., 0] if self._flat else values


def _present(value: T | None) -> T:
    if value is None:
        raise AttributeError("This attribute does not apply to the fit that was made")
    return value
