"""A fitted model: its function, and the held-out residuals that bound its error."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import numpy as np

from gpucg.model.evidence import Examples, Labels, Refit
from gpucg.model.functions import Function
from gpucg.model.memo import Remembering
from gpucg.runtime.communicator import Communicator
from gpucg.runtime.records import Axes
from gpucg.uncertainty.weighting import check_coverage, conformal_quantile
from gpucg_kernels.arrays import Array, namespace
from gpucg_kernels.threads import serial_blas


@dataclass(frozen=True)
class Model(Remembering):
    function: Function
    offset: Annotated[Array, Axes("t")]
    residuals: Annotated[Array, Axes("ht")]
    """Of held-out rows, fold after fold. Of many, it is a sample."""
    examples: Examples | None = None
    labels: Labels | None = None

    def values(self, X: Array, backend: str, comm: Communicator) -> Array:
        """(rows, targets), beside X."""
        values = self.function(X, backend, comm)
        return values + namespace(values).asarray(self.offset)

    def staged(self, X: Array, backend: str, comm: Communicator) -> Iterator[Array]:
        return (values + namespace(values).asarray(self.offset) for values in self.function.staged(X, backend, comm))

    def without_stages(self) -> "Model":
        return replace(self, function=self.function.without_stages())

    def deviations(self, X: Array, backend: str, comm: Communicator) -> Array:
        """Of the function, as (rows, targets)."""
        return self.function.variance(X, backend) ** 0.5

    def gradients(self, X: Array, backend: str, comm: Communicator) -> Array:
        """(rows, targets, features)"""
        return self.function.gradient(X, backend)

    @serial_blas()
    def bounds(self, X: Array, backend: str, comm: Communicator, coverage: float, refit: Refit) -> Array:
        """(rows, targets, 2): the lower and the upper."""
        check_coverage(coverage, len(self.residuals))
        xp, examples, values = namespace(X), self.examples, self.function(X, backend, comm)
        if examples is None:  # a version 1 file, whose intervals have one width
            equal = np.ones(len(self.residuals))
            reach = xp.asarray([[conformal_quantile(np.abs(own), equal, coverage)] for own in self.residuals.T])
        else:
            calibrate = partial(examples.intervals, self.function, self.residuals, backend, refit)
            intervals = self.remembered("intervals", calibrate)
            sites = examples.sites(self.function, X, values, backend)
            reach = xp.stack([own.reach(at, coverage) for own, at in zip(intervals, sites, strict=True)], axis=1)
        return (values + xp.asarray(self.offset))[:, :, None] + reach * xp.asarray([-1.0, 1.0])

    @serial_blas()
    def log_probabilities(self, scores: Array) -> Array:
        """From a classifier's `values` to (rows, classes)."""
        labels = self.labels
        if labels is None:
            raise ValueError("This model's file is of version 1, which has no probabilities. Fit it again.")
        return self.remembered("probabilities", lambda: labels.probabilities(self.residuals))(scores)
