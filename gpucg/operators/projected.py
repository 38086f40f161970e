"""The system on M centres. With the features Φ = K_nM L⁻ᵀ, A = Sᵀ(Φᵀ W Φ + shift·I) S and b = Sᵀ Φᵀ W y.

S whitens an estimate of ΦᵀWΦ + shift·I from a pool of rows. Only M-vectors are kept, and the rows stream by in
chunks, so they need not fit in memory.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpucg.backends.guard import Product
from gpucg.backends.routes import Route
from gpucg.operators.linalg import Landmarks
from gpucg.operators.runs import Runs
from gpucg.operators.system import Image
from gpucg.runtime.communicator import Communicator
from gpucg_kernels.arrays import Array, to_host
from gpucg_kernels.problem import Progress


@dataclass(frozen=True)
class Stream:
    """Where the rows come from, and how they are multiplied."""

    points: Callable[[slice], Array]
    product: Callable[[Array, Array, Route | None], Product]
    chunk_rows: int
    kept_rows: int
    """How many rows may stay packed in memory between passes."""
    progress: Progress | None = None


class _Chunk:
    def __init__(self, rows: slice, keep: bool) -> None:
        self.rows, self.keep = rows, keep
        self.routes: tuple[Route | None, Route | None] = (None, None)
        self.kept: tuple[Product, Product] | None = None

    def products(self, stream: Stream, centres: Array) -> tuple[Product, Product]:
        """K_nM and K_Mn for these rows. Their accuracy is checked on the first pass only."""
        if self.kept:
            return self.kept
        points = stream.points(self.rows)
        pair = stream.product(points, centres, self.routes[0]), stream.product(centres, points, self.routes[1])
        self.routes = pair[0].route, pair[1].route
        self.kept = pair if self.keep else None
        return pair


class ProjectedSystem:
    def __init__(
        self,
        stream: Stream,
        centres: Landmarks,
        whitening: Array,
        shift: float,
        dtype: str,
        runs: Runs,
        team: Communicator,
    ) -> None:
        """`whitening` is Sᵀ. Each member of the team reads its own rows alone."""
        self.stream, self.centres, self.whitening, self.shift = stream, centres, whitening, shift
        self.runs, self.team, self.rounding = runs, team, float(np.finfo(dtype).eps)
        first, last, _ = team.shard.of(runs.rows).indices(runs.rows)
        stops = [(start, min(start + stream.chunk_rows, last)) for start in range(first, last, stream.chunk_rows)]
        self.chunks = [_Chunk(slice(start, stop), stop - first <= stream.kept_rows) for start, stop in stops]
        self.rhs = _times(_times(self._pass(None)[0], centres.inverse_factor.T), whitening.T)

    def apply(self, u: Array) -> Image:
        weights = _times(u, self.whitening)
        back, predictions = self._pass(_times(weights, self.centres.inverse_factor))
        gradient = _times(back, self.centres.inverse_factor.T) + self.shift * weights
        return Image(_times(gradient, self.whitening.T), predictions)

    def coefficients(self, u: Array) -> Array:
        return _times(_times(u, self.whitening), self.centres.inverse_factor)

    def read(self, numbers: Array) -> Array:
        return self.team.agree(to_host(numbers))

    def _pass(self, coefficients: Array | None) -> tuple[Array, Array]:
        """K_Mn W f and f on the held-out rows, where f is K_nM `coefficients`, or else the targets."""
        runs, xp, size = self.runs, self.runs.xp, len(self.centres.points)
        out = xp.zeros((*runs.shape, size + runs.held.shape[1]))
        for done, chunk in enumerate(self.chunks, 1):
            forward, backward = chunk.products(self.stream, self.centres.points)
            if coefficients is None:
                fitted = runs.targets(chunk.rows)
            else:
                fitted = forward(coefficients.reshape(-1, size)).reshape(*runs.shape, -1)
                for variant, fold in enumerate(runs.folds, 1):
                    first, last = np.searchsorted(fold.held, (chunk.rows.start, chunk.rows.stop))
                    held = xp.asarray(fold.held[first:last] - chunk.rows.start)
                    out[variant, :, size + first : size + last] = fitted[variant][:, held]
            weighted = fitted * runs.weights(chunk.rows)
            out[:, :, :size] += backward(weighted.reshape(-1, weighted.shape[-1])).reshape(*runs.shape, size)
            if chunk.keep:
                forward.settle()
                backward.settle()
            if self.stream.progress:
                self.stream.progress(done / len(self.chunks))
        out = self.team.sum(out)
        return out[:, :, :size], out[:, :, size:]


def _times(vectors: Array, matrix: Array) -> Array:
    """One matrix product for all the runs, so that the matrix is read once."""
    return (vectors.reshape(-1, vectors.shape[-1]) @ matrix).reshape(vectors.shape)
