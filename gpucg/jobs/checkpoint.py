"""A fit's journal on disk: numbered segments, each written once and atomically."""

import time
import zipfile
from pathlib import Path

import numpy as np

from gpucg.files import replacing
from gpucg.runtime.journal import Entry, ReplayError
from gpucg_kernels.arrays import to_host

MOST_PENDING_BYTES = 2**28
SEPARATOR = "|"
"""Between an entry's key and the name of one of its arrays."""
UNREADABLE = (OSError, EOFError, ValueError, zipfile.BadZipFile)


class Checkpoint:
    """Only the leading rank touches the files, so a job may resume with any number of ranks."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self.folder, self.seconds = folder, seconds
        self._places: dict[str, Path] | None = None
        self._segments = 0
        self._pending: dict[str, Entry] = {}
        self._saved = time.monotonic()

    def find(self, key: str) -> Entry | None:
        try:
            if self._places is None:
                self._places = self._index()
            if key not in self._places:
                return None
            with open(self._places[key], "rb") as file, np.load(file, allow_pickle=False) as segment:
                start = key + SEPARATOR
                return {name.removeprefix(start): segment[name] for name in segment if name.startswith(start)}
        except UNREADABLE as error:
            raise ReplayError("it is damaged, or was written by another version") from error

    def record(self, key: str, entry: Entry, urgent: bool) -> None:
        self._pending[key] = {name: to_host(array.copy()) for name, array in entry.items()}
        size = sum(array.nbytes for pending in self._pending.values() for array in pending.values())
        if urgent or time.monotonic() - self._saved >= self.seconds or size > MOST_PENDING_BYTES:
            self.save()

    def save(self) -> None:
        """Safe to call from a signal handler, even one that interrupts it: the same segment is written again."""
        if pending := self._pending:
            arrays = {key + SEPARATOR + name: array for key, entry in pending.items() for name, array in entry.items()}
            with replacing(self._path(self._segments)) as file:
                np.savez(file, **arrays)
            self._segments, self._pending, self._saved = self._segments + 1, {}, time.monotonic()

    def clear(self) -> None:
        for path in sorted(self.folder.glob("*.npz"), reverse=True):
            path.unlink()
        self._places, self._segments, self._pending = {}, 0, {}

    def _path(self, segment: int) -> Path:
        return self.folder / f"{segment:06}.npz"

    def _index(self) -> dict[str, Path]:
        places = {}
        self._segments = len(list(self.folder.glob("*.npz")))
        for path in map(self._path, range(self._segments)):
            with zipfile.ZipFile(path) as segment:
                for name in segment.namelist():
                    key, _ = name.split(SEPARATOR)
                    places[key] = path
        return places
