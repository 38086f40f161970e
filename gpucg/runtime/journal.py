"""Resume a fit by replaying it. A fit is deterministic, so only its slow results and its decisions need keeping."""

from typing import Protocol

from gpucg_kernels.arrays import Array

Entry = dict[str, Array]


class ReplayError(RuntimeError):
    """What a journal holds does not belong to this fit."""


class Journal(Protocol):
    """Only the leading rank calls these."""

    def find(self, key: str) -> Entry | None:
        """What an earlier run recorded under `key`, on the host."""
        ...

    def record(self, key: str, entry: Entry, urgent: bool) -> None:
        """Keep the values that these host or device arrays have now. Entries last in the order of their recording."""
        ...
