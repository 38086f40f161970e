"""The processes that share one fit. This base class is a team of one."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from gpucg_kernels.arrays import Array
from gpucg_kernels.problem import Share

T = TypeVar("T")


class Team:
    share = Share()
    neighbours = 1
    """How many members divide this host's memory."""

    @property
    def leads(self) -> bool:
        return self.share.index == 0

    def mine(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.share.of(len(items))]

    def sum(self, array: Array) -> Array:
        """The sum of every member's `array`, which may be overwritten."""
        return array

    def agree(self, value: T) -> T:
        """The leader's `value`."""
        return value

    def decide(self, decision: Callable[[], T]) -> T:
        """Only the leader calls `decision`, and all get its result."""
        return decision()

    def gather(self, value: T) -> list[T]:
        """Every member's `value`."""
        return [value]

    def working(self) -> AbstractContextManager[None]:
        """Surrounds work that the members do together."""
        return nullcontext()
