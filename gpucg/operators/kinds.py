"""The kernels that a record may hold."""

from typing import Annotated, TypeAlias

from pydantic import Field

from gpucg.operators.lazy import LazyKernel, LinearKernel
from gpucg.operators.stored import StoredKernel

AnyKernel: TypeAlias = Annotated[LazyKernel | LinearKernel | StoredKernel, Field(discriminator="kind")]
