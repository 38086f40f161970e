"""Print the CUDA source of a KeOps reduction: `python keops_codegen.py FORMULA ARGUMENTS C_TYPE`.

This is the only place that touches KeOps' private classes. It runs as a process of its own because importing
KeOps probes CUDA, calls g++ and writes to an unlocked cache, none of which generating source needs.
"""

import sys
from importlib import import_module
from unittest import mock


def generate(formula: str, arguments: int, c_type: str) -> str:
    with mock.patch("ctypes.util.find_library", return_value=None), mock.patch("shutil.which", return_value=None):
        from keopscore.config import cuda_config
    with mock.patch.object(cuda_config, "get_cuda_version", return_value=13000):
        from keopscore.mapreduce.gpu.GpuReduc1D import GpuReduc1D
    from keopscore.formulas.VectorizedScalarOp import VectorizedScalarOp
    from keopscore.mapreduce.MapReduce import MapReduce
    from keopscore.utils.math_functions import math_function

    # An operation that calls our traced formula, since KeOps' own constants round through float.
    members = {"string_id": "Profile", "ScalarOpFun": math_function(cpu_code="profile")}
    vars(import_module("keopscore.formulas.GetReduction"))["Profile"] = type("Profile", (VectorizedScalarOp,), members)

    reduction = GpuReduc1D.__new__(GpuReduc1D)  # its own __init__ wants a GPU
    MapReduce.__init__(reduction, formula, [], arguments, c_type, "double", "block_sum", 1, 1, 0, 0, 1, 0)
    reduction.get_code()
    return str(reduction.code)


if __name__ == "__main__":
    print(generate(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
