"""Read a job file, apply `--set`, and say where anything is wrong."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from gpucg.jobs.schema import Job, UnknownKey
from gpucg.jobs.yaml12 import Loader

MOST_BYTES = 2**18
MOST_NODES = 100_000


class JobError(ValueError):
    """A job cannot be run as it stands."""


def read_job(path: Path, overrides: Sequence[str] = ()) -> Job:
    with open(path, "rb") as file:
        source = file.read(MOST_BYTES + 1)
    if len(source) > MOST_BYTES:
        raise JobError(f"{path} is larger than {MOST_BYTES // 1024} KiB, so it is not a job file")
    content, root = _parse(source, str(path))
    if not isinstance(content, dict):
        raise JobError(f"{path} must be a YAML mapping with a `data` section. `gpucg init` writes one.")
    for override in overrides:
        _apply(content, override)
    try:
        return Job.model_validate(content, context={"folder": path.parent})
    except ValidationError as error:
        raise JobError("\n".join(_describe(problem, path, root) for problem in error.errors()[:10])) from None


def _parse(source: bytes, origin: str) -> tuple[Any, Any]:
    try:
        root = yaml.compose(source, Loader)
        if _expanded_size(root, {}) > MOST_NODES:
            raise JobError(f"{origin}: its YAML aliases expand to more than {MOST_NODES:,} values")
        return yaml.load(source, Loader), root
    except RecursionError:
        raise JobError(f"{origin}: its YAML is nested too deeply, or has an alias that contains itself") from None
    except JobError:
        raise
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:  # odd tags raise these
        mark = getattr(error, "problem_mark", None)
        problem = " ".join(str(getattr(error, "problem", None) or error).split())
        if isinstance(error, yaml.reader.ReaderError):
            problem += ". Save the file as UTF-8"
        elif "cannot start any token" in problem:
            problem += ". Indent with spaces, not tabs, and quote a value that starts with %, @ or `"
        raise JobError(
            f"{origin}{f', line {mark.line + 1}' if mark else ''}: not valid YAML: {problem[:300]}"
        ) from None


def _expanded_size(node: Any, known: dict[int, int]) -> int:
    if id(node) not in known:
        children = node if isinstance(node, tuple) else getattr(node, "value", ())
        known[id(node)] = 1 + (
            0 if isinstance(children, str) else sum(_expanded_size(child, known) for child in children)
        )
    return known[id(node)]


def _apply(content: dict[str, Any], override: str) -> None:
    dotted, equals, value = override.partition("=")
    *sections, key = dotted.strip().split(".")
    if not (equals and key):
        raise JobError(f"--set {override!r} must look like model.kernel=gaussian")
    for section in sections:
        # A copy, since an alias may share this mapping with another key.
        content[section] = dict(content[section]) if isinstance(content.get(section), dict) else {}
        content = content[section]
    content[key] = value if value in (",", "|") else _parse(value.encode(), f"--set {dotted}")[0]


def _describe(problem: Any, path: Path, root: Any) -> str:
    keys, cause = list(problem["loc"]), problem.get("ctx", {}).get("error")
    keys += [cause.key] if isinstance(cause, UnknownKey) else []
    message = str(cause or problem["msg"])
    if problem["type"] == "missing":
        message = "this key is required"
    elif not cause:
        message = (
            "must be a mapping of keys" if problem["type"] == "model_type" else message
        ) + f", not {repr(problem['input'])[:60]}"
    line = ""
    for key in keys:
        pairs = [pair for pair in root.value if isinstance(pair, tuple) and pair[0].value == key]
        if not pairs:
            break
        line, root = f", line {pairs[0][0].start_mark.line + 1}", pairs[0][1]
    return f"{path}{line}: {'.'.join(map(str, keys))}{': ' * bool(keys)}{message}"
