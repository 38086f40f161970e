"""The warps from which learning starts, and the ways in which it may bend them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from gpucg.operators.geometry import Warp
from gpucg_kernels.arrays import Array, to_host

LEVELS = np.concatenate([[0, 0.002, 0.008, 0.025], np.linspace(1, 15, 15) / 16, [0.975, 0.992, 0.998, 1]])
"""The quantiles that serve as knots. They crowd in the tails, where a skewed feature has most of its range."""
QUANTILE_ROWS = 4096
BENDS = 9
"""Each feature's log slope is learned at this many even levels, and interpolated between them."""
SKEW = 0.5
"""One more bend moves a feature this much of the way to its normal scores."""
KINK_ERROR = 1e-3
"""About the share of a target's variance that a warp's kinks can cost between the knots. Rows on a grid do not show
it, so a warp's gains below this level are not believed."""
TAIL_SHARE = 0.1
"""Of asinh(x), in a ranked feature, so that a value far past the others is still far from them."""


@dataclass(frozen=True)
class Quantiles:
    knots: Array
    """(levels, features). They repeat where many rows share a value."""
    below: Array
    """The share of the rows that lie below each knot."""
    up_to: Array
    """The same, with the rows that equal it."""

    @classmethod
    def of(cls, x: Array) -> "Quantiles":
        ordered = np.sort(to_host(x[:QUANTILE_ROWS]).T, axis=1)
        knots = ordered[:, np.rint(LEVELS * (ordered.shape[1] - 1)).astype(int)]
        below, up_to = (
            np.array([np.searchsorted(*pair, side) for pair in zip(ordered, knots, strict=True)]) / ordered.shape[1]
            for side in ("left", "right")
        )
        return cls(knots.T, below.T, up_to.T)

    def straight(self) -> Warp:
        return Warp(self.knots[:-1], np.ones_like(self.knots[:-1]))

    def ranks(self) -> Warp:
        """To an even spread of variance about 1."""
        return self._through(12**0.5 * self._ranks + TAIL_SHARE * np.arcsinh(self.knots))

    def normal_scores(self) -> Warp:
        """It leaves a normal feature as it is, and takes the logarithm of a log-normal one."""
        return self._through(ndtri(self._ranks))

    def continued(self, warp: Warp) -> Warp:
        """The same in the rows' range, up to a shift.

        Outside it nothing was learned. There no slope is above 1, and a tail that was levelling off goes on doing so.
        """
        last, previous = warp.slopes[[0, -1]], warp.slopes[[1, -2]]
        below, above = (last * (last / previous).clip(max=1)).clip(max=1)
        return Warp(np.concatenate([self.knots[:1], self.knots]), np.vstack([below, warp.slopes, above]))

    @cached_property
    def bends(self) -> Array:
        """(bends, stretches, features): the changes of log slope that learning combines."""
        middles = (self._ranks[1:] + self._ranks[:-1]) / 2
        hats = (1 - abs(middles * (BENDS - 1) - np.arange(BENDS)[:, None, None])).clip(0)
        return np.concatenate([hats, SKEW * np.log(self.normal_scores().slopes)[None]])

    @cached_property
    def reach(self) -> Array:
        """What a slope of 1 in each stretch adds to the mean distance between two rows."""
        share = (self.up_to[:-1] + self.below[1:]) / 2
        return 2 * share * (1 - share) * np.diff(self.knots, axis=0) + 1e-300

    @property
    def _ranks(self) -> Array:
        return (self.below + self.up_to) / 2

    def _through(self, heights: Array) -> Warp:
        """A stretch of no width matters only at the ends, where it takes the slope of the whole."""
        widths, whole = np.diff(self.knots, axis=0), np.ptp(self.knots, axis=0)
        overall = np.divide(np.ptp(heights, axis=0), whole, out=np.ones_like(whole), where=whole > 0)
        slopes = np.divide(np.diff(heights, axis=0), widths, out=np.tile(overall, (len(widths), 1)), where=widths > 0)
        return Warp(self.knots[:-1], slopes)
