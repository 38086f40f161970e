"""A function f(x) = Σ_j coefficient_j · k(x, point_j), and its evaluation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Annotated, Literal

import numpy as np
from pydantic import field_serializer

from gpucg.backends.devices import array_module, obstacle
from gpucg.model.memo import Remembering
from gpucg.model.packing import PackedRows
from gpucg.operators.kinds import AnyKernel
from gpucg.operators.stored import StoredKernel
from gpucg.runtime.communicator import Communicator
from gpucg.runtime.records import Axes
from gpucg.uncertainty.posterior import LeftOut, Observations, Posterior
from gpucg_kernels.arrays import Array, move, namespace, on_device
from gpucg_kernels.sparse import cast, width
from gpucg_kernels.threads import serial_blas

FEW_ROWS = 4
"""Checking an engine's accuracy costs more than computing this many rows exactly."""
SHARED_ENTRIES = 2**26
"""A smaller prediction is not worth dividing among ranks."""
STAGES_AT_ONCE = 16


@dataclass(frozen=True)
class Expansion(Remembering):
    """All arrays are on the host, so a model fitted on a GPU loads anywhere."""

    kernel: AnyKernel
    points: Annotated[Array, Axes("mp")]
    """In the precision of the products, unless that would lose digits that they used."""
    coefficients: Annotated[Array, Axes("tm")]
    dtype: Literal["float32", "float64"]
    """Of the products that it was fitted with."""
    stages: Annotated[Array, Axes("stm")] = None
    """The coefficients after each step, if they were kept."""
    observations: Observations | None = None
    """What its variance needs. A classifier has none."""
    rows: PackedRows | None = None
    """The features that the points were made from, if a file is to hold these in their place."""
    kind: Literal["expansion"] = "expansion"

    def __post_init__(self) -> None:
        if self.points is None and self.rows is not None:
            object.__setattr__(self, "points", self.kernel.points(self.rows.unpacked()).astype(self.rows.dtype))

    @field_serializer("points")
    def _saved_points(self, points: Array) -> Array:
        return points if self.rows is None else None

    @property
    def kept_stages(self) -> Array:
        if self.stages is None:
            raise ValueError("This model does not hold its steps. A file keeps them with save(path, stages=True).")
        return self.stages

    def __call__(self, X: Array, backend: str, comm: Communicator) -> Array:
        """(rows, targets), beside X."""
        return self._sums(X, self.coefficients, backend, comm)

    def staged(self, X: Array, backend: str, comm: Communicator) -> Iterator[Array]:
        stages, step = self.kept_stages, max(1, STAGES_AT_ONCE // len(self.coefficients))
        for start in range(0, len(stages), step):
            group = stages[start : start + step].astype(float, copy=False)
            sums = self._sums(X, group.reshape(-1, self.points.shape[0]), backend, comm)
            yield from sums.reshape(X.shape[0], len(group), -1).swapaxes(0, 1)

    def at_step(self, step: int) -> "Expansion":
        """The function after `step` + 1 steps, or after all of them if there were fewer."""
        stages = self.kept_stages
        return replace(self, coefficients=stages[step].astype(float)) if step < len(stages) else self

    def without_stages(self) -> "Expansion":
        return replace(self, stages=None)

    def gradient(self, X: Array, backend: str) -> Array:
        """(rows, targets, features), beside X."""
        backend, xp = _usable(backend)
        points, coefficients = move(self._points, xp), xp.asarray(self.coefficients)

        def of_rows(rows: Array) -> Array:
            return self.kernel.gradient(rows, points, coefficients, backend, self._precision)

        return _by_pieces(of_rows, X, xp, len(coefficients) * (X.shape[1] + points.shape[1]))

    @serial_blas()
    def variance(self, X: Array, backend: str, fold: int | None = None, quick: bool = False) -> Array:
        """Of the function, as (rows, targets) beside X. With a `fold`, of the fit that left that fold out."""
        posterior = self._posterior(backend)
        return _by_pieces(lambda rows: posterior.variance(self.kernel.points(rows), fold, quick), X, posterior.xp, 1)

    @serial_blas()
    def prior_variance(self, X: Array, backend: str) -> Array:
        """What `variance` would be with no rows."""
        posterior = self._posterior(backend)
        return _by_pieces(lambda rows: posterior.prior_variance(self.kernel.points(rows)), X, posterior.xp, 1)

    @serial_blas()
    def noise(self, backend: str) -> Array:
        """The variance of each target about the function, on the host."""
        return self._posterior(backend).noise

    @serial_blas()
    def overconfidence(self, backend: str) -> Array:
        """For each target, the factor by which the deviation is too small in gaps between the rows."""
        return np.array(list(map(self._posterior(backend).overconfidence, range(len(self.coefficients)))))

    @serial_blas()
    def left_out(self, rows: Array, backend: str) -> LeftOut:
        """For these of its points, which must be the rows that it was fitted to."""
        return self._posterior(backend).left_out(rows)

    @property
    def _precision(self) -> str:
        return "auto" if self.dtype == "float32" else "float64"

    @property
    def _points(self) -> Array:
        return cast(self.points, np.float64)

    def _posterior(self, backend: str) -> Posterior:
        seen, (backend, xp) = self.observations, _usable(backend)
        if isinstance(self.kernel, StoredKernel):
            raise ValueError("Standard deviations need k(x, x) at new rows, which kernel='precomputed' does not give")
        if seen is None:
            raise ValueError("This model's file is of version 1, which has no standard deviations. Fit it again.")

        def build() -> Posterior:
            support, coefficients = move(self._points, xp), xp.asarray(self.coefficients)
            kernel, precision = self.kernel, self._precision  # a cycle through `self` would keep large factors alive

            def mean(x: Array) -> Array:
                return kernel.operator(x, support, backend, precision)(coefficients).T

            points = support if seen.points is None else move(cast(seen.points, np.float64), xp)
            return Posterior(kernel, seen, points, self.coefficients, mean)

        return self.remembered(("posterior", None if xp is np else xp.cuda.Device().id), build)

    def _sums(self, X: Array, coefficients: Array, backend: str, comm: Communicator) -> Array:
        kernel, home = self.kernel, namespace(X)
        if X.shape[0] <= FEW_ROWS and X.shape[0] * self.points.size < 2**23 and not on_device(X):
            return kernel.exact_block(kernel.points(X), self._points) @ coefficients.T
        backend, xp = _usable(backend)
        comm = comm if X.shape[0] * self.points.shape[0] > SHARED_ENTRIES else Communicator()
        points, coefficients = move(self._points, xp), xp.asarray(coefficients)
        out, rows = home.zeros((X.shape[0], len(coefficients))), range(X.shape[0])[comm.shard.of(X.shape[0])]
        step = max(_values_at_once(xp) // (width(X) + len(coefficients)), min(points.shape[0], 2**14))
        with comm.working():
            for start in rows[::step]:
                part = slice(start, min(start + step, rows.stop))
                operator = kernel.operator(kernel.points(move(X[part], xp)), points, backend, self._precision)
                out[part] = move(operator(coefficients).T, home)
            return comm.sum(out)


def _usable(backend: str) -> tuple[str, ModuleType]:
    """The backend that was fitted with may not run on this machine."""
    backend = "auto" if backend != "auto" and obstacle(backend) else backend
    return backend, array_module(backend)


def _values_at_once(xp: ModuleType) -> int:
    return 2**21 if xp is np else 2**25


def _by_pieces(function: Callable[[Array], Array], X: Array, xp: ModuleType, values_per_row: int) -> Array:
    """`function` of X's rows, computed with `xp` and returned beside X."""
    home, step = namespace(X), max(1, _values_at_once(xp) // (width(X) + values_per_row))
    pieces = (function(move(X[start : start + step], xp)) for start in range(0, X.shape[0], step))
    return home.concatenate([move(piece, home) for piece in pieces])
