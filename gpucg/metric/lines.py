"""Rows that lie densely along lines, as tracks, boreholes and logs do."""

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from gpucg.data.rows import Sample
from gpucg.metric.sample import LearningSample
from gpucg_kernels.arrays import Array, namespace, to_host

PROBES = 16
FEWEST_ON_A_LINE = 8
STRAIGHTNESS = 0.9
"""The share of a neighbourhood's variance that must lie along one direction."""
PATCH, FEWEST_PATCHES = 2, 8
"""A patch has this many times the rows that are on one line within a neighbourhood."""
MOST_VALUES = 2**21
MOST_NEIGHBOURS = 256
"""Of a larger neighbourhood, only about so many are looked at."""


def in_patches(sample: Sample) -> Sample:
    """If its rows lie densely along lines, the sample with patches of them as its groups. Otherwise as it is.

    A row's neighbours on its own line say nothing of how well the space between the lines is predicted. The hole
    that a patch leaves is wider than that space.
    """
    if getattr(sample, "time", None) is not None:
        return sample
    x = to_host(sample.x)
    probed = x[: MOST_VALUES // x.shape[1]]
    if not (on_a_line := rows_on_a_line(probed)):
        return sample
    centres = x[: max(len(probed) // (PATCH * on_a_line), FEWEST_PATCHES)]
    patch = KDTree(centres).query(x)[1]
    if (group := getattr(sample, "group", None)) is not None:  # each goes whole into its first row's patch
        _, first, member = np.unique(to_host(group), return_index=True, return_inverse=True)
        patch = patch[first][member]
    return LearningSample(sample.x, sample.y, sample.weight, namespace(sample.x).asarray(patch), patched=True)


def rows_on_a_line(x: Array) -> int:
    """How many of a typical row's neighbours are on its own line, before another line's begin. 0 if there are none."""
    order = np.argsort(cdist(x[:PROBES], x, "sqeuclidean"), axis=1)
    count, on_a_line = FEWEST_ON_A_LINE, 0
    while count < len(x):
        if _straightness(x[order[:, : count : -(-count // MOST_NEIGHBOURS)]]) > STRAIGHTNESS:
            on_a_line = count
        elif on_a_line:
            return on_a_line
        count *= 2
    return 0


def _straightness(neighbourhoods: Array) -> float:
    """The median of Σλ² / (Σλ)² over the eigenvalues of their covariances. It is 1 on a line, and 1/2 on a disc."""
    centred = neighbourhoods - neighbourhoods.mean(axis=1, keepdims=True)
    narrow = centred if centred.shape[1] > centred.shape[2] else centred.swapaxes(1, 2)
    scatter = narrow.swapaxes(1, 2) @ narrow
    return float(np.median((scatter**2).sum(axis=(1, 2)) / (np.trace(scatter, axis1=1, axis2=2) ** 2 + 1e-300)))
