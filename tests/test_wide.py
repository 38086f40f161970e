"""Whole fits on many features, of which a few, a few directions, or all matter."""

import numpy as np
import pytest
from scipy.linalg import subspace_angles
from sklearn.datasets import make_friedman1
from sklearn.linear_model import RidgeCV

import gpucg
from gpucg import KernelCGClassifier, KernelCGRegressor
from gpucg.data.rows import Sample
from gpucg.metric.directions import find_directions
from gpucg.metric.screening import fast_waves, screen
from gpucg.operators.geometry import UNUSED
from tests.reference import relative, rmse


def standardised(X, y):
    return Sample((X - X.mean(axis=0)) / X.std(axis=0), ((y - y.mean()) / y.std())[:, None], np.ones(len(y)))


def along_two_directions(random, rows, features):
    X, directions = random.standard_normal((rows, features)), random.standard_normal((features, 2))
    directions /= np.linalg.norm(directions, axis=0)  # a faster sine shows in neither moment, and is missed
    first, second = (X @ directions).T
    return X, np.sin(2 * first) + second**2 + 0.1 * random.standard_normal(rows), directions


def used(model):
    return set(np.flatnonzero(model.lengthscale_ < UNUSED / 2))


@pytest.mark.parametrize("features", [25, 199, 200, 1500])
def test_five_features_are_found_among_any_number(features):
    X, y = make_friedman1(1400, features, noise=1, random_state=features)
    model = KernelCGRegressor().fit(X[:400], y[:400])
    assert rmse(model.predict(X[400:]), y[400:]) < 1.2


def test_more_features_than_rows_and_a_saved_model(random, tmp_path):
    X = random.standard_normal((500, 2000))
    y = X[:, [3, 700, 1999]] @ [3, -2, 2] + random.standard_normal(500)
    model = KernelCGRegressor().fit(X[:150], y[:150])
    model.save(tmp_path / "model.npz")
    assert rmse(gpucg.load(tmp_path / "model.npz").predict(X[150:]), y[150:]) < 1.25
    slopes = model.predict_gradient(X[150:]).mean(axis=0)
    assert np.abs(slopes[[3, 700, 1999]] - [3, -2, 2]).max() < 0.5
    assert np.count_nonzero(slopes) < 12


def test_classes_that_depend_on_few_features(random):
    X = random.standard_normal((1000, 300))
    labels = X[:, 5] ** 2 + X[:, 17] > 1
    assert KernelCGClassifier().fit(X[:500], labels[:500]).score(X[500:], labels[500:]) > 0.93


def test_screening_sees_a_pure_interaction_and_little_in_noise(random):
    X = random.standard_normal((1500, 200))
    assert {4, 9} <= set(screen(standardised(X, X[:, 4] * X[:, 9] + 0.1 * random.standard_normal(1500))))
    spurious = screen(standardised(X, random.standard_normal(1500)))
    assert spurious is None or len(spurious) < 6


def test_screening_passes_over_a_constant_column(random):
    sample = standardised(X := random.standard_normal((300, 50)), X[:, 0])
    sample.x[:, 1] = 0.1
    assert 0 in screen(sample)


def test_a_weak_signal_in_every_feature_is_not_lost(random):
    X = random.standard_normal((900, 400))
    y = X @ random.standard_normal(400) / 20 + 0.3 * random.standard_normal(900)
    model, peer = KernelCGRegressor().fit(X[:600], y[:600]), RidgeCV(np.logspace(0, 4, 9)).fit(X[:600], y[:600])
    assert len(used(model)) == 400
    assert rmse(model.predict(X[600:]), y[600:]) < 1.15 * rmse(peer.predict(X[600:]), y[600:])


def test_the_directions_found_are_the_true_ones(random):
    X, y, directions = along_two_directions(random, 2500, 80)
    sample = standardised(X, y)
    found = find_directions(sample[400:], sample[:400], 0, 1.0)
    assert found.matrix.shape == (80, 2)
    assert subspace_angles(found.matrix / X.std(axis=0)[:, None], directions).max() < 0.05


@pytest.mark.parametrize("features", [35, 60], ids=["ample rows", "fewer rows"])
def test_a_fit_along_unknown_directions_is_nearly_one_that_is_given_them(random, features):
    X, y, directions = along_two_directions(random, 2500, features)
    found, given = (KernelCGRegressor().fit(x[:2000], y[:2000]).predict(x[2000:]) for x in (X, X @ directions))
    assert rmse(found, y[2000:]) < 1.15 * rmse(given, y[2000:])


@pytest.mark.parametrize("seed", range(3))
def test_a_fast_wave_is_found_beside_irrelevant_features(seed):
    random = np.random.default_rng(seed)
    X = random.random((1500, 5))
    y = np.sin(60 * np.pi * X[:, seed]) + 0.1 * random.standard_normal(1500)
    assert [wave.feature for wave in fast_waves(standardised(X, y), 0.1)] == [seed]
    assert rmse(KernelCGRegressor().fit(X[:1200], y[:1200]).predict(X[1200:]), y[1200:]) < 0.13


def test_per_feature_and_shared_are_honoured_among_many_features(random):
    X = random.standard_normal((400, 300))
    y = X[:, :150].sum(axis=1)
    each, shared = (KernelCGRegressor(lengthscale=kind).fit(X, y).lengthscale_ for kind in ("per_feature", "shared"))
    assert np.median(each[:150]) < np.median(each[150:])
    assert np.ptp(shared) == 0


def test_wide_fits_on_the_device(cupy, random):
    X, _, directions = along_two_directions(random, 900, 40)
    for signal in ((X @ directions).prod(axis=1), np.sin(2 * X[:, 3])):
        target = signal + 0.1 * random.standard_normal(900)
        model = KernelCGRegressor(backend="cupy").fit(cupy.asarray(X[:700]), cupy.asarray(target[:700]))
        assert relative(model.predict(cupy.asarray(X[700:])).get(), target[700:]) < 0.2
