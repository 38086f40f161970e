"""An output folder: who may write to it, what it holds already, and whether that may be replaced."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import gpucg
from gpucg.files import write_text
from gpucg.jobs.jobfile import JobError

RESULTS = ("metrics.json", "model.npz", "predictions.csv", "report.html", "leaderboard.csv")
"""The first is written last and holds the job's fingerprint, so it marks the others as complete."""


def to_json(value: Any, **options: Any) -> str:
    return json.dumps(value, default=lambda v: asdict(v) if is_dataclass(v) else str(v), **options)  # type: ignore[arg-type]


def fingerprint(value: Any) -> str:
    return hashlib.sha256(to_json(value, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system releases the lock when its process dies, however that happens."""
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        lock.acquire()
    except Timeout:
        raise JobError(f"Another run is using {folder}. Wait for it, or choose another --output.") from None
    except OSError as error:
        raise JobError(f"Cannot write to the output folder {folder}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


@dataclass(frozen=True)
class Folder:
    path: Path
    fingerprint: str

    @property
    def checkpoint(self) -> Path:
        return self.path / f"checkpoint-{fingerprint([self.fingerprint, gpucg.__version__])}"

    def finished(self) -> dict[str, Any] | None:
        """The metrics, if this very job has been completed here."""
        try:
            metrics: dict[str, Any] = json.loads((self.path / RESULTS[0]).read_bytes())
            whole = metrics["fingerprint"] == self.fingerprint and all(
                (self.path / name).exists() for name in metrics["files"]
            )
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return metrics if whole else None

    def claim(self, overwrite: bool) -> bool:
        """Refuse to replace another job's results. Returns whether there is a checkpoint to resume from."""
        present = [name for name in RESULTS if (self.path / name).exists()]
        if blocked := [name for name in present if not (self.path / name).is_file()]:
            raise JobError(f"Cannot write {self.path / blocked[0]}: it is not a file")
        if present and not overwrite and not (self.checkpoint / "writing").exists():
            raise JobError(
                f"{self.path} holds results ({', '.join(present)}) that are incomplete, or from another job or other "
                "data. Pass --overwrite to replace them, or choose another --output."
            )
        self.checkpoint.mkdir(parents=True, exist_ok=True)
        return any(self.checkpoint.glob("*.npz"))

    def has_only_other_checkpoints(self) -> bool:
        return any(self.path.glob("checkpoint-*/*.npz")) and not any(self.checkpoint.glob("*.npz"))

    @contextmanager
    def publishing(self, metrics: dict[str, Any]) -> Iterator[Path]:
        """Yields a place to write results. Earlier ones stay until all the new ones are ready."""
        staging = self.checkpoint / "results"
        staging.mkdir(exist_ok=True)
        yield staging
        metrics |= {
            "fingerprint": self.fingerprint,
            "files": [name for name in RESULTS[1:] if (staging / name).exists()],
        }
        write_text(staging / RESULTS[0], to_json(metrics, indent=2, allow_nan=False) + "\n")
        for marker in self.path.glob("checkpoint-*/writing"):
            marker.unlink()
        (self.checkpoint / "writing").touch()
        for name in RESULTS:
            (self.path / name).unlink(missing_ok=True)
        for name in [*metrics["files"], RESULTS[0]]:
            (staging / name).replace(self.path / name)
        for checkpoint in self.path.glob("checkpoint-" + "[0-9a-f]" * 16):
            shutil.rmtree(checkpoint)
