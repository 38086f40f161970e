"""The objective by which geometries are learned."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss

from gpucg import KernelCGRegressor
from gpucg.metric.classes import Classes
from gpucg.metric.constants import varies
from gpucg.metric.hyperparameters import Hyperparameters
from gpucg.metric.leave_one_out import RIDGES, BlockFit, ridge_curve
from gpucg.metric.lines import rows_on_a_line
from gpucg.metric.neighbours import Blocks, Neighbours
from gpucg.metric.sample import LearningSample
from gpucg.metric.starts import scaled
from gpucg.metric.terms import Term
from gpucg.metric.warps import Quantiles
from gpucg_kernels.formulas import LINEAR, NAMED, laplacian
from tests.reference import RADIAL, gram


@pytest.fixture
def blocks(random):
    return Blocks(
        random.standard_normal((2, 25, 3)), random.standard_normal((2, 25, 2)), random.uniform(0.5, 2, (2, 25))
    )


def test_leave_one_out_is_refitting_without_each_row(blocks):
    grams, ridge, expected = np.stack([gram("matern32", x) for x in blocks.x]), RIDGES[12], np.empty((2, 25))
    for b, row in np.ndindex(2, 25):
        rest, K = np.arange(25) != row, grams[b]
        dual = np.linalg.solve(K[rest][:, rest] + np.diag(ridge / blocks.weight[b, rest]), blocks.y[b, rest])
        expected[b, row] = blocks.weight[b, row] * ((blocks.y[b, row] - K[row, rest] @ dual) ** 2).sum()
    np.testing.assert_allclose(BlockFit(grams.copy(), blocks, ridge).losses, expected / 2, rtol=1e-8)
    assert ridge_curve(grams, blocks).error[12] == pytest.approx(expected.mean() / 2)


def test_held_rows_are_predicted_from_the_others_alone(blocks):
    grams, ridge = np.stack([gram("matern32", x) for x in blocks.x]), RIDGES[12]
    expected = []
    for K, y, weight in zip(grams, blocks.y, blocks.weight, strict=True):
        dual = np.linalg.solve(K[:18, :18] + np.diag(ridge / weight[:18]), y[:18])
        expected.append(weight[18:, None] * (y[18:] - K[18:, :18] @ dual) ** 2)
    assert ridge_curve(grams, blocks, 7).error[12] == pytest.approx(np.mean(expected))
    assert BlockFit(grams, replace(blocks, held=7), ridge).error == pytest.approx(np.mean(expected))


def with_classes(blocks, count):
    """The same rows, with indicators in a unit of their own for targets."""
    members = np.eye(count)[np.arange(50) % count][:, int(count == 2) :]
    y = 3 * members - np.arange(members.shape[1]) / 2 - 1
    return replace(blocks, y=y.reshape(2, 25, -1), classes=Classes.of(y))


@pytest.mark.parametrize("count", [2, 3])
def test_classes_are_judged_by_the_log_loss_of_their_left_out_scores(blocks, count):
    blocks, labels = with_classes(blocks, count), np.arange(50) % count
    grams = np.stack([gram("matern32", x) for x in blocks.x])
    scores = blocks.y - BlockFit(grams.copy(), replace(blocks, classes=None), 0.1).residuals
    shares = (scores - blocks.y.min(axis=(0, 1))).reshape(50, -1) / 3
    chances = softmax(0.7 * np.arcsinh(20 * (np.c_[1 - shares, shares] if count == 2 else shares)), axis=1)
    expected = log_loss(labels, chances, sample_weight=blocks.weight.ravel(), normalize=False) / 50
    assert BlockFit(grams, blocks, 0.1, 0.7).error == pytest.approx(expected)


def test_only_indicators_of_exclusive_classes_are_classes(random):
    labels = random.integers(3, size=40)
    assert Classes.of(np.eye(4)[labels])  # one of them has no rows
    assert not Classes.of(labels[:, None].astype(float))
    assert not Classes.of(np.c_[labels > 0, labels > 1].astype(float))
    assert not Classes.of(np.ones((40, 1)))


@pytest.mark.parametrize(
    ("held", "likelihood", "classes"), [(0, 0.0, 0), (0, 0.6, 0), (7, 0.0, 0), (0, 0.6, 2), (0, 0.0, 3), (7, 0.0, 3)]
)
@pytest.mark.parametrize("kernel", RADIAL)
def test_every_gradient_matches_finite_differences(blocks, random, monkeypatch, kernel, held, likelihood, classes):
    monkeypatch.setattr("gpucg.metric.hyperparameters.FLOAT32_RIDGE", np.inf)
    blocks = with_classes(blocks, classes) if classes else blocks
    blocks, quantiles, start = replace(blocks, held=held), Quantiles.of(blocks.x[0]), scaled(np.array([1, 2, 0.7]))
    terms = (
        Term(NAMED[kernel], start).with_gains().with_bends(quantiles).with_mixing(),
        Term(laplacian, replace(start, warp=quantiles.ranks())).with_gains().with_bends(quantiles),
        Term(LINEAR, start).with_gains(),
    )
    point = Hyperparameters(terms, 0.1)
    point = point.with_values([{k: v + random.normal(0, 0.2, v.shape) for k, v in own.items()} for own in point.values])

    def loss(index, name, step):
        values = [own | {name: own[name] + step} if i == index else own for i, own in enumerate(point.values)]
        fit = point.with_values(values).fit(blocks)
        log_determinant = -np.linalg.slogdet(fit.inverse)[1].sum() / blocks.weight.size
        return ((1 - likelihood) * np.log(fit.error) + likelihood * (np.log(fit.variance) + log_determinant)) / 2

    for index, gradients in enumerate(point.evaluate(blocks, None, likelihood).gradient):
        for name, gradient in gradients.items():
            step = 1e-6 * random.standard_normal(gradient.shape) * (1 - np.eye(3) if name == "mixing" else 1)
            expected = (loss(index, name, step) - loss(index, name, -step)) / 2
            assert (gradient * step).sum() == pytest.approx(expected, rel=1e-4, abs=1e-13), (index, name)


def numbered(random, group=None, time=None):
    """600 rows whose target is their number."""
    x = random.standard_normal((600, 2))
    return Neighbours(LearningSample(x, np.arange(600)[:, None], np.ones(600), group, time), x)


@pytest.mark.parametrize("groups", [2, 7, 99, 150, 590])
def test_no_row_is_predicted_from_its_own_group(random, groups):
    group = np.arange(600) % groups
    blocks = numbered(random, group).blocks((0,), 5, 64)
    assert blocks.x.shape[1] >= 48
    for labels in group[blocks.y[:, :, 0]]:
        if blocks.held:
            assert not set(labels[: -blocks.held]) & set(labels[-blocks.held :])
        else:
            assert len(set(labels)) == len(labels)


def test_no_row_is_predicted_from_later_ones(random):
    time = random.permutation(600)
    blocks = numbered(random, time=time).blocks((0,), 5, 64)
    for times in time[blocks.y[:, :, 0]]:
        assert times[: -blocks.held].max() < times[-blocks.held :].min()


def test_only_rows_on_separate_lines_are_found_to_be(random):
    along, line = random.random(4000), random.integers(10, size=4000) / 10
    assert 32 <= rows_on_a_line(np.c_[along, line + 0.02 * np.sin(6 * along)]) <= 128  # 40 rows to either side
    assert rows_on_a_line(random.random((4000, 2))) == 0
    assert rows_on_a_line(np.c_[along, along + 0.01 * random.standard_normal(4000)]) == 0
    assert rows_on_a_line(along[:, None]) == 0


@pytest.mark.parametrize("kernel", ["auto", "laplacian", "linear", "polynomial"])
def test_a_constant_column_has_no_effect(random, kernel):
    X, Z = random.standard_normal((2, 120, 2))
    y, single = np.sin(X[:, 0]), np.float32(0.3)
    seen = [(5.0, 5.0), (0.3, 0.1 + 0.2), (0.3, single), (single, np.nextafter(single, 1)), (0.0, 0.1 + 0.2 - 0.3)]
    constants = np.array(seen).T[random.integers(2, size=120)]
    model = KernelCGRegressor(kernel).fit(np.c_[constants, X], y)
    expected = KernelCGRegressor(kernel).fit(X, y).predict(Z)
    np.testing.assert_allclose(model.predict(np.c_[constants + 25, Z]), expected, atol=1e-3)


def test_close_times_and_tiny_units_are_not_constant(random):
    x = np.c_[1.7e9 + random.integers(2, size=50), 1.7e9 + random.random(50), 1e-20 * random.random(50)]
    assert varies(x).all()


@pytest.mark.parametrize("sentinel", [1e9, 1e30])
def test_a_sentinel_does_not_change_who_is_near(random, sentinel):
    x = np.arange(600.0)[:, None]
    x[-1] = sentinel
    rows = Neighbours(LearningSample(x, np.arange(600)[:, None], np.ones(600)), x).blocks((0,), 5, 20).y[:, :, 0]
    assert (np.ptp(rows, axis=1) <= 20).all()
