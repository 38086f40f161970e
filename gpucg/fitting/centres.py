"""Choose landmarks, for the preconditioner and as the projected solver's centres."""

from functools import cached_property

import numpy as np

from gpucg.fitting.plan import Plan
from gpucg.fitting.task import Task
from gpucg.operators.linalg import Landmarks, PivotedCholesky, add_to_diagonal, inverse_cholesky, lower_gram
from gpucg_kernels.arrays import Array, squared_norms, to_host
from gpucg_kernels.dense import diagonal
from gpucg_kernels.formulas import is_radial
from gpucg_kernels.threads import in_order, threaded_blas

JITTER = {"float32": 4e-6, "float64": 1e-10}
ROUNDING_MARGIN = 0.1
FLOAT32_RESIDUAL = 3e-4
SCAN_ROWS = 2**19
SCAN_RANK = 96
SPECTRUM_RANK = 512


class Centres:
    def __init__(self, task: Task) -> None:
        self.task = task

    def uniform(self, rank: int, jitter: float = 1e-8) -> Landmarks:
        """Pivots among a uniform pool."""
        pivoting = self._pivoting(rank, jitter)
        pivoting.extend(rank)
        return pivoting.landmarks()

    def unexplained(self, count: int) -> float:
        """How much of k(x, x) `count` centres would leave, going by the spectrum's decay over fewer."""
        rank = min(max(count // 4, 32), SPECTRUM_RANK)
        pivoting, residuals = self._pivoting(rank, 1e-8), []
        for size in (rank // 2, rank):
            pivoting.extend(size)
            residuals.append(pivoting.residual + 1e-300)
        return float(residuals[1] * min(residuals[1] / residuals[0], 1) ** np.log2(count / rank))

    def whitened(self, plan: Plan) -> tuple[Landmarks, Array]:
        """The centres, and the inverse factor of an estimate of ΦᵀWΦ + shift·I."""
        task, scan = self.task, self._scan

        def choose() -> tuple[Landmarks, Array]:
            pool, weight = self._pool(plan.n_centers, *scan)
            pivoting = self._centres(plan, pool, weight)
            factor, pivoting.factor = pivoting.factor, None
            factor *= task.xp.asarray(np.sqrt(weight).astype(factor.dtype))
            # A direction that one row of the pool shows is uncertain by what the rows it stands for leave unexplained.
            doubt = task.xp.asarray(2 * pivoting.residual * (weight[pivoting.pivots] - 1).clip(0))
            gram = add_to_diagonal(lower_gram(factor), plan.shift + doubt)
            factor = None  # frees it before the factorisations
            with threaded_blas():
                whitening = inverse_cholesky(gram)
            return pivoting.landmarks(), whitening

        return task.team.decide(choose)

    def _pool(self, centres: int, rows: Array, unexplained: Array) -> tuple[Array, Array]:
        """Points to choose centres among, and how many rows each stands for. It is a priority sample."""
        task = self.task
        # A low power favours outliers, yet keeps the weights even enough to estimate ΦᵀWΦ. The worst always get in.
        importance, size = unexplained**0.3, task.size.pool(centres)
        importance[np.argsort(-unexplained)[: min(centres, size) // 8]] = np.inf
        priority = importance / np.random.default_rng((task.seed, 2)).uniform(1e-300, 1, len(rows))
        order = np.argsort(-priority)
        drawn, bar = order[:size], priority[order[size]] if size < len(rows) else 0.0
        weight = np.maximum(1, bar / importance[drawn])
        if task.runs.weight is not None:
            weight *= task.runs.weight[rows[drawn]]
        return task.points_at(rows[drawn]), weight * (task.size.rows / weight.sum())

    def _centres(self, plan: Plan, pool: Array, weight: Array) -> PivotedCholesky:
        task, profile = self.task, self.task.profile
        assert profile is not None
        # Rounding that a centre's whole column shares adds up over the rows. The ridge on the coefficients
        # themselves, which is shift · jitter, must outweigh it, or whitening would blow it up.
        least, rounding = JITTER[plan.dtype], float(np.finfo(plan.dtype).eps) ** 2 * task.size.rows * plan.n_centers
        kappa = float(diagonal(profile, pool).mean()) or 1.0
        jitter = max(least, ROUNDING_MARGIN * rounding * kappa / plan.shift)
        # The factor only picks centres and preconditions, so float32 serves while much of K is still unexplained.
        worth_it = plan.n_centers >= 1000 and is_radial(profile) and not task.size.device
        single = worth_it and self.unexplained(plan.n_centers) > 10 * FLOAT32_RESIDUAL * kappa
        for dtype in ("float32", "float64")[not single :]:
            pivoting = PivotedCholesky(profile, pool, jitter, task.seed, weight, least, dtype)
            pivoting.extend(plan.n_centers)
            if pivoting.residual > FLOAT32_RESIDUAL * kappa:
                break
        return pivoting

    def _pivoting(self, rank: int, jitter: float) -> PivotedCholesky:
        assert self.task.profile is not None
        return PivotedCholesky(self.task.profile, self.task.sample.x[: 3 * rank + 256], jitter, self.task.seed)

    @cached_property
    def _scan(self) -> tuple[Array, Array]:
        """Many rows, and how badly a few landmarks explain each. Outliers are rare, but each needs a centre."""
        task, team, profile = self.task, self.task.team, self.task.profile
        assert profile is not None
        wanted = task.settings.n_centers
        rows = np.sort(
            task.data.draw(
                task.seed, max(min(SCAN_ROWS, task.most_drawn), 8 * wanted if isinstance(wanted, int) else 0)
            )
        )
        landmarks = team.decide(lambda: self.uniform(SCAN_RANK))
        step, unexplained = 2**17 if task.size.device else 2**11, np.zeros(len(rows))

        def scan(start: int) -> None:
            x = task.points_at(rows[start : start + step])
            features = landmarks.features(profile, x)
            unexplained[start : start + step] = to_host(diagonal(profile, x) - squared_norms(features))

        list(in_order(scan, team.mine(range(0, len(rows), step)), not task.size.device))
        return rows, team.sum(unexplained).clip(1e-12)
