"""A communicator of MPI ranks. Nothing else in gpucg touches MPI."""

import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import psutil

from gpucg.runtime.communicator import Communicator
from gpucg_kernels.arrays import Array, namespace, on_device, to_host
from gpucg_kernels.problem import Shard
from gpucg_kernels.threads import thread_cap, thread_count

T = TypeVar("T")

GRACE_SECONDS = 3
"""How long a rank that has failed waits for the others to fail too, before it ends the job."""
MPIEXEC_SIZES = ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
SLURM_SIZE = "SLURM_STEP_NUM_TASKS"


def launched_world() -> Any:
    """MPI's world if this process was launched as one of several ranks, else None."""
    sizes = _launch_sizes()
    if not sizes:
        return None
    try:
        return _world(max(sizes.values()))
    except RuntimeError as error:
        # Whatever a step's first task starts, such as a notebook, inherits its count. Any other tasks will object.
        if list(sizes) != [SLURM_SIZE] or os.environ.get("SLURM_PROCID", "0") != "0":
            raise
        warnings.warn(f"Running as a single process. {error}", stacklevel=2)
        return None


def _launch_sizes() -> dict[str, int]:
    """The launchers' variables that count several ranks."""
    # The shell of `srun --pty` has a whole step's variables, and a terminal, which the step's real tasks lack.
    at_prompt = SLURM_SIZE in os.environ and psutil.Process().terminal() is not None
    from_hydra = "MPI_LOCALNRANKS" in os.environ
    names = MPIEXEC_SIZES if at_prompt and not from_hydra else (*MPIEXEC_SIZES, "PMI_SIZE", SLURM_SIZE)
    return {name: size for name in names if (size := int(os.environ.get(name, 1))) > 1}


def _world(launched: int) -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            f"This is one of {launched} ranks, which needs MPI. Install gpucg with its extra `mpi`. ({error})"
        ) from error
    if MPI.COMM_WORLD.size == 1:
        raise RuntimeError(
            f"This is one of {launched} ranks, but its MPI library sees only one. Launch with the mpiexec of the "
            "library that mpi4py loads, or give srun the matching --mpi= option."
        )
    return MPI.COMM_WORLD


_communicators: list[tuple[Any, Communicator]] = []


def communicator_of(comm: Any) -> Communicator:
    """One communicator per communicator, since making one is collective and must not be repeated by a lone rank."""
    if comm is None or comm.size == 1:
        return Communicator()
    if not any(known is comm for known, _ in _communicators):
        _communicators.append((comm, MPICommunicator(comm)))
    return next(communicator for known, communicator in _communicators if known is comm)


@cache
def _cuda_aware() -> bool:
    """Whether MPI takes device buffers. Asking a library that does not would crash it, so only a clear yes counts."""
    import ctypes

    from mpi4py import MPI

    if setting := os.environ.get("GPUCG_CUDA_AWARE_MPI"):
        return setting == "1"
    vendor, version = MPI.get_vendor()
    if vendor == "Open MPI" and version < (5,):  # it says yes if it was built for CUDA, whatever transport is in use
        return False
    query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
    return bool(query and query())


def _spread_over_gpus(host: Any) -> None:
    """Give each rank the GPU of its number, unless the user has placed any rank of this host, or its arrays."""
    untouched = None
    with suppress(Exception):  # if CUDA is absent or broken, choosing the backend will say so
        cupy = import_module("cupy")
        if cupy.cuda.Device().id == 0 and not cupy.get_default_memory_pool().used_bytes():
            untouched = cupy.cuda.Device().pci_bus_id
    if set(host.allgather(untouched)) == {untouched} and untouched:
        cupy.cuda.Device(host.rank % cupy.cuda.runtime.getDeviceCount()).use()


class MPICommunicator(Communicator):
    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI
        from mpi4py.util import pkl5

        self.shard, self._comm, self._in_place = Shard(comm.rank, comm.size), comm, MPI.IN_PLACE
        self._objects, self._alarm = pkl5.Intracomm(comm), comm.Dup()  # pkl5 lifts the 2 GB limit on messages
        self._host = host = comm.Split_type(MPI.COMM_TYPE_SHARED)
        # Ranks that the launcher bound to cores of their own keep them all, and those on the same cores divide them.
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        self._threads = max(
            1, thread_count() // (1 if "OMP_NUM_THREADS" in os.environ else host.allgather(cores).count(cores))
        )
        _spread_over_gpus(host)
        self._common_failure: BaseException | None = None

    def sum(self, array: Array) -> Array:
        xp = namespace(array)
        if on_device(array) and not _cuda_aware():
            return xp.asarray(self.sum(to_host(array)))
        array = xp.ascontiguousarray(array)
        if xp is not np:
            xp.cuda.get_current_stream().synchronize()  # MPI knows nothing of streams
        self._comm.Allreduce(self._in_place, array)
        return array

    def broadcast(self, compute: Callable[[], T]) -> T:
        result: T = self._objects.bcast(compute() if self.leads else None)
        return result

    def gather(self, value: T) -> list[T]:
        return list(self._comm.allgather(value))

    def sharers(self, xp: ModuleType) -> int:
        memory = "host" if xp is np else xp.cuda.Device().pci_bus_id
        return list(self._host.allgather(memory)).count(memory)

    @contextmanager
    def working(self) -> Iterator[None]:
        """If every rank fails, each raises as usual. Otherwise the rest would wait for ever, so the job is ended."""
        token = thread_cap.set(self._threads)
        try:
            yield
        except BaseException as error:
            if error is not self._common_failure and not self._all_failed():
                cause = "".join(traceback.format_exception_only(error)).strip()
                print(f"gpucg: error on rank {self.shard.index}: {cause}", file=sys.stderr, flush=True)
                time.sleep(0.2)  # lets the launcher pass the message on
                self._comm.Abort(1)
            self._common_failure = error
            raise
        finally:
            thread_cap.reset(token)

    def _all_failed(self) -> bool:
        request, deadline = self._alarm.Ibarrier(), time.monotonic() + GRACE_SECONDS
        while not (arrived := request.Test()) and time.monotonic() < deadline:
            time.sleep(0.01)
        return bool(arrived)
