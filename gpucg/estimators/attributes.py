"""The fitted attributes, each read from the fit's models, reports and interface."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from gpucg.estimators.model_file import Fitted
from gpucg.estimators.parameters import Parameters
from gpucg.fitting.fit import TargetGroup
from gpucg.fitting.plan import Plan
from gpucg.model.model import Model
from gpucg.operators.lazy import USERS_OWN
from gpucg.solvers.factorised import Factorised
from gpucg.solvers.local import Local
from gpucg.solvers.projected import Projected
from gpucg.solvers.solution import Stop
from gpucg.tables.encoding import Encoding
from gpucg_kernels.arrays import Array, namespace

T = TypeVar("T")


class FittedAttributes(Parameters):
    """Those that do not apply to a fit are absent, as are all of them before it. docs/api.md describes them.

    Where targets were fitted in several groups, an attribute that has one value is the first group's.
    """

    _fitted: Fitted

    @property
    def n_features_in_(self) -> int:
        return self._fitted.interface.features

    @property
    def feature_names_in_(self) -> Array:
        return _present(self._fitted.interface.feature_names)

    @property
    def classes_(self) -> Array:
        return _present(self._fitted.interface.classes)

    @property
    def encoding_(self) -> Encoding:
        return _present(self._fitted.interface.table)

    @encoding_.setter
    def encoding_(self, table: Encoding) -> None:
        """A job adds what it knows of its files."""
        self._fitted = replace(self._fitted, interface=replace(self._fitted.interface, table=table))

    @property
    def model_(self) -> Model:
        return self._groups[0].model

    @property
    def target_groups_(self) -> list[list[int]]:
        return [group.targets for group in self._groups]

    @property
    def dual_coef_(self) -> Array:
        blocks = [self._by_training_row(group) for group in self._groups]
        longest = max(map(len, blocks))
        return self._joined([np.pad(block, ((0, longest - len(block)), (0, 0))) for block in blocks])

    @property
    def intercept_(self) -> Any:
        return self._joined([group.model.offset[None] for group in self._groups])[0]

    @property
    def kernel_(self) -> Any:
        name = self.model_.function.kernel.name
        return self.kernel if name == USERS_OWN else name

    @property
    def lengthscale_(self) -> Any:
        if len(self._groups) > 1:
            return self._by_target(lambda group: [group.model.function.kernel.lengthscale] * len(group.targets))
        scales = self.model_.function.kernel.lengthscale
        one_number = np.ndim(self.lengthscale) == 0 and not isinstance(self.lengthscale, str)
        return float(scales[0]) if one_number and scales.size else scales

    @property
    def plan_(self) -> Plan:
        first, *others = (group.report.plan for group in self._groups)
        return replace(first, others=tuple(others))

    @property
    def solver_(self) -> str:
        return self.plan_.solver.name

    @property
    def backend_(self) -> str:
        return self._groups[0].report.backend

    @property
    def dtype_(self) -> str:
        return self.model_.function.dtype

    @property
    def n_centers_(self) -> int:
        projected = isinstance(self.plan_.solver, (Projected, Factorised))
        return _present(len(self.model_.function.coefficients.T) if projected else None)

    @property
    def n_rows_fitted_(self) -> int:
        return _present(min(group.report.rows for group in self._groups) or None)

    @property
    def n_passes_(self) -> int:
        return sum(group.report.passes for group in self._groups)

    @property
    def n_iter_(self) -> Any:
        return self._by_stop(lambda stop: stop.step)

    @property
    def stop_reason_(self) -> Any:
        return self._by_stop(lambda stop: str(stop.reason))

    @property
    def validation_rmse_(self) -> Any:
        return self._by_stop(lambda stop: None if stop.error is None else stop.error**0.5)

    @property
    def history_(self) -> dict[str, Any]:
        steps = max(len(stop.residuals) for group in self._groups for stop in group.report.stops)

        def filled_out(series: list[float]) -> Array:
            """A target whose passes ended sooner keeps its last value."""
            return np.pad(series, (0, steps - len(series)), "edge")

        return {
            "residual": self._by_stop(lambda stop: filled_out(stop.residuals)).T,
            "validation_rmse": np.sqrt(self._by_stop(lambda stop: filled_out(stop.errors or [np.nan]))).T,
            "threshold": self._by_stop(lambda stop: np.nan if stop.threshold is None else stop.threshold),
        }

    @property
    def alpha_(self) -> Any:
        return self._by_target(lambda group: _present(group.report.alphas))

    @property
    def used_unlabeled_(self) -> Any:
        return self._by_target(lambda group: _present(group.report.used_unlabelled))

    @property
    def stopping_(self) -> Any:
        return self._by_target(lambda group: _present(group.report.discrepancies))

    @property
    def n_unlabeled_needed_(self) -> Any:
        return self._by_target(lambda group: _present(group.report.unlabelled_needed))

    @property
    def _groups(self) -> list[TargetGroup]:
        return self._fitted.fit.groups

    @property
    def _order(self) -> Array:
        """Each target's place among the groups' targets, end to end."""
        return np.argsort([target for group in self._groups for target in group.targets])

    def _joined(self, parts: list[Array]) -> Array:
        """Each group's array, with the targets on its second axis, as one. That axis goes if y was 1-D."""
        if len(parts) == 1:
            return parts[0][:, 0] if self._fitted.interface.flat else parts[0]
        xp = namespace(parts[0])
        return xp.concatenate(parts, axis=1)[:, xp.asarray(self._order)]

    def _by_target(self, values: Callable[[TargetGroup], list[Any]]) -> Any:
        joined = [value for group in self._groups for value in values(group)]
        return joined[0] if self._fitted.interface.flat else np.array(joined)[self._order]

    def _by_stop(self, value: Callable[[Stop], Any]) -> Any:
        return self._by_target(lambda group: list(map(value, group.report.stops)))

    def _by_training_row(self, group: TargetGroup) -> Array:
        """Copies of a row, which were fitted as one, share its coefficient."""
        coefficients, places, plan = group.model.function.coefficients.T, self._fitted.fit.places, group.report.plan
        if places is None or plan.rows or isinstance(plan.solver, (Projected, Factorised, Local)):
            return coefficients
        copies = np.bincount(places)
        return np.concatenate([coefficients[places] / copies[places, None], coefficients[len(copies) :]])


def _present(value: T | None) -> T:
    if value is None:
        raise AttributeError("This attribute does not apply to the fit that was made")
    return value
