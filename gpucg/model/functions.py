"""The functions that a model may hold."""

from typing import Annotated, TypeAlias

from pydantic import Field

from gpucg.model.expansion import Expansion
from gpucg.model.mosaic import Mosaic

Function: TypeAlias = Annotated[Expansion | Mosaic, Field(discriminator="kind")]
