"""Where a fit runs and within what limits, and the one way in which it decides anything."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, TypeVar

from gpucg.backends.devices import array_module, free_memory
from gpucg.runtime.communicator import Communicator
from gpucg.runtime.journal import Entry, Journal, ReplayError
from gpucg.runtime.progress import Display
from gpucg.runtime.records import pack, unpack
from gpucg_kernels.threads import in_order, thread_count

T = TypeVar("T")
U = TypeVar("U")

USABLE_MEMORY = 0.8
"""The part of the free memory that a fit may take."""
NO_LIMIT = 2**62


@dataclass(frozen=True)
class Runtime:
    backend: str
    xp: ModuleType
    comm: Communicator
    journal: Journal | None
    display: Display
    began: float
    """On the monotonic clock."""
    seconds_allowed: float
    """Infinite unless the user set a time."""
    memory_limit: int
    """The user's. Sizes that shape the model follow it alone, since free memory varies from run to run."""
    budget: int
    """The bytes that each rank may use: that limit, or less if less is free."""
    threads: int
    """The leader's."""
    scope: str = ""

    @classmethod
    def start(
        cls,
        backend: str = "auto",
        comm: Communicator | None = None,
        journal: Journal | None = None,
        verbose: bool = False,
        max_time: float | None = None,
        max_memory: int | None = None,
    ) -> "Runtime":
        began, seconds = time.monotonic(), max_time or math.inf
        xp, comm, limit = array_module(backend), comm or Communicator(), max_memory or NO_LIMIT
        free = int(USABLE_MEMORY * free_memory(xp)) // comm.sharers(xp)
        budget = min(comm.gather(min(free, limit)))
        display = Display(verbose and comm.leads)
        return cls(backend, xp, comm, journal, display, began, seconds, limit, budget, comm.broadcast(thread_count))

    @property
    def on_device(self) -> bool:
        return self.xp.__name__ != "numpy"

    @property
    def timed(self) -> bool:
        return self.seconds_allowed < math.inf

    @property
    def seconds_left(self) -> float:
        return self.began + self.seconds_allowed - time.monotonic()

    @property
    def most_drawn(self) -> int:
        """How many rows may be drawn at random. NumPy may shuffle 50 row numbers for each one that it draws."""
        return self.memory_limit // 400

    def within(self, scope: str) -> "Runtime":
        """The same, for a stage that runs more than once and so needs keys of its own."""
        return replace(self, scope=f"{self.scope}{scope}/")

    def hurried(self, share: float) -> "Runtime":
        """For one of several stages, which may take that share of the time that is left."""
        return replace(self, began=time.monotonic(), seconds_allowed=min(share, 1) * self.seconds_left)

    def alone(self) -> "Runtime":
        """For a small fit that one rank makes by itself, silently and from start to end."""
        return replace(self, comm=Communicator(), journal=None, display=Display(False, False), seconds_allowed=math.inf)

    def decide(
        self, key: str, kind: Any, decision: Callable[[], T], context: dict[str, Any] | None = None, urgent: bool = True
    ) -> T:
        """A value of that `kind` that all ranks share, and that a resumed fit replays.

        Every rank calls `decision`, and all take the leader's result. `context` holds what cannot be recorded.
        """
        if self.journal is None and self.comm.shard.count == 1:
            return decision()

        def compute() -> Entry:
            own = decision()
            return self.comm.broadcast(lambda: pack(own, kind))

        entry = self.recall(key, compute, urgent)
        try:
            value: T = unpack(entry, kind, context)
        except (KeyError, TypeError, ValueError) as error:
            raise ReplayError(f"its entry {self.scope + key!r} cannot be read") from error
        return value

    def recall(self, key: str, compute: Callable[[], Entry], urgent: bool = False) -> Entry:
        """Arrays that the ranks compute together, unless an earlier run recorded them."""
        journal, key = self.journal, self.scope + key
        if journal is None:
            return compute()
        entry = self.comm.broadcast(lambda: _find(journal, key))
        if isinstance(entry, ReplayError):
            raise entry
        if entry is None:
            entry = compute()
            if self.comm.leads:
                journal.record(key, entry, urgent)
        return entry

    def map(self, function: Callable[[T], U], items: Sequence[T], threaded: bool = True) -> list[U]:
        """Each item is computed once, on some thread of some rank, and every rank gets all the results."""
        own = list(in_order(function, self.comm.mine(items), threaded and not self.on_device))
        return [result for results in self.comm.gather(own) for result in results]


def _find(journal: Journal, key: str) -> Entry | ReplayError | None:
    """An error is returned, so that every rank can raise it."""
    try:
        return journal.find(key)
    except ReplayError as error:
        return error
