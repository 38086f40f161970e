"""What is asked of the kernel, and what is learned."""

from dataclasses import dataclass
from typing import Any

from gpucg.operators.inputs import find_profile
from gpucg.operators.kinds import AnyKernel
from gpucg_kernels.formulas import PROFILES, Profile


@dataclass(frozen=True)
class KernelRequest:
    family: str | Profile = "auto"
    lengthscale: Any = "auto"
    standardize: bool = True
    degree: int = 3
    coef0: float = 1.0
    forward: bool = False
    """Whether the rows are in time order, and later ones are to be predicted from earlier ones."""
    dense_points: bool = False
    """Whether the solver needs them, so that a dense X must not be held as a sparse one."""
    may_interpolate: bool = False
    """Whether the solver could use a ridge that needs float64, should the targets prove exact."""

    @property
    def families(self) -> list[Profile]:
        if self.family == "auto":
            return list(PROFILES.values())
        return [find_profile(self.family, self.degree, self.coef0)]

    @property
    def learns_scales(self) -> bool:
        return isinstance(self.lengthscale, str)


@dataclass(frozen=True)
class LearnedKernel:
    kernel: AnyKernel
    ridge: float | None = None
    """The one learned with the length scales, as a fraction of k(x, x)."""
    effort: float = 1.0
    exact: bool = False
    """Whether the targets are so exact that this ridge must be used as it is, in float64."""
