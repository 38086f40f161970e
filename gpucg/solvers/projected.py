"""All rows on M centres. With the features Φ = K_nM L⁻ᵀ, A = Sᵀ(Φᵀ W Φ + ridge·I) S and b = Sᵀ Φᵀ W y.

S whitens an estimate of ΦᵀWΦ + ridge·I from a pool of rows. Only M-vectors are kept, and the rows stream by in
chunks, so they need not fit in memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from gpucg.backends.routes import Route
from gpucg.data.runs import Targets
from gpucg.data.weights import priority_sample
from gpucg.krylov.iterates import partial_least_squares
from gpucg.krylov.stopping import settled
from gpucg.operators.landmarks import Landmarks, PivotedCholesky
from gpucg.operators.linalg import add_to_diagonal, inverse_cholesky, lower_gram
from gpucg.operators.protocols import Operator
from gpucg.runtime.journal import Entry
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.iteration import Cost, System, iteration_memory, solve_system
from gpucg.solvers.problem import Memory, Problem, Shape, Stopping
from gpucg.solvers.solution import Solution
from gpucg_kernels.arrays import Array, move, to_host
from gpucg_kernels.threads import threaded_blas

SCAN_ROWS = 2**19
"""Outliers are rare, but each needs a centre, so many rows are looked at."""
JITTER = {"float32": 4e-6, "float64": 1e-10}
ROUNDING_MARGIN = 0.1
POOL_PER_ROOT_ROW = 50
"""Each row of the pool costs M² in set-up and saves passes that cost n·M, so the best pool grows like √n."""
FLOAT32_RESIDUAL = 3e-4
"""Pivoting in float32 is sound while it leaves this much of k(x, x) unexplained."""


@dataclass(frozen=True)
class Projected:
    centres: int
    name: Literal["projected"] = "projected"
    usual_passes: ClassVar[int] = 16
    serves_other_ridges: ClassVar[bool] = False

    def __str__(self) -> str:
        return f"{self.name} ({self.centres:,} centres)"

    def pool_size(self, rows: int) -> int:
        return min(rows, 4 * self.centres + 1024)

    def thinned_size(self, rows: int) -> int:
        return min(self.pool_size(rows), max(2 * self.centres, int(POOL_PER_ROOT_ROW * rows**0.5)))

    def memory(self, shape: Shape) -> Memory:
        centres, pool = self.centres, self.pool_size(shape.rows)
        factor, squares = 8 * centres * pool, 4 * 8 * centres**2
        batches = 3 * 8 * pool * min(centres, 1024 if shape.device else 256)
        return Memory(factor + squares + batches).plus(iteration_memory(shape, centres))

    def work(self, shape: Shape) -> float:
        set_up = 2 * self.centres**2 * (2 * self.thinned_size(shape.rows) + self.centres)
        passes = self.usual_passes * 2 * shape.rows * self.centres * shape.entry_work
        return set_up + passes / shape.ranks  # the leader sets up alone

    def prepare(self, problem: Problem, ridge: float, precision: str, runtime: Runtime) -> "PreparedProjected":
        precision = "float64" if precision == "float64" else "auto"
        probe = problem.kernel.operator(problem.spectrum.sample.x, None, runtime.backend, precision)
        shape = problem.shape(runtime, runtime.decide("dtype", str, lambda: probe.route.dtype))
        scan = problem.spectrum.scan(max(min(SCAN_ROWS, runtime.most_drawn), 8 * self.centres), runtime)
        centres, whitening = runtime.comm.broadcast(lambda: self._whitened_centres(problem, ridge, shape, *scan))
        memory = self.memory(shape)
        precision = "float64" if shape.dtype == "float64" else "auto"
        stream = _Stream(problem, centres.points, precision, shape, runtime.budget - memory.after(), runtime)
        return PreparedProjected(stream, centres, whitening, ridge, probe, shape.dtype, memory)

    def _whitened_centres(
        self, problem: Problem, ridge: float, shape: Shape, rows: Array, unexplained: Array
    ) -> tuple[Landmarks, Array]:
        """The centres, and the inverse factor of an estimate of ΦᵀWΦ + ridge·I."""
        xp = problem.runs.xp
        pivoting = self._pivoting(problem, ridge, shape, *self._pool(problem, rows, unexplained))
        factor, weight = pivoting.release_factor(), pivoting.weights
        factor *= xp.asarray(np.sqrt(weight[pivoting.order]).astype(factor.dtype))
        # A direction that one row of the pool shows is uncertain by what the rows it stands for leave unexplained.
        doubt = xp.asarray(2 * pivoting.residual * (weight[pivoting.pivots] - 1).clip(0))
        gram = add_to_diagonal(lower_gram(factor), ridge + doubt)
        del factor  # before the factorisations need the room
        with threaded_blas():
            try:
                whitening = inverse_cholesky(gram).astype(float, copy=False)
            except np.linalg.LinAlgError:  # from rounding in float32, which otherwise only blunts the preconditioner
                whitening = inverse_cholesky(gram.astype(float))
        return pivoting.landmarks(), whitening

    def _pool(self, problem: Problem, rows: Array, unexplained: Array) -> tuple[Array, Array]:
        """Points to choose centres among, and how many rows each stands for. It is a priority sample."""
        runs, size = problem.runs, self.pool_size(problem.runs.rows)
        # A low power favours outliers, yet keeps the weights even enough to estimate ΦᵀWΦ. The worst always get in.
        importance = unexplained**0.3
        importance[np.argsort(-unexplained)[: min(self.centres, size) // 8]] = np.inf
        drawn, weight = priority_sample(importance, size, np.random.default_rng((problem.spectrum.seed, 2)))
        if runs.weight is not None:
            weight *= runs.weight[rows[drawn]]
        pool = problem.points_at(rows[drawn])
        return pool, weight * (runs.rows / weight.sum())

    def _pivoting(self, problem: Problem, ridge: float, shape: Shape, pool: Array, weight: Array) -> PivotedCholesky:
        kernel, spectrum = problem.kernel, problem.spectrum
        # Rounding that a centre's whole column shares adds up over the rows. The penalty on the coefficients
        # themselves, which is ridge · jitter, must outweigh it, or whitening would blow it up.
        least, rounding = JITTER[shape.dtype], float(np.finfo(shape.dtype).eps) ** 2 * shape.rows * self.centres
        kappa = float(kernel.diagonal(pool).mean()) or 1.0
        jitter = max(least, ROUNDING_MARGIN * rounding * kappa / ridge)
        # The factor only picks centres and preconditions, so float32 serves while much of K is still unexplained.
        worth_it = self.centres >= 1000 and kernel.stationary
        single = worth_it and spectrum.unexplained(self.centres) > 3 * FLOAT32_RESIDUAL * kappa
        for dtype in ("float32", "float64") if single else ("float64",):
            pivoting = PivotedCholesky(kernel, pool, jitter, spectrum.seed, weight, least, dtype)
            if dtype == "float32":  # with little unexplained, the few rows that show it are all needed
                pivoting.extend(self.centres // 3)  # these are cheap, and show which rows the rest should come from
                pivoting.thin(self.thinned_size(shape.rows))
            pivoting.extend(self.centres)
            if pivoting.residual > FLOAT32_RESIDUAL * kappa:
                break
        return pivoting


@dataclass(frozen=True)
class PreparedProjected:
    stream: "_Stream"
    centres: Landmarks
    whitening: Array
    """Sᵀ"""
    ridge: float
    probe: Operator
    """On a sample. Each chunk of rows has a route of its own, for which this one's stands in the report."""
    dtype: str
    memory: Memory

    def solve(self, targets: Targets, stopping: Stopping, runtime: Runtime) -> Solution:
        stream, inverse_factor, whitening = self.stream, self.centres.inverse_factor, self.whitening
        runs, size = stream.problem.runs, len(self.centres.points)

        def apply(u: Array) -> Entry:
            weights = _times(u, whitening)
            coefficients = _times(weights, inverse_factor).reshape(-1, size)
            back, predictions = stream.sweep(len(targets), lambda _, forward: forward(coefficients))
            gradient = _times(back, inverse_factor.T) + self.ridge * weights
            return {"product": _times(gradient, whitening.T), "predictions": predictions}

        moments, _ = stream.sweep(len(targets), lambda rows, _: targets.values(runs, rows))
        system = System(
            rhs=_times(_times(moments, inverse_factor.T), whitening.T),
            apply=apply,
            method=partial_least_squares,  # on the centres, the Euclidean norm of the residual is the paper's norm
            validated=settled,
            support=to_host(self.centres.points),
            coefficients=lambda lanczos, c: _times(_times(lanczos.basis.combine(c)[0], whitening), inverse_factor),
            operator=self.probe,
            dtype=self.dtype,
            memory=self.memory,
            cost=Cost(Projected.usual_passes, 2.0 * runs.rows * size),
        )
        return solve_system(system, runs, targets, stopping, runtime)


class _Stream:
    """This rank's rows, in chunks. As many as `spare` bytes allow stay packed between passes."""

    def __init__(
        self, problem: Problem, centres: Array, precision: str, shape: Shape, spare: int, runtime: Runtime
    ) -> None:
        self.problem, self.centres, self.precision, self.runtime = problem, centres, precision, runtime
        working_bytes = 3 * shape.row_bytes // 2 + 8 * 8 * shape.columns
        step = max(1024, min(2**31 if shape.device else 2**26, spare // 4) // working_bytes)
        own = range(shape.rows)[runtime.comm.shard.of(shape.rows)]
        self.chunks = [slice(start, min(start + step, own.stop)) for start in own[::step]]
        self._room = spare // 2
        self._routes: dict[int, tuple[Route, Route]] = {}
        self._kept: dict[int, tuple[Operator, Operator]] = {}

    def sweep(self, targets: int, function: Callable[[slice, Operator], Array]) -> tuple[Array, Array]:
        """K_Mn W f, and f on the held-out rows. `function` gives f on a chunk, from its rows and their K_nM."""
        runs, xp, size = self.problem.runs, self.runtime.xp, len(self.centres)
        out = xp.zeros((len(runs), targets, size + runs.held.shape[1]))
        for done, rows in enumerate(self.chunks, 1):
            forward, backward = self._operators(rows, len(runs) * targets)
            values = function(rows, forward).reshape(-1, targets, rows.stop - rows.start)
            for run, fold in enumerate(runs.folds, 1):
                first, last = np.searchsorted(fold.held, (rows.start, rows.stop))
                held = xp.asarray(fold.held[first:last] - rows.start)
                out[run, :, size + first : size + last] = values[run % len(values)][:, held]
            weighted = values * runs.weights(rows)
            out[:, :, :size] += backward(weighted.reshape(-1, weighted.shape[-1])).reshape(len(runs), targets, size)
            self.runtime.display.within(done / len(self.chunks))
        out = self.runtime.comm.sum(out)
        return out[:, :, :size], out[:, :, size:]

    def _operators(self, rows: slice, columns: int) -> tuple[Operator, Operator]:
        """K_nM and K_Mn for these rows. Their accuracy is checked on the first pass only."""
        if rows.start in self._kept:
            return self._kept[rows.start]
        kernel, backend = self.problem.kernel, self.runtime.backend
        points = kernel.points(move(self.problem.data.X[rows], self.runtime.xp))
        routes = self._routes.get(rows.start, (None, None))
        forward = kernel.operator(points, self.centres, backend, self.precision, routes[0])
        backward = kernel.operator(self.centres, points, backend, self.precision, routes[1])
        for operator in (forward, backward):
            operator.prepare(columns)
            operator.settle()
        self._routes[rows.start] = forward.route, backward.route
        if (size := forward.nbytes + backward.nbytes) <= self._room:
            self._room -= size
            self._kept[rows.start] = forward, backward
        return forward, backward


def _times(vectors: Array, matrix: Array) -> Array:
    """One matrix product for all the runs, so that the matrix is read once."""
    return (vectors.reshape(-1, vectors.shape[-1]) @ matrix).reshape(vectors.shape)
