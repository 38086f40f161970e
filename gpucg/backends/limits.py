"""Limits on host memory that psutil does not see: a container's, and a Slurm job's."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


class Hierarchy(NamedTuple):
    limit: str
    """The file that holds a group's limit."""
    held: tuple[str, str]
    """The entries of memory.stat that the kernel cannot reclaim, as it can cached files."""


HIERARCHIES = {
    "": Hierarchy("memory.max", ("anon", "shmem")),
    "memory": Hierarchy("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
"""Versions 2 and 1 of cgroups, by the name of their controller, which is also their folder."""


def headroom() -> Iterator[int]:
    """The bytes left under each limit on this process."""
    if megabytes := _slurm_megabytes():
        yield megabytes * 2**20 - _own_bytes()
    for folder, hierarchy in _groups():
        with suppress(OSError, ValueError):  # no such group, or a limit of "max"
            yield int((folder / hierarchy.limit).read_text()) - _held_bytes(folder, hierarchy)


def _slurm_megabytes() -> int:
    """The job's memory on this host, or 0 if it may use all. Some clusters enforce it without cgroups."""

    def number(name: str) -> int:
        return int(os.environ.get(f"SLURM_{name}") or 0)

    return number("MEM_PER_NODE") or number("MEM_PER_CPU") * number("CPUS_ON_NODE")


def _groups() -> Iterator[tuple[Path, Hierarchy]]:
    """This process's groups and all above them: Slurm limits the job, and not the task within it."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller in HIERARCHIES:
            group = Path(name.lstrip("/"))
            for level in (group, *group.parents):
                yield CGROUPS / controller / level, HIERARCHIES[controller]


def _held_bytes(folder: Path, hierarchy: Hierarchy) -> int:
    statistics = folder / "memory.stat"
    if not statistics.exists():
        return _own_bytes()
    entries = dict(line.split() for line in statistics.read_text().splitlines())
    return sum(int(entries.get(name, 0)) for name in hierarchy.held)


def _own_bytes() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))
