"""What the regressor and the classifier share."""

import os
from collections.abc import Iterator
from copy import copy
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from gpucg.fitting.data import Data
from gpucg.fitting.fit import Fit
from gpucg.fitting.journal import Journal
from gpucg.fitting.model import Model
from gpucg.fitting.settings import Settings, check_settings
from gpucg.fitting.summary import summarise
from gpucg.fitting.task import Task
from gpucg.operators.inputs import like, numbers, require_finite, unwrap
from gpucg.runtime.mpi import communicator_of
from gpucg_kernels.arrays import Array, namespace, on_device, to_host
from gpucg_kernels.threads import serial_blas

STAGES_AT_ONCE = 16


class KernelCG(Settings, BaseEstimator):  # type: ignore[misc]
    journal: Journal | None = None
    """A job sets this to make the fit resumable."""
    _flat: bool

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model as one `.npz` file, for `gpucg.load`."""
        from gpucg.estimators.storage import save

        check_is_fitted(self)
        save(self, path)

    def _encode(self, y: Any) -> Array:
        """The targets to regress on, as a 1-D or 2-D array."""
        raise NotImplementedError

    def _fit(self, X: Any, y: Any, sample_weight: Any, X_unlabeled: Any, groups: Any) -> Self:
        before, team = dict(vars(self)), communicator_of(self.comm)
        try:
            with team.working(), serial_blas():
                task = self._task(X, y, sample_weight, X_unlabeled, groups)
                self._adopt(*summarise(task, Fit(task).run()))
        except BaseException:  # a failed fit leaves the earlier model whole
            self.__dict__ = before
            raise
        return self

    def _task(self, X: Any, y: Any, sample_weight: Any = None, X_unlabeled: Any = None, groups: Any = None) -> Task:
        check_settings(self, X_unlabeled is not None)
        for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("_")]:
            delattr(self, name)
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        X, y = self._features(X, reset=True), self._encode(unwrap(y))
        self._flat = y.ndim == 1
        weight = (
            None if sample_weight is None else to_host(numbers(sample_weight, "sample_weight", (0, 1))).astype(float)
        )
        weight = np.full(len(X), weight) if weight is not None and not weight.ndim else weight
        groups = None if groups is None else to_host(unwrap(groups))
        for name, values in (("y", y), ("sample_weight", weight), ("groups", groups)):
            if values is not None and len(values) != len(X):
                raise ValueError(
                    f"Found inconsistent numbers of samples: X has {len(X)} rows, but {name} has {len(values)}"
                )
        if weight is not None:
            require_finite(weight, "sample_weight")
            if weight.min() < 0:
                raise ValueError(f"sample_weight is negative at row {weight.argmin()}")
            if not weight.any():
                raise ValueError("Every sample weight is zero")
        if self.kernel == "precomputed":
            _check_gram(X)
        unlabelled = self._features(X_unlabeled) if X_unlabeled is not None and len(X_unlabeled) else None
        return Task(
            self, Data(X, y.reshape(len(y), -1), weight, groups, unlabelled), communicator_of(self.comm), self.journal
        )

    def _adopt(self, model: Model, facts: dict[str, Any]) -> None:
        self.model_, self._facts = model, facts
        for name, value in facts.items():
            if isinstance(value, list):
                value = value[0] if self._flat else np.array(value)
            elif name == "history":
                value = {key: self._shaped(values)[()] for key, values in value.items()}
            setattr(self, f"{name}_", value)
        self.dual_coef_, self.intercept_ = self._shaped(model.coefficients.T), self._shaped(model.offset)[()]
        scales, plan = model.geometry.lengthscale, facts["plan"]
        self.lengthscale_ = (
            float(scales[0])
            if scales.size and np.ndim(self.lengthscale) == 0 and not isinstance(self.lengthscale, str)
            else scales
        )
        self.solver_, self.backend_, self.dtype_ = plan.solver, plan.backend, plan.dtype
        if plan.n_centers:
            self.n_centers_ = len(model.points)

    def _features(self, X: Any, reset: bool = False) -> Array:
        if not reset and hasattr(self, "encoding_") and hasattr(X, "columns"):
            X = self.encoding_.transform(X)
        given = X = unwrap(X)
        if on_device(X):
            X = numbers(X, "X", (2,))
        elif not (
            isinstance(X, np.ndarray) and type(X) is not np.matrix and X.ndim == 2 and X.size and X.dtype.kind in "fiub"
        ):
            X = check_array(X, ensure_all_finite=False, estimator=self, input_name="X")
        if reset or given is not X or hasattr(self, "feature_names_in_") or X.shape[1] != self.n_features_in_:
            validate_data(
                self,
                given if hasattr(given, "columns") else np.broadcast_to(0, X.shape),
                reset=reset,
                skip_check_array=True,
            )
        return X

    def _values(self, X: Any) -> Array:
        """The fitted functions at X, beside it."""
        return next(self._sums(X, staged=False))

    def _sums(self, X: Any, staged: bool) -> Iterator[Array]:
        if "model_" not in vars(self):
            check_is_fitted(self, "model_")
        X, model = self._features(X), self.model_
        require_finite(X, "X")
        stages = model.stages if staged else model.coefficients[None]
        offset, step = namespace(X).asarray(model.offset), max(1, STAGES_AT_ONCE // len(model.offset))
        for start in range(0, len(stages), step):
            group = stages[start : start + step].astype(float, copy=False)
            sums = model.evaluate(X, group.reshape(-1, group.shape[-1]), self.backend, communicator_of(self.comm))
            for stage in sums.reshape(len(X), len(group), -1).swapaxes(0, 1):
                yield self._shaped(stage + offset)

    def _shaped(self, values: Array) -> Array:
        return values[..., 0] if self._flat else values

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags

    def __sklearn_clone__(self) -> Self:
        alone = copy(self)  # a communicator cannot be copied, and copying leaves it behind
        twin: Self = BaseEstimator.__sklearn_clone__(alone)
        twin.comm = self.comm
        return twin

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__(), comm=None)
        state.pop("journal", None)
        return state


def _check_gram(K: Array) -> None:
    if K.shape[0] != K.shape[1]:
        raise ValueError(f"With kernel='precomputed', X must be a square matrix, but it has shape {K.shape}")
    step = -(-len(K) // 256)
    sample = like(K[::step, ::step], None).astype(float)
    if np.abs(sample - sample.T).max() > 1e-4 * np.abs(sample).max():
        raise ValueError("With kernel='precomputed', X must be symmetric")
