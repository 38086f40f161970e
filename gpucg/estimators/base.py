"""What the regressor and the classifier share."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.validation import check_is_fitted, validate_data

from gpucg.data.rows import Data
from gpucg.estimators.attributes import FittedAttributes
from gpucg.estimators.inputs import as_matrix, as_weights, check_finite, check_gram, check_lengths, check_values
from gpucg.estimators.interface import Interface, learn_interface
from gpucg.estimators.model_file import Fitted, storable_parameters, write
from gpucg.estimators.parameters import check_parameters, to_bytes, to_settings
from gpucg.fitting.fit import Fit, Planned, fit, plan_fit
from gpucg.fitting.report import shortfalls
from gpucg.fitting.settings import Settings
from gpucg.model.model import Model
from gpucg.operators.inputs import require_finite, unwrap
from gpucg.runtime.communicator import Communicator
from gpucg.runtime.journal import Journal
from gpucg.runtime.mpi import communicator_of
from gpucg.runtime.runtime import Runtime
from gpucg.tables.encoding import Encoded
from gpucg_kernels.arrays import Array, beside, is_sparse, to_host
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

    def save(self, path: str | os.PathLike[str], *, stages: bool = False) -> None:
        """Write the fitted model as one `.npz` file, for `gpucg.load`. `staged_predict` on it needs the `stages`."""
        check_is_fitted(self)
        groups = self._groups
        if not stages:
            groups = [replace(group, model=group.model.without_stages()) for group in groups]
        if not self.warm_start:
            groups = [replace(group, restart=None) for group in groups]
        fit = replace(self._fitted.fit, groups=groups)
        write(path, replace(self._fitted, fit=fit), storable_parameters(self), self.kernel)

    def adopt(self, fitted: Fitted) -> Self:
        """Take on a fitted state, in place of any earlier one."""
        self._fitted = fitted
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
            result = fit(data, settings, runtime, self._last_fit(interface))
            for message in shortfalls([group.report for group in result.groups], data) if runtime.comm.leads else ():
                warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return self.adopt(Fitted(result, interface))

    def _last_fit(self, interface: Interface) -> Fit | None:
        """The one that a warm start may begin from."""
        warm = self.warm_start and self.__sklearn_is_fitted__()
        return self._fitted.fit if warm and self._fitted.interface.width == interface.width else None

    @contextmanager
    def _posed(self, X: Any, y: Any, sample_weight: Any, X_unlabeled: Any, groups: Any) -> Iterator[Posed]:
        comm, unlabelled = communicator_of(self.comm), X_unlabeled is not None
        with comm.working(), serial_blas(), beside(unwrap(X)):
            check_parameters(self, unlabelled)
            if self.method != "ridge" and self.alpha not in ("auto", None):
                warnings.warn("alpha has no effect unless method='ridge': the others stop early instead", stacklevel=5)
            max_memory = None if self.max_memory is None else to_bytes(self.max_memory)
            runtime = Runtime.start(self.backend, comm, self.journal, bool(self.verbose), self.max_time, max_memory)
            seed = runtime.decide("seed", int, self._draw_seed)
            data, interface = self._data(X, y, sample_weight, groups, seed)
            if unlabelled and (X_unlabeled.shape[0] if hasattr(X_unlabeled, "shape") else len(X_unlabeled)):
                data = replace(data, unlabelled=self._features(X_unlabeled, interface))
            check_values(data, seed, runtime)
            settings = to_settings(self, seed, data.unlabelled is not None)
            kernel = replace(settings.kernel, lengthscale=interface.by_feature(self.lengthscale))
            yield Posed(data, replace(settings, kernel=kernel), runtime, interface)

    def _data(self, X: Any, y: Any, sample_weight: Any, groups: Any, seed: int) -> tuple[Data, Interface]:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        targets, classes = self._targets(unwrap(y))
        require_finite(targets, "y")
        weight = self._with_class_weights(as_weights(sample_weight, len(targets)), y, classes)
        groups = None if groups is None else to_host(unwrap(groups))
        interface, features = learn_interface(X, targets, classes, weight, groups, seed, self)
        if self.kernel == "precomputed":
            check_gram(features)
        data = Data(features, targets.reshape(len(targets), -1), weight, groups, classes=classes is not None)
        check_lengths(data)
        return data, interface

    def _with_class_weights(self, weight: Array | None, y: Any, classes: Array | None) -> Array | None:
        if self.class_weight is None:
            return weight
        if classes is None:
            raise ValueError("class_weight applies only to a classifier")
        codes = np.searchsorted(classes, to_host(unwrap(y)).ravel())
        totals = np.bincount(codes, weight, len(classes))
        if self.class_weight == "balanced":
            factors = totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, np.inf)
        else:
            factors = compute_class_weight(self.class_weight, classes=classes, y=classes)
        return as_weights(factors[codes] * (1 if weight is None else weight), len(codes))

    def _draw_seed(self) -> int:
        state = self.random_state
        return int(state if isinstance(state, (int, np.integer)) else check_random_state(state).randint(2**31)) % 2**32

    def _features(self, X: Any, interface: Interface) -> Array:
        X = unwrap(X)
        if interface.table is not None and interface.table.columns:
            return interface.table.transform(X.toarray() if is_sparse(X) else X)
        matrix = as_matrix(X.features if isinstance(X, Encoded) else X, self)
        if interface.feature_names is not None and not isinstance(
            X, Encoded
        ):  # a version 1 model knows the names, but has no table
            validate_data(self, X, reset=False, skip_check_array=True)
        if matrix.shape[1] != interface.features:
            raise ValueError(
                f"X has {matrix.shape[1]} features, but {type(self).__name__} is expecting "
                f"{interface.features} features as input"
            )
        return interface.filled(matrix)

    def _queries(self, X: Any) -> Array:
        """The features of new rows."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        with beside(unwrap(X)):
            X = self._features(X, self._fitted.interface)
            check_finite(X, "X")
        return X

    def _evaluate(self, X: Any, method: Callable[[Model, Array, str, Communicator], Array]) -> Array:
        """What `method` gives for each group of targets, beside X. Its second axis, the targets', goes if y was 1-D."""
        X, comm = self._queries(X), communicator_of(self.comm)
        with beside(X):
            return self._joined([method(group.model, X, self.backend, comm) for group in self._groups])

    def _values(self, X: Any) -> Array:
        """The fitted functions at X, beside it."""
        return self._evaluate(X, Model.values)

    def _staged_values(self, X: Any) -> Iterator[Array]:
        X, comm = self._queries(X), communicator_of(self.comm)
        series = [group.model.staged(X, self.backend, comm) for group in self._groups]
        finals = [cache(partial(group.model.values, X, self.backend, comm)) for group in self._groups]
        while True:
            with beside(X):  # but not while the caller has a stage
                stages = [next(own, None) for own in series]
                if all(stage is None for stage in stages):
                    return
                values = self._joined(
                    [final() if own is None else own for own, final in zip(stages, finals, strict=True)]
                )
            yield values

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = not tags.input_tags.pairwise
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
