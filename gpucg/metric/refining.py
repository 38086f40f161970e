"""Adapt a kernel that was learned on other rows, such as the whole of which these are a cell."""

from dataclasses import replace

import numpy as np

from gpucg.data.folds import Fold
from gpucg.data.outliers import fences
from gpucg.data.rows import Data, Sample
from gpucg.metric.descent import Descent
from gpucg.metric.hyperparameters import Hyperparameters
from gpucg.metric.learning import KernelRequest, LearnedKernel, draw_samples
from gpucg.metric.search import FEWEST_ROWS, Found, best_family
from gpucg.metric.terms import Term
from gpucg.operators.lazy import USERS_OWN, LazyKernel
from gpucg.operators.sums import Part, SumKernel, parts_of, weighted_sum
from gpucg.runtime.runtime import Runtime
from gpucg_kernels.arrays import namespace

EVALUATIONS = 48
PACE = 0.7
DEFAULT_REQUEST = KernelRequest()


def refine_kernel(
    parent: LearnedKernel,
    data: Data,
    folds: tuple[Fold, ...],
    seed: int,
    effort: float,
    runtime: Runtime,
    request: KernelRequest = DEFAULT_REQUEST,
    rechooses_family: bool = False,
) -> tuple[LearnedKernel, Sample]:
    """As `learn_kernel`, by a short descent on the parent's weights, length scales, mixing and ridge.

    A parent whose length scales were not learned is kept as it is.
    """
    sample, learned = draw_samples(request, data, folds, seed, runtime).learning, parent
    kernel, ridge = parent.kernel, parent.ridge
    if ridge and type(kernel) in (LazyKernel, SumKernel) and len(sample) >= FEWEST_ROWS:
        assert isinstance(kernel, (LazyKernel, SumKernel))
        parts = parts_of(kernel)

        def refine() -> LearnedKernel:
            usual = replace(sample, x=namespace(sample.x).clip(sample.x, *fences(sample.x)))
            start = Hyperparameters(tuple(_term(part, request) for part in parts), ridge)
            start = replace(start, ridge=ridge * start.mean_diagonal(usual.x))
            descent = Descent.suited_to(sample, data.rows, effort, seed, runtime.map)
            descent = replace(descent, steps=min(descent.steps, effort * EVALUATIONS / descent.batches))
            current = descent(usual, start, 1.0, PACE)
            if rechooses_family and len(request.families) > 1 and parts[0].profile in request.families:
                rechosen = best_family(request.families, usual, current, descent)
                if rechosen.terms[0].profile != parts[0].profile:
                    current = descent(usual, rechosen, 1.0, PACE)
            found = Found.of(current, usual)
            return LearnedKernel(weighted_sum(found.parts), found.ridge, effort)

        learned = runtime.decide("kernel", LearnedKernel, refine, {USERS_OWN: parts[0].profile})
    return learned, replace(sample, x=learned.kernel.points(sample.x))


def _term(part: Part, request: KernelRequest) -> Term:
    term, mixing = Term(part.profile, part.geometry).with_values(weight=np.log([part.weight])), part.geometry.mixing
    if request.lengthscale == "shared":
        return term
    return term.with_gains() if mixing is None or len(mixing) != mixing.shape[1] else term.with_gains().with_mixing()
