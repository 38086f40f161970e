"""Show a fit's progress: a bar on a terminal, plain lines in a log."""

import logging
import sys
import time
from typing import Any

from tqdm import tqdm

logger = logging.getLogger("gpucg")
LINE_SECONDS = 10


class Display:
    def __init__(self, visible: bool, logged: bool = True) -> None:
        self.visible, self.logged = visible, logged
        self._bar: Any = None
        self._passes, self._expected, self._entries, self._status = 0, 1, 0.0, ""
        self._began = self._printed = 0.0

    def say(self, message: str) -> None:
        if self.logged:
            logger.info(message)
        if self.visible:
            tqdm.write(message, file=sys.stderr)

    def begin(self, expected_passes: int, entries_per_pass: float) -> None:
        self.end()
        self._passes, self._expected, self._entries, self._status = 0, expected_passes, entries_per_pass, "step 0"
        self._began = self._printed = time.monotonic()
        if self.visible and sys.stderr.isatty():
            self._bar = tqdm(total=1.0, bar_format="{bar:20} {desc}", leave=False)

    def step(self, step: int, passes: int, error: float) -> None:
        self._passes = passes
        self._expected = max(self._expected, int(1.2 * passes) + 1)
        self._status = f"step {step}" + (f", held-out RMSE {error**0.5:.4g}" if error else "")
        self._printed -= LINE_SECONDS * (step == 1)  # the first estimate should not wait
        self.within(0.0)

    def cells(self, done: int, cells: int) -> None:
        """For the local solver, whose `begin` counts cells in place of passes."""
        self._passes, self._status = done, f"cell {done:,} of {cells:,}"
        self.within(0.0)

    def within(self, fraction: float) -> None:
        """`fraction` of the current pass is done."""
        now, done = time.monotonic(), self._passes + fraction
        if not self._status:  # still setting up
            return
        if not self.visible or done < 0.01 or now - self._printed < (LINE_SECONDS if self._bar is None else 0.1):
            return
        self._printed, seconds = now, (now - self._began) / done
        left = tqdm.format_interval(seconds * max(self._expected - done, 0))
        speed = f", {self._entries / seconds / 1e9:.3g}e9 entries/s" if self._entries else ""
        text = f"{self._status}{speed}, about {left} left"
        if self._bar is None:
            print(text, file=sys.stderr, flush=True)
        else:
            self._bar.n = min(done / self._expected, 1.0)
            self._bar.set_description_str(text)

    def end(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar, self._status = None, ""
