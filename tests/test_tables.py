"""Files as people really save them give the clean file's result, or a message that names the cause."""

import bz2
import gzip
import lzma

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpucg.jobs import dataset as dataset_module
from gpucg.jobs.dataset import load_dataset
from gpucg.jobs.schema import Job
from gpucg.tables.table import DataError
from tests.jobs import sample_frame

FRAME = sample_frame()
CLEAN = FRAME.to_csv(index=False)
HEADER, *ROWS = CLEAN.splitlines()


def load(folder, content, name="train.csv", task="regression", **data):
    if content is not None:
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_dataset(
        Job.model_validate({"data": {"train": folder / name, "target": "price", "test": 0.25} | data, "task": task})
    )


def same(first, second):
    return all(np.array_equal(getattr(first, name), getattr(second, name)) for name in ("X", "y", "X_test", "y_test"))


def with_cell(row, column, value):
    frame = FRAME.astype(object)
    frame.loc[row - 1, column] = value
    return frame.to_csv(index=False)


SAME = {
    "semicolons": FRAME.to_csv(index=False, sep=";"),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n".join(["", HEADER, "", *ROWS[:9], ",,,", "  ", *ROWS[9:], "", ",,,"]),
    "title": "Prices, 2024\n\n" + CLEAN,
    "title from a spreadsheet": "price,,,\n,,,\n" + CLEAN,
    "sep hint": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator on rows": "\n".join([HEADER, *(row + "," for row in ROWS)]),
    "trailing separator on header": "\n".join([HEADER + ",", *ROWS]),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": FRAME.to_csv(index=False, quoting=1),
    "upper-case header": "\n".join([HEADER.upper(), *ROWS]),
    "unnamed index": FRAME.to_csv(),
    **{
        f"missing as {word}": FRAME.to_csv(index=False, na_rep=word)
        for word in ("NA", "n/a", "NaN", "NULL", "#N/A", "?")
    },
}


@pytest.mark.parametrize("variant", SAME)
def test_variants_equal_the_clean_file(tmp_path, variant):
    assert same(load(tmp_path, SAME[variant]), load(tmp_path, CLEAN))


def test_formats_equal_the_clean_file(tmp_path):
    clean = load(tmp_path, CLEAN)
    for suffix, module in (("gz", gzip), ("bz2", bz2), ("xz", lzma)):
        assert same(load(tmp_path, module.compress(CLEAN.encode()), f"train.csv.{suffix}"), clean)
    FRAME.to_csv(tmp_path / "train.zip", index=False)
    FRAME.assign(day=pd.to_datetime(FRAME.day), colour=FRAME.colour.astype("category")).to_parquet(
        tmp_path / "train.parquet"
    )
    assert same(load(tmp_path, None, "train.zip"), clean)
    assert same(load(tmp_path, None, "train.parquet"), clean)


def test_arrays_are_read_and_large_ones_stay_mapped(tmp_path, random, monkeypatch):
    table = random.standard_normal((50, 4))
    np.save(tmp_path / "all.npy", table)
    np.save(tmp_path / "y.npy", table[:, 3])
    np.savez(tmp_path / "both.npz", X=table[:, :3], y=table[:, 3])
    for threshold in (10**9, 0):
        monkeypatch.setattr(dataset_module, "MAPPED_BYTES", threshold)
        for name, options in (
            ("both.npz", {"target": "y"}),
            ("all.npy", {"target": -1}),
            ("all.npy", {"target": "y.npy", "drop": [3]}),
        ):
            dataset = load(tmp_path, None, name, test=None, **options)
            assert np.array_equal(np.c_[dataset.X, dataset.y], table)
            assert isinstance(dataset.X, np.memmap) == (not threshold and name == "all.npy")


@pytest.mark.parametrize(
    ("content", "message", "remedy"),
    [
        (
            FRAME.to_csv(index=False, sep=";", decimal=","),
            r"column 'price', row 1 \(line 2\): '\d+,\d+'.*data.decimal",
            {"decimal": ","},
        ),
        (
            FRAME.assign(size=FRAME["size"].map("{:,}".format)).to_csv(index=False),
            "column 'size'.*data.thousands",
            {"thousands": ","},
        ),
        ("\n".join([HEADER, "mm,,,EUR", *ROWS]), r"row 1 \(line 2\): 'EUR'.*data.skip_rows", {"skip_rows": 1}),
        (
            with_cell(6, "size", "unknown"),
            r"train.csv, column 'size', row 6 \(line 7\): 'unknown'.*data.missing",
            {"missing": ["unknown"]},
        ),
        (CLEAN.encode("cp1252"), "data.encoding", {"encoding": "windows-1252"}),
    ],
    ids=["decimal comma", "thousands", "units", "stray word", "encoding"],
)
def test_ambiguous_files_name_the_setting_that_resolves_them(tmp_path, content, message, remedy):
    with pytest.raises(DataError, match=message):
        load(tmp_path, content)
    assert same(load(tmp_path, content, **remedy), load(tmp_path, CLEAN))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_cell(9, "price", "#DIV/0!"), "column 'price', row 9 .*'#DIV/0!'"),
        (with_cell(9, "size", "inf"), "row 9 .*'inf'"),
        (with_cell(9, "day", "soon"), "row 9 .*'soon' is not a date"),
        ("\n".join([HEADER, *ROWS[:3], " ", "", *ROWS[3:8], "x,red,2024-01-01,1", *ROWS[8:]]), r"row 9 \(line 12\)"),
        (CLEAN[:-20], "line 121: 2 cells where 4"),
        (FRAME.to_csv(header=False).join([HEADER + "\n", ""]), "5 cells, but the header names 4"),
        (CLEAN.replace("price", "prize"), "no column 'price'. Did you mean 'prize'"),
        (CLEAN.replace("colour", "size"), "2 columns called 'size'"),
        (FRAME.assign(day="01/02/2024").to_csv(index=False), "more than one way.*data.date_format"),
        (FRAME.assign(size=FRAME["size"].map("${}".format)).to_csv(index=False), r"'\$\d.*is not a number"),
        (CLEAN.replace("red", '"red', 1), "stray quote|quote"),
        (CLEAN.replace("red", '"red', 2), "stray quote"),
        (HEADER, "no rows"),
        ("", "empty"),
    ],
    ids=range(14),
)
def test_bad_files_are_refused_by_cause(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        load(tmp_path, content)


def test_ids_and_rows_without_a_target_are_named(tmp_path):
    frame = FRAME.assign(code=[f"K-{i}x" for i in range(120)], price=FRAME.price.mask(FRAME.index < 8))
    dataset = load(tmp_path, frame.to_csv(index=False))
    assert (dataset.without_target, len(dataset.X) + len(dataset.X_test)) == (8, 112)
    assert "8 rows have no target" in dataset.notes[0]
    assert "'code' looks like an ID" in dataset.notes[1]
    assert [column.name for column in dataset.encoding.columns] == ["size", "colour", "day"]


def test_the_encoding_is_learned_from_the_training_rows_alone(tmp_path):
    FRAME.assign(size=np.nan, colour="mauve").to_csv(tmp_path / "test.csv", index=False)
    dataset = load(tmp_path, CLEAN, test=str(tmp_path / "test.csv"))
    assert dataset.encoding.columns[1].categories == ["grün", "red", "sky blue"]
    assert (dataset.X_test[:, :5] == [FRAME["size"].median(), 1, 0, 0, 0]).all()


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 400), st.sampled_from([b"", b'"', b",", b"\n", b"\r", b"\xff", b";", b"\0", b"-", b"e999"])
        ),
        max_size=5,
    )
)
def test_damaged_files_load_or_are_refused_clearly(tmp_path_factory, edits):
    content = bytearray("\n".join([HEADER, *ROWS[:12]]).encode())
    for position, text in edits:
        content[position : position + 1] = text
    try:
        assert np.isfinite(load(tmp_path_factory.getbasetemp(), bytes(content)).X).all()
    except DataError as error:
        assert "train.csv" in str(error) or "data.test" in str(error)
