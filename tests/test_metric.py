"""The objective by which geometries are learned."""

import numpy as np
import pytest

from gpucg.data.rows import Sample
from gpucg.metric.hyperparameters import Hyperparameters
from gpucg.metric.leave_one_out import RIDGES, LeaveOneOut, ridge_curve
from gpucg_kernels.formulas import PROFILES
from tests.reference import RADIAL, gram


@pytest.fixture
def blocks(random):
    return Sample(
        random.standard_normal((2, 25, 3)), random.standard_normal((2, 25, 2)), random.uniform(0.5, 2, (2, 25))
    )


def test_leave_one_out_is_refitting_without_each_row(blocks):
    grams, ridge, expected = np.stack([gram("matern32", x) for x in blocks.x]), RIDGES[12], np.empty((2, 25))
    for b, row in np.ndindex(2, 25):
        rest, K = np.arange(25) != row, grams[b]
        dual = np.linalg.solve(K[rest][:, rest] + np.diag(ridge / blocks.weight[b, rest]), blocks.y[b, rest])
        expected[b, row] = blocks.weight[b, row] * ((blocks.y[b, row] - K[row, rest] @ dual) ** 2).sum()
    np.testing.assert_allclose(LeaveOneOut(PROFILES["matern32"], blocks, ridge).squares, expected, rtol=1e-8)
    assert ridge_curve(grams, blocks).error[12] == pytest.approx(expected.mean() / 2)


@pytest.mark.parametrize("kernel", RADIAL)
def test_every_gradient_matches_finite_differences(blocks, random, kernel):
    start = Hyperparameters.start(np.array([1, 2, 0.7]), 0.1).with_warp(blocks.x[0])
    point = start.with_values(**{name: v + 0.2 * random.standard_normal(v.shape) for name, v in start.values.items()})
    for name, gradient in point.evaluate(PROFILES[kernel], blocks).gradient.items():
        direction = random.standard_normal(gradient.shape) * (1 - np.eye(3) if name == "mixing" else 1)
        ahead, behind = (
            point.with_values(**{name: point.values[name] + step * direction}).evaluate(PROFILES[kernel], blocks).error
            for step in (1e-5, -1e-5)
        )
        assert (gradient * direction).sum() == pytest.approx((ahead - behind) / 4e-5, rel=1e-5), name
