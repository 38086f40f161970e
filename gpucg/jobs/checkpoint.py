"""A fit's journal on disk: numbered segments, each written once and atomically."""

import time
import zipfile
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from gpucg.files import replacing
from gpucg.runtime.background import Errand
from gpucg.runtime.journal import Entry, ReplayError
from gpucg_kernels.arrays import Array, snapshot

MOST_PENDING_BYTES = 2**28
"""This much is gathered for a segment, and as much again may queue while a slow disk writes it."""
SEPARATOR = "|"
"""Between an entry's key and the name of one of its arrays."""
UNREADABLE = (OSError, EOFError, ValueError, zipfile.BadZipFile)


class Checkpoint:
    """Only the leading rank touches the files, so a job may resume with any number of ranks.

    Entries are copied from the device and written in the background, which alone touches `_pending` and `_segments`.
    """

    def __init__(self, folder: Path, seconds: float) -> None:
        self.folder, self.seconds = folder, seconds
        self._places: dict[str, Path] | None = None
        self._segments = 0
        self._pending: dict[str, Array] = {}
        self._queued: deque[tuple[Errand, int]] = deque()
        self._saved = time.monotonic()

    def find(self, key: str) -> Entry | None:
        try:
            if self._places is None:
                Errand(self._index).wait()
            if not self._places or key not in self._places:
                return None
            with open(self._places[key], "rb") as file, np.load(file, allow_pickle=False) as segment:
                start = key + SEPARATOR
                return {name.removeprefix(start): segment[name] for name in segment if name.startswith(start)}
        except UNREADABLE as error:
            raise ReplayError("it is damaged, or was written by another version") from error

    def record(self, key: str, entry: Entry, urgent: bool) -> None:
        while self._queued and (self._queued[0][0].done or self._queued_bytes > MOST_PENDING_BYTES):
            self._queued.popleft()[0].wait()  # a failure to write is raised here
        now = time.monotonic()
        due = urgent or now - self._saved >= self.seconds
        if due:
            self._saved = now
        copies = {key + SEPARATOR + name: snapshot(array) for name, array in entry.items()}
        size = sum(array.nbytes for array in entry.values())
        self._queued.append((Errand(partial(self._gather, copies, due)), size))

    def save(self) -> None:
        """Returns once all that was recorded is on disk. Safe to call from a signal handler."""
        Errand(self._write).wait()

    def clear(self) -> None:
        Errand(self._delete).wait()

    @property
    def _queued_bytes(self) -> int:
        return sum(size for _, size in self._queued)

    def _gather(self, copies: dict[str, Callable[[], Array]], due: bool) -> None:
        self._pending |= {name: fetch() for name, fetch in copies.items()}
        if due or sum(array.nbytes for array in self._pending.values()) > MOST_PENDING_BYTES:
            self._write()

    def _write(self) -> None:
        if self._pending:
            with replacing(self._path(self._segments)) as file:
                np.savez(file, **self._pending)
            self._segments, self._pending = self._segments + 1, {}

    def _delete(self) -> None:
        for path in sorted(self.folder.glob("*.npz"), reverse=True):
            path.unlink()
        self._places, self._segments, self._pending = {}, 0, {}

    def _path(self, segment: int) -> Path:
        return self.folder / f"{segment:06}.npz"

    def _index(self) -> None:
        places = {}
        self._segments = len(list(self.folder.glob("*.npz")))
        for path in map(self._path, range(self._segments)):
            with zipfile.ZipFile(path) as segment:
                for name in segment.namelist():
                    key, _ = name.split(SEPARATOR)
                    places[key] = path
        self._places = places
