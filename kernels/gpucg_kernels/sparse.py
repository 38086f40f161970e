"""Points that are the rows of a SciPy or CuPy CSR matrix, with no repeated entries.

A few columns of such data, like the commonest words, hold most of the work in x·z. Those are made dense, for BLAS or
the fused kernel. The rare ones are multiplied only where both points have them, so time and memory follow the
non-zeros. The functions up to `split` take dense points too.
"""

from typing import Any, NamedTuple

import numpy as np

from gpucg_kernels.arrays import Array, csr_type, is_sparse, namespace, squared_norms, with_values
from gpucg_kernels.compiling import loops_for

FREQUENT = 1 / 8
"""Past this share of non-zeros, a column is cheaper dense: a scattered term costs about sixty times a SIMD one."""
SHRINK = 1 - 4e-15
"""Norms a hair too small take the distance between equal points below zero, where it is cut to exactly zero."""
NO_MANHATTAN = "The laplacian kernel needs dense points. For sparse ones use another kernel, such as matern12."


class Parts(NamedTuple):
    """Points as the sum of two parts, which share no column."""

    frequent: Array
    """Dense, and holding only `columns`."""
    rare: Array
    """Sparse, and as wide as the points."""
    columns: Array


def width(points: Array) -> int:
    """How many numbers a point holds, on average."""
    return int(points.nnz // points.shape[0] + 1 if is_sparse(points) else points.shape[1])


def cast(points: Array, dtype: Any) -> Array:
    """The points in `dtype`, copied only if they are in another."""
    if points.dtype == dtype:
        return points
    return with_values(points, points.data.astype(dtype)) if is_sparse(points) else points.astype(dtype)


def weighted(points: Array, weights: Array | None) -> Array:
    """A float64 copy, with each column times its weight."""
    if not is_sparse(points):
        return points.astype(float) if weights is None else points * weights
    return with_values(points, points.data.astype(float) if weights is None else points.data * weights[points.indices])


def compacted(x: Array, z: Array) -> tuple[Array, Array]:
    """Both as CSR matrices. Where columns far outnumber the non-zeros, those that neither uses are left out."""
    x, z = _as_csr(x), _as_csr(z)
    if x.shape[1] <= 16 * (x.nnz + z.nnz + 1) or not x.nnz + z.nnz:  # a sort costs more than a short scan
        return x, z
    xp = namespace(x)
    used, places = xp.unique(xp.concatenate([x.indices, z.indices]), return_inverse=True)
    x_places, z_places, matrix = places[: x.nnz], places[x.nnz :], csr_type(xp)
    return (
        matrix((x.data, x_places, x.indptr), shape=(x.shape[0], len(used))),
        matrix((z.data, z_places, z.indptr), shape=(z.shape[0], len(used))),
    )


def split(x: Array, z: Array) -> tuple[Parts, Parts]:
    """Set apart, in float64, the columns that are frequent in both. There is always at least one."""
    x, z = _as_csr(x), _as_csr(z)
    xp = namespace(x)
    shares = xp.minimum(_column_shares(x), _column_shares(z))
    frequent = shares > FREQUENT
    frequent[shares.argmax()] = True
    columns = xp.flatnonzero(frequent)

    def parts(points: Array) -> Parts:
        rare = weighted(points, None)
        dense = rare[:, columns].toarray()
        rare.data *= ~frequent[rare.indices]
        rare.eliminate_zeros()
        return Parts(dense, rare, columns)

    x_parts = parts(x)
    return x_parts, x_parts if z is x else parts(z)


def inner_products(x: Array, z: Array) -> Array:
    """x_i·z_j of float64 sparse points, as a dense array."""
    xp, loops = namespace(x), loops_for(x)
    out = xp.zeros((x.shape[0], z.shape[0]))
    if not (x.nnz and z.nnz):
        return out
    if not loops:
        return (x @ z.T.tocsr()).toarray()
    loops.sparse_inner_products(out, triple(x, out.dtype), triple(z.tocsc(), out.dtype), 0, 0)
    return out


def squared_distances(x: Array, z: Array) -> Array:
    """|x_i − z_j|² of float64 sparse points."""
    r2 = inner_products(x, z)
    r2 *= -2
    r2 += SHRINK * squared_norms(x)[:, None]
    r2 += SHRINK * squared_norms(z)
    return namespace(r2).maximum(r2, 0, out=r2)


def triple(matrix: Array, dtype: np.dtype[Any]) -> tuple[Array, Array, Array]:
    """Starts, indices and values. Unsigned indices spare a compiled loop its tests for negative ones."""
    return matrix.indptr.astype(np.uint64), matrix.indices.astype(np.uint32), matrix.data.astype(dtype, copy=False)


def _column_shares(points: Array) -> Array:
    xp = namespace(points)
    if not points.nnz:  # CuPy cannot count nothing
        return xp.zeros(points.shape[1])
    return xp.bincount(points.indices, minlength=points.shape[1]) / points.shape[0]


def _as_csr(points: Array) -> Array:
    return points if is_sparse(points) else csr_type(namespace(points))(points.astype(float))
