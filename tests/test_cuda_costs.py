"""What would keep a GPU waiting, counted on the stand-in: launches, transfers and bytes."""

import threading

import numpy as np
import pytest

from gpucg import KernelCGRegressor
from gpucg.backends.guard import Product
from gpucg.jobs import checkpoint
from gpucg.jobs.checkpoint import Checkpoint
from gpucg.operators import preconditioner
from gpucg.operators.geometry import Geometry
from gpucg.operators.landmarks import PivotedCholesky
from gpucg.operators.lazy import LazyKernel
from gpucg.operators.leaves import split_into_leaves
from gpucg.operators.linalg import inverse_cholesky
from gpucg.runtime.communicator import Communicator
from gpucg.solvers import projected
from gpucg_kernels.formulas import matern32
from gpucg_kernels.triton_engine import TritonEngine
from tests.reference import problem, relative
from tests.standins.machine import counting

FIXED = {"backend": "cupy", "lengthscale": 1, "dtype": "float32", "solver": "preconditioned"}


@pytest.mark.parametrize("shape", [(3, 300, 300), (700, 700)])
def test_a_factorisation_takes_a_few_launches_whatever_its_order(stand_in, random, shape):
    root = random.standard_normal(shape)
    matrices = root @ root.swapaxes(-1, -2) + np.eye(shape[-1])
    with counting() as counts:
        inverse = inverse_cholesky(stand_in.asarray(matrices))
    assert relative(inverse.get(), np.linalg.inv(np.linalg.cholesky(matrices))) < 1e-12
    assert counts["launches"] <= 3
    assert counts["downloads"] == 1


@pytest.mark.parametrize("indefinite", [False, True])
def test_the_preconditioner_is_built_in_float32_unless_that_fails(stand_in, monkeypatch, indefinite):
    X, y, Xt, _ = problem(700)
    expected, built = KernelCGRegressor(**FIXED | {"backend": "numpy"}).fit(X, y), []

    def factorise(matrices):
        if matrices.ndim == 3:  # the leaves
            built.append(matrices.dtype.name)
        return inverse_cholesky(-matrices if indefinite and matrices.dtype == "float32" else matrices)

    monkeypatch.setattr(preconditioner, "inverse_cholesky", factorise)
    model = KernelCGRegressor(**FIXED).fit(X, y)
    assert set(built) == ({"float32", "float64"} if indefinite else {"float32"})
    assert model.n_passes_ == expected.n_passes_
    assert relative(model.predict(Xt), expected.predict(Xt)) < 1e-3


def test_a_batch_of_leaves_takes_few_launches_and_brings_only_flags_to_the_host(stand_in, random):
    """A million rows make about 64 such batches."""
    x = stand_in.asarray(random.standard_normal((2000, 3)))
    kernel = LazyKernel(matern32, Geometry(np.zeros(3), np.ones(3), np.ones(3)))
    pivoting, leaves = PivotedCholesky(kernel, x, 1e-6, 0), split_into_leaves(x, 640)
    pivoting.extend(300)
    recipe = preconditioner.Recipe(kernel, x, pivoting.landmarks(), 0.1, "float32")
    with counting() as counts:
        preconditioner.SplitPreconditioner(recipe, stand_in.ones((2, 2000)), leaves, Communicator())
    assert counts["launches"] < 200
    assert counts["downloads"] < 10
    assert counts["downloaded_bytes"] < 100


def journalled_fit(folder, steps, X, y):
    folder.mkdir(exist_ok=True)
    model = KernelCGRegressor(stopping=steps, cv=[(np.arange(20, len(X)), np.arange(20))], **FIXED)
    model.journal = journal = Checkpoint(folder, seconds=30)
    with counting() as counts:
        model.fit(X, y)
    journal.save()
    return model, counts, sum(path.stat().st_size for path in folder.iterdir())


def test_a_checkpoint_takes_24_bytes_a_row_and_the_fit_waits_for_none_of_them(stand_in, tmp_path):
    X, y, Xt, _ = problem(2000)
    journalled_fit(tmp_path / "probes the device", 1, X, y)
    _, short, few_bytes = journalled_fit(tmp_path / "short", 2, X, y)
    model, long, more_bytes = journalled_fit(tmp_path / "long", 6, X, y)
    rows = 4 * len(X)  # in the four further passes
    assert (more_bytes - few_bytes) / rows == pytest.approx(24, abs=1.5)
    assert (long["downloaded_bytes"] - short["downloaded_bytes"]) / rows < 4.1  # the model's own stages
    assert long["downloads"] - short["downloads"] == 4
    replayed, _, same_bytes = journalled_fit(tmp_path / "long", 6, X, y)
    assert same_bytes == more_bytes
    assert np.array_equal(replayed.predict(Xt), model.predict(Xt))


def test_a_slow_disk_holds_the_fit_up_only_once_the_queue_is_full(stand_in, tmp_path, monkeypatch):
    disk_is_free, savez = threading.Event(), np.savez
    monkeypatch.setattr(np, "savez", lambda *args, **arrays: disk_is_free.wait(30) and savez(*args, **arrays))
    monkeypatch.setattr(checkpoint, "MOST_PENDING_BYTES", 2000)
    journal = Checkpoint(tmp_path, seconds=0)
    with stand_in.cuda.Device(1):
        values = stand_in.zeros(100)
        for step in range(3):
            journal.record(str(step), {"values": values}, urgent=False)
            values += 1
        assert not list(tmp_path.glob("*.npz"))
        threading.Timer(0.05, disk_is_free.set).start()
        journal.record("3", {"values": values}, urgent=False)
    assert list(tmp_path.glob("*.npz"))
    journal.save()
    assert [Checkpoint(tmp_path, 0).find(str(step))["values"][0] for step in range(4)] == [0, 1, 2, 3]


def test_a_failure_to_write_a_checkpoint_reaches_the_fit(tmp_path):
    journal = Checkpoint(tmp_path / "gone", seconds=0)
    journal.record("first", {"values": np.zeros(3)}, urgent=True)
    for use in (journal.save, lambda: journal.record("second", {}, urgent=False)):
        with pytest.raises(FileNotFoundError):
            use()


def test_projected_rows_that_fit_are_uploaded_once(stand_in, monkeypatch):
    """At d = 8, Triton holds 128 bytes for a row: 32 halves in each of two products."""
    rows, stream = 8192, projected._Stream
    X, y, *_ = problem(rows, 8)
    spare = 2 * 170 * rows  # half of it is for kept rows, and for each chunk's copy of the centres
    monkeypatch.setattr(projected, "_Stream", lambda *first: stream(*first[:4], spare, first[-1]))
    monkeypatch.setattr(TritonEngine, "product", lambda self, v, _=None: v[:, :1] * stand_in.ones(self.rows))
    monkeypatch.setattr(Product, "_sampled_error", lambda _: 0.0)
    uploads, sweep = [], stream.sweep

    def counted(*arguments):
        with counting() as counts:
            result = sweep(*arguments)
        uploads.append(counts["uploaded_bytes"])
        return result

    monkeypatch.setattr(stream, "sweep", counted)
    KernelCGRegressor(n_centers=32, stopping=2, lengthscale=3, dtype="float32").fit(X, y)
    assert uploads[0] > X.nbytes
    assert max(uploads[1:]) < X.nbytes / 100
