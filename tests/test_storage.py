"""Model files."""

import io
import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpucg
from gpucg import Discrepancy, KernelCGClassifier, KernelCGRegressor
from gpucg.cli import main
from gpucg.tables.encoding import Encoded
from tests.jobs import sample_frame
from tests.reference import problem

FIXTURE = Path(__file__).with_name("fixtures") / "model-v1.npz"
X, Y, *_ = problem(500)


def own_kernel(r2, m):
    return 1 / m.sqrt(1 + r2)


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (KernelCGRegressor("auto"), (pd.DataFrame(X, columns=list("abc")), np.c_[Y, X[:, 0]])),
        (KernelCGRegressor(n_centers=np.int64(30), lengthscale=np.array([1, 2, 3.0]), dtype=np.float32), (X, Y)),
        (KernelCGRegressor("polynomial", degree=2, method="ridge"), (X, Y)),
        (KernelCGRegressor("precomputed", stopping=0), (X @ X.T, Y)),
        (KernelCGRegressor(stopping=Discrepancy(s=0.5, D=1, M=0.01), lengthscale=2), (X, Y)),
        (KernelCGClassifier(lengthscale=2), (X, np.array(["a", "=b", "ü"], object)[X.argmax(axis=1)])),
        (KernelCGClassifier(lengthscale=2), (X, Y > 0)),
    ],
    ids=range(7),
)
def test_a_saved_model_comes_back_whole(tmp_path, model, data):
    model.fit(*data).save(tmp_path / "model", stages=True)
    loaded = gpucg.load(tmp_path / "model")
    assert type(loaded) is type(model)
    assert vars(loaded).keys() == vars(model).keys()
    fitted = {name for name in dir(model) if name.endswith("_") and not name.startswith("_") and hasattr(model, name)}
    assert len(fitted) > 12
    for name in (fitted | vars(model).keys()) - {"model_", "_fitted", "dtype"}:
        np.testing.assert_equal(getattr(loaded, name), getattr(model, name), err_msg=name)
    np.testing.assert_equal(list(loaded.staged_predict(data[0])), list(model.staged_predict(data[0])))
    np.testing.assert_equal(loaded.predict(data[0]), model.predict(data[0]))


def test_a_kernel_function_must_be_given_again(tmp_path):
    model = KernelCGRegressor(own_kernel, 2).fit(X, Y)
    model.save(tmp_path / "model")
    assert np.array_equal(gpucg.load(tmp_path / "model", kernel=own_kernel).predict(X), model.predict(X))
    for kernel, message in ((None, "kernel=function"), (lambda r2, m: 1 / (1 + r2), "different kernel")):
        with pytest.raises(ValueError, match=message):
            gpucg.load(tmp_path / "model", kernel=kernel)


def test_a_version_1_file_still_opens():
    model, expected = gpucg.load(FIXTURE), pd.read_csv(FIXTURE.with_suffix(".csv"))
    np.testing.assert_allclose(model.predict(expected), expected.prediction, atol=1e-6)
    np.testing.assert_allclose(model.predict_interval(expected)[1], expected.upper, atol=1e-6)
    assert model.model_.function.kernel.geometry.mixing is not None
    assert len(list(model.staged_predict(expected))) == model.n_iter_


def test_a_version_2_file_still_opens():
    path = FIXTURE.with_name("model-v2.npz")
    model, expected = gpucg.load(path), pd.read_csv(path.with_suffix(".csv"))
    found = np.c_[*model.predict(expected, return_std=True), *model.predict_interval(expected)]
    np.testing.assert_allclose(found[:, 0], expected.prediction, atol=1e-6)
    np.testing.assert_allclose(found[:, 1:], expected[["std", "lower", "upper"]], rtol=0.02)
    with pytest.raises(ValueError, match="stages=True"):
        next(model.staged_predict(expected))


def test_a_version_1_classifier_predicts_without_probabilities(tmp_path):
    path = rewritten(tmp_path, {"estimator": "classifier"}, classes=np.array(["a", "b"]), offset=np.zeros(1))
    assert main(["predict", str(path), str(FIXTURE.with_suffix(".csv")), "-o", str(tmp_path / "p.csv")]) == 0
    expected = gpucg.load(path).predict(pd.read_csv(FIXTURE.with_suffix(".csv")))
    assert pd.read_csv(tmp_path / "p.csv").to_dict("list") == {"row": list(range(1, 9)), "prediction": list(expected)}


def rewritten(path, header=None, **changes):
    arrays = dict(np.load(FIXTURE))
    text = json.dumps(json.loads(arrays["header"].tobytes()) | (header or {}))
    np.savez(path / "model.npz", **arrays | {"header": np.frombuffer(text.encode(), np.uint8)} | changes)
    return path / "model.npz"


def test_bad_files_are_refused_by_cause(tmp_path):
    for header, changes, message in [
        ({"version": 3}, {}, "version 3, which is newer"),
        ({}, {"offset": np.array([np.nan])}, "'offset' is not finite"),
        ({}, {"scale": np.ones(2)}, "'scale' has an unexpected"),
        ({}, {"offset": np.array([print], object)}, "Object arrays"),
    ]:
        with pytest.raises(ValueError, match=message):
            gpucg.load(rewritten(tmp_path, header, **changes))
    (tmp_path / "cut").write_bytes(FIXTURE.read_bytes()[:-99])
    with pytest.raises(ValueError, match="truncated"):
        gpucg.load(tmp_path / "cut")


@settings(max_examples=150)
@given(st.integers(0, FIXTURE.stat().st_size - 1), st.integers(1, 255))
def test_a_flipped_byte_never_changes_predictions(tmp_path_factory, position, bits):
    content, path = io.BytesIO(FIXTURE.read_bytes()), tmp_path_factory.getbasetemp() / "flipped"
    content.getbuffer()[position] ^= bits
    path.write_bytes(content.getvalue())
    with suppress(ValueError):
        model, rows = gpucg.load(path), sample_frame(3)
        assert np.array_equal(model.predict(rows), gpucg.load(FIXTURE).predict(rows))


@settings(max_examples=100)
@given(
    st.sampled_from(sorted(json.loads(np.load(FIXTURE)["header"].tobytes()))),
    st.sampled_from([None, 0, -1, "x", [], [1], {}, {"a": 1}]),
)
def test_an_edited_header_is_refused_or_harmless(tmp_path_factory, key, value):
    try:
        model = gpucg.load(rewritten(tmp_path_factory.getbasetemp(), {key: value}))
    except ValueError as error:
        assert "model.npz" in str(error)
    else:
        assert np.isfinite(model.predict(Encoded(np.zeros((1, 8))))).all()
