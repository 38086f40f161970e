"""What a child process runs in place of a trial: the same trial on the stand-ins, with a faulty Triton."""

import os
import resource
import time

from gpucg.backends import proof
from gpucg_kernels import triton_build
from tests.standins import fake_cuda, kernels

FIRST_BLOCK = 8
"""Its place among the kernel's arguments."""


def trial_with(fault, *arguments):
    def load(variant, device):
        def launch(grid, values):
            if fault == "crash":
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                os.abort()
            if fault == "hang":
                time.sleep(600)
            if not (fault == "lost launch" and values[FIRST_BLOCK] == 2):
                kernels.interpret(variant, device)(grid, values)

        return launch

    with fake_cuda():
        triton_build.load = load
        proof.run_trial(*arguments)
