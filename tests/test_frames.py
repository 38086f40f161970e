"""Tables that a program holds, of which a model reads only its own columns."""

import numpy as np
import pytest

from gpucg.tables.frames import frame_of
from gpucg.tables.table import DataError


def test_polars_columns_are_converted_only_when_used():
    polars = pytest.importorskip("polars")
    frame = frame_of(polars.DataFrame({"x": [1.5, None], "wide": polars.Series([3, 4], dtype=polars.Int128)}))
    assert frame.values([0]) == [[1.5, None]]
    assert frame.cells(1).to_pylist() == [3, 4]


def test_the_names_in_use_tell_a_record_from_columns():
    given = {"X": np.array([1, 2]), "note": "hello"}
    assert frame_of(given, ["x"]).values([0]) == [[1, 2]]
    assert frame_of(given, ["note"]).values([1]) == [["hello"]]
    with pytest.raises(DataError, match="column 'z' has 1 values, but another has 2"):
        frame_of(given | {"z": [0]}, ["x", "z"])
