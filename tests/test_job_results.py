"""How a job splits its rows, and what it says of its model."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import TimeSeriesSplit

import gpucg
from gpucg.cli import main
from gpucg.jobs import evaluation, scoring
from gpucg.jobs.dataset import load_dataset
from gpucg.jobs.jobfile import read_job
from gpucg.jobs.predictions import predict
from gpucg.tables.reading import read_table
from gpucg.tables.sparse import sparse_features
from gpucg.tables.table import DataError, Notation
from tests.jobs import metrics, sample_frame, write_job


@pytest.fixture
def series(random):
    """Two rows a day, of a random walk."""
    day = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(1000) // 2, "D")
    return pd.DataFrame({"day": day, "x": random.random(1000), "price": np.cumsum(random.standard_normal(1000))})


def dataset_of(folder, data):
    write_job(folder, data)
    return load_dataset(read_job(folder / "job.yaml"))


def predict_file(folder, model, data, *options):
    assert main(["predict", str(folder / model), str(folder / data), "-o", str(folder / "p.csv"), *options]) == 0
    return pd.read_csv(folder / "p.csv")


def test_init_sets_the_time_only_for_rows_in_order(tmp_path, series, capsys):
    for name, frame, time in (("a", series[::-1], "day"), ("b", series.sample(frac=1, random_state=0), None)):
        frame.to_csv(tmp_path / "train.csv", index=False)
        assert main(["init", str(tmp_path / "train.csv"), "--target", "price", "-o", str(tmp_path / name)]) == 0
        job = read_job(tmp_path / name)
        assert job.data.time == time
        assert (
            ("data.time" in capsys.readouterr().out) == isinstance(job.parameters["cv"], TimeSeriesSplit) == bool(time)
        )


def test_the_latest_rows_are_tested_and_the_rest_are_in_order(tmp_path, series):
    series.sample(frac=1, random_state=0).to_csv(tmp_path / "train.csv", index=False)
    dataset = dataset_of(tmp_path, {"time": "day", "test": 0.201})
    assert len(dataset.y_test) in (200, 202)
    assert (np.diff(dataset.X[:, 0]) >= 0).all()
    assert dataset.X[:, 0].max() < dataset.X_test[:, 0].min()


@pytest.mark.parametrize("jitter", [0, 1e-6])
@pytest.mark.parametrize("grouped", [False, True])
def test_copies_and_groups_stay_on_one_side(tmp_path, random, jitter, grouped):
    frame = pd.concat([sample_frame(400).assign(price=random.random(400), x=random.random(400))] * 3)
    frame = frame.assign(x=frame.x + jitter * random.random(1200), key=[f"k{i}" for i in range(1200)])
    teams = np.arange(1200) % 400 // 2 + 200 * (np.arange(1200) >= 800)
    frame.assign(**({"team": teams} if grouped else {})).to_csv(tmp_path / "train.csv", index=False)
    dataset = dataset_of(tmp_path, {"group": "team"} if grouped else {})
    assert len(dataset.y_test) == 300
    assert not set(dataset.y) & set(dataset.y_test)
    assert not grouped or len(set(teams[dataset.test.rows - 1])) == 100


def test_a_job_says_when_and_why_the_test_rows_go_worse(tmp_path, series):
    series[:700].to_csv(tmp_path / "train.csv", index=False)
    series[700:].to_csv(tmp_path / "later.csv", index=False)
    model = {"kernel": "matern12"}
    assert main(["run", write_job(tmp_path, {"test": "later.csv"}, model=model)]) == 0
    note = metrics(tmp_path)["notes"][-1]
    assert all(text in note for text in ("far above the held-out", "column 'day'", "data.time"))
    assert main(["run", write_job(tmp_path, coverage=0.8, model=model), "--overwrite"]) == 0
    found, rows = metrics(tmp_path), pd.read_csv(tmp_path / "out/predictions.csv")
    assert not found["notes"]
    assert found["coverage"]["achieved"] == rows.actual.between(rows.lower, rows.upper).mean()
    assert all(text in (tmp_path / "out/report.html").read_text() for text in ("Achieved coverage", "Calibration"))


@pytest.mark.parametrize("classes", [2, 4])
def test_class_scores_equal_scikit_learns(random, classes):
    X = random.standard_normal((3000, classes))
    y = (X + random.gumbel(size=X.shape)).argmax(axis=1)
    predicted = predict(LogisticRegression().fit(X, y), X)
    found, probabilities = scoring.scores(y, predicted), predicted.probabilities
    assert found["test_log_loss"] == pytest.approx(log_loss(y, probabilities))
    area = roc_auc_score(y, probabilities[:, 1] if classes == 2 else probabilities, multi_class="ovr")
    assert found["test_auc"] == pytest.approx(area)
    for point in scoring.probability_calibration(y, predicted):
        assert abs(point["promised"] - point["achieved"]) < 1.5 / point["rows"] ** 0.5


def test_unlike_targets_get_their_own_deviations_in_a_job_and_from_its_model(tmp_path, random):
    X = pd.DataFrame(random.random((300, 2)), columns=["a", "b"])
    noise = 0.01 * random.standard_normal(300)
    X.assign(u=np.sin(25 * X.a) + noise, v=np.sin(25 * X.b) - noise).to_csv(tmp_path / "train.csv", index=False)
    assert main(["run", write_job(tmp_path, {"target": ["u", "v"]}, std=True, model={"kernel": "gaussian"})]) == 0
    model, tested = gpucg.load(tmp_path / "out/model.npz"), pd.read_csv(tmp_path / "out/predictions.csv")
    assert model.target_groups_ == [[0], [1]]
    expected = np.hstack(model.predict(X, return_std=True))
    for found in (tested, predict_file(tmp_path, "out/model.npz", "train.csv", "--std")):
        columns = found[["prediction_u", "prediction_v", "std_u", "std_v"]]
        np.testing.assert_allclose(columns, expected[found.row - 1], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("solver", ["local", "direct", "factorised"])
def test_a_job_names_its_solver_and_class_weights(tmp_path, solver):
    sample_frame().assign(dear=lambda rows: np.where(rows.price > 25, "TRUE", "FALSE")).to_csv(tmp_path / "train.csv")
    (tmp_path / "job.yaml").write_text(
        "data: {train: train.csv, target: dear}\ntask: classification\noutput: out\n"
        f"model: {{solver: {solver}, lengthscale: 1e3, class_weight: {{TRUE: 1e4}}}}"
    )
    assert main(["run", str(tmp_path / "job.yaml")]) == 0
    assert metrics(tmp_path)["solver"] == solver
    assert main(["run", str(tmp_path / "job.yaml"), "--dry-run", "--set", "model.class_weight={maybe: 2}"]) == 1
    model = gpucg.load(tmp_path / "out/model.npz")
    assert model.model_.offset[0] > 0.99


def test_rows_that_memory_leaves_out_are_counted(tmp_path, random):
    X = random.random((40_000, 3))
    np.savez(tmp_path / "a.npz", X=X, price=np.sin(30 * X).sum(axis=1))
    model = {"lengthscale": 0.1, "max_memory": "8MB"}
    assert main(["run", write_job(tmp_path, {"train": "a.npz", "test": None}, model=model)]) == 0
    found = metrics(tmp_path)
    assert found["n_fitted"] < found["n_train"] == 40_000
    assert any(f"{found['n_fitted']:,} of 40,000 rows" in note for note in found["notes"])


def test_a_large_job_tests_intervals_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "FEW_TARGET_VALUES", 0)
    sample_frame().to_csv(tmp_path / "train.csv", index=False)
    assert main(["run", write_job(tmp_path, model={"lengthscale": 3})]) == 0
    assert "coverage" not in metrics(tmp_path)
    assert "to test intervals" in (tmp_path / "out/report.html").read_text()


def test_a_classification_job_reports_each_class(tmp_path, capsys):
    sample_frame(300).to_csv(tmp_path / "train.csv", index=False)
    assert main(["run", write_job(tmp_path, {"target": "colour"}, task="classification")]) == 0
    found, rows = metrics(tmp_path), pd.read_csv(tmp_path / "out/predictions.csv")
    assert found["test_by_class"]["grün"]["recall"] == (rows.prediction[rows.actual == "grün"] == "grün").mean()
    assert found["test_by_class"]["grün"]["precision"] == (rows.actual[rows.prediction == "grün"] == "grün").mean()
    report = (tmp_path / "out/report.html").read_text()
    assert report.index("log loss") < report.index("Precision") < report.index("Calibration")
    assert capsys.readouterr().out.splitlines()[-1].startswith("test_log_loss")
    model = gpucg.load(tmp_path / "out/model.npz")
    for written in (rows, predict_file(tmp_path, "out/model.npz", "train.csv")):
        expected = model.predict_proba(sample_frame(300).iloc[written.row - 1])
        np.testing.assert_allclose(written[[f"probability_{label}" for label in model.classes_]], expected, atol=1e-6)


def test_a_job_and_a_script_give_one_model(tmp_path, random):
    frame = sample_frame(400).assign(shop=[f"s{i}" for i in random.integers(0, 30, 400)], sold=random.random(400) < 0.5)
    frame[:300].to_csv(tmp_path / "train.csv", index=False, sep=";", decimal=",")
    frame[300:].to_csv(tmp_path / "test.csv", index=False)
    settings = {"random_state": 5, "class_weight": {"red": 3}}
    job = write_job(tmp_path, {"target": "colour", "test": "test.csv"}, task="classification", model=settings)
    assert main(["run", job]) == 0
    X, y = frame.drop(columns="colour"), frame.colour
    model = gpucg.KernelCGClassifier(**settings).fit(X[:300], y[:300])
    assert np.array_equal(gpucg.load(tmp_path / "out/model.npz").decision_function(X), model.decision_function(X))
    assert pd.read_csv(tmp_path / "out/predictions.csv").prediction.tolist() == model.predict(X[300:]).tolist()


@pytest.mark.parametrize("trained_with_gaps", [False, True])
def test_predict_fills_gaps_as_python_does(tmp_path, random, capsys, trained_with_gaps):
    clean = random.random((60, 3))
    X = np.where(random.random((60, 3)) < 0.1, np.nan, clean)
    X[5] = 0, 1, 2  # the names that such a model gives its columns, but no header
    model = gpucg.KernelCGRegressor(lengthscale=1).fit(X if trained_with_gaps else clean, clean[:, 1])
    model.save(tmp_path / "m.npz")
    pd.DataFrame(X, columns=list("abc")).to_csv(tmp_path / "X.csv", index=False, float_format="%.17g")
    np.testing.assert_allclose(predict_file(tmp_path, "m.npz", "X.csv").prediction, model.predict(X))
    assert ("training had none" in capsys.readouterr().err) != trained_with_gaps


@pytest.mark.parametrize(("name", "target"), [("X.npz", "y.npy"), ("X.svm", "y")])
def test_sparse_files_go_from_init_to_predictions(tmp_path, random, name, target):
    X = scipy.sparse.csr_matrix(random.random((200, 12)).round(3) * (random.random((200, 12)) < 0.4))
    y, task = (X[:, 0].toarray().ravel(), "regression") if name == "X.npz" else (X[:, 0].getnnz(1), "classification")
    scipy.sparse.save_npz(tmp_path / "X.npz", X)
    np.save(tmp_path / "y.npy", y)
    dump_svmlight_file(X, y, str(tmp_path / "X.svm"), zero_based=False)
    job = tmp_path / "job.yaml"
    assert main(["init", str(tmp_path / name), "--target", target, "-o", str(job)]) == 0
    assert read_job(job).task == task
    assert main(["run", str(job), "--output", str(tmp_path / "out")]) == 0
    found = metrics(tmp_path)
    assert found.get("test_r2", found.get("test_auc")) > 0.9
    expected = gpucg.load(tmp_path / "out/model.npz").predict(X)
    for data in ("X.npz", "X.svm"):
        np.testing.assert_allclose(predict_file(tmp_path, "out/model.npz", data).prediction, expected, atol=1e-6)


def test_sparse_files_give_their_matrix(tmp_path, random):
    X, y = scipy.sparse.csr_matrix(random.random((40, 9)).round(3) * (random.random((40, 9)) < 0.4)), np.arange(40.0)
    np.save(tmp_path / "y.npy", y)
    scipy.sparse.save_npz(tmp_path / "a.npz", X.tocoo())
    np.savez(tmp_path / "b.npz", data=X.data, indices=X.indices, indptr=X.indptr, shape=X.shape, y=y)
    for first in (0, 1):
        dump_svmlight_file(X, y, str(tmp_path / f"{first}.svm"), zero_based=not first)
    for name, target in (("a.npz", "y.npy"), ("b.npz", "y"), ("0.svm", "y"), ("1.svm", "y")):
        dataset = dataset_of(tmp_path, {"train": name, "target": target})
        for features, rows in ((dataset.X, dataset.y), (dataset.X_test, dataset.y_test)):
            np.testing.assert_allclose(features.toarray(), X[rows.astype(int)].toarray())
    (tmp_path / "few.svm").write_text("1 2:5 30:1\n")
    for first in (0, 1):
        dataset = dataset_of(tmp_path, {"train": f"{first}.svm", "target": "y", "test": "few.svm"})
        assert np.array_equal(dataset.X_test.toarray()[0], 5 * np.eye(9)[2 - first])
    with pytest.raises(DataError, match="from 0 or from 1"):
        sparse_features(read_table(tmp_path / "few.svm", Notation(), [], print), 99)
