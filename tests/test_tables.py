"""Files as people really save them give the clean file's result, or a message that names the cause."""

import bz2
import gzip
import lzma
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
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
DATE_FORMS = ["%m/%d/%y", "%d-%b-%y", "%d.%m.%Y", "%B %d, %Y", "%A, %B %d, %Y", "%a, %d %b %Y %H:%M:%S GMT"]
DATE_FORMS += ["%m/%d/%Y %I:%M:%S %p", "%Y/%m/%d 01:00+01:00"]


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


def respelled(column, spell, **options):
    return FRAME.assign(**{column: FRAME[column].map(spell, na_action="ignore")}).to_csv(index=False, **options)


def read(folder, cells, kind=None, sep=","):
    """The first feature of a file's one column."""
    frame = pd.DataFrame({"x": cells, "price": range(len(cells))})
    dataset = load(folder, frame.to_csv(index=False, sep=sep), test=None)
    assert kind in (None, dataset.encoding.columns[0].kind)
    return dataset.X[:, 0].tolist()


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
    "decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "thousands commas": respelled("size", "{:,}".format),
    "thousands points": respelled("size", lambda size: f"{size:,}".translate({44: ".", 46: ","}), sep=";"),
    "thousands spaces": respelled("size", lambda size: f"{size:,}".replace(",", "\u202f")),
    "dollars": respelled("size", "${:,.2f}".format),
    "reais": respelled("size", "R$ {}".format),
    "euros": respelled("size", "{} €".format),
    "percent": respelled("size", "{}%".format),
    **{
        f"dates as {form}": respelled("day", lambda day, form=form: pd.Timestamp(day).strftime(form))
        for form in DATE_FORMS
    },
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
    for suffix, module in (("GZ", gzip), ("bz2", bz2), ("xz", lzma)):
        assert same(load(tmp_path, module.compress(CLEAN.encode()), f"train.csv.{suffix}"), clean)
    FRAME.to_csv(tmp_path / "train.zip", index=False)
    FRAME.assign(day=pd.to_datetime(FRAME.day), colour=FRAME.colour.astype("category")).to_parquet(
        tmp_path / "train.parquet"
    )
    assert same(load(tmp_path, None, "train.zip"), clean)
    assert same(load(tmp_path, None, "train.parquet"), clean)
    assert same(load(tmp_path, (tmp_path / "train.parquet").read_bytes(), "000000_0"), clean)
    with pd.ExcelWriter(tmp_path / "train.xlsx") as book:
        pd.DataFrame({"notes": ["see the next sheet"]}).to_excel(book, sheet_name="notes")
        FRAME.assign(day=pd.to_datetime(FRAME.day)).to_excel(book, sheet_name="data", index=False, startrow=2)
    assert same(load(tmp_path, None, "train.xlsx"), clean)


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 21, reason="this Arrow cannot write views")
def test_parquet_views_equal_the_clean_file(tmp_path):
    viewed = pa.table(FRAME).set_column(1, "colour", pa.array(FRAME.colour.tolist(), pa.string_view()))
    pq.write_table(viewed, tmp_path / "viewed.parquet")
    assert same(load(tmp_path, None, "viewed.parquet"), load(tmp_path, CLEAN))


def test_parquet_parts_are_one_table(tmp_path):
    tmp_path /= "export [1]"
    (tmp_path / "parts").mkdir(parents=True)
    (tmp_path / "parts/_SUCCESS").touch()
    for part in range(12):
        FRAME[10 * part : 10 * part + 10].to_parquet(tmp_path / f"parts/part-{part}.parquet")
    for name in ("parts", "parts/part-*.parquet"):
        assert same(load(tmp_path, None, name), load(tmp_path, CLEAN))
    FRAME[:2].assign(price=[1, np.inf]).to_parquet(tmp_path / "parts/part-3.parquet")
    with pytest.raises(DataError, match=r"'price', row 2 of part-3\.parquet"):
        load(tmp_path, None, "parts")
    FRAME.drop(columns="size").to_parquet(tmp_path / "parts/part-3.parquet")
    with pytest.raises(DataError, match=r"part-3\.parquet has column 'size'"):
        load(tmp_path, None, "parts")
    FRAME.to_parquet(tmp_path / "by_colour", partition_cols=["colour"])
    assert load(tmp_path, None, "by_colour").encoding.columns[-1].categories == ["grün", "red", "sky blue"]


def test_svmlight_is_known_by_its_rows_and_a_bad_one_by_its_line(tmp_path):
    rows = "# made by hand\r\n+1 1:0.5 3:2\r\n-1 2:1e-1\r\n"
    for name, content in (("a9a", rows), ("a.txt", rows.encode("utf-8-sig")), ("a.t.bz2", bz2.compress(rows.encode()))):
        dataset = load(tmp_path, content, name, target="y", test=None)
        assert np.c_[dataset.X.toarray(), dataset.y].tolist() == [[0.5, 0, 2, 1], [0, 0.1, 0, -1]]
    with pytest.raises(DataError, match="a9a, line 4: '1 2:0,5'"):
        load(tmp_path, rows + "1 2:0,5\n" + rows, "a9a", target="y")


def test_an_npz_may_name_its_features(tmp_path, random):
    X = random.standard_normal((3, 3))
    np.savez(tmp_path / "a.npz", X=X, price=X[:, 0], feature_names=list("abc"), about=np.array([{}]))
    dataset = load(tmp_path, None, "a.npz", test=None)
    assert dataset.encoding.inputs == list("abc")
    assert np.array_equal(dataset.X, X)


@pytest.mark.parametrize(
    ("cells", "sep", "values"),
    [
        (["2.626", "732", "1.234.567"], ";", [2626, 732, 1234567]),
        (["2.626", "732", "0.125"], ";", [2.626, 732, 0.125]),
        (["2,626", "732"], ",", [2626, 732]),
        (["2.626", "1.500"], "\t", [2.626, 1.5]),
        (["(1,200.50)", "-$3", "$-4", "5-", "−6", "12,34,567"], ",", [-1200.5, -3, -4, -5, -6, 1234567]),
        (["TRUE", "false"], ",", [1, 0]),
        (["14:24", "6:00 PM", "12:00:00 am"], ",", [0.6, 0.75, 0]),
        (["1970-01-02T06:00+06:00", "1970-01-03 00:00", "1970-01-04"], ",", [1, 2, 3]),
        (["1/13/1970 6:00:00 PM", "1/14/1970"], ",", [12.75, 13]),
    ],
)
def test_cells_that_fit_one_reading_get_it(tmp_path, cells, sep, values):
    assert read(tmp_path, cells, sep=sep) == values


@pytest.mark.parametrize(
    ("cells", "sep", "message"),
    [
        (["2.626", "732"], ";", r"row 1 \(line 2\): '2.626' is ambiguous.*data.decimal"),
        (["2,626", "732"], ";", "is ambiguous"),
        (["732", "2.620"], "\t", "row 2 .*is ambiguous"),
        (["1.5", "2.5", "3,5"], ";", "row 3 .*not a number"),
        (["$5", "€6"], ",", "row 2 .*one unit"),
        (["5%", "0.06"], ",", "row 2 .*one unit"),
        (["21/10/23", "21/11/24"], ",", "more than one way.*%d/%m/%y.*%y/%m/%d"),
    ],
)
def test_cells_that_fit_two_readings_or_none_are_refused(tmp_path, cells, sep, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, cells, sep=sep)


def test_one_column_settles_the_decimal_mark_of_another(tmp_path):
    assert load(tmp_path, "x;price\n2.626;1,5\n732;2\n", test=None).X[:, 0].tolist() == [2626, 732]
    assert load(tmp_path, "x;price\n2.626;1.5\n732;2\n", test=None).X[:, 0].tolist() == [2.626, 732]


def test_codes_are_categories(tmp_path):
    read(tmp_path, ["01234", "98101", "10001"] * 3, "text")
    read(tmp_path, [*map(str, range(1000, 1012)), "PC 17599", "A/5 21171", "C536379"] * 2, "text")
    read(tmp_path, ["1", "2", "3", "4+"] * 3, "text")
    read(tmp_path, ["10.0.0.1", "192.168.1.1", "555 1234"], "text")


def test_the_last_date_of_int96_is_kept(tmp_path):
    table = pa.table({"x": pa.array([date(9999, 12, 31), date(1970, 1, 2)]).cast(pa.timestamp("us")), "price": [1, 2]})
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    assert load(tmp_path, None, "a.parquet", test=None).X[:, 0].tolist() == [2_932_896, 1]


def test_na_can_be_a_label(tmp_path):
    def classes(labels, **data):
        content = FRAME.assign(price=np.resize(labels, 120)).to_csv(index=False)
        return sorted(set(load(tmp_path, content, task="classification", **data).y))

    assert classes(["NA", "ZA", "BW"]) == ["BW", "NA", "ZA"]
    assert classes(["NA", "Asia", ""]) == classes(["NA", "Asia"], not_missing="NA") == ["Asia", "NA"]
    assert classes(["NA", "yes", "no"], missing="NA") == ["no", "yes"]
    assert classes(["Na", "K", "nan"]) == ["K", "Na"]
    with pytest.raises(DataError, match=r"'NA' may be a label.*data\.not_missing.*data\.missing"):
        classes(["NA", "Asia"])
    dataset = load(tmp_path, FRAME.assign(colour=np.resize(["NA", "EU", ""], 120)).to_csv(index=False))
    assert dataset.encoding.columns[1].categories == ["EU", "NA"]
    assert np.array_equal(np.unique(dataset.X_test[:, 2:5], axis=0), np.eye(3)[::-1])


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
        assert load(tmp_path, None, "all.npy", test=None, target=-1, id=0).encoding.id == "X_0"


@pytest.mark.parametrize(
    ("content", "message", "remedy"),
    [
        ("\n".join([HEADER, "mm,,,EUR", *ROWS]), r"row 1 \(line 2\): 'EUR'.*data.skip_rows", {"skip_rows": 1}),
        (
            with_cell(6, "size", "unknown"),
            r"train.csv, column 'size', row 6 \(line 7\): 'unknown'.*data.missing",
            {"missing": ["unknown"]},
        ),
        (CLEAN.encode("cp1252"), "data.encoding", {"encoding": "windows-1252"}),
    ],
    ids=["units", "stray word", "encoding"],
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
        (respelled("size", "{} kg".format), "kg' is not a number"),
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
    FRAME[:3].assign(size=np.nan, colour="mauve").to_csv(tmp_path / "test.csv", index=False)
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
