"""Typed values as JSON and named arrays, with no pickle. Model files and checkpoints both hold them this way."""

import json
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from typing import Any, get_type_hints

import numpy as np
from pydantic import TypeAdapter
from scipy.sparse import csr_array

from gpucg_kernels.arrays import Array, is_sparse

REFERENCE, SPARSE = "$array", "$csr"
"""In the JSON, {"$array": name} stands for an array, and {"$csr": [data, indices, indptr, shape]} for a matrix."""


@dataclass(frozen=True)
class Axes:
    """Annotates a field as a finite numeric array. Within one value, axes with the same letter have the same size."""

    letters: str


def pack(value: Any, kind: Any, header: dict[str, Any] | None = None) -> dict[str, Array]:
    """Arrays named by their place in `value`, and `header`, which holds the rest as UTF-8 JSON."""
    arrays: dict[str, Array] = {}

    def detach(node: Any, path: str) -> Any:
        if isinstance(node, np.ndarray):
            arrays[path] = node
            return {REFERENCE: path}
        if is_sparse(node):
            return {SPARSE: detach([node.data, node.indices, node.indptr, node.shape], path)}
        if isinstance(node, dict):
            return {key: detach(child, f"{path}.{key}") for key, child in node.items()}
        if isinstance(node, (list, tuple)):
            return [detach(child, f"{path}.{index}") for index, child in enumerate(node)]
        return node.item() if isinstance(node, np.generic) else node

    content = detach(_adapter(kind).dump_python(value, warnings=False), "content")
    text = json.dumps((header or {}) | {"content": content}, allow_nan=False)
    return {"header": np.frombuffer(text.encode(), np.uint8), **arrays}


def header_of(arrays: dict[str, Array]) -> Any:
    return json.loads(arrays["header"].tobytes())


def unpack(arrays: dict[str, Array], kind: Any, context: dict[str, Any] | None = None) -> Any:
    """The inverse of `pack`. Raises ValueError or KeyError unless the arrays describe a value of that `kind`."""

    def attach(node: dict[str, Any]) -> Any:
        if list(node) == [SPARSE]:
            *parts, shape = node[SPARSE]
            matrix = csr_array(tuple(parts), shape=tuple(shape))
            matrix.check_format()
            return matrix
        return arrays[node[REFERENCE]] if list(node) == [REFERENCE] else node

    return build(json.loads(arrays["header"].tobytes(), object_hook=attach)["content"], kind, context)


def build(content: Any, kind: Any, context: dict[str, Any] | None = None) -> Any:
    """A checked value of that `kind`, from nested mappings, lists and arrays."""
    value = _adapter(kind).validate_python(content, context=context)
    _check_arrays(value)
    return value


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


@cache
def _axes(kind: type) -> dict[str, str]:
    hints = get_type_hints(kind, include_extras=True)
    notes = ((name, note) for name, hint in hints.items() for note in getattr(hint, "__metadata__", ()))
    return {name: note.letters for name, note in notes if isinstance(note, Axes)}


def _check_arrays(value: Any) -> None:
    if isinstance(value, (list, tuple)):
        for item in value:
            _check_arrays(item)
    if not is_dataclass(value):
        return
    kind: Any = type(value)
    sizes: dict[str, int] = {}
    for field in fields(value):
        array, letters = getattr(value, field.name), _axes(kind).get(field.name)
        if letters is None:
            _check_arrays(array)
        elif array is not None or field.default is not None:
            _check_array(field.name, array, letters, sizes)


def _check_array(name: str, array: Any, letters: str, sizes: dict[str, int]) -> None:
    values = array.data if is_sparse(array) else array
    numeric = isinstance(values, np.ndarray) and array.dtype.kind in "fiu" and array.ndim == len(letters)
    if not numeric or any(sizes.setdefault(letter, size) != size for letter, size in zip(letters, array.shape)):  # noqa: B905
        raise ValueError(f"its array {name!r} has an unexpected shape or type")
    if not np.isfinite(values).all():
        raise ValueError(f"its array {name!r} is not finite")
