"""Kernel conjugate gradient regression."""

from collections.abc import Iterator
from typing import Any, Self

from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_array, check_is_fitted

from gpucg.estimators.base import KernelCG
from gpucg.operators.inputs import like, numbers
from gpucg_kernels.arrays import Array, namespace, on_device


class KernelCGRegressor(RegressorMixin, KernelCG):  # type: ignore[misc]
    """Kernel regression that is regularised by stopping a conjugate gradient iteration early.

    The defaults need no tuning. With `standardize=False` and `solver="plain"` it is exactly the estimator of
    Blanchard and Krämer. Parameters and attributes are listed in docs/api.md.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, X_unlabeled: Any = None, groups: Any = None) -> Self:
        """Fit one target or several. Rows with the same value in `groups` are held out together."""
        return self._fit(X, y, sample_weight, X_unlabeled, groups)

    def predict(self, X: Any) -> Any:
        """Float64 predictions, in X's kind of array and on its device."""
        return like(self._values(X), X)

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """The predictions after steps 1, 2, …, `n_iter_`."""
        return (like(values, X) for values in self._staged_values(X))

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Any, Any]:
        """Lower and upper bounds that hold a new target with probability `coverage`, from the held-out residuals."""
        check_is_fitted(self)
        width = self._joined([group.model.half_width(coverage)[None] for group in self._groups])
        values = self._values(X)
        width = namespace(values).asarray(width)
        return like(values - width, X), like(values + width, X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², for arrays on any device."""
        y, predicted, weight = (
            None if a is None else like(numbers(a, "y", (1, 2)), None) for a in (y, self._values(X), sample_weight)
        )
        return float(r2_score(y, predicted, sample_weight=weight))

    def _targets(self, y: Any) -> tuple[Array, None]:
        if not on_device(y):
            y = check_array(y, ensure_2d=False, ensure_all_finite=False, estimator=self, input_name="y")
        return numbers(y, "y", (1, 2)), None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
