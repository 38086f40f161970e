"""The command line, from job file to results."""

import errno
import shutil
import subprocess
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpucg
from gpucg.cli import main
from gpucg.files import replacing
from gpucg.jobs.folder import locked
from gpucg.jobs.jobfile import JobError, read_job
from gpucg.tables import delimited
from tests.jobs import GPUCG, ROOT, metrics, sample_frame, write_job

quick_job = partial(write_job, model={"kernel": "matern32", "lengthscale": "shared"})


@pytest.fixture
def folder(tmp_path):
    sample_frame().to_csv(tmp_path / "train.csv", index=False)
    return tmp_path


@pytest.mark.parametrize("config", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_example_jobs_run(config, tmp_path):
    shutil.copytree(config.parent, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs"))
    if config.stem != "theorem":  # which is quick, and too cautious for few rows
        step = 9 if config.stem == "classification" else 27  # it trains on a fifth of its rows
        pd.read_csv(tmp_path / "diamonds.csv.gz")[::step].to_csv(tmp_path / "diamonds.csv.gz", index=False)
    assert main(["run", str(tmp_path / config.name), "--output", str(tmp_path / "out")]) == 0
    found = metrics(tmp_path)
    assert found.get("test_r2", found.get("test_accuracy")) > (0.97 if config.stem == "diamonds" else 0.7)


def test_results_agree_with_one_another(folder):
    assert (
        main(["run", quick_job(folder, coverage=0.8), "--set", "model.kernel=gaussian", "--set", "model.max_time=1e3"])
        == 0
    )
    found, predictions, model = (
        metrics(folder),
        pd.read_csv(folder / "out/predictions.csv"),
        gpucg.load(folder / "out/model.npz"),
    )
    rows = sample_frame().iloc[predictions.row - 1]
    assert (model.kernel, model.max_time, found["n_iter"]) == ("gaussian", 1000, model.n_iter_)
    assert found["test_rmse"] == pytest.approx(np.sqrt(np.mean((rows.price.to_numpy() - predictions.prediction) ** 2)))
    assert found["test_rmse"] < found["baselines"]["mean"]["test_rmse"]
    np.testing.assert_allclose(np.c_[model.predict_interval(rows, 0.8)], predictions[["lower", "upper"]])
    assert sorted(path.name for path in (folder / "out").glob("[!.]*")) == [
        "metrics.json",
        "model.npz",
        "predictions.csv",
        "report.html",
    ]


def test_predict_streams_and_keeps_order_and_ids(folder, monkeypatch):
    main(["run", quick_job(folder)])
    frame = sample_frame(900).assign(key=[f"{i:05}" for i in range(900)])
    frame[["day", "key", "colour", "size"]].rename(columns=str.upper).to_csv(folder / "new.csv", index=False, sep=";")
    monkeypatch.setattr(delimited, "BATCH_BYTES", 4096)
    command = [
        "predict",
        str(folder / "out/model.npz"),
        str(folder / "new.csv"),
        "--id",
        "key",
        "--intervals",
        "0.8",
        "-o",
    ]
    assert main([*command, str(folder / "p.csv")]) == 0
    result = pd.read_csv(folder / "p.csv", dtype={"KEY": str})
    assert result.KEY.tolist() == frame.key.tolist()
    np.testing.assert_allclose(result.prediction, gpucg.load(folder / "out/model.npz").predict(frame))
    with open(folder / "new.csv", "a") as file:
        file.write("2024-01-01;x;red;oops\n")
    assert main([*command, str(folder / "p.csv")]) == main([*command, str(folder / "new.csv")]) == 1
    assert len(pd.read_csv(folder / "p.csv")) == 900


def test_predict_refuses_a_lost_column_and_other_peoples_files(folder, capsys):
    main(["run", quick_job(folder)])
    frame, output = sample_frame(), folder / "p.csv"

    def predict(rows, *options):
        rows.to_csv(folder / "new.csv", index=False)
        capsys.readouterr()
        code = main(["predict", str(folder / "out/model.npz"), str(folder / "new.csv"), "-o", str(output), *options])
        return code, capsys.readouterr().err

    assert "column 'size' is empty in all 120 rows" in predict(frame.assign(size=None))[1]
    assert not output.exists()
    assert "column 'day': 2 of 120 cells are empty" in predict(frame.assign(day=frame.day.mask(frame.index < 2)))[1]
    assert predict(frame, "--intervals")[0] == predict(frame)[0] == 0
    expected = output.read_text()
    assert "pass --date-format=%d/%m/%Y" in predict(frame.assign(day="01/02/2024"))[1]
    assert predict(frame.assign(day=pd.to_datetime(frame.day).dt.strftime("%m/%d/%y")))[0] == 0
    assert output.read_text() == expected
    output.write_text("name,notes\n")
    assert "--overwrite" in predict(frame)[1]
    assert output.read_text() == "name,notes\n"
    assert predict(frame, "--overwrite")[0] == 0


def test_a_failed_write_names_its_path(tmp_path):
    with pytest.raises(OSError, match=r"full\.csv"), replacing(tmp_path / "full.csv"):
        raise OSError(errno.ENOSPC, "No space left on device")


def test_predict_takes_a_model_saved_from_python(folder, random):
    X = random.standard_normal((40, 2))
    model = gpucg.KernelCGRegressor().fit(X, X)
    model.save(folder / "m.npz")
    np.save(folder / "X.npy", X)
    np.savetxt(folder / "X.csv", X, delimiter=",")
    assert main(["predict", str(folder / "m.npz"), str(folder / "X.npy"), "-o", str(folder / "p.csv")]) == 0
    np.testing.assert_allclose(pd.read_csv(folder / "p.csv").iloc[:, 1:], model.predict(X))
    assert (
        main(["predict", str(folder / "m.npz"), str(folder / "X.csv"), "-o", str(folder / "p.csv")]) == 1
    )  # no header


def test_users_text_stays_text(folder):
    frame = sample_frame().rename(columns={"size": "<script>$\\x$", "price": "<b>$\\oops$"})
    frame.assign(colour=frame.colour.replace({"red": "=1+1", "grün": "<img src=x>"}), **{"@id": "-2+3"}).to_csv(
        folder / "train.csv", index=False
    )
    for target, task in (("<b>$\\oops$", "regression"), ("colour", "classification")):
        assert main(["run", quick_job(folder, {"target": target, "id": "@id"}, task=task), "--overwrite"]) == 0
        report = (folder / "out/report.html").read_text()
        assert "&lt;script&gt;" in report
        assert not any(text in report for text in ("<script", "<b>", "<img src=x", "http://", "https://"))
    predictions = pd.read_csv(folder / "out/predictions.csv")
    assert set(predictions["'@id"]) == {"'-2+3"}
    assert "'=1+1" in set(predictions.prediction)


def test_init_writes_a_job_that_dry_runs_without_writing(folder, capsys):
    job = str(folder / "job.yaml")
    assert main(["init", str(folder / "train.csv"), "--target", "PRICE", "-o", job]) == 0
    assert main(["init", str(folder / "train.csv"), "--target", "price", "-o", job]) == 1
    assert main(["run", job, "--dry-run"]) == 0
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("colour: text, 3 categories", "day: date", "Plan: plain", "Estimated memory"))
    assert not (folder / "runs").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  kernal: gaussian", "line 3: model.kernal: unknown key. Did you mean 'kernel'?"),
        ("model: {kernel: rbf}", "model.kernel: kernel='rbf' is not allowed"),
        ("model: {stopping: {tua: 2}}", "model.stopping.tua: unknown key. Did you mean 'tau'?"),
        ("model: {method: pls, solver: projected}", "needs solver='plain'"),
        ("sweep: {max_iter: [1, x]}", "sweep.max_iter.1: max_iter='x'"),
        ("model: {class_weight: balanced}", "needs task: classification"),
        ("model: {kernel: precomputed}\nstd: true", "std needs k(x, x)"),
        ("output: a\noutput: b", "line 3: not valid YAML: found duplicate key"),
        ("model: [", "not valid YAML"),
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("model: &a [*a]", "contains itself"),
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(30)), "aliases expand"),
    ],
    ids=range(12),
)
def test_a_bad_job_gets_one_message(folder, capsys, text, message):
    (folder / "job.yaml").write_text("data: {train: train.csv, target: price}\n" + text)
    assert main(["run", str(folder / "job.yaml")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (folder / "runs").exists()


def test_scalars_are_those_of_yaml_1_2(folder):
    (folder / "job.yaml").write_text(
        "data: {train: a.csv, target: no, seed:\t010, id: paid?, drop: [on, 14:35, 2024-01-01, 0x10]}\n"
        "model: {<<: {max_time: 1e-3, max_iter: 5}, max_iter: 1_000}"
    )
    job = read_job(folder / "job.yaml")
    assert (job.data.target, job.data.seed, job.data.drop) == (["no"], 10, ["on", "14:35", "2024-01-01", 16])
    assert (job.model.max_time, job.model.max_iter) == (0.001, 1000)


VALUES = st.recursive(
    st.sampled_from(
        [
            "1",
            "-1",
            "1e-3",
            ".nan",
            "1e999",
            "null",
            "true",
            "auto",
            "x.npy",
            "''",
            "2024-13-01",
            "2024-01-01",
            "!!binary a",
            "*a",
            "9" * 400,
        ]
    ),
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda v: f"[{', '.join(v)}]")
        | st.tuples(st.sampled_from(["r", "1", "[a]", "<<"]), inner).map(lambda p: f"{{{p[0]}: {p[1]}}}")
    ),
    max_leaves=3,
)
KEYS = [f"{section}.{name}" for section in ("model", "sweep") for name in gpucg.KernelCGRegressor().get_params()]
KEYS += [
    "data",
    "model",
    "sweep",
    "task",
    "output",
    "coverage",
    *(f"data.{name}" for name in ("train", "target", "test", "types", "missing", "unlabeled")),
]


@settings(max_examples=400)
@given(st.sampled_from(KEYS), VALUES)
def test_any_value_is_accepted_or_refused_clearly(key, value):
    try:
        assert read_job(ROOT / "configs/diamonds.yaml", [f"{key}={value}"]).data.train
    except JobError as error:
        assert key.split(".")[0] in str(error) or "conflict" in str(error)


def test_a_sweep_survives_a_failure_ranks_by_validation_and_skips_what_is_done(folder, capsys):
    job = quick_job(folder, sweep={"stopping": [1, 9], "kernel": ["precomputed", "gaussian"]})
    assert main(["run", job]) == 0
    board = pd.read_csv(folder / "out/leaderboard.csv")
    assert board.status.tolist() == ["finished", "finished", "failed", "failed"]
    assert board.stopping[0] == 9
    assert board.validation_rmse[0] == gpucg.load(folder / "out" / board.folder[0] / "model.npz").validation_rmse_
    assert "square" in board.error[2]
    capsys.readouterr()
    assert main(["run", job]) == 0
    assert capsys.readouterr().out.count("skipped") == 2
    model = folder / "out" / board.folder[0] / "model.npz"
    model.write_bytes(b"")
    assert main(["run", job, "--overwrite"]) == 0
    assert "skipped" not in capsys.readouterr().out
    assert gpucg.load(model).n_iter_ == 9


def test_a_job_on_parts_notices_a_changed_part_and_another_jobs_checkpoint(folder):
    sample_frame().to_parquet(folder / "parts", partition_cols=["colour"])
    (folder / "out/checkpoint-0123456789abcdef").mkdir(parents=True)
    (folder / "out/checkpoint-0123456789abcdef/000000.npz").touch()
    job = quick_job(folder, {"train": "parts"})
    assert main(["run", job]) == main(["run", job]) == 0
    assert "starts afresh" in metrics(folder)["notes"][0]
    (folder / "parts/colour=red").rename(folder / "parts/colour=rose")
    assert main(["run", job]) == 1


def test_results_are_replaced_only_when_asked(folder, capsys):
    job = quick_job(folder)
    assert main(["run", job]) == 0
    first = metrics(folder)
    assert main(["run", job]) == 0
    assert main(["run", job, "--set", "model.kernel=gaussian"]) == 1
    sample_frame(121).to_csv(folder / "train.csv", index=False)
    assert main(["run", job]) == 1
    assert main(["run", job, "--overwrite", "--set", "data.target=colour"]) == 1
    assert metrics(folder) == first
    assert main(["run", job, "--overwrite"]) == 0
    assert metrics(folder)["n_train"] == first["n_train"] + 1
    capsys.readouterr()
    with locked(folder / "out"):
        assert main(["run", job, "--overwrite"]) == 1
    assert main(["run", job, "--output", str(folder / "train.csv/out")]) == 1
    locking, writing = capsys.readouterr().err.splitlines()
    assert "Another run" in locking
    assert "Cannot write" in writing


def test_help_imports_nothing_heavy():
    shown = subprocess.run(
        [GPUCG[0], "-X", "importtime", *GPUCG[1:], "--help"], capture_output=True, text=True, check=True
    )
    assert "predict" in shown.stdout
    assert "numpy" not in shown.stderr
