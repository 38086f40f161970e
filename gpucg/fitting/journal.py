"""Resume a fit by replaying it. A fit is deterministic, so only its slow results and its choices need keeping."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from gpucg.operators.system import Image, System
from gpucg_kernels.arrays import Array, namespace, to_host

Entry = dict[str, Array]


class Journal(Protocol):
    def recall(self, compute: Callable[[], Entry]) -> Entry:
        """The next recorded entry if there is one. Otherwise compute it, and record it."""
        ...

    def rewind(self) -> None:
        """Discard the entry just recalled, and all after it."""
        ...


class Journalled:
    """A system whose products come from the journal for as long as it has them."""

    def __init__(self, system: System, journal: Journal) -> None:
        self.xp, self.rounding = namespace(system.rhs), system.rounding
        self.coefficients, self.read = system.coefficients, system.read
        self._system, self._journal = system, journal
        fresh = {"rhs": to_host(system.rhs)}
        # Other hardware rounds the set-up differently. If that changed the system, its old products are useless.
        recorded = journal.recall(lambda: fresh)["rhs"]
        alike = recorded.shape == fresh["rhs"].shape
        alike = alike and np.linalg.norm(recorded - fresh["rhs"]) <= 1e-3 * np.linalg.norm(recorded)
        if not system.read(np.array(alike)):
            journal.rewind()
            recorded = journal.recall(lambda: fresh)["rhs"]
        self.rhs = self.xp.asarray(recorded)

    def apply(self, u: Array) -> Image:
        def compute() -> Entry:
            return {name: to_host(part) for name, part in self._system.apply(u)._asdict().items() if part is not None}

        return Image(**{name: self.xp.array(part) for name, part in self._journal.recall(compute).items()})
