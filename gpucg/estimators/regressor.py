"""Kernel conjugate gradient regression."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin, clone
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_array

from gpucg.estimators.base import KernelCG
from gpucg.model.model import Model
from gpucg.operators.inputs import like, numbers
from gpucg.tables.encoding import Encoding
from gpucg_kernels.arrays import Array, beside, namespace, on_device


class KernelCGRegressor(RegressorMixin, KernelCG):  # type: ignore[misc]
    """Kernel regression that is regularised by stopping a conjugate gradient iteration early.

    The defaults need no tuning. With `standardize=False` and `solver="plain"` it is exactly the estimator of
    Blanchard and Krämer. Parameters and attributes are listed in docs/api.md.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, X_unlabeled: Any = None, groups: Any = None) -> Self:
        """Fit one target or several. Rows with the same value in `groups` are held out together."""
        return self._fit(X, y, sample_weight, X_unlabeled, groups)

    @property
    def noise_std_(self) -> Any:
        """The standard deviation of a target about the function. It is worked out when it is first read."""
        try:
            return self._by_target(lambda group: np.sqrt(group.model.function.noise(self.backend)).tolist())
        except ValueError as error:
            raise AttributeError(str(error)) from error

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Float64 predictions, in X's kind of array and on its device.

        With `return_std`, also the posterior standard deviation of the function, which leaves out the noise.
        """
        values = like(self._values(X), X)
        return (values, like(self._evaluate(X, Model.deviations), X)) if return_std else values

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """The predictions after steps 1, 2, …, `n_iter_`."""
        return (like(values, X) for values in self._staged_values(X))

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Any, Any]:
        """Lower and upper bounds that hold a new target with probability `coverage`."""
        bounds = self._evaluate(X, partial(Model.bounds, coverage=coverage, refit=self._refit))
        with beside(bounds):
            return like(bounds[..., 0].copy(), X), like(bounds[..., 1].copy(), X)

    def predict_gradient(self, X: Any) -> Any:
        """The derivatives of `predict` by each column of X, along a new last axis. For text and dates they are NaN."""
        by_feature = self._evaluate(X, Model.gradients)
        table = self._fitted.interface.table
        with beside(by_feature):
            return like(_by_column(by_feature, table) if table and table.columns else by_feature, X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², for arrays on any device."""
        y, predicted, weight = (
            None if a is None else like(numbers(a, "y", (1, 2)), None) for a in (y, self._values(X), sample_weight)
        )
        return float(r2_score(y, predicted, sample_weight=weight))

    def _refit(self, X: Array, y: Array, weights: Array, queries: Array) -> Array:
        """Predictions of a fit like this one on other rows. It depends neither on the clock nor on other ranks."""
        fresh = clone(self).set_params(comm=None, random_state=0, max_time=None, verbose=False, backend="numpy")
        with warnings.catch_warnings(action="ignore"):  # the fit itself has given them
            return fresh.fit(X, y, weights).predict(queries)

    def _targets(self, y: Any) -> tuple[Array, None]:
        if not on_device(y):
            y = check_array(y, ensure_2d=False, ensure_all_finite=False, estimator=self, input_name="y")
        return numbers(y, "y", (1, 2)), None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _by_column(by_feature: Array, table: Encoding) -> Array:
    """A number is its column's first feature. A column that gives no feature has no effect."""
    by_column = namespace(by_feature).zeros((*by_feature.shape[:-1], len(table.input_names)))
    for column, span in zip(table.columns, table.spans, strict=True):
        place = table.input_names.index(column.name)
        by_column[..., place] = by_feature[..., span.start] if column.kind == "number" else np.nan
    return by_column
