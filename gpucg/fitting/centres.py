"""Choose landmarks, for the preconditioner and as the projected solver's centres."""

from functools import cached_property

import numpy as np

from gpucg.fitting.plan import Plan
from gpucg.fitting.task import Task
from gpucg.operators.linalg import PIECE_FLOPS, Landmarks, PivotedCholesky, add_to_diagonal, inverse_cholesky
from gpucg_kernels.arrays import Array, squared_norms, to_host
from gpucg_kernels.dense import diagonal
from gpucg_kernels.threads import in_order, threaded_blas

JITTER = {"float32": 4e-6, "float64": 1e-10}
ROUNDING_MARGIN = 0.1
SCAN_ROWS = 2**19
SCAN_RANK = 96


class Centres:
    def __init__(self, task: Task) -> None:
        self.task = task

    def uniform(self, rank: int, jitter: float = 1e-8) -> Landmarks:
        """Pivots among a uniform pool."""
        assert self.task.profile is not None
        pivoting = PivotedCholesky(self.task.profile, self.task.sample.x[: 3 * rank + 256], jitter, self.task.seed)
        with threaded_blas():
            pivoting.extend(rank)
            return pivoting.landmarks()

    def whitened(self, plan: Plan) -> tuple[Landmarks, Array]:
        """The centres, and the inverse factor of an estimate of ΦᵀWΦ + shift·I."""
        task, profile, (rows, importance) = self.task, self.task.profile, self._scan
        assert profile is not None

        def choose() -> tuple[Landmarks, Array]:
            # Priority sampling: each row that is drawn knows how many rows it stands for.
            priority = importance / np.random.default_rng((task.seed, 2)).uniform(1e-300, 1, len(rows))
            order, size = np.argsort(-priority), task.size.pool(plan.n_centers)
            drawn, bar = order[:size], priority[order[size]] if size < len(rows) else 0.0
            weight = np.maximum(1, bar / importance[drawn])
            if task.runs.weight is not None:
                weight *= task.runs.weight[rows[drawn]]
            weight *= task.size.rows / weight.sum()
            pool = task.geometry(task.data.take(rows[drawn], task.xp).x)
            # Rounding that a centre's whole column shares adds up over the rows. The ridge on the coefficients
            # themselves, which is shift · jitter, must outweigh it, or whitening would blow it up.
            least, rounding = JITTER[plan.dtype], float(np.finfo(plan.dtype).eps) ** 2 * task.size.rows * plan.n_centers
            kappa = float(diagonal(profile, pool).mean()) or 1.0
            jitter = max(least, ROUNDING_MARGIN * rounding * kappa / plan.shift)
            pivoting = PivotedCholesky(profile, pool, jitter, task.seed, weight, least)
            with threaded_blas():
                pivoting.extend(plan.n_centers)
                factor, pivoting.factor = pivoting.factor, None
                factor *= task.xp.asarray(np.sqrt(weight))
                # Directions that the pool barely shows are uncertain by what one of its rows leaves unexplained.
                doubt = 3 * pivoting.residual * (task.size.rows / len(pool) - 1)
                step = len(pool) if task.size.device else max(512, int(2 * PIECE_FLOPS / len(factor) ** 2))
                pieces = (factor[:, start : start + step] for start in range(0, len(pool), step))
                gram = add_to_diagonal(sum(piece @ piece.T for piece in pieces), plan.shift + doubt)
                factor = None  # frees it before the factorisations
                return pivoting.landmarks(), inverse_cholesky(gram)

        return task.team.decide(choose)

    @cached_property
    def _scan(self) -> tuple[Array, Array]:
        """Many rows, and how much each deserves a place in the pool. Outliers are rare, but each needs a centre."""
        task, team, profile = self.task, self.task.team, self.task.profile
        assert profile is not None
        wanted = task.settings.n_centers
        rows = np.sort(
            task.data.draw(
                task.seed, max(min(SCAN_ROWS, task.limit // 400), 8 * wanted if isinstance(wanted, int) else 0)
            )
        )
        landmarks = team.decide(lambda: self.uniform(SCAN_RANK))
        step, unexplained = 2**17 if task.size.device else 2**11, np.zeros(len(rows))

        def scan(start: int) -> None:
            x = task.geometry(task.data.take(rows[start : start + step], task.xp).x)
            features = landmarks.features(profile, x)
            unexplained[start : start + step] = to_host(diagonal(profile, x) - squared_norms(features))

        list(in_order(scan, team.mine(range(0, len(rows), step)), not task.size.device))
        # A low power finds the outliers, yet keeps the weights even enough to estimate ΦᵀWΦ.
        return rows, team.sum(unexplained).clip(1e-12) ** 0.3
