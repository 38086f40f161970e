import numpy as np
import pytest
import scipy.sparse
from sklearn.metrics import adjusted_rand_score

from gpucg.data import matching
from gpucg.data.copies import find_copies


def column(y):
    return np.asarray(y, float).reshape(len(y), -1)


def one_hot(codes, levels):
    return np.eye(levels)[codes].reshape(len(codes), -1)


def continuous(random, rows, features=8):
    X = random.standard_normal((rows, features))
    return X, column(np.sin(X[:, 0]) + 0.3 * random.standard_normal(rows))


def labelled(random, rows, features=8):
    X, y = continuous(random, rows, features)
    return X, np.sign(y)


def mixed(random, rows):
    X = np.c_[one_hot(random.integers(0, 4, (rows, 4)), 4), random.integers(18, 70, rows), random.poisson(3, rows)]
    return X, np.sign(column(X[:, 0] - 0.5 + random.standard_normal(rows)))


def discrete(random, rows):
    X = random.integers(0, 3, (rows, 3))
    return X, column(X[:, 0] + random.standard_normal(rows))


def series(random, rows):
    return column(np.arange(rows)), column(np.sin(np.arange(rows) / 50) + random.standard_normal(rows))


RESAMPLINGS = {
    "doubled": lambda random, rows: np.tile(np.arange(rows), 2),
    "bootstrap": lambda random, rows: random.integers(0, rows, rows),
    "fifty of a few": lambda random, rows: np.repeat(np.arange(rows // 10), 50),
    "a few percent": lambda random, rows: np.r_[:rows, : rows // 25],
    "oversampled": lambda random, rows: np.r_[:rows, random.integers(0, rows // 30, rows)],
}


def first_equal_rows(X, y):
    _, first, inverse = np.unique(np.c_[X, y], axis=0, return_index=True, return_inverse=True)
    return first[inverse.ravel()]


@pytest.mark.parametrize("resampling", RESAMPLINGS)
@pytest.mark.parametrize("table", [continuous, labelled, mixed, discrete, series])
def test_exact_copies_point_to_their_first_row(random, table, resampling):
    X, y = table(random, 1500)
    rows = RESAMPLINGS[resampling](random, 1500)
    copies = find_copies(X[rows], y[rows], 0)
    assert np.array_equal(copies.original, first_equal_rows(X[rows], y[rows]))
    assert adjusted_rand_score(copies.group, copies.original) == 1


@pytest.mark.parametrize("resampling", RESAMPLINGS)
@pytest.mark.parametrize(("features", "jitter"), [(1, 1e-7), (2, 1e-4), (8, 1e-6), (10, 0.03), (200, 0.02)])
@pytest.mark.parametrize("jitter_in_y", [0, 1])
def test_near_copies_share_a_group(random, resampling, features, jitter, jitter_in_y):
    X, y = continuous(random, 1500, features)
    rows = RESAMPLINGS[resampling](random, 1500)
    X, y = random.normal(X[rows], jitter), random.normal(y[rows], jitter_in_y * jitter * y.std())
    copies = find_copies(X, y, 0)
    assert np.array_equal(copies.original, np.arange(len(rows)))
    assert adjusted_rand_score(copies.group, rows) > 0.97


@pytest.mark.parametrize("rounded", [np.float32, lambda values: values.round(3)])
@pytest.mark.parametrize("table", [continuous, labelled])
def test_rounded_and_exact_copies_share_a_group(random, table, rounded):
    X, y = table(random, 1000)
    copies = find_copies(np.r_[X, rounded(X), X], np.r_[y, rounded(y), y], 0)
    assert np.array_equal(copies.original, np.r_[:2000, :1000])
    assert adjusted_rand_score(copies.group, np.tile(np.arange(1000), 3)) > 0.99


TARGETS = {
    "noisy": lambda signal, noise: signal + noise,
    "rounded": lambda signal, noise: np.round(signal + noise),
    "noisy labels": lambda signal, noise: np.sign(signal + noise),
    "mostly zero": lambda signal, noise: np.maximum(signal + noise - signal.std(), 0),
}


@pytest.mark.parametrize("target", [*TARGETS.values(), lambda signal, _: np.sign(signal - np.median(signal))])
@pytest.mark.parametrize(("features", "levels"), [(1, 40), (3, 5), (10, 2), (6, 4), (2, 100)])
@pytest.mark.parametrize("form", ["codes", "one-hot"])
def test_rows_that_agree_by_chance_are_not_copies(random, target, features, levels, form):
    codes = random.binomial(levels - 1, 0.4, (3000, features))
    X = one_hot(codes, levels)
    y = target(X @ random.standard_normal(X.shape[1]), random.standard_normal(3000))
    assert find_copies(X if form == "one-hot" else codes, column(y), 0) is None


def test_derived_columns_do_not_make_chance_look_like_copying(random):
    codes = random.integers(0, 4, (2000, 4))
    total = codes.sum(axis=1)
    assert find_copies(np.c_[total, codes, codes**2], column(total > 5), 0) is None


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("effect", [1, 10, 30])
@pytest.mark.parametrize("jitter", [0, 1e-3])
@pytest.mark.parametrize("readings", [3, 20])
def test_fresh_readings_at_a_site_are_not_copies(random, target, effect, jitter, readings):
    site = np.arange(6000) // readings
    place = random.standard_normal((6000, 2))[site]
    X = random.normal(np.c_[place, np.sin(place), place.prod(axis=1)], jitter)
    y = TARGETS[target](effect * random.standard_normal(6000)[site], random.standard_normal(6000))
    assert find_copies(X, column(y), 0) is None


LAYOUTS = {
    "one dimension": lambda random: random.random((4000, 1)),
    "two dimensions": lambda random: random.standard_normal((4000, 2)),
    "skewed": lambda random: np.exp(3 * random.standard_normal((4000, 3))),
    "lines": lambda random: np.mgrid[:2:10j, :2:800j].reshape(2, -1).T,
    "boreholes": lambda random: np.c_[random.random((40, 2)).repeat(100, axis=0), np.tile(np.arange(100) / 50, 40)],
    "grid": lambda random: np.mgrid[:2:60j, :2:60j].reshape(2, -1).T,
    "track": lambda random: np.sin(np.linspace(0, 9, 5000)[:, None] * [1, 2.3, 3.1]),
    "categories": lambda random: np.c_[one_hot(random.integers(0, 300, 3000), 300), random.random(3000)],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("link", [np.positive, np.sign])
def test_dense_samples_are_not_copies(random, layout, noise, link):
    X = LAYOUTS[layout](random)
    assert find_copies(X, column(link(random.normal(np.sin(3 * X.sum(axis=1)), noise))), 0) is None


def test_tight_classes_are_not_copies(random):
    label = random.integers(0, 50, 2000)
    X = random.normal(random.standard_normal((50, 10))[label], 0.02)
    assert find_copies(X, (2 * one_hot(label, 50) - 1).astype(np.int8), 0) is None


@pytest.mark.parametrize("rows", [1, 2, 5, 40, 2000])
def test_constant_data_have_no_copies(random, rows):
    X, y = continuous(random, rows)
    assert find_copies(X, y, 0) is None
    assert find_copies(np.ones_like(X), np.sign(y), 0) is None
    assert find_copies(np.r_[X, X], np.ones((2 * rows, 1)), 0) is None


def test_units_do_not_matter(random):
    X, y = (random.normal(np.tile(part, (3, 1)), 1e-3) for part in continuous(random, 700))
    rescaled = find_copies((X + 1000) * np.logspace(-9, 9, 8), 1e6 * y - 5, 0)
    assert np.array_equal(rescaled.group, find_copies(X, y, 0).group)


def test_colliding_hashes_merge_nothing(random, monkeypatch):
    monkeypatch.setattr(matching, "hashed", lambda block, _: np.zeros(len(block), np.uint64))
    X, y = random.integers(0, 3, (2, 300, 2))
    assert np.array_equal(matching.first_equal([X, y], random), first_equal_rows(X, y))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.uint8, bool])
def test_mapped_and_sparse_points_give_the_same_copies(random, tmp_path, dtype):
    rows = random.integers(0, 800, 1500)
    X = (random.random((800, 300)) < 0.05).astype(dtype)[rows]
    y = (2 * one_hot(rows % 7, 7) - 1).astype(np.int8)
    np.save(tmp_path / "X.npy", X)
    for points in (np.load(tmp_path / "X.npy", mmap_mode="r"), scipy.sparse.csr_array(X.astype(np.float32))):
        assert np.array_equal(find_copies(points, y, 0).original, first_equal_rows(X, y))


def test_device_arrays_give_the_same_copies(random, cupy):
    X, y = labelled(random, 500)
    X, y = np.r_[X, X, random.normal(X, 1e-3)], np.tile(np.c_[y, -y], (3, 1))
    on_device, on_host = find_copies(cupy.asarray(X), cupy.asarray(y), 0), find_copies(X, y, 0)
    assert np.array_equal(on_device.original, on_host.original)
    assert np.array_equal(on_device.group, on_host.group)
