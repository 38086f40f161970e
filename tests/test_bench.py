"""The benchmarks run at toy size, so that a typo cannot waste time on a GPU. Nothing here is timed."""

import json
import os
import subprocess
import sys
import time
from importlib import import_module

import pytest

from bench.common import Row
from bench.runner import run_parts
from tests.jobs import ROOT

ON_STAND_INS = "import sys, tests.standins, bench.gpu\nwith tests.standins.fake_cuda(): sys.exit(bench.gpu.main())"


def python(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_gpu_benchmark_runs_on_the_stand_ins(tmp_path, stand_in):
    python("-c", ON_STAND_INS, "--toy", "--output", tmp_path)
    results = json.loads((tmp_path / "gpu.json").read_text())
    assert list(results)[:3] == ["engines", "products", "full"]
    assert len(results) == 13
    assert all(part["rows"] for part in results.values())


def test_kernels_compile_for_every_architecture_and_fit_its_shared_memory():
    shown = python("-m", "bench.instructions")
    assert shown.count("ok ") == 12


@pytest.mark.parametrize(
    "command",
    [
        "products variants overheads",
        "solvers streaming",
        "accuracy geometry",
        "theorems",
        "corners",
        "warm",
        "local smooth rough",
        "wide wave million_columns",
        "surrogates",
    ],
)
def test_cpu_benchmarks_run(tmp_path, command):
    name, *parts = command.split()
    python("-m", f"bench.{name}", *parts, "--toy", "--output", tmp_path)
    assert all(part["rows"] for part in json.loads((tmp_path / f"{name}.json").read_text()).values())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_failing_or_slow_part_does_not_stop_the_rest(tmp_path):
    def slow(_):
        yield Row("saved before the cap", 1)
        time.sleep(60)

    def broken(_):
        yield Row("never", import_module("no_such_module"))

    def fine(_):
        yield Row("short of its target", 1, ">= 2")

    assert run_parts("trial", "", {slow: 2, broken: 30, fine: 30}, ["--output", str(tmp_path)]) == 1
    results = json.loads((tmp_path / "trial.json").read_text())
    assert [(part["status"][:6], len(part["rows"])) for part in results.values()] == [
        ("failed", 1),
        ("failed", 0),
        ("finish", 1),
    ]
    assert results["fine"]["rows"][0]["met"] is False
