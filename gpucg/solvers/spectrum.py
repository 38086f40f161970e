"""How much of a kernel a few landmarks explain, on the fit's own rows."""

from dataclasses import dataclass, field

import numpy as np

from gpucg.data.rows import Data, Sample, take
from gpucg.operators.landmarks import Landmarks, PivotedCholesky
from gpucg.operators.protocols import Kernel
from gpucg.runtime.runtime import Runtime
from gpucg_kernels.arrays import Array, move, squared_norms, to_host
from gpucg_kernels.threads import in_order

PROBED_RANK = 512
SCAN_RANK = 96


@dataclass(frozen=True)
class Spectrum:
    """It remembers what it has measured, since the policy and each attempt at a solve ask again."""

    kernel: Kernel
    data: Data
    sample: Sample
    """Random rows, as the kernel sees them."""
    seed: int
    _residuals: dict[int, tuple[float, float]] = field(default_factory=dict)
    _scans: dict[int, tuple[Array, Array]] = field(default_factory=dict)

    def landmarks(self, rank: int, jitter: float = 1e-8) -> Landmarks:
        pivoting = self._pivoting(rank, jitter)
        pivoting.extend(rank)
        return pivoting.landmarks()

    def unexplained(self, count: int) -> float:
        """How much of k(x, x) `count` landmarks would leave, going by the spectrum's decay over fewer."""
        rank = min(max(count // 4, 32), PROBED_RANK)
        if rank not in self._residuals:
            pivoting = self._pivoting(rank, 1e-8)
            pivoting.extend(rank // 2)
            halfway = pivoting.residual
            pivoting.extend(rank)
            self._residuals[rank] = halfway + 1e-300, pivoting.residual + 1e-300
        halfway, residual = self._residuals[rank]
        return float(residual * min(residual / halfway, 1) ** np.log2(count / rank))

    def scan(self, count: int, runtime: Runtime) -> tuple[Array, Array]:
        """Up to `count` rows, and how badly a few landmarks explain each. All ranks must call it."""
        if count not in self._scans:
            comm, rows = runtime.comm, np.sort(self.data.draw(self.seed, count))
            landmarks = comm.broadcast(lambda: self.landmarks(SCAN_RANK))
            step, unexplained = 2**17 if runtime.on_device else 2**11, np.zeros(len(rows))

            def measure(start: int) -> None:
                x = self.kernel.points(move(take(self.data.X, rows[start : start + step]), runtime.xp))
                explained = squared_norms(landmarks.features(self.kernel, x))
                unexplained[start : start + step] = to_host(self.kernel.diagonal(x) - explained)

            list(in_order(measure, comm.mine(range(0, len(rows), step)), not runtime.on_device))
            self._scans[count] = rows, comm.sum(unexplained).clip(1e-12)
        return self._scans[count]

    def _pivoting(self, rank: int, jitter: float) -> PivotedCholesky:
        return PivotedCholesky(self.kernel, self.sample.x[: 3 * rank + 256], jitter, self.seed)
