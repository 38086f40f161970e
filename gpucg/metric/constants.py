"""Columns that are constant, exactly or up to rounding."""

import numpy as np

from gpucg_kernels.arrays import Array, to_host

DOUBLE_ROUNDING, SINGLE_ROUNDING = 64 * np.finfo(np.float64).eps, 8 * np.finfo(np.float32).eps
"""The relative range that a few operations in each precision can give to one number."""
RESIDUE_BITS = 8
"""The difference of two roundings of one number has about this many significant bits at most."""


def varies(x: Array) -> Array:
    """For each column, whether its values differ by more than rounding. The result is on the host."""
    low, high = to_host(x.min(axis=0)), to_host(x.max(axis=0))
    size = np.maximum(abs(low), abs(high))
    varying = high - low > DOUBLE_ROUNDING * size
    for column in np.flatnonzero(varying & (high - low <= SINGLE_ROUNDING * size)):
        varying[column] = not _is_one_number_in_float32(to_host(x[:, int(column)]))
    for column in np.flatnonzero(varying & (size <= SINGLE_ROUNDING)):
        varying[column] = not _is_rounded_zero(to_host(x[:, int(column)]))
    return varying


def _is_one_number_in_float32(values: Array) -> bool:
    """Times and IDs can also lie this close together, but several of them then need float64, or they are whole."""
    with np.errstate(over="ignore"):
        doubles = values[values != values.astype(np.float32)]
    if not len(doubles):
        return True
    return bool(np.ptp(doubles) <= DOUBLE_ROUNDING * abs(doubles[0]) and (values % 1).any())


def _is_rounded_zero(values: Array) -> bool:
    """A measurement in tiny units fills its mantissa. What is left of a − a does not."""
    mantissas, _ = np.frexp(values)
    return not (np.ldexp(mantissas, RESIDUE_BITS) % 1).any()
