"""The full kernel with a small ridge, in far fewer passes: A = Sᵀ(D K D + ridge·I) S and b = Sᵀ D y."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal

from gpucg.data.runs import Targets
from gpucg.krylov.iterates import Overlaps, partial_least_squares, penalised_least_squares
from gpucg.krylov.lanczos import Stack
from gpucg.krylov.stopping import settled
from gpucg.operators.leaves import split_into_leaves
from gpucg.operators.preconditioner import Recipe, SplitPreconditioner
from gpucg.runtime.journal import Entry
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.full import FullKernel
from gpucg.solvers.iteration import Cost, System, solve_system
from gpucg.solvers.problem import Memory, Problem, Shape, Stopping
from gpucg.solvers.solution import Solution
from gpucg_kernels.arrays import Array, round_up

MOST_RANK, MOST_LEAF = 2048, 640
RESIDUAL_SHARE = 0.5
"""How much of the diagonal that the landmarks leave goes into the preconditioner's μ, beside the ridge."""
DETUNING, NEARLY_EXACT = 0.7, 30
"""A preconditioner that nearly inverts the operator gives a basis that serves no other ridge. So the basis is built
for this multiple of the ridge, unless the landmarks leave that many times the ridge unexplained."""


@dataclass(frozen=True)
class Preconditioned:
    rank: int
    leaf: int
    name: Literal["preconditioned"] = "preconditioned"
    usual_passes: ClassVar[int] = 12
    serves_other_ridges: ClassVar[bool] = True

    @classmethod
    def suited_to(cls, rows: int) -> "Preconditioned":
        # Set-up costs n · rank², so a rank near √n keeps it at a fixed number of passes.
        return cls(min(round_up(int(2.5 * rows**0.5), 32), MOST_RANK, rows), min(MOST_LEAF, max(rows // 8, 160)))

    def __str__(self) -> str:
        return f"{self.name} (rank {self.rank})"

    def halved(self) -> "Preconditioned":
        return replace(self, rank=self.rank // 2, leaf=max(self.leaf // 2, 40))

    def memory(self, shape: Shape) -> Memory:
        factors = SplitPreconditioner.memory(
            shape.rows // shape.ranks, self.rank, self.leaf, shape.runs, shape.itemsize
        )
        working = SplitPreconditioner.working_memory(shape.rows, self.rank, self.leaf, shape.threads, shape.device)
        return FullKernel.memory(shape).plus(Memory(factors + working, _Images.bytes_per_pass(shape)))

    def work(self, shape: Shape) -> float:
        width = self.rank + self.leaf
        set_up, applying = 6 * width**2, 120 * width
        each_pass = shape.rows / 2 * shape.entry_work + applying
        return shape.rows * (set_up + self.usual_passes * each_pass) / shape.ranks

    def prepare(self, problem: Problem, ridge: float, precision: str, runtime: Runtime) -> "PreparedPreconditioned":
        kernel, points = FullKernel(problem, precision, runtime), problem.points
        jitter = min(max(ridge / 1000, 1e-10), 1e-4)  # what lies far below the ridge is not worth a pivot
        landmarks = runtime.comm.broadcast(lambda: problem.spectrum.landmarks(self.rank, jitter))
        leaves = runtime.comm.broadcast(lambda: split_into_leaves(points, self.leaf))
        mu = max(ridge + RESIDUAL_SHARE * landmarks.residual, 1e-9)
        recipe = Recipe(problem.kernel, points, landmarks, mu, kernel.dtype)
        preconditioner = SplitPreconditioner(recipe, kernel.roots[:, 0], leaves, runtime.comm)
        nearly_exact = landmarks.residual < NEARLY_EXACT * ridge
        memory = self.memory(problem.shape(runtime, kernel.dtype))
        return PreparedPreconditioned(kernel, preconditioner, nearly_exact, kernel.dtype, memory)


@dataclass(frozen=True)
class PreparedPreconditioned:
    kernel: FullKernel
    preconditioner: SplitPreconditioner
    nearly_exact: bool
    dtype: str
    memory: Memory

    def solve(self, targets: Targets, stopping: Stopping, runtime: Runtime) -> Solution:
        kernel, S, y = self.kernel, self.preconditioner, self.kernel.weighted(targets)
        images = _Images(y)
        basis_ridge = stopping.ridges[0] * (DETUNING if self.nearly_exact and len(stopping.ridges) > 1 else 1)

        def apply(u: Array) -> Entry:
            dual = S.apply(u)
            fitted, predictions = kernel(dual)
            product = S.apply_transposed(fitted + basis_ridge * dual)
            image = {"product": product, "predictions": predictions, "dual": dual, "fitted": fitted}
            # They were computed in this precision, and in float32 a checkpoint is half the size.
            return {name: part.astype(self.dtype, copy=False) for name, part in image.items()}

        ridges = runtime.xp.asarray(stopping.ridges)
        penalised = partial(penalised_least_squares, ridges=ridges, overlaps=images.overlaps)
        system = System(
            rhs=S.apply_transposed(y),
            apply=apply,
            method=penalised if stopping.method == "cg" else partial_least_squares,
            validated=settled,
            support=kernel.support,
            # Applying the preconditioner anew would round the duals differently.
            coefficients=lambda _, weights: kernel.coefficients(images.duals.combine(weights)),
            operator=kernel.operator,
            dtype=self.dtype,
            memory=self.memory,
            cost=Cost(Preconditioned.usual_passes, float(kernel.runs.rows) ** 2),
            observe=images.append,
        )
        return solve_system(system, kernel.runs, targets, stopping, runtime)


class _Images:
    """Each basis vector's coefficients α = S u and values K α."""

    def __init__(self, y: Array) -> None:
        self.y, self.duals, self.fitted = y, Stack(), Stack()
        self.overlaps: list[Overlaps] = []

    @staticmethod
    def bytes_per_pass(shape: Shape) -> int:
        return 8 * shape.rows * (shape.targets + shape.columns)

    def append(self, image: Entry) -> None:
        dual, fitted = image["dual"], image["fitted"]
        self.duals.append(dual[:1])
        self.fitted.append(fitted)
        with_targets = (fitted * self.y).sum(axis=-1, keepdims=True)
        self.overlaps.append(Overlaps(self.fitted.dots(fitted), self.fitted.dots(dual), with_targets))
