"""Plain compiled loops, for the work that array operations do slowly on the host."""

import numpy as np

from gpucg_kernels.arrays import Array
from gpucg_kernels.compiling import jit


@jit
def l1_distances(x: Array, z: Array) -> Array:
    """x is [batch, point, feature] and z is [batch, feature, point]."""
    batches, features, count = z.shape
    out = np.zeros((batches, x.shape[1], count), x.dtype)
    grouped = features - features % 4  # four features at a time share one load and store of the sum
    for batch in range(batches):
        columns = z[batch]
        for i in range(x.shape[1]):
            point, sums = x[batch, i], out[batch, i]
            for f in range(0, grouped, 4):
                a, b, c, d = point[f], point[f + 1], point[f + 2], point[f + 3]
                za, zb, zc, zd = columns[f], columns[f + 1], columns[f + 2], columns[f + 3]
                for j in range(count):
                    sums[j] += abs(a - za[j]) + abs(b - zb[j]) + abs(c - zc[j]) + abs(d - zd[j])
            for f in range(grouped, features):
                a, za = point[f], columns[f]
                for j in range(count):
                    sums[j] += abs(a - za[j])
    return out


@jit
def signed_sums(x: Array, weights: Array) -> Array:
    """x is [batch, feature, point], and the result is [batch, point, feature]."""
    batches, features, count = x.shape
    out = np.empty((batches, count, features), x.dtype)
    zero = x.dtype.type(0)
    for batch in range(batches):
        for i in range(count):
            row = weights[batch, i]
            for f in range(features):
                values = x[batch, f]
                here, total = values[i], zero
                for j in range(count):
                    weight, other = row[j], values[j]
                    total += (weight if here > other else zero) - (weight if here < other else zero)
                out[batch, i, f] = total
    return out


@jit
def sparse_inner_products(
    out: Array, rows: tuple[Array, ...], postings: tuple[Array, ...], top: int, left: int
) -> None:
    """Fill `out` with x_i·z_j from i = `top` and j = `left` on. Past the last point it is zero.

    `rows` is x in CSR form and `postings` is z in CSC form, each as `sparse.triple` gives it.
    """
    row_starts, features, x_values = rows
    feature_starts, points, z_values = postings
    first, width = np.uint64(left), np.uint64(out.shape[1])
    for i in range(len(out)):
        sums = out[i]
        sums[:] = 0
        if top + i + 1 >= len(row_starts):
            continue
        for entry in range(row_starts[top + i], row_starts[top + i + 1]):
            feature, value = features[entry], x_values[entry]
            begin, end = feature_starts[feature], feature_starts[feature + np.uint32(1)]
            if left:
                begin += np.uint64(np.searchsorted(points[begin:end], first))
            for posting in range(begin, end):
                j = points[posting] - first
                if j >= width:
                    break
                sums[j] += value * z_values[posting]
