"""Try GPU code in a process of its own, where a crash or a hang cannot reach the user's, and remember the verdict."""

import hashlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import cloudpickle
from filelock import FileLock

from gpucg.files import write_text

Trial = Callable[[Callable[[], None]], None]
"""Raises if it finds a fault. It calls its argument once the device works, since no fault before that is the code's."""

SECONDS = 120.0
"""A trial takes a few, but a cluster's first import of a library can be very slow."""
BEGUN = "gpucg: the trial has begun"
OUT_OF_MEMORY, KILLED = 75, -9
CHILD = f"""
import pickle, sys
try:
    pickle.load(sys.stdin.buffer)(lambda: print({BEGUN!r}, flush=True))
except MemoryError:
    sys.exit({OUT_OF_MEMORY})
"""
INTERRUPTED = (OUT_OF_MEMORY, KILLED, -signal.SIGINT, -signal.SIGTERM)
"""Exit statuses that say nothing of the code."""


def fault(subject: str, trial: Trial) -> str | None:
    """What `trial` finds wrong, or None. It runs once for each `subject`, whichever process asks first."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = Path(cache, "gpucg", "verdicts", f"{hashlib.sha256(subject.encode()).hexdigest()[:32]}.json")
    with suppress(OSError, ValueError, KeyError):
        return _recorded(path)
    with ExitStack() as stack:
        # The lock only saves work, so a folder that cannot be written or locked does without.
        with suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=2 * SECONDS))
        with suppress(OSError, ValueError, KeyError):
            return _recorded(path)
        found, conclusive = _run(trial)
        if conclusive:
            with suppress(OSError):
                write_text(path, json.dumps({"fault": found, "subject": subject}))
                return _recorded(path)
        return found


def _recorded(path: Path) -> str | None:
    found = json.loads(path.read_text())["fault"]
    return None if found is None else f"{found}. Delete {path} to try it again"


def _run(trial: Trial) -> tuple[str | None, bool]:
    """The fault, and whether another run should find the same."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-c", CHILD],
            input=cloudpickle.dumps(trial),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            timeout=SECONDS,
        )
    except subprocess.TimeoutExpired as expired:
        return f"it did not finish in {SECONDS:g} s", BEGUN.encode() in (expired.stdout or b"")
    if child.returncode == 0:
        return None, True
    if child.returncode in INTERRUPTED:
        return "it was stopped, or ran out of memory", False
    if child.returncode < 0:
        found = f"it crashed ({signal.strsignal(-child.returncode)})"
    else:
        found = child.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
    return found or f"it ended with status {child.returncode}", BEGUN.encode() in child.stdout
