"""Tables of every kind give one set of features, and what is learned from the target does not leak."""

import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from gpucg import KernelCGRegressor
from gpucg.tables.effects import Factor, Fold, learn_effects
from gpucg.tables.encoding import Encoding
from gpucg.tables.learning import encode_training
from gpucg.tables.table import DataError
from tests.jobs import sample_frame


@pytest.fixture
def frame(random):
    frame = sample_frame(300)
    return frame.assign(
        day=pd.to_datetime(frame.day),
        written=pd.to_datetime(frame.day).dt.strftime("%d/%m/%Y %H:%M"),
        colour=frame.colour.mask(frame.index % 7 == 0),
        shop=[f"s{i}" for i in random.integers(0, 40, 300)],
        code=random.choice(["007", "012", "300"], 300),
        grade=pd.Categorical(random.choice(["1", "2", "3"], 300)),
        sold=random.random(300) < 0.5,
        wait=pd.to_timedelta(random.integers(0, 9000, 300), "m"),
    )


def encode(frame, **options):
    return encode_training(frame.drop(columns="price"), frame[["price"]].to_numpy(), **options)


def shops(random, n, count):
    shop, x = random.integers(0, count, n), random.uniform(-1, 1, n)
    return pd.DataFrame({"shop": [f"s{i}" for i in shop], "x": x}), shop, x


def test_every_kind_of_table_gives_the_same_features(frame):
    encoding, features = encode(frame)
    kinds = "number text date date text text text number time"
    assert [column.kind for column in encoding.columns] == kinds.split()
    inputs, expected = frame.drop(columns="price"), encoding.transform(frame)
    for table in (pl.from_pandas(inputs), pa.table(inputs)):
        assert np.array_equal(encode_training(table, frame[["price"]].to_numpy())[1], features)
    encoding = Encoding.model_validate_json(encoding.model_dump_json())
    for rows in (slice(None), slice(5, 6), slice(0, 8)):
        part = inputs[rows]
        forms = [part, pl.from_pandas(part), pa.table(part), part.to_dict("records"), part.to_dict("list")]
        forms += [
            part.to_numpy(),
            part.iloc[:, ::-1].rename(columns=str.upper).assign(junk=[{1: object()}] * len(part)),
        ]
        for form in forms:
            assert np.array_equal(encoding.transform(form), expected[rows])
    assert np.array_equal(encoding.transform(inputs.iloc[0].to_dict() | {"tags": [1, 2]}), expected[:1])
    assert np.array_equal(encoding.transform(inputs.astype({"code": int, "grade": float})), expected)


def test_errors_name_the_column(frame):
    encoding, record = encode(frame)[0], frame.iloc[0].to_dict()
    for rows, message in (
        (frame.drop(columns="size"), "no column 'size'"),
        (record | {"size": "big"}, "column 'size', row 0: 'big' is not a number"),
        (record | {"size": np.inf}, "column 'size'.*infinite"),
        (record | {"day": "soon"}, "column 'day'"),
        (frame.assign(colour=None), "column 'colour' is empty in all 300 rows"),
    ):
        with pytest.raises(DataError, match=message):
            encoding.transform(rows)
    with pytest.raises(DataError, match="column 'junk'"):
        encode(frame.assign(junk=[[1]] * 300))


def test_a_percentage_is_not_mixed_with_a_fraction():
    encoding, _ = encode_training(pd.DataFrame({"rate": ["5%", "7%"]}), np.ones((2, 1)))
    assert encoding.transform([{"rate": 6}, {"rate": 4}]).tolist() == [[6], [4]]
    with pytest.raises(DataError, match="another scale"):
        encoding.transform({"rate": 0.06})


def test_arrays_pass_through_unless_they_have_gaps(random, cupy):
    X, y = random.standard_normal((30, 3)).astype("f4"), np.ones((30, 1))
    assert encode_training(X, y) == (None, X)
    encoding, features = encode_training(pd.DataFrame(X), y)
    assert np.array_equal(features, X)
    assert encoding.transform(X) is X
    X[::4, 1] = np.nan
    expected = np.c_[X[:, 0], np.nan_to_num(X[:, 1], nan=np.nanmedian(X[:, 1])), np.isnan(X[:, 1]), X[:, 2]]
    for array in (X, pd.DataFrame(X), cupy.asarray(X)):
        encoding, features = encode_training(array, y)
        for found in (features, encoding.transform(array)):
            np.testing.assert_allclose(found.get() if isinstance(array, cupy.ndarray) else found, expected, rtol=1e-6)


def test_a_lost_column_of_an_array_is_refused(random):
    X = random.standard_normal((40, 2))
    model = KernelCGRegressor().fit(X, X[:, 0])
    assert np.isfinite(model.predict(X[:3] * [1, np.nan])).all()
    with pytest.raises(DataError, match="column '1' is empty in all 40 rows"):
        model.predict(X * [1, np.nan])


def test_effects_are_those_of_a_mixed_model(random):
    codes = random.integers(0, [5, 200], (2000, 2)).T
    y = 3 * random.standard_normal(5)[codes[0]] + random.standard_normal(200)[codes[1]] + random.standard_normal(2000)
    Z = np.c_[np.eye(5)[codes[0]], np.eye(200)[codes[1]]]
    exact = np.linalg.solve(Z.T @ Z + np.diag([1e-9] * 5 + [1] * 200), Z.T @ y)[5:]
    folds = [Fold(np.arange(2000), np.arange(0))]
    (found,) = learn_effects([Factor(codes[0], 5), Factor(codes[1], 200)], [1], y[:, None], np.ones(2000), folds, 0)
    np.testing.assert_allclose(found.of_levels[:, 0] * y.std(), exact, atol=0.1)


@pytest.mark.parametrize("tie", ["alone", "copies", "near-copies", "groups", "ordered"])
def test_no_row_sees_its_own_target_or_its_mates(random, tie):
    X, shop, x = shops(random, 1500, 100)
    y = (x + random.standard_normal(100)[shop] + random.standard_normal(1500))[:, None]
    mates, options = np.array([700]), {}
    if tie.endswith("copies"):
        again = X.assign(x=x + (tie == "near-copies") * random.normal(0, 1e-7, 1500))
        X, y, mates = pd.concat([X, again]), np.r_[y, y], np.array([700, 2200])
    elif tie == "groups":
        options, mates = {"groups": np.arange(1500) // 5}, np.arange(700, 705)
    elif tie == "ordered":
        options, mates = {"ordered": True}, np.arange(700, 702)
    moved = y.copy()
    moved[mates] += 0.5
    first, second = (encode_training(X, target, **options)[1][:, 0] * target.std() for target in (y, moved))
    unmoved = np.isclose(first, second, rtol=0, atol=1e-12)
    assert unmoved[mates].all()
    assert unmoved[:700].all() if tie == "ordered" else unmoved.mean() < 0.2


@pytest.mark.parametrize(("count", "spread"), [(1500, 0), (100, 0), (600, 1)])
def test_held_out_error_and_coverage_are_honest(random, count, spread):
    X, shop, _ = shops(random, 8000, count)
    y = spread * random.standard_normal(count)[shop] + random.standard_normal(8000)
    encoding, features = encode_training(X[:3000], y[:3000, None])
    model, new = KernelCGRegressor(cv=3).fit(features, y[:3000]), encoding.transform(X[3000:])
    lower, upper = model.predict_interval(new)
    assert model.validation_rmse_ == pytest.approx(np.std(model.predict(new) - y[3000:]), rel=0.05)
    assert np.mean((lower < y[3000:]) & (y[3000:] < upper)) == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize(("count", "interacting"), [(300, False), (30, True)])
def test_many_categories_lose_no_signal(random, count, interacting):
    X, shop, x = shops(random, 5000, count)
    y = np.sin(3 * x) + random.standard_normal(count)[shop] * (x if interacting else 1) + random.normal(0, 0.1, 5000)
    encoding, features = encode_training(X[:4000], y[:4000, None])
    assert features.shape[1] <= 5
    assert np.std(KernelCGRegressor().fit(features, y[:4000]).predict(encoding.transform(X[4000:])) - y[4000:]) < 0.115


def test_rows_that_agree_by_chance_inform_one_another(random):
    X, shop, _ = shops(random, 4000, 100)
    X = X[["shop"]].assign(town=[f"t{i // 2}" for i in shop], region=[f"r{i // 4}" for i in shop])
    chance = random.random(100)[shop]
    y = np.where(random.random(4000) < chance, 1, -1)[:, None]
    assert np.corrcoef(encode_training(X, y)[1][:, 1], chance)[0, 1] > 0.9


def test_hundreds_of_classes_cost_a_few_features_and_stay_apart(random):
    X, shop, _ = shops(random, 6000, 200)
    encoding, features = encode_training(X[["shop"]], np.where(shop[:, None] == np.arange(200), 1, -1).astype("i1"))
    known = encoding.transform({"shop": [f"s{i}" for i in range(200)]})
    assert features.shape[1] <= 8
    assert np.mean(((features[:, None, :6] - known[:, :6]) ** 2).sum(axis=2).argmin(axis=1) == shop) > 0.99


def test_prediction_needs_no_reader_job_or_plot(frame, tmp_path):
    KernelCGRegressor().fit(frame[["size", "shop"]], frame.price).save(tmp_path / "model.npz")
    code = "import sys, gpucg; gpucg.load(sys.argv[1]).predict({'size': 1, 'shop': 's1'}); print(*sys.modules)"
    command = [sys.executable, "-c", code, tmp_path / "model.npz"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert not {"gpucg.jobs", "yaml", "filelock", "matplotlib", "python_calamine", "pyarrow.csv"} & set(loaded)
