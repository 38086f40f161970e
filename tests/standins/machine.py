"""Two stand-in GPUs under CUDA 13, and counts of what they are asked to do."""

import threading
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace


class State(threading.local):
    """As in CUDA, a new thread begins on the first device, whichever its parent uses."""

    device = 0
    linalg = "ignore"

    def __init__(self):
        self.counts = Counter()
        """This thread's launches, uploads, uploaded_bytes, downloads and downloaded_bytes."""


state = State()


class Device:
    compute_capability = "90"
    mem_info = (2**33, 2**33)

    def __init__(self, number=None):
        self.id = state.device if number is None else number
        self.pci_bus_id = f"0000:0{self.id}:00.0"

    def __eq__(self, other):
        return self.id == other.id

    def __enter__(self):
        self._previous = state.device
        return self.use()

    def __exit__(self, *_):
        state.device = self._previous

    def use(self):
        state.device = self.id
        return self

    def synchronize(self):
        pass


class Stream:
    """Everything is done at once, so this also serves as an event."""

    def __init__(self, non_blocking=False):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def wait_event(self, event):
        pass

    def record(self):
        return self

    def synchronize(self):
        pass


def launch(kernels=1):
    if int(Device.compute_capability) < 75:
        raise RuntimeError("nvrtc: error: invalid value for --gpu-architecture (-arch)")
    state.counts.update({"launches": kernels, f"launches on {state.device}": kernels})


@contextmanager
def errstate(linalg):
    previous, state.linalg = state.linalg, linalg
    try:
        yield
    finally:
        state.linalg = previous


@contextmanager
def counting():
    """Gives a counter, which holds what this thread did in the block once it ends."""
    before, during = state.counts.copy(), Counter()
    yield during
    during.update(state.counts - before)


cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    get_current_stream=Stream,
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 2,
        getDeviceProperties=lambda _: {"name": b"stand-in"},
        driverGetVersion=lambda: 13000,
        runtimeGetVersion=lambda: 13000,
    ),
)
