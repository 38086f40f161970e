"""What `method`, `stopping` and `alpha` mean for the loop."""

import warnings
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from gpucg.fitting.dimension import estimate_dimension
from gpucg.fitting.plan import Plan
from gpucg.fitting.settings import fixed_ridge
from gpucg.fitting.task import Task
from gpucg.krylov.discrepancy import Discrepancy
from gpucg.krylov.iterates import conjugate_gradient, partial_least_squares, penalised_least_squares, ridge
from gpucg.krylov.solve import Method
from gpucg.krylov.stopping import Converged, FixedSteps, Rule, Threshold, cross_validated, settled
from gpucg.operators.runs import Runs
from gpucg_kernels.arrays import Array, to_host
from gpucg_kernels.dense import diagonal

DEFAULT_MAX_ITER = 1000
DEFAULT_TOLERANCE = {"float32": 1e-7, "float64": 1e-11}
RIDGE_FACTORS = (1.0, 0.1, 0.3, 3.0, 10.0)
"""Multiples of the plan's ridge that the preconditioned solver's basis serves too, at no cost in passes."""


class Stop:
    def __init__(self, task: Task) -> None:
        self.task, self.settings = task, task.settings
        stopping = task.settings.stopping
        self.steps = None if isinstance(stopping, (str, Discrepancy)) else int(stopping)
        self.tries_ridges = stopping == "auto" and task.settings.method == "cg" and bool(task.runs.folds)
        self.most_steps = task.settings.max_iter or max(DEFAULT_MAX_ITER, self.steps or 0)
        if task.settings.method != "ridge" and task.settings.alpha not in ("auto", None):
            warnings.warn(
                "alpha has no effect unless method='ridge': the other methods stop early instead", stacklevel=5
            )
        if isinstance(stopping, Discrepancy):
            stopping.check(len(task.data.y), bool(task.runs.unlabelled))

    def method(self, plan: Plan) -> Method:
        if self.settings.method == "ridge" and plan.solver == "plain":
            return partial(ridge, shifts=self.task.xp.asarray(self.alphas / self.task.data.mean_weight))
        if self.settings.method == "cg" and plan.solver == "preconditioned":
            factors = RIDGE_FACTORS if self.tries_ridges else RIDGE_FACTORS[:1]
            return partial(penalised_least_squares, shifts=self.task.xp.asarray(factors) * plan.shift)
        # On the centres, the Euclidean norm of the residual is the paper's norm.
        return conjugate_gradient if self.settings.method == "cg" and plan.solver == "plain" else partial_least_squares

    def scales(self, runs: Runs) -> Array:
        """The paper's norms are ‖r‖²_Kn = rᵀK r / n² and ‖r‖² = rᵀr / n, each with its own run's n."""
        return runs.counts if self.settings.method == "cg" else np.sqrt(runs.counts)

    def rules(self, plan: Plan, problems: int) -> list[Rule]:
        rule: Rule
        if self.constants:
            return [Threshold(c.threshold(len(self.task.data.y), self.kappa)) for c in self.constants]
        if self.steps is not None:
            rule = FixedSteps(self.steps)
        elif self.settings.method == "ridge":
            rule = Converged(DEFAULT_TOLERANCE[plan.dtype] if self.settings.tol == "auto" else float(self.settings.tol))
        elif not self.task.runs.folds:  # a single row
            rule = FixedSteps(1)
        else:
            rule = cross_validated if plan.solver == "plain" else settled
        return [rule] * problems

    @cached_property
    def alphas(self) -> Array:
        """The ridge path, descending, in scikit-learn's units."""
        if fixed_ridge(self.settings):
            return np.array([self.settings.alpha], float)
        top = np.ceil(np.log10(self.kappa * self.task.data.mean_weight * self.task.size.rows))
        return 10 ** np.arange(top, np.log10(self.kappa * self.task.data.mean_weight) - 7.1, -0.25)

    @cached_property
    def kappa(self) -> float:
        """The largest k(x, x)."""
        task = self.task
        return (
            float((task.data.X.diagonal() if task.profile is None else diagonal(task.profile, task.points)).max())
            or 1.0
        )

    @cached_property
    def constants(self) -> list[Discrepancy]:
        """Per target, the user's Discrepancy with what it left open filled in. Empty under the other rules."""
        task, given = self.task, self.settings.stopping
        if not isinstance(given, Discrepancy):
            return []
        if given.s is None or given.D is None:
            profile, exponent = task.profile, given.s
            if profile is None:
                raise ValueError("With kernel='precomputed', Discrepancy needs s and D")
            estimate = partial(estimate_dimension, task.points, profile, None, self.settings.backend, task.seed)
            s, D = task.decide(lambda: estimate().bound(exponent))
            given = replace(given, s=s, D=given.D or D)
            given.check(len(task.data.y), bool(task.runs.unlabelled))
        y, offset = task.data.y, task.runs.offset
        bounds = np.maximum(to_host(y.max(axis=0)) - offset, offset - to_host(y.min(axis=0)))
        return [replace(given, M=given.M or float(bound) or 1.0) for bound in bounds]
