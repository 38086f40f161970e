"""What the regressor and the classifier share."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from gpucg.data.rows import Data
from gpucg.estimators.attributes import FittedAttributes
from gpucg.estimators.inputs import as_data, as_matrix, check_gram, check_values
from gpucg.estimators.model_file import Fitted, Interface, storable_parameters, write
from gpucg.estimators.parameters import check_parameters, to_bytes, to_settings
from gpucg.fitting.fit import Planned, fit, plan_fit
from gpucg.fitting.report import shortfalls
from gpucg.fitting.settings import Settings
from gpucg.operators.inputs import require_finite, unwrap
from gpucg.runtime.journal import Journal
from gpucg.runtime.mpi import communicator_of
from gpucg.runtime.runtime import Runtime
from gpucg_kernels.arrays import Array, beside, namespace
from gpucg_kernels.threads import serial_blas


class Posed(NamedTuple):
    """The arguments of `fit`, checked and reduced to values."""

    data: Data
    settings: Settings
    runtime: Runtime
    interface: Interface


class KernelCG(FittedAttributes, BaseEstimator):  # type: ignore[misc]
    journal: Journal | None = None
    """A job sets this to make the fit resumable."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model as one `.npz` file, for `gpucg.load`."""
        check_is_fitted(self, "model_")
        interface = Interface(
            features=self.n_features_in_,
            flat=self._flat,
            feature_names=getattr(self, "feature_names_in_", None),
            classes=getattr(self, "classes_", None),
            table=getattr(self, "encoding_", None),
        )
        write(path, Fitted(self.model_, self._report, interface), storable_parameters(self), self.kernel_)

    def adopt(self, fitted: Fitted) -> Self:
        """Take on a fitted state, in place of any earlier one."""
        interface = fitted.interface
        self.model_, self._report, self._flat = fitted.model, fitted.report, interface.flat
        self.n_features_in_ = interface.features
        optional = {
            "feature_names_in_": interface.feature_names,
            "classes_": interface.classes,
            "encoding_": interface.table,
        }
        for name, value in optional.items():
            if value is not None:
                setattr(self, name, value)
            elif hasattr(self, name):
                delattr(self, name)
        return self

    def plan(
        self, X: Any, y: Any, sample_weight: Any = None, *, X_unlabeled: Any = None, groups: Any = None
    ) -> Planned:
        """What `fit` would settle before its first pass over the kernel."""
        with self._posed(X, y, sample_weight, X_unlabeled, groups) as posed:
            return plan_fit(posed.data, posed.settings, posed.runtime)

    def _targets(self, y: Any) -> tuple[Array, Array | None]:
        """The targets to regress on, as a 1-D or 2-D array, and the classes that they stand for."""
        raise NotImplementedError

    def _fit(self, X: Any, y: Any, sample_weight: Any, X_unlabeled: Any, groups: Any) -> Self:
        """Nothing is assigned until all has gone well, so a failed fit leaves the earlier model whole."""
        with self._posed(X, y, sample_weight, X_unlabeled, groups) as (data, settings, runtime, interface):
            model, report = fit(data, settings, runtime)
            for message in shortfalls(report, data.rows - len(data.y)) if runtime.comm.leads else ():
                warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return self.adopt(Fitted(model, report, interface))

    @contextmanager
    def _posed(self, X: Any, y: Any, sample_weight: Any, X_unlabeled: Any, groups: Any) -> Iterator[Posed]:
        comm = communicator_of(self.comm)
        with comm.working(), serial_blas(), beside(unwrap(X)):
            check_parameters(self, X_unlabeled is not None)
            if self.method != "ridge" and self.alpha not in ("auto", None):
                warnings.warn("alpha has no effect unless method='ridge': the others stop early instead", stacklevel=5)
            max_memory = None if self.max_memory is None else to_bytes(self.max_memory)
            runtime = Runtime.start(self.backend, comm, self.journal, bool(self.verbose), self.max_time, max_memory)
            seed = runtime.decide("seed", int, self._draw_seed)
            data, interface = self._data(X, y, sample_weight, X_unlabeled, groups)
            check_values(data, seed, runtime)
            yield Posed(
                data, to_settings(self, seed, is_classifier(self), data.unlabelled is not None), runtime, interface
            )

    def _data(self, X: Any, y: Any, sample_weight: Any, X_unlabeled: Any, groups: Any) -> tuple[Data, Interface]:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        schema, matrix = type(self)(), as_matrix(X, self)
        _match_columns(schema, X, matrix, reset=True)
        targets, classes = self._targets(unwrap(y))
        if self.kernel == "precomputed":
            check_gram(matrix)
        unlabelled = schema._features(X_unlabeled) if X_unlabeled is not None and len(X_unlabeled) else None
        interface = Interface(matrix.shape[1], targets.ndim == 1, getattr(schema, "feature_names_in_", None), classes)
        return as_data(matrix, targets, sample_weight, groups, unlabelled), interface

    def _draw_seed(self) -> int:
        state = self.random_state
        return int(state if isinstance(state, (int, np.integer)) else check_random_state(state).randint(2**31)) % 2**32

    def _features(self, X: Any) -> Array:
        if hasattr(self, "encoding_") and hasattr(X, "columns"):
            X = self.encoding_.transform(X)
        matrix = as_matrix(X, self)
        if matrix is not X or hasattr(self, "feature_names_in_") or matrix.shape[1] != self.n_features_in_:
            _match_columns(self, X, matrix, reset=False)
        return matrix

    def _queries(self, X: Any) -> Array:
        if not hasattr(self, "model_"):
            check_is_fitted(self, "model_")
        X = self._features(X)
        with beside(X):
            require_finite(X, "X")
        return X

    def _values(self, X: Any) -> Array:
        """The fitted functions at X, beside it."""
        X, comm = self._queries(X), communicator_of(self.comm)
        with beside(X):
            values = self.model_.function(X, self.backend, comm)
            return self._shaped(values + namespace(X).asarray(self.model_.offset))

    def _staged_values(self, X: Any) -> Iterator[Array]:
        X, comm = self._queries(X), communicator_of(self.comm)
        with beside(X):
            for values in self.model_.function.staged(X, self.backend, comm):
                yield self._shaped(values + namespace(X).asarray(self.model_.offset))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags

    def __sklearn_clone__(self) -> Self:
        alone = copy(self)  # a communicator cannot be copied, and copying leaves it behind
        clone: Self = BaseEstimator.__sklearn_clone__(alone)
        clone.comm = self.comm
        return clone

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__(), comm=None)
        state.pop("journal", None)
        return state


def _match_columns(estimator: KernelCG, X: Any, matrix: Array, reset: bool) -> None:
    """Have scikit-learn record the columns' number and names, or check them, without seeing any values."""
    named = X if hasattr(X, "columns") else np.broadcast_to(0, matrix.shape)
    validate_data(estimator, named, reset=reset, skip_check_array=True)
