"""Classification by regressing on ±1 indicators."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from gpucg.estimators.base import KernelCG
from gpucg.operators.inputs import like, require_finite, unwrap
from gpucg_kernels.arrays import Array, beside, namespace, to_host


class KernelCGClassifier(ClassifierMixin, KernelCG):  # type: ignore[misc]
    """One kernel CG regression per class, all in the same passes, or a single one for two classes.

    It takes the parameters of `KernelCGRegressor`.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, X_unlabeled: Any = None, groups: Any = None) -> Self:
        """Labels may be of any type that can be sorted."""
        return self._fit(X, y, sample_weight, X_unlabeled, groups)

    def decision_function(self, X: Any) -> Any:
        """A score per class, near 1 for the right one and −1 for the others. With two classes, the second's alone."""
        return like(self._values(X), X)

    def predict(self, X: Any) -> Any:
        return self._labels(self._values(X), X)

    def predict_proba(self, X: Any) -> Any:
        """A column for each of `classes_`, calibrated on the held-out rows. The likeliest class is `predict`'s."""
        logarithms = self._log_probabilities(X)
        with beside(logarithms):
            return like(namespace(logarithms).exp(logarithms), X)

    def predict_log_proba(self, X: Any) -> Any:
        return like(self._log_probabilities(X), X)

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """The predictions after each step."""
        return (self._labels(values, X) for values in self._staged_values(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy, for arrays on any device."""
        y, predicted, weight = (None if a is None else to_host(unwrap(a)) for a in (y, self.predict(X), sample_weight))
        return float(accuracy_score(y, predicted, sample_weight=weight))

    def _log_probabilities(self, X: Any) -> Array:
        scores = self._values(X)
        with beside(scores):
            return self.model_.log_probabilities(scores.reshape(len(scores), -1))

    def _labels(self, scores: Array, X: Any) -> Any:
        with beside(scores):
            best = (scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)
            if self.classes_.dtype.kind not in "fiub":  # text cannot live on a device
                return self.classes_[to_host(best)]
            return like(namespace(best).asarray(self.classes_)[best], X)

    def _targets(self, y: Any) -> tuple[Array, Array]:
        labels = column_or_1d(to_host(y), warn=True)
        require_finite(labels, "y")
        if labels.dtype != object:
            check_classification_targets(labels)
        try:
            classes, codes = np.unique(labels, return_inverse=True)
        except TypeError as error:
            raise ValueError(f"y has missing labels, or labels of mixed types: {error}") from error
        if labels.dtype == object and not isinstance(classes[0], str):
            check_classification_targets(np.array(classes.tolist()) if np.isreal(classes[0]) else [0])
        if len(classes) < 2:
            raise ValueError(f"y has at most one class, {classes.tolist()}, but a classifier needs at least 2")
        indicators = np.where(codes[:, None] == np.arange(len(classes)), np.int8(1), np.int8(-1))
        return indicators[:, 1] if len(classes) == 2 else indicators, classes
