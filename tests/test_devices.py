"""GPUs, memory limits and launchers as clusters really present them."""

import os
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest

from gpucg.backends import devices, limits
from gpucg.runtime import mpi
from gpucg_kernels.arrays import beside, cholesky
from tests.standins import fake_cuda
from tests.test_mpi import MPIEXEC, launch

MB = 2**20


def test_cholesky_raises_on_a_device_as_on_the_host(cupy):
    matrices = np.array([[[4.0, 2], [2, 5]], [[1, 2], [2, 1]]])
    assert np.allclose(cholesky(cupy.asarray(matrices[0])).get(), [[2, 0], [1, 2]])
    cupy.linalg.cholesky(cupy.asarray(matrices))  # says nothing
    for indefinite in (matrices, cupy.asarray(matrices), cupy.asarray(matrices[1])):
        with pytest.raises(np.linalg.LinAlgError):
            cholesky(indefinite)


def test_work_beside_an_array_is_on_its_device(stand_in):
    with stand_in.cuda.Device(1):
        x = stand_in.ones(3)
    with pytest.raises(ValueError, match="on device 1 was used on device 0"):
        x + 1
    with beside(x), beside(np.ones(3)):
        assert (x + 1).device.id == 1
    assert stand_in.cuda.Device().id == 0


@pytest.mark.usefixtures("stand_in")
def test_older_gpus_are_told_what_will_run():
    with fake_cuda(capability=70):
        assert "extra `cuda12`" in devices.obstacle("cupy")
        assert "`cuda13`" not in devices.obstacle("cupy")
    with fake_cuda(capability=75):
        assert "capability 8.0" in devices.obstacle("triton")
        assert devices.obstacle("keops") is None


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/slurm/job/task",
            {
                "slurm/job/task/memory.max": "max",
                "slurm/job/memory.max": 100 * MB,
                "slurm/job/memory.stat": f"anon {30 * MB}\nfile {60 * MB}\nshmem 0",
            },
        ),
        (
            "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n0::/",  # a container sees its own group as the root
            {"memory/memory.limit_in_bytes": 100 * MB, "memory/memory.stat": f"cache {60 * MB}\ntotal_rss {30 * MB}"},
        ),
    ],
    ids=["v2", "v1"],
)
def test_free_memory_heeds_cgroups(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "membership")
    assert devices.free_memory(np) == 70 * MB


@pytest.mark.parametrize("job", [{"MEM_PER_NODE": "100"}, {"MEM_PER_CPU": "25", "CPUS_ON_NODE": "4"}], ids=str)
def test_free_memory_heeds_slurm(monkeypatch, job):
    monkeypatch.setattr(limits, "_own_bytes", lambda: 30 * MB)
    with mock.patch.dict(os.environ, {f"SLURM_{name}": value for name, value in job.items()}):
        assert devices.free_memory(np) == 70 * MB
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")  # --mem=0 asks for the whole node
    assert devices.free_memory(np) > 100 * MB


def test_a_slurm_step_is_a_launch_but_its_interactive_shell_is_not(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setattr(psutil.Process, "terminal", lambda _: None)
    with pytest.warns(UserWarning, match="single process"):
        assert mpi.launched_world() is None
    with mock.patch.dict(os.environ, SLURM_PROCID="1"), pytest.raises(RuntimeError, match="one of 4 ranks"):
        mpi.launched_world()
    monkeypatch.setenv("PMI_SIZE", "4")
    monkeypatch.setattr(psutil.Process, "terminal", lambda _: "/dev/pts/0")
    assert mpi.launched_world() is None
    for mpiexec in ("OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS"):
        with mock.patch.dict(os.environ, {mpiexec: "4"}), pytest.raises(RuntimeError, match="one of 4 ranks"):
            mpi.launched_world()


@pytest.mark.parametrize(("version", "believed"), [((4, 1, 6), False), ((5, 0, 0), True)])
def test_open_mpi_is_believed_about_cuda_from_version_five(monkeypatch, version, believed):
    library = SimpleNamespace(get_vendor=lambda: ("Open MPI", version), __file__="")
    monkeypatch.setitem(sys.modules, "mpi4py", SimpleNamespace(MPI=library))
    monkeypatch.setattr("ctypes.CDLL", lambda _: SimpleNamespace(MPIX_Query_cuda_support=lambda: 1))
    assert mpi._cuda_aware.__wrapped__() == believed


RANKS_ON_TWO_GPUS = """
import numpy as np
from mpi4py import MPI
from gpucg.runtime.mpi import MPICommunicator
from tests.standins import fake_cuda

for chosen, expected, sharers in (([0, 0, 0], [0, 1, 0], [2, 1, 2]), ([1, 0, 0], [1, 0, 0], [1, 2, 2])):
    with fake_cuda() as cupy:
        cupy.cuda.Device(chosen[MPI.COMM_WORLD.rank]).use()
        ranks = MPICommunicator(MPI.COMM_WORLD)
        assert ranks.gather(cupy.cuda.Device().id) == expected
        assert ranks.gather(ranks.sharers(cupy)) == sharers
        assert ranks.sharers(np) == 3
"""


RANKS_THAT_DIFFER = """
import warnings
from mpi4py import MPI
from gpucg import KernelCGRegressor
from gpucg.backends import verdicts
from tests.reference import problem, relative
from tests.standins import fake_cuda

warnings.simplefilter("ignore")
(X, y, Xt, _), rank = problem(300), MPI.COMM_WORLD.rank
options = {"stopping": 2, "lengthscale": 2, "dtype": "float32"}
expected = KernelCGRegressor(backend="numpy", **options).fit(X, y).dual_coef_
for capability, fault in ((90, "it crashed"), (80, None)):
    with fake_cuda(capability if rank else 90):
        verdicts.fault = lambda *_: fault if rank else None
        model = KernelCGRegressor(comm=MPI.COMM_WORLD, **options).fit(X, y)
    assert model.backend_ == "keops"
    assert relative(model.dual_coef_, expected) < 1e-4
"""


@pytest.mark.skipif(not MPIEXEC, reason="needs the mpich wheel")
@pytest.mark.parametrize(
    ("ranks", "script"),
    [(3, RANKS_ON_TWO_GPUS), (2, RANKS_THAT_DIFFER)],
    ids=["spread unless the user placed them", "come to one engine"],
)
def test_ranks_on_gpus(stand_in, ranks, script):
    result = launch(ranks, sys.executable, "-c", script)
    assert result.returncode == 0, result.stderr
