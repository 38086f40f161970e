"""Run by test_mpi.py under mpiexec: fit with every solver, and save rank 0's predictions."""

import sys
from dataclasses import replace

import numpy as np
from mpi4py import MPI
from sklearn.base import clone

from gpucg import KernelCGRegressor
from gpucg.fitting import measuring, policy
from gpucg.model import expansion
from gpucg.runtime import mpi
from tests.reference import problem

comm, results = MPI.COMM_WORLD, {}
expansion.SHARED_ENTRIES, mpi.GRACE_SECONDS = 0, 1
X, y, Xt, _ = problem(1501)
if sys.argv[1] == "fail":
    X[-1, 0] = np.inf  # only the last rank reads this row
    KernelCGRegressor(n_centers=10, comm=comm).fit(X, y)

for solver in ("plain", "preconditioned", "projected"):
    scales = (
        "shared" if solver == "preconditioned" else 2
    )  # learning takes many exchanges, which crowded ranks make slow
    fixed = KernelCGRegressor(lengthscale=scales, solver=solver, stopping=6, dtype="float64", comm=comm)
    results[f"fixed {solver}"] = clone(fixed).fit(X, np.c_[y, y + X[:, 0]], 1 + X[:, 1] ** 2).predict(Xt)
    results[f"fixed {solver} on two rows"] = fixed.fit(X[:2], y[:2]).predict(Xt[:5])
    results[f"default {solver}"] = (
        KernelCGRegressor(lengthscale=scales, solver=solver, max_time=600, comm=comm).fit(X, y).predict(Xt)
    )
results["fixed sum"] = KernelCGRegressor(stopping=6, comm=comm).fit(X[:120], y[:120]).predict(Xt)
policy.HOST_CELL_ROWS, policy.HALVINGS = 200, (0, 1)
for solver in ("local", "direct", "factorised"):
    results[f"default {solver}"] = KernelCGRegressor(lengthscale=2, solver=solver, comm=comm).fit(X, y).predict(Xt)
policy.HOST_CELL_ROWS = 2000
warm = KernelCGRegressor(lengthscale=2, solver="preconditioned", warm_start=True, comm=comm).fit(X[:1450], y[:1450])
results["default warm"] = warm.fit(X, y).predict(Xt)
sampled = replace(KernelCGRegressor(lengthscale=2, solver="preconditioned", comm=comm).fit(X, y).plan_, rows=900)
results["default sampled"] = KernelCGRegressor(lengthscale=2, solver=sampled, comm=comm).fit(X, y).predict(Xt)
# Ranks measure different speeds, so they come to different plans before they take the leader's.
measuring.HOST_SPEED, policy.PLAIN_ROWS = (4e7, 2e13, 6e6)[comm.rank], 0
results["default at odd speeds"] = KernelCGRegressor(lengthscale=1, comm=comm).fit(*problem(4000)[:2]).predict(Xt)
try:
    KernelCGRegressor(kernel="rbf", comm=comm).fit(X, y)
except ValueError:  # an error on every rank is raised as usual
    assert all(np.array_equal(theirs[name], results[name]) for theirs in comm.allgather(results) for name in results)
    if comm.rank == 0:
        np.savez(sys.argv[1], **results)
