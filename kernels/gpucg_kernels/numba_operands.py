"""The points as the fused CPU kernel reads them: as floats or packed bits, with the rare part of sparse ones aside."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpucg_kernels import bits, sparse
from gpucg_kernels.arrays import Array, squared_norms
from gpucg_kernels.numba_tile import Encoding
from gpucg_kernels.problem import Problem, median_point


class Operands(NamedTuple):
    encoding: Encoding
    rows: Array
    columns: Array
    weights: Array
    """What the kernel still has to multiply the features by."""
    rare: tuple[tuple[Array, ...], ...] = ()
    """The arguments of `loops.sparse_inner_products`."""


def operands(problem: Problem) -> Operands:
    rate, level = problem.formula.rate, problem.bit_level
    if level is None and problem.has_sparse_points:
        return _sparse(problem)
    if level is None:
        return Operands(problem.form, *problem.operands(rate), problem.weights(rate))
    rows = _packed(problem, problem.x)
    columns = rows.copy() if problem.symmetric else _packed(problem, problem.columns)
    columns[:, 1] = columns[:, 0]
    return Operands("bits", rows, columns, problem.weights(rate) * abs(level))


def _packed(problem: Problem, points: Array) -> Array:
    """[|x|², a spare place, words], with the words disguised as floats."""
    words = bits.pack(points, problem.dtype.itemsize)
    packed = np.zeros((len(words), 2 + words.shape[1]), problem.dtype)
    packed[:, 2:] = words.view(problem.dtype)
    if problem.formula.measure != "inner":
        packed[:, 0] = np.bitwise_count(words).sum(axis=1)
    return packed


def _sparse(problem: Problem) -> Operands:
    x, z = sparse.split(problem.x, problem.columns)
    rate, dtype = problem.formula.rate, problem.dtype
    frequent = replace(
        problem,
        x=x.frequent,
        z=None if problem.symmetric else z.frequent,
        lengthscale=problem.lengthscale[x.columns],
        centre=median_point(z.frequent),
    )
    rows, columns = frequent.operands(rate)
    rare_x, rare_z = (sparse.weighted(part.rare, problem.weights(rate)) for part in (x, z))
    if problem.formula.measure != "inner":
        rows[:, 0] = sparse.SHRINK * (rows[:, 0] + squared_norms(rare_x))
        columns[:, 1] = sparse.SHRINK * (columns[:, 1] + squared_norms(rare_z))
    rare = sparse.triple(rare_x, dtype), sparse.triple(-2 * rare_z.tocsc(), dtype)
    return Operands("dot", rows, columns, np.ones(1), rare)
