"""The threshold of the paper's Theorems 2.2 and 2.3."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

CONDITIONS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "r": ("r > 0", lambda r: r > 0),
    "s": ("0 < s ≤ 1", lambda s: 0 < s <= 1),
    "D": ("D ≥ 1", lambda D: D >= 1),
    "M": ("M > 0", lambda M: M > 0),
    "gamma": ("0 < gamma < 1", lambda gamma: 0 < gamma < 1),
    "tau": ("tau > 3/2", lambda tau: tau > 1.5),
}


@dataclass(frozen=True, kw_only=True)
class Discrepancy:
    """Stop at the first m ≥ 0 with ‖y − K_n α_m‖_Kn ≤ τ M √κ (4 D log(6/γ) / √n)^((2r+1)/(2r+s)).

    r is the target's regularity, and s and D bound the effective dimension: N(λ) ≤ D² (λ/κ)^(−s).
    M bounds |y|, or is the noise's Bernstein constant, in y's own units. The rate holds with probability 1 − 3γ.
    Any of s, D and M left as None is estimated from the data, which voids the guarantee.
    """

    r: float = 0.5
    s: float | None = None
    D: float | None = None
    M: float | None = None
    gamma: float = 0.1
    tau: float = 2.0

    def __post_init__(self) -> None:
        for name, (condition, holds) in CONDITIONS.items():
            value: Any = getattr(self, name)
            estimated = value is None and name in ("s", "D", "M")
            if not (estimated or (isinstance(value, (int, float, np.number)) and holds(value) and value < 1e300)):
                raise ValueError(f"Discrepancy needs {condition}, but {name}={value!r}")

    def check(self, n: int, unlabelled: bool) -> None:
        """Refuse constants that the theorem does not cover, for `n` labelled rows."""
        if self.r < 0.5 and not unlabelled:
            raise ValueError(f"Discrepancy needs r ≥ 1/2, but r={self.r}. A smaller r needs X_unlabeled (Theorem 2.3).")
        if self.s is not None and self.r + self.s < 0.5:
            raise ValueError(f"Discrepancy needs r + s ≥ 1/2, but r={self.r} and s={self.s}")
        if self._base(n) > 1:
            raise ValueError(
                f"Discrepancy needs 4 D log(6/gamma) ≤ √n. With D={self.D or 1:.3g} and gamma={self.gamma} that takes "
                f"n ≥ {math.ceil(self._base(1) ** 2)}, but n={n}. Use stopping='auto'."
            )

    def threshold(self, n: int, kappa: float = 1.0) -> float:
        """Λ for `n` labelled rows and a kernel with k(x, x) ≤ `kappa`."""
        if self.s is None or self.D is None or self.M is None:
            raise ValueError("The threshold needs s, D and M. `effective_dimension` estimates s and D.")
        return float(self.tau * self.M * kappa**0.5 * self._base(n) ** ((2 * self.r + 1) / (2 * self.r + self.s)))

    def unlabeled_needed(self, n: int) -> int:
        """How many unlabelled rows Theorem 2.3's rate needs beside `n` labelled ones."""
        if self.s is None or self.D is None:
            raise ValueError("The count needs s and D. A fitted model has them in `stopping_`.")
        total: float = n * self._base(n) ** (-2 * max(1 - 2 * self.r, 0) / (2 * self.r + self.s))
        return max(math.ceil(total) - n, 0)

    def _base(self, n: int) -> float:
        return 4 * (self.D or 1) * math.log(6 / self.gamma) / math.sqrt(n)
