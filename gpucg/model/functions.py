"""The functions that a model may hold."""

from typing import TypeAlias

from gpucg.model.expansion import Expansion

Function: TypeAlias = Expansion
