"""Each Triton variant's trial, in real child processes on the stand-ins."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import pytest

from gpucg import BackendError, BackendWarning, KernelOperator
from gpucg.backends import proof, verdicts
from gpucg_kernels import triton_build
from tests.reference import gram, relative
from tests.standins import fake_cuda
from tests.standins.faults import trial_with

X = np.random.default_rng(0).standard_normal((100, 3)).astype("f4")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "gpucg/verdicts"


@pytest.fixture
def auto(stand_in, monkeypatch):
    """Multiplies as a new process would, whose trials meet `fault`, and gives the backend that it came to."""

    def multiply(fault=None, backend="auto", capability=90):
        monkeypatch.setattr(proof, "run_trial", partial(trial_with, fault))
        with fake_cuda(capability, proving=True):
            K = KernelOperator(X, lengthscale=2.0, backend=backend)
            assert relative(K @ X[:, 0], gram("gaussian", X, None, 2.0) @ X[:, 0]) < 1e-5
        return K.backend

    return multiply


def test_a_sound_variant_is_tried_once_for_each_kind_of_gpu(auto, cache):
    assert auto() == "triton"
    assert len(list(cache.glob("*.json"))) == 1
    assert auto("crash") == "triton"
    with pytest.warns(BackendWarning, match="crashed"):
        assert auto("crash", capability=80) == "keops"


@pytest.mark.parametrize(
    ("fault", "message"), [("crash", "crashed"), ("hang", "did not finish"), ("lost launch", "sums are wrong")]
)
def test_a_faulty_variant_never_runs_here_and_auto_goes_on_to_keops(auto, monkeypatch, fault, message):
    if fault == "hang":
        monkeypatch.setattr(verdicts, "SECONDS", 2)
    monkeypatch.setattr("tests.standins.kernels.interpret", lambda *_: pytest.fail("it was loaded in this process"))
    with pytest.warns(BackendWarning, match=message):
        assert auto(fault) == "keops"
    if fault == "crash":
        with pytest.raises(BackendError, match=r"crashed.*Delete .*\.json"):
            auto(backend="triton")


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ({"kernel": "matern12", "lengthscale": [1, 2, 3]}, 2),
        ({"kernel": "polynomial"}, 1),
        ({"kernel": lambda r2, m: 1 / (1 + 1e4 * r2), "lengthscale": 300}, 5),
    ],
    ids=["differences", "polynomial", "steep"],
)
def test_trials_pass_other_forms_kernels_and_widths(cupy, monkeypatch, options, columns):
    tried = []
    monkeypatch.setattr(proof, "SHAPES", ((131, None), (37, 70)))
    with (
        mock.patch.object(proof, "_faults", {}),
        mock.patch.object(verdicts, "fault", lambda subject, trial: trial(lambda: tried.append(subject))),
    ):
        KernelOperator(X, backend="triton", **options) @ np.ones((100, columns))
    assert f"columns={columns if columns < 3 else triton_build.MANY_COLUMNS}" in tried[-1]


def test_concurrent_askers_share_one_trial_and_a_damaged_verdict_is_replaced(cache, tmp_path):
    def trial(begin):
        with open(tmp_path / "runs", "a") as runs:
            runs.write("x")
        time.sleep(0.3)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(verdicts.fault, ["subject"] * 4, [trial] * 4)) == [None] * 4
    assert (tmp_path / "runs").read_text() == "x"
    next(cache.glob("*.json")).write_text('{"fau')
    assert verdicts.fault("subject", trial) is None
    assert (tmp_path / "runs").read_text() == "xx"


def test_what_is_not_the_codes_fault_is_not_remembered():
    def busy_device(begin):
        raise RuntimeError("cudaErrorDevicesUnavailable")

    def full_device(begin):
        begin()
        raise MemoryError

    def cancelled(begin):
        begin()
        signal.raise_signal(signal.SIGTERM)

    assert all(verdicts.fault("subject", trial) for trial in (busy_device, full_device, cancelled))
    assert verdicts.fault("subject", lambda begin: None) is None


def test_a_trial_needs_no_writable_cache(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert verdicts.fault("subject", lambda begin: None) is None
    assert "ZeroDivisionError" in verdicts.fault("subject", lambda begin: (begin(), 1 / 0))
