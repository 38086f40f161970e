"""The local solver's function: a projected one, plus those of the cells near a query, blended.

A cell's weight is 1 inside it and falls smoothly to 0 halfway through its overlap. The weights are then scaled to
add up to 1, so the function is continuous.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Annotated, Literal

import numpy as np

from gpucg.backends.devices import CUDA_BACKENDS, obstacle
from gpucg.model.expansion import Expansion
from gpucg.operators.geometry import Geometry
from gpucg.operators.kinds import AnyKernel
from gpucg.operators.tree import Tree, Visit
from gpucg.runtime.communicator import Communicator
from gpucg.runtime.records import Axes
from gpucg_kernels.arrays import Array, namespace, on_device, to_host
from gpucg_kernels.threads import in_order

BLEND = 0.5
"""The part of a cell's margin in which it is used. Beyond that its rows are too one-sided."""
CORRECTING = 0.5
"""A cell that leaves less than this share of its prior variance has rows enough to correct the base."""
QUERIED_VALUES = 2**23
THREADED_ROWS = 256
TYPICAL_CELLS = 16
ALONE = Communicator()


@dataclass(frozen=True)
class Cell:
    leaf: int
    function: Expansion
    offset: Annotated[Array, Axes("t")]


@dataclass(frozen=True)
class Mosaic:
    kernel: AnyKernel
    """That of all rows, which each cell's is refined from."""
    geometry: Geometry
    """Maps a row to the point that the tree sees."""
    tree: Tree
    cells: list[Cell]
    """A leaf has none if time ran out first."""
    base: Expansion | None
    kind: Literal["mosaic"] = "mosaic"

    @property
    def dtype(self) -> str:
        return min(part.dtype for part in self._parts)

    @property
    def coefficients(self) -> Array:
        """The base's, then each cell's."""
        return np.concatenate([part.coefficients for part in self._parts], axis=1)

    def __call__(self, X: Array, backend: str, comm: Communicator) -> Array:
        rows = comm.shard.of(X.shape[0])
        with comm.working():
            out = namespace(X).zeros((X.shape[0], self._targets))
            out[rows] = self._blend(X[rows], backend, partial(self._values, backend))
            out = comm.sum(out)
        return out if self.base is None else out + self.base(X, backend, comm)

    def staged(self, X: Array, backend: str, comm: Communicator) -> Iterator[Array]:
        """All cells step together, on top of the finished base."""
        for step in range(max(len(cell.function.kept_stages) for cell in self.cells)):
            cells = [replace(cell, function=cell.function.at_step(step)) for cell in self.cells]
            yield replace(self, cells=cells)(X, backend, comm)

    def variance(self, X: Array, backend: str, fold: int | None = None, quick: bool = False) -> Array:
        """Each cell's own. The base's is added as far as the cell knows too little to correct it."""

        def own(leaf: int, x: Array) -> Array:
            cell = self._by_leaf.get(leaf)
            function = cell.function if cell else self._parts[0]
            variance = function.variance(x, backend, fold, quick)
            if cell is None or self.base is None:
                return variance
            unexplained = variance / function.prior_variance(x, backend).clip(np.finfo(float).tiny)
            share = ((unexplained - CORRECTING) / (1 - CORRECTING)).clip(0, 1)
            if len(far := namespace(x).flatnonzero(share.any(axis=1))):
                variance[far] += share[far] * self.base.variance(x[far], backend, quick=True)
            return variance

        return self._blend(X, backend, own)

    def noise(self, backend: str) -> Array:
        return np.mean([function.noise(backend) for function in self._typical], axis=0)

    def overconfidence(self, backend: str) -> Array:
        return np.median([function.overconfidence(backend) for function in self._typical], axis=0)

    def gradient(self, X: Array, backend: str) -> Array:
        """(rows, targets, features), beside X. The weights vary too, which counts where cells disagree."""
        xp, points = namespace(X), to_host(self.geometry(X))
        blended = self._blend(X, backend, partial(self._values, backend))
        out = xp.zeros((*blended.shape, X.shape[1])) if self.base is None else self.base.gradient(X, backend)
        visits, totals = self._visits(points)
        for visit in visits:
            rows, total = xp.asarray(visit.rows), totals[visit.rows]
            x, u = X[rows], self._depth(visit)
            if cell := self._by_leaf.get(visit.cell):
                out[rows] += xp.asarray(_fade(u) / total)[:, None, None] * cell.function.gradient(x, backend)
            slopes = _fade_slope(u) / (BLEND * self.tree.margins[visit.cell] * total)
            by_point = xp.asarray(slopes[:, None] * self.tree.outward(visit.cell, points[visit.rows]))
            disagreement = self._values(backend, visit.cell, x) - blended[rows]
            out[rows] += disagreement[:, :, None] * self.geometry.feature_gradient(x, by_point[:, None])
        return out

    def without_stages(self) -> "Mosaic":
        cells = [replace(cell, function=cell.function.without_stages()) for cell in self.cells]
        return replace(self, cells=cells, base=self.base and self.base.without_stages())

    @property
    def _parts(self) -> list[Expansion]:
        return [*filter(None, [self.base]), *(cell.function for cell in self.cells)]

    @property
    def _typical(self) -> list[Expansion]:
        """Some cells' functions, from all over the tree."""
        cells = sorted(self.cells, key=lambda cell: cell.leaf)
        return [cell.function for cell in cells[:: -(-len(cells) // TYPICAL_CELLS)]]

    @property
    def _targets(self) -> int:
        return len(self.cells[0].offset)

    @cached_property
    def _by_leaf(self) -> dict[int, Cell]:
        return {cell.leaf: cell for cell in self.cells}

    def _values(self, backend: str, leaf: int, X: Array) -> Array:
        cell = self._by_leaf.get(leaf)
        return cell.function(X, backend, ALONE) + namespace(X).asarray(cell.offset) if cell else 0.0

    def _blend(self, X: Array, backend: str, evaluate: Callable[[int, Array], Array]) -> Array:
        """The weighted mean of what `evaluate` gives in each leaf that a row is near: (rows, targets), beside X."""
        xp, step = namespace(X), max(1, QUERIED_VALUES // (X.shape[1] + self._targets))
        out = xp.zeros((X.shape[0], self._targets))
        threaded = X.shape[0] >= THREADED_ROWS and not on_device(X) and _runs_on_host(backend)

        def add(part: Array, sums: Array) -> None:
            visits, totals = self._visits(to_host(self.geometry(part)))
            found = in_order(lambda visit: evaluate(visit.cell, part[xp.asarray(visit.rows)]), visits, threaded)
            for visit, values in zip(visits, found, strict=True):
                shares = _fade(self._depth(visit)) / totals[visit.rows]
                sums[xp.asarray(visit.rows)] += xp.asarray(shares[:, None]) * values

        for start in range(0, X.shape[0], step):
            add(X[start : start + step], out[start : start + step])
        return out

    def _visits(self, points: Array) -> tuple[list[Visit], Array]:
        """The leaves that the points are near, and the sum of each point's weights."""
        visits, totals = list(self.tree.visits(points, BLEND)), np.zeros(len(points))
        for visit in visits:
            totals[visit.rows] += _fade(self._depth(visit))
        return visits, totals

    def _depth(self, visit: Visit) -> Array:
        """How far the points are into the leaf's blend: from 0, inside the leaf, to 1."""
        return np.maximum(visit.excess, 0) / (BLEND * self.tree.margins[visit.cell])


def _runs_on_host(backend: str) -> bool:
    return obstacle("cupy") is not None or backend not in ("auto", *CUDA_BACKENDS)


def _fade(depth: Array) -> Array:
    """From 1 to 0, with no slope at either end."""
    return (1 - depth) ** 2 * (1 + 2 * depth)


def _fade_slope(depth: Array) -> Array:
    return 6 * depth * (depth - 1)
