"""The processes that share one fit. This base class is a single process."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import TypeVar

from gpucg_kernels.arrays import Array
from gpucg_kernels.problem import Shard

T = TypeVar("T")


class Communicator:
    shard = Shard()

    @property
    def leads(self) -> bool:
        return self.shard.index == 0

    def mine(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.shard.of(len(items))]

    def sum(self, array: Array) -> Array:
        """The sum of every rank's `array`, which may be overwritten."""
        return array

    def broadcast(self, compute: Callable[[], T]) -> T:
        """Only the leader calls `compute`, and all get its result."""
        return compute()

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`."""
        return [value]

    def sharers(self, xp: ModuleType) -> int:
        """How many ranks divide the memory of this rank's arrays: its host's, or its GPU's. All ranks must ask."""
        return 1

    def working(self) -> AbstractContextManager[None]:
        """Surrounds work that the ranks do together."""
        return nullcontext()
