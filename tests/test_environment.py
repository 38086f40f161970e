"""Machines that are not like the developer's."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from gpucg import BackendError, BackendWarning, KernelCGRegressor, KernelOperator, diagnostics
from gpucg.backends import devices
from gpucg.backends.guard import Product
from gpucg.cli import main
from gpucg_kernels import threads
from gpucg_kernels.formulas import gaussian
from gpucg_kernels.keops_engine import KeOpsEngine
from gpucg_kernels.threads import thread_count
from tests.conftest import HAS_GPU
from tests.jobs import ROOT
from tests.reference import problem

without_gpu = pytest.mark.skipif(HAS_GPU, reason="needs a machine with no device")
PRODUCT = """
import numpy as np, gpucg
from gpucg_kernels.numba_kernel import compile_strip
K = gpucg.KernelOperator(np.zeros((9, 2), "f4"), backend="numba")
assert (K @ np.ones(9) == 9).all()
print(sum(compile_strip(K._product.engine.spec).stats.cache_hits.values()))
"""


@pytest.fixture
def fresh_probe():
    devices.obstacle.cache_clear()
    yield
    devices.obstacle.cache_clear()


def python(script, **variables):
    return subprocess.Popen(
        [sys.executable, "-c", script], env=os.environ | variables, stdout=subprocess.PIPE, text=True
    )


@without_gpu
def test_cuda_without_a_device_is_an_error_by_name_and_never_silent(monkeypatch, capsys):
    with pytest.raises(BackendError, match="extra `cuda13`"):
        KernelOperator(np.ones((2, 2)), backend="keops")
    assert main(["info"]) == 0
    assert "auto will use numba: there is no usable CUDA device" in capsys.readouterr().out
    monkeypatch.setattr(devices, "gpu_present", lambda: True)
    with pytest.warns(BackendWarning, match="has a GPU, but gpucg is running on the CPU"):
        assert KernelOperator(np.ones((2, 2))).backend == "numba"


@without_gpu
def test_numpy_takes_over_when_numba_fails_on_import(monkeypatch, fresh_probe):
    monkeypatch.setitem(sys.modules, "gpucg_kernels.numba_engine", None)
    with pytest.warns(BackendWarning, match="pip install numba"):
        assert KernelCGRegressor().fit(*problem(50)[:2]).backend_ == "numpy"
    with pytest.raises(BackendError, match="pip install numba"):
        KernelOperator(np.ones((2, 2)), backend="numba")


def test_four_processes_fill_one_cache_with_no_compiler_and_the_next_reads_it(tmp_path):
    variables = {"NUMBA_CACHE_DIR": str(tmp_path), "PATH": ""}
    assert [process.wait() for process in [python(PRODUCT, **variables) for _ in range(4)]] == [0] * 4
    assert python(PRODUCT, **variables).communicate()[0] == "1\n"


def test_nowhere_to_cache_and_a_cpu_without_wide_vectors():
    no_cache = "import numba.core.caching as c; c.CacheImpl._locator_classes = []"
    assert python(no_cache + PRODUCT, NUMBA_CPU_NAME="generic", HOME=os.devnull).communicate()[0] == "0\n"


def test_thread_limits_are_heeded_and_blas_is_left_as_found(monkeypatch):
    KernelCGRegressor(lengthscale=2).fit(*problem(50)[:2])
    before = threadpool_info()
    KernelCGRegressor(lengthscale=2, n_centers=50).fit(*problem(3000)[:2])
    assert threadpool_info() == before
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(ThreadPoolExecutor, "submit", None)
    assert thread_count() == 1
    assert KernelCGRegressor(lengthscale=2, backend="numba").fit(*problem(5000)[:2]).n_iter_


def test_nested_parallel_work_holds_on_to_nothing(monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda: 2)
    arrays, both_busy = [], threading.Barrier(2)

    def outer(_):
        both_busy.wait(60)
        array = np.zeros(1)
        arrays.append(weakref.ref(array))
        list(threads.in_order(array.__add__, range(5)))
        del array
        both_busy.wait(60)
        kept = [reference() for reference in arrays]
        both_busy.wait(60)
        return kept

    assert list(threads.in_order(outer, range(2))) == [[None, None]] * 2


def test_ctrl_c_ends_a_product_at_its_next_strip(random):
    product, seen = Product(random.standard_normal((300_000, 2)), None, gaussian, backend="numba"), []
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    with pytest.raises(KeyboardInterrupt):
        product(np.ones((1, 300_000)), lambda done: (seen.append(done), signal.raise_signal(signal.SIGINT)))
    assert seen[-1] < 0.01


def test_a_built_wheel_works_outside_the_checkout(tmp_path):
    for name in ("gpucg", "kernels", "pyproject.toml", "README.md", "LICENSE"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", tmp_path], check=True)
    for package in (ROOT / "gpucg", ROOT / "kernels/gpucg_kernels"):
        assert all((tmp_path / "site" / path.relative_to(package.parent)).exists() for path in package.rglob("*.py"))
    shown = subprocess.run(
        [tmp_path / "site/bin/gpucg", "info", "--check"],
        cwd="/",
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
    )
    assert shown.returncode == 0, shown.stdout + shown.stderr
    assert all(text in shown.stdout for text in (b"auto will use", b"numpy, float64", b"projected solver"))


def test_the_check_runs_every_engine_and_fails_on_a_wrong_one(stand_in, monkeypatch, capsys):
    for name in ("CPU_ROWS", "GPU_ROWS"):
        monkeypatch.setattr(diagnostics, name, 150)
    monkeypatch.setattr(diagnostics, "SOLVERS", ())
    product = KeOpsEngine.product
    monkeypatch.setattr(KeOpsEngine, "product", lambda *arguments: 1.001 * product(*arguments))
    assert main(["info", "--check"]) == 1
    shown = capsys.readouterr()
    assert "These checks failed: keops, float32; keops, float64." in shown.err
    assert all(f"{backend}, float32" in shown.out for backend in devices.BACKENDS)
