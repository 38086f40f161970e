"""One thread that does slow input and output in order, while the fit goes on."""

import os
import threading
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue


class Errand:
    """A call that is made after all earlier errands.

    Unlike an executor's future it takes no lock, so a signal handler may start one and wait for it.
    """

    def __init__(self, call: Callable[[], object]) -> None:
        self._call = call
        self._outcome = SimpleQueue[Exception | None]()
        _errands(os.getpid()).put(self)

    @property
    def done(self) -> bool:
        return not self._outcome.empty()

    def wait(self) -> None:
        """Raises what the call raised. Wait only once."""
        if error := self._outcome.get():
            raise error

    def run(self) -> None:
        try:
            self._call()
        except Exception as error:
            self._outcome.put(error)
        else:
            self._outcome.put(None)
        finally:
            del self._call  # which may hold large arrays


@cache
def _errands(process: int) -> SimpleQueue[Errand]:
    """A forked process gets a thread of its own."""
    errands = SimpleQueue[Errand]()

    def serve() -> None:
        while True:
            errands.get().run()

    threading.Thread(target=serve, name="gpucg-background", daemon=True).start()
    return errands
