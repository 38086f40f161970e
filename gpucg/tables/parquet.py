"""Parquet: one file, or the parts in a folder or matching a pattern."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gpucg.tables.table import BATCH_ROWS, DataError, Kind, Table

PARQUET = (".parquet", ".parq", ".pq")
FIRST_BYTES = b"PAR1\x15"
"""The magic number, and the start of the first page's header."""


def is_parquet(path: Path) -> bool:
    """Hive and others give their files no extension."""
    if path.suffix.lower() in PARQUET or not path.is_file():
        return True
    with open(path, "rb") as file:
        return file.read(len(FIRST_BYTES)) == FIRST_BYTES


def parts_of(path: Path) -> list[Path]:
    """The files that a path stands for, with part-2 before part-10."""
    if path.is_file():
        return [path]
    if path.is_dir():  # Spark leaves _SUCCESS and .crc files beside its parts
        found = [part for part in path.rglob("*") if not re.search(r"(^|/)[._]", part.relative_to(path).as_posix())]
    elif glob.has_magic(str(path)):
        base = _existing(path)  # whose own name may have brackets
        found = [base / name for name in glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)]
    else:
        raise DataError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    parts = [part for part in found if part.is_file() and part.suffix.lower() in (*PARQUET, "")]
    if not parts:
        raise DataError(f"{path} has no Parquet files, which alone can be read in parts")
    return sorted(parts, key=lambda part: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(part)))


def read_parquet(path: Path) -> Iterator[Table]:
    """Folders called name=value give a column."""
    import pyarrow.dataset

    files = [os.path.abspath(part) for part in parts_of(path)]
    base = os.path.abspath(_existing(path))
    # In nanoseconds, which is Arrow's default, the year 9999 overflows.
    form = pyarrow.dataset.ParquetFileFormat(coerce_int96_timestamp_unit="us")
    partitioning = {} if path.is_file() else {"partitioning": "hive", "partition_base_dir": base}
    dataset = pyarrow.dataset.dataset(files, format=form, **partitioning)
    fragments = list(dataset.get_fragments())
    schema, start, parts = _common_schema(path, dataset.schema, fragments), 1, []
    described = (dataset.schema.pandas_metadata or {}).get("columns", [])
    kinds: dict[str, Kind] = {own["field_name"]: "text" for own in described if own["pandas_type"] == "categorical"}
    for fragment in fragments:
        if not path.is_file():
            parts.append((start, os.path.relpath(fragment.path, base)))
        for batch in fragment.to_batches(schema=schema, batch_size=BATCH_ROWS, batch_readahead=1):
            rows = start + np.arange(len(batch))
            yield Table(str(path), pa.Table.from_batches([batch]), rows, kinds=kinds, parts=parts)
            start += len(batch)


def _existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def _common_schema(path: Path, first: Any, fragments: list[Any]) -> Any:
    """A column may be whole numbers, or wholly empty, in one part and not in another. It may not be absent."""
    schemas = [_usable(fragment.physical_schema) for fragment in fragments]
    for fragment, schema in zip(fragments, schemas, strict=True):
        if differing := set(schema.names) ^ set(schemas[0].names):
            raise DataError(
                f"{path}: only one of {fragments[0].path} and {fragment.path} has column {min(differing)!r}"
            )
    return pa.unify_schemas([_usable(first), *schemas], promote_options="permissive")


def _usable(schema: Any) -> Any:
    """Without pandas' unnamed index, and without views, whose rows Arrow cannot select."""
    fields = (field for field in schema if not field.name.startswith("__index_level_"))
    return pa.schema(field.with_type(pa.string()) if pa.types.is_string_view(field.type) else field for field in fields)
