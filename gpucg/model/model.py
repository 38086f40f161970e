"""A fitted model: its function, and the held-out residuals that bound its error."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from gpucg.model.expansion import Expansion
from gpucg.runtime.communicator import Communicator
from gpucg.runtime.records import Axes
from gpucg_kernels.arrays import Array, namespace


@dataclass(frozen=True)
class Model:
    function: Expansion
    offset: Annotated[Array, Axes("t")]
    residuals: Annotated[Array, Axes("ht")]

    def values(self, X: Array, backend: str, comm: Communicator) -> Array:
        """(rows, targets), beside X."""
        values = self.function(X, backend, comm)
        return values + namespace(values).asarray(self.offset)

    def staged(self, X: Array, backend: str, comm: Communicator) -> Iterator[Array]:
        return (values + namespace(values).asarray(self.offset) for values in self.function.staged(X, backend, comm))

    def without_stages(self) -> "Model":
        return replace(self, function=self.function.without_stages())

    def half_width(self, coverage: float) -> Array:
        """Per target, the split-conformal quantile of the held-out residuals."""
        count = len(self.residuals)
        if not 0 < coverage < 1:
            raise ValueError(f"coverage={coverage!r} must lie between 0 and 1")
        if not count:
            raise ValueError("Intervals need held-out rows. Fit with stopping='auto', or set cv=.")
        rank = int(np.ceil((count + 1) * coverage - 1e-9))
        if rank > count:
            raise ValueError(f"{count} held-out rows support a coverage of at most {count / (count + 1):.4g}")
        return np.sort(np.abs(self.residuals), axis=0)[rank - 1]
