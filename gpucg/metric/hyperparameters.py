"""The numbers that define a kernel and its ridge, in the form in which they are learned, with their gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from gpucg.metric.leave_one_out import BlockFit
from gpucg.metric.neighbours import Blocks
from gpucg.metric.terms import Term, Values
from gpucg.operators.geometry import Geometry
from gpucg.operators.sums import Part, weighted_sum
from gpucg_kernels.arrays import Array, to_host
from gpucg_kernels.formulas import is_radial

LEVELS = 3
"""Of spread, from blocks of nearest neighbours to blocks of random rows."""
MEMORY = 0.9
"""The weight of the past in what is `Usual`."""
FLOAT32_RIDGE = 1e-3
"""Above this fraction of k(x, x), float32 inverts a block to about a percent, which is far below the sampling noise."""


class Usual(NamedTuple):
    error: float
    """The blocks' mean squared leave-one-out residual."""
    variance: float
    """The factor on their kernel that makes their targets likeliest."""
    freedom: float
    """Their degrees of freedom per row."""


class Evaluation(NamedTuple):
    usual: Usual
    gradient: list[Values]
    """Of the loss, laid out as `Hyperparameters.values` is."""


@dataclass(frozen=True)
class Hyperparameters:
    terms: tuple[Term, ...]
    ridge: float
    """As a fraction of k(x, x)."""
    shares: tuple[float, ...] = (1.0, 0.0, 0.0)
    """Of the blocks, at each of the `LEVELS`."""
    steepness: float = 1.0
    """Of the curve from scores to the probabilities of classes."""

    @cached_property
    def weights(self) -> Array:
        return softmax([term.values["weight"][0] for term in self.terms])

    @property
    def values(self) -> list[Values]:
        return [{"ridge": np.log([self.ridge]), "steepness": np.log([self.steepness])}, *(t.values for t in self.terms)]

    def with_values(self, values: Sequence[Values]) -> "Hyperparameters":
        terms = tuple(term.with_values(**own).bounded() for term, own in zip(self.terms, values[1:], strict=True))
        ridge, steepness = (float(np.exp(values[0][name][0])) for name in ("ridge", "steepness"))
        return replace(self, terms=terms, ridge=ridge, steepness=steepness)

    def with_first(self, term: Term) -> "Hyperparameters":
        return replace(self, terms=(term, *self.terms[1:]))

    def without(self, start: Geometry) -> "Hyperparameters | None":
        """Less the term that has that start, unless it is the last radial one. The rest keep their ridge."""
        kept = np.array([term.start is not start for term in self.terms])
        terms = tuple(compress(self.terms, kept))
        if not any(is_radial(term.profile) for term in terms):
            return None
        return replace(self, terms=terms, ridge=self.ridge / float(self.weights[kept].sum()))

    def mean_diagonal(self, x: Array) -> float:
        """The mean k(x, x) in the ridge's unit. Only a linear part moves it from 1."""
        kernel = weighted_sum(self.parts())
        return 1.0 if kernel.stationary else float(kernel.diagonal(kernel.points(x)).mean())

    def parts(self) -> tuple[Part, ...]:
        pairs = zip(self.weights, self.terms, strict=True)
        return tuple(Part(float(weight), term.profile, term.normalised_geometry()) for weight, term in pairs)

    def points(self, x: Array) -> Array:
        """Those among which to look for neighbours."""
        return weighted_sum([part for part in self.parts() if is_radial(part.profile)]).points(x)

    def fit(self, blocks: Blocks) -> BlockFit:
        return self._fit(blocks)[0]

    def evaluate(self, blocks: Blocks, usual: Usual | None = None, likelihood: float = 0.0) -> Evaluation:
        """The loss is half the log of the error, mixed with that share of the negative log `likelihood` of a row.

        One block's own error and variance would be too noisy to divide by, so they only update the `usual` ones.
        """
        fit, grams, gradients = self._fit(blocks)
        latest = np.array([fit.error, fit.variance, fit.freedom])
        usual = Usual(*(latest if usual is None else MEMORY * np.array(usual) + (1 - MEMORY) * latest).tolist())
        by_entry = fit.gradient(usual.error, usual.variance, likelihood)
        by_ridge = to_host((by_entry.diagonal(0, 1, 2) * fit.ridges).sum())
        by_weight = np.array([float(by_entry.ravel() @ gram.ravel()) for gram in grams])
        by_weight -= self.weights @ by_weight  # the weights keep a sum of 1
        by_terms = [
            {name: weight * value for name, value in (gradient(by_entry) | {"weight": own[None]}).items()}
            for weight, gradient, own in zip(self.weights, gradients, by_weight, strict=True)
        ]
        by_steepness = np.array([(1 if blocks.held else 1 - likelihood) * fit.by_steepness / (2 * usual.error)])
        return Evaluation(usual, [{"ridge": by_ridge[None], "steepness": by_steepness}, *by_terms])

    def _fit(
        self, blocks: Blocks, dtype: str = ""
    ) -> tuple[BlockFit, Sequence[Array], Sequence[Callable[[Array], Values]]]:
        dtype = dtype or ("float32" if self.ridge > FLOAT32_RIDGE * float(blocks.weight.max()) else "float64")
        grams, gradients = zip(*(term.gram(blocks.x, dtype) for term in self.terms), strict=True)
        total = grams[0] * float(self.weights[0])
        for weight, gram in zip(self.weights[1:], grams[1:], strict=True):
            total += float(weight) * gram
        try:
            return BlockFit(total, blocks, self.ridge * self._kappa, self.steepness), grams, gradients
        except np.linalg.LinAlgError:
            if dtype == "float64":
                raise
            return self._fit(blocks, "float64")

    @property
    def _kappa(self) -> float:
        """k(x, x), which only the user's own profile can move from 1."""
        profile = self.terms[0].profile
        return float(profile(np.zeros(1), np)[0])


class Trial(NamedTuple):
    error: float
    hyperparameters: Hyperparameters
