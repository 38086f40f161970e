"""The kernels that a record may hold."""

from typing import Annotated, TypeAlias

from pydantic import Field

from gpucg.operators.lazy import LazyKernel, LinearKernel
from gpucg.operators.stored import StoredKernel
from gpucg.operators.sums import SumKernel
from gpucg.operators.uncentred import UncentredKernel

AnyKernel: TypeAlias = Annotated[
    LazyKernel | LinearKernel | SumKernel | UncentredKernel | StoredKernel, Field(discriminator="kind")
]
