"""Two single-threaded MPI ranks against one. The data are make_friedman1's, unless a part says otherwise."""

import json
import os
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.common import Row, Split, friedman, peak_memory, terrain, timed
from bench.runner import run_parts
from gpucg import KernelCGRegressor


def on_each_rank(folder: str, settings: str) -> None:
    from mpi4py import MPI

    class Counting(MPI.Intracomm):  # type: ignore[misc]
        sent = 0

        def Allreduce(self, source: Any, target: Any) -> None:
            Counting.sent += target.nbytes
            super().Allreduce(source, target)

    comm, (X, y) = Counting(MPI.COMM_WORLD), (np.load(f"{folder}/{name}.npy", mmap_mode="r") for name in "Xy")
    KernelCGRegressor(lengthscale=1).fit(X[:2000], y[:2000])  # loads the compiled kernel
    model = KernelCGRegressor(**json.loads(settings), comm=comm)
    comm.Barrier()
    seconds, memory = timed(partial(peak_memory, partial(model.fit, X, y)))
    memory = max(comm.allgather(memory))
    if comm.rank == 0:
        print(json.dumps({"seconds": seconds, "memory": memory, "passes": model.n_passes_, "sent": Counting.sent}))


def compare(split: Split, **settings: Any) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        for name, array in zip("Xy", split, strict=False):
            np.save(f"{folder}/{name}.npy", array)
        script = [
            sys.executable,
            "-c",
            "import sys, bench.ranks; bench.ranks.on_each_rank(*sys.argv[1:])",
            folder,
            json.dumps(settings),
        ]
        launch, environment = str(Path(sys.executable).with_name("mpiexec")), os.environ | {"OMP_NUM_THREADS": "1"}
        return [json.loads(subprocess.check_output([launch, "-n", ranks, *script], env=environment)) for ranks in "12"]


def traffic(run: dict[str, float]) -> str:
    return f"{run['passes']} passes, {run['sent'] / run['passes'] / 1e6:.2f} MB reduced in each"


def speed(options: Namespace) -> Iterator[Row]:
    """Full-kernel fits at n = 100,000."""
    cases: dict[str, dict[str, Any]] = {
        "defaults": {"solver": "preconditioned"},
        "20 plain steps": {"stopping": 20, "lengthscale": 4},
    }
    for name, settings in list(cases.items())[options.toy :]:
        one, two = compare(friedman(3000 if options.toy else 100_000, 1), **settings)
        detail = f"{one['seconds']:.1f} s and {two['seconds']:.1f} s; {traffic(two)}"
        yield Row(f"{name}: speed-up", one["seconds"] / two["seconds"], ">= 1.8", detail)


def cells(options: Namespace) -> Iterator[Row]:
    """The local solver on a rough field of 1,000,000 rows."""
    one, two = compare(terrain(5000 if options.toy else 10**6), solver="local")
    yield Row(
        "speed-up", one["seconds"] / two["seconds"], ">= 1.9", f"{one['seconds']:.1f} s and {two['seconds']:.1f} s"
    )


def memory(options: Namespace) -> Iterator[Row]:
    """The projected solver at n = 10,000,000 with 500 centres."""
    one, two = compare(friedman(10**7, 1), n_centers=500)
    detail = f"{one['memory']:.0f} MB and {two['memory']:.0f} MB; {traffic(two)}"
    yield Row("memory per rank, two against one", two["memory"] / one["memory"], "<= 0.6", detail)


PARTS = {speed: 600, cells: 600, memory: 600}

if __name__ == "__main__":
    raise SystemExit(run_parts("ranks", __doc__, PARTS))
