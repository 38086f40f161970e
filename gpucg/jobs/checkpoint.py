"""A fit's journal on disk: numbered segments, each written once and atomically."""

import time
import zipfile
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path

import numpy as np

from gpucg.files import replacing
from gpucg.fitting.journal import Entry
from gpucg.runtime.communicator import Communicator

MOST_PENDING_BYTES = 2**28


class Checkpoint:
    """Only the communicator's leader touches the files, so a job may resume with any number of ranks."""

    def __init__(self, folder: Path, seconds: float, communicator: Communicator) -> None:
        self.folder, self.seconds, self.communicator = folder, seconds, communicator
        self._segments = 0
        self._unread: deque[Entry] = deque()
        self._read: list[Entry] = []
        self._pending: list[Entry] = []
        self._replaying, self._saved = True, time.monotonic()

    def recall(self, compute: Callable[[], Entry]) -> Entry:
        if self._replaying:
            if (entry := self.communicator.decide(self._next)) is not None:
                return entry
            self._stop_replaying()
        entry = compute()
        if self.communicator.leads:
            self._pending.append(entry)
            size = sum(array.nbytes for pending in self._pending for array in pending.values())
            # Decisions are saved at once: they may depend on timing, so they could come out otherwise next time.
            if "json" in entry or time.monotonic() - self._saved >= self.seconds or size > MOST_PENDING_BYTES:
                self.save()
        return entry

    def rewind(self) -> None:
        if self._replaying and self.communicator.leads:
            self._segments, self._pending = self._segments - 1, self._read[:-1]
        self._stop_replaying()

    def save(self) -> None:
        """Safe to call from a signal handler, even one that interrupts it: the same segment is written again."""
        if pending := self._pending:
            arrays = {f"{index}.{name}": array for index, entry in enumerate(pending) for name, array in entry.items()}
            with replacing(self._path(self._segments)) as file:
                np.savez(file, **arrays)
            self._segments, self._pending, self._saved = self._segments + 1, [], time.monotonic()

    def _path(self, segment: int) -> Path:
        return self.folder / f"{segment:06}.npz"

    def _next(self) -> Entry | None:
        if not self._unread:
            entries: dict[str, Entry] = defaultdict(dict)
            try:
                with open(self._path(self._segments), "rb") as file:
                    for key, array in np.load(file, allow_pickle=False).items():
                        index, name = key.split(".")
                        entries[index][name] = array
            except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):  # what is damaged is computed again
                return None
            self._segments, self._unread, self._read = self._segments + 1, deque(entries.values()), []
        self._read.append(self._unread.popleft())
        return self._read[-1]

    def _stop_replaying(self) -> None:
        self._replaying, self._read = False, []
        for path in sorted(self.folder.glob("*.npz"), reverse=True) if self.communicator.leads else ():
            if path >= self._path(self._segments):
                path.unlink()
