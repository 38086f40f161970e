"""Finds equal rows by hashing, a bounded chunk at a time, wherever the rows are stored."""

from collections.abc import Iterator, Sequence

import numpy as np
import scipy.sparse

from gpucg_kernels import sparse
from gpucg_kernels.arrays import Array, beside, is_sparse, move, namespace

CHUNK_ENTRIES = 2**16


def chunks(rows: int, width: int) -> Iterator[slice]:
    step = max(CHUNK_ENTRIES // width, 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def read(table: Array, rows: Array | slice) -> Array:
    """Some rows of a dense or sparse table, on the host."""
    if isinstance(table, np.ndarray) and table.flags.c_contiguous and not isinstance(rows, slice):
        return np.asarray(table).take(rows, axis=0)  # several times faster than indexing
    with beside(table):
        return move(table[rows if isinstance(rows, slice) else namespace(table).asarray(rows)], np)


def scrambled(values: Array) -> Array:
    """64 well mixed bits for each number. Both zeros give zero, so it does not matter whether a matrix stores them."""
    bits = np.add(values, 0.0, dtype=float).view(np.uint64)
    bits ^= bits >> 32
    bits *= 0x9E3779B97F4A7C15
    bits ^= bits >> 29
    return bits


def multipliers(count: int, random: np.random.Generator) -> Array:
    return random.integers(2**64, size=count, dtype=np.uint64) | 1


def hashed(block: Array, factors: Array) -> Array:
    if not is_sparse(block):
        return scrambled(block) @ factors
    return scipy.sparse.csr_array((scrambled(block.data), block.indices, block.indptr), block.shape) @ factors


def hashes(tables: Sequence[Array], rows: Array | None, random: np.random.Generator) -> Array:
    """One hash for each of `rows`, or for every row, of tables that stand side by side."""
    keys = np.zeros(tables[0].shape[0] if rows is None else len(rows), np.uint64)
    for table in tables:
        factors = multipliers(table.shape[1], random)
        for part in chunks(len(keys), sparse.width(table)):
            keys[part] += hashed(read(table, part if rows is None else rows[part]), factors)
    return keys


def first_equal(tables: Sequence[Array], random: np.random.Generator) -> Array:
    """For each row, the first one that equals it in every table. Hashes only propose: the values are compared."""
    first = _first_with_key(hashes(tables, None, random))
    pending = np.flatnonzero(first != np.arange(len(first)))
    while len(collided := pending[_differ(tables, pending, first[pending])]):
        first[collided] = collided[_first_with_key(hashes(tables, collided, random))]
        pending = collided[first[collided] != collided]
    return first


def _first_with_key(keys: Array) -> Array:
    """Overwrites the low bits of the keys with their positions, since sorting is much faster than an argsort."""
    bits = len(keys).bit_length()
    keys <<= bits
    keys |= np.arange(len(keys), dtype=np.uint64)
    keys.sort()
    order = (keys & (2**bits - 1)).view(np.int64)
    keys >>= bits
    starts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])
    first = keys.view(np.int64)
    first[order] = np.repeat(order[starts], np.diff(starts, append=len(keys)))
    return first


def _differ(tables: Sequence[Array], rows: Array, others: Array) -> Array:
    differ = np.zeros(len(rows), bool)
    for table in tables:
        for part in chunks(len(rows), sparse.width(table)):
            unequal = read(table, rows[part]) != read(table, others[part])
            if unequal.sum():
                differ[part][unequal.nonzero()[0]] = True
    return differ
