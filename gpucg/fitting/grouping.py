"""Set apart the targets that a shared kernel serves badly."""

from functools import partial

import numpy as np

from gpucg.data.folds import Fold
from gpucg.data.rows import Data, Sample
from gpucg.fitting.settings import Settings
from gpucg.metric.learning import LearnedKernel, learn_kernel
from gpucg.metric.leave_one_out import RIDGES, ridge_curve
from gpucg.metric.neighbours import Blocks, Neighbours
from gpucg.metric.refining import refine_kernel
from gpucg.metric.ridge import RIVAL_FACTORS
from gpucg.runtime.runtime import Runtime
from gpucg_kernels.arrays import Array, is_sparse

WORTH_OWN_KERNEL = 0.9
"""To what fraction a short refinement must take a target's leave-one-out error. A whole search gains more."""
LOOKS_LIKE_NOISE = 0.5
"""From a kernel that leaves more of a target's variance, no short descent may find what another start would."""
PROBE_EFFORT = 0.5
PATIENCE = 32
"""After this many targets in a row that gain nothing, the rest are taken to be like them."""
BLOCKS, BLOCK_ROWS = 6, 160


def group_targets(
    shared: LearnedKernel, data: Data, folds: tuple[Fold, ...], settings: Settings, runtime: Runtime
) -> list[list[int]]:
    targets = data.y.shape[1]
    if targets == 1 or data.classes or not shared.ridge or is_sparse(data.X):
        return [list(range(targets))]
    return runtime.decide("groups", list[list[int]], lambda: _groups(shared, data, folds, settings, runtime.alone()))


def _groups(
    shared: LearnedKernel, data: Data, folds: tuple[Fold, ...], settings: Settings, runtime: Runtime
) -> list[list[int]]:
    """Each target takes the best kernel so far, unless one made for it is much better and so joins them."""
    seed, effort, targets = settings.seed, PROBE_EFFORT * shared.effort, data.y.shape[1]
    kernels, homes, idle = [shared], np.zeros(targets, int), 0
    for target in np.random.default_rng(seed).permutation(targets).tolist():
        own = data.with_targets([target])
        tried = [refine_kernel(kernel, own, folds, seed, 0, runtime, settings.kernel) for kernel in kernels]
        blocks = partial(_blocks, tried[0][1].x, seed)
        errors = [_error(kernel, blocks(sample)) for kernel, sample in tried]
        home = int(np.argmin(errors)) if min(errors) < WORTH_OWN_KERNEL * errors[0] else 0
        rivals = [refine_kernel(kernels[home], own, folds, seed, effort, runtime, settings.kernel)]
        if errors[home] > LOOKS_LIKE_NOISE:
            rivals.append(learn_kernel(settings.kernel, own, folds, seed, effort**2, runtime))
        error, rival = min(
            ((_error(kernel, blocks(sample)), kernel) for kernel, sample in rivals), key=lambda pair: pair[0]
        )
        if error < WORTH_OWN_KERNEL * errors[home]:
            home = len(kernels)
            kernels.append(rival)
        homes[target], idle = home, 0 if home else idle + 1
        if idle == PATIENCE:
            break
    return sorted(np.flatnonzero(homes == home).tolist() for home in np.unique(homes))


def _blocks(points: Array, seed: int, sample: Sample) -> Blocks:
    """The same rows whatever kernel `sample` is seen by: those that are neighbours among `points`."""
    return Neighbours(sample, points).blocks((seed, 5), min(BLOCKS, -(-len(sample) // BLOCK_ROWS)), BLOCK_ROWS)


def _error(learned: LearnedKernel, blocks: Blocks) -> float:
    """By leave-one-out, at the best ridge that a solve with this kernel could reach."""
    curve = ridge_curve(learned.kernel.block(blocks.x, blocks.x), blocks, blocks.held)
    planned = np.clip(learned.ridge or RIDGES, RIDGES.min(), RIDGES.max())
    reachable = np.abs(np.log(RIDGES / planned)) <= np.log(RIVAL_FACTORS.max())
    return float(curve.error[reachable].min())
