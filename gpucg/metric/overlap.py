"""The Tanimoto kernel as a rival to the radial ones, on dense rows of indicators or counts."""

from typing import NamedTuple

import numpy as np

from gpucg.data.rows import Sample
from gpucg.metric.columns import MEASURED
from gpucg.metric.leave_one_out import RIDGES, ridge_curve
from gpucg.metric.search import Found
from gpucg.metric.sparse import LEAST_RIDGE
from gpucg.operators.geometry import Geometry
from gpucg.operators.sums import Part
from gpucg_kernels.arrays import Array, to_host
from gpucg_kernels.dense import block
from gpucg_kernels.formulas import tanimoto

PROBED_ROWS, RIDGE_ROWS = 512, 512


class Overlap(NamedTuple):
    counts: Geometry
    """From standardised features back to the user's."""

    @classmethod
    def of(cls, x: Array, centre: Array, spread: Array) -> "Overlap | None":
        """None unless `x` holds only counts, and no column that is hardly ever zero, as a measurement is."""
        x = to_host(x[:PROBED_ROWS])
        if (x < 0).any() or (x % 1).any() or ((x > 0).mean(axis=0) > MEASURED)[x.max(axis=0) > 1].any():
            return None
        return cls(Geometry(-centre / spread, np.ones_like(spread), 1 / spread))

    def found(self, sample: Sample) -> Found:
        rows = sample[:RIDGE_ROWS]
        points = self.counts(rows.x)[None]
        curve = ridge_curve(block(tanimoto, points, points), Sample(None, rows.y[None], rows.weight[None]))
        return Found((Part(1.0, tanimoto, self.counts),), float(RIDGES[curve.best(LEAST_RIDGE)]))
