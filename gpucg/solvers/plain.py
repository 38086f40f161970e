"""The paper's own problem: A = D K D and b = D y, with no ridge unless the method has one."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from gpucg.data.runs import Targets
from gpucg.krylov.iterates import from_name
from gpucg.krylov.stopping import cross_validated
from gpucg.runtime.journal import Entry
from gpucg.runtime.runtime import Runtime
from gpucg.solvers.full import FullKernel
from gpucg.solvers.iteration import Cost, System, solve_system
from gpucg.solvers.problem import Memory, Problem, Shape, Stopping
from gpucg.solvers.solution import Solution
from gpucg_kernels.arrays import Array


@dataclass(frozen=True)
class Plain:
    name: Literal["plain"] = "plain"
    usual_passes: ClassVar[int] = 100
    serves_other_ridges: ClassVar[bool] = False

    def __str__(self) -> str:
        return self.name

    def memory(self, shape: Shape) -> Memory:
        return FullKernel.memory(shape)

    def work(self, shape: Shape) -> float:
        return self.usual_passes * shape.rows**2 / 2 * shape.entry_work / shape.ranks

    def prepare(self, problem: Problem, ridge: float, precision: str, runtime: Runtime) -> "PreparedPlain":
        kernel = FullKernel(problem, precision, runtime)
        return PreparedPlain(kernel, kernel.dtype, self.memory(problem.shape(runtime, kernel.dtype)))


@dataclass(frozen=True)
class PreparedPlain:
    kernel: FullKernel
    dtype: str
    memory: Memory

    def solve(self, targets: Targets, stopping: Stopping, runtime: Runtime) -> Solution:
        kernel = self.kernel

        def apply(u: Array) -> Entry:
            product, predictions = kernel(u)
            return {"product": product, "predictions": predictions}

        system = System(
            rhs=kernel.weighted(targets),
            apply=apply,
            method=from_name(stopping.method, runtime.xp.asarray(stopping.ridges)),
            validated=cross_validated,
            support=kernel.support,
            coefficients=lambda lanczos, weights: kernel.coefficients(lanczos.basis.combine(weights)),
            operator=kernel.operator,
            dtype=self.dtype,
            memory=self.memory,
            cost=Cost(Plain.usual_passes, float(kernel.runs.rows) ** 2),
        )
        return solve_system(system, kernel.runs, targets, stopping, runtime)
