"""The kernel for rows that are mostly zeros, such as fingerprints and words.

Standardising such columns would make the rarest the loudest. They keep their common unit, and each is weighted by a
power of its association with the target. That power, the form of the kernel and one length scale are chosen by
leave-one-out error on blocks of neighbours, each of which takes its weights from the rows outside it.

Samples here are on the host, and their x is a CSR matrix.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from gpucg.data.rows import Sample
from gpucg.metric.columns import Columns
from gpucg.metric.leave_one_out import RIDGES, ridge_curve
from gpucg.metric.search import FEWEST_ROWS
from gpucg.operators.protocols import Kernel
from gpucg.operators.uncentred import Scaling, UncentredKernel
from gpucg_kernels.arrays import Array, namespace, squared_norms, to_host
from gpucg_kernels.dense import block
from gpucg_kernels.formulas import LINEAR, Profile, is_radial

POWERS = (0.0, 0.25, 0.5, 1.0)
USUAL_POWER = 0.25
FACTORS = tuple(2.0 ** np.arange(-5, 3.1, 0.5))
FEWEST_NONZEROS = 3
"""In a column that gets a weight of its own."""
BLOCK_ROWS, MOST_BLOCKS, RIDGE_ROWS = 256, 8, 2**15
LEAST_RIDGE, USUAL_RIDGE = 1e-3, 0.1
WORTH_A_CHANGE = 0.99
"""A smaller fall in the squared error is within the luck of the blocks."""
WORTH_MORE_WEIGHT = 0.95
"""Weights tell a small block what other rows know, which the whole fit sees anyway. So they must gain more."""


class Scored(NamedTuple):
    error: float
    ridge: float
    """The one that reaches that error, as a fraction of k(x, x)."""


class Choice(NamedTuple):
    profile: Profile
    unit_rows: bool
    power: float
    factor: float = 1.0
    """The length scale, over the points' root mean square distance from their centre."""


@dataclass(frozen=True)
class Judge:
    sample: Sample
    blocks: Array
    """Row numbers. There are none where the rows or the effort are too few to judge by."""

    @classmethod
    def of(cls, sample: Sample, scaling: Scaling, effort: float) -> "Judge":
        """Neighbours are the rows of most similar direction under `scaling`."""
        size = min(BLOCK_ROWS, len(sample) // 2)
        if len(sample) < FEWEST_ROWS or not effort:
            return cls(sample, np.zeros((0, size), int))
        count = max(1, round(effort * min(MOST_BLOCKS, 2 * len(sample) // size)))
        directions = replace(scaling, nonzeros=1, radius=1.0)(sample.x)
        cosines = block(LINEAR, directions[:count], directions)
        return cls(sample, np.argsort(-cosines, axis=1, kind="stable")[:, :size])

    def __call__(self, kernels: Sequence[UncentredKernel]) -> Scored:
        """There is a kernel for each block."""
        if not len(self.blocks):
            return Scored(1.0, USUAL_RIDGE)
        grams = []
        for kernel, rows in zip(kernels, self.blocks, strict=True):
            points = kernel.points(self.sample.x[rows])
            grams.append(kernel.block(points, points))
        blocks = Sample(None, self.sample.y[self.blocks], self.sample.weight[self.blocks])
        curve = ridge_curve(np.stack(grams), blocks)
        best = curve.best(LEAST_RIDGE)
        return Scored(float(curve.error[best]), float(RIDGES[best]))


def best_family(
    families: list[Profile], scaling: Scaling, sample: Sample, effort: float
) -> tuple[UncentredKernel, float]:
    """The best kernel on these very points, and its ridge."""
    judge, kernels = Judge.of(sample, scaling, effort), [UncentredKernel(profile, scaling) for profile in families]
    scores = [judge([kernel] * len(judge.blocks)) for kernel in kernels]
    return kernels[scores.index(min(scores))], min(scores).ridge


def sparse_ridge(kernel: Kernel, sample: Sample) -> float:
    """The ridge that suits a sample of the kernel's own points, which may be on a device."""
    assert isinstance(kernel, UncentredKernel)
    drawn = namespace(sample.y).asarray(np.random.default_rng(0).permutation(len(sample))[:RIDGE_ROWS])
    rows = Sample(*(to_host(values[drawn]) for values in (sample.x, sample.y, sample.weight)))
    as_they_are = Scaling(kernel.geometry.features, kernel.geometry.nonzeros)
    fraction = best_family([kernel.profile], as_they_are, rows, 1.0)[1]
    return fraction * (float(kernel.diagonal(rows.x).mean()) or 1.0)


def learn_sparse(
    families: list[Profile], plain: Scaling, sample: Sample, powers: Sequence[float], unit_rows: bool, effort: float
) -> tuple[UncentredKernel, float]:
    """A kernel and its ridge. The first of `families` is the usual one, and `unit_rows` says if those may be tried."""
    columns = Columns.of(sample.x)
    columns = columns.only(columns.counts >= FEWEST_NONZEROS)
    measured = columns.measured()
    scale = np.where(measured, columns.deviations(sample.weight), 1.0)
    plain = replace(plain, columns=columns.used, scale=scale, lengthscale=np.ones_like(scale))
    judge = Judge.of(sample, plain, effort)
    outside = [sample.weight * ~np.isin(np.arange(len(sample)), rows) for rows in judge.blocks]
    evidence = [(columns.association(sample.y, weight), sample.x[rows]) for weight, rows in zip(outside, judge.blocks)]  # noqa: B905

    @cache
    def score(choice: Choice) -> Scored:
        return judge([_kernel(choice, plain, association, x) for association, x in evidence])

    forms = [
        (profile, unit)
        for profile in families
        for unit in ((True, False) if unit_rows and is_radial(profile) and not measured.any() else (False,))
    ]
    best = _best_choice(forms, powers, score)
    return _kernel(best, plain, columns.association(sample.y, sample.weight), sample.x), score(best).ridge


def _kernel(choice: Choice, plain: Scaling, association: Array, x: Array) -> UncentredKernel:
    """Its length scale suits the rows `x`. A column with no bearing has about the weight of an unlisted one."""
    relative = ((2 + association) / 3) ** -choice.power
    scaling = replace(plain, lengthscale=relative, radius=1.0 if choice.unit_rows else None)
    if is_radial(choice.profile):
        length = choice.factor * _typical_distance(replace(scaling, nonzeros=1)(x))
        radius = 1 / length if choice.unit_rows else None
        scaling = replace(scaling, shared=length, lengthscale=relative * length, radius=radius)
    return UncentredKernel(choice.profile, scaling)


def _typical_distance(points: Array) -> float:
    """The root mean square distance from the centre."""
    centre = Columns.of(points).x.sum(axis=0) / points.shape[0]
    return float(np.sqrt(max(squared_norms(points).mean() - centre @ centre, 0))) or 1.0


def _best_choice(
    forms: list[tuple[Profile, bool]], powers: Sequence[float], score: Callable[[Choice], Scored]
) -> Choice:
    def improves(new: Choice, old: Choice) -> bool:
        worth = WORTH_MORE_WEIGHT if new.power > old.power else WORTH_A_CHANGE
        return score(new).error < worth * score(old).error

    def climbed(start: Choice, rungs: list[Choice]) -> Choice:
        at = first = rungs.index(start)
        for step in (-1, 1):
            while 0 <= at + step < len(rungs) and improves(rungs[at + step], rungs[at]):
                at += step
            if at != first:
                break
        return rungs[at]

    def rescaled(choice: Choice) -> Choice:
        factors = FACTORS if is_radial(choice.profile) else [choice.factor]
        return climbed(choice, [choice._replace(factor=factor) for factor in factors])

    best = rescaled(Choice(*forms[0], USUAL_POWER if USUAL_POWER in powers else powers[0]))
    best = rescaled(climbed(best, [best._replace(power=power) for power in powers]))
    for profile, unit_rows in forms[1:]:
        rival = rescaled(best._replace(profile=profile, unit_rows=unit_rows))
        best = rival if improves(rival, best) else best
    return best
