"""Run a benchmark's parts, each in a process of its own with a time cap, saving every result as it arrives."""

import argparse
import json
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_info

from bench.common import Row
from gpucg.files import write_text

Part = Callable[[argparse.Namespace], Iterator[Row]]


def run_parts(
    name: str, description: str | None, parts: Mapping[Any, float], arguments: Sequence[str] | None = None
) -> int:
    """`parts` gives each one's cap in seconds. The status is 1 if a part failed; a missed target is only shown."""
    named = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(f"python -m bench.{name}", description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(named)}; all by default")
    parser.add_argument("--data", type=Path, default=Path("data"), help="the folder of the real data sets")
    parser.add_argument("--output", type=Path, default=Path("bench-results"), help="the folder for JSON and plots")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to check that the script runs")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(named):
        parser.error(f"no part is called {unknown.pop()!r}")
    options.output.mkdir(parents=True, exist_ok=True)
    # OPENBLAS_CORETYPE can hold BLAS to older instructions, which flatters every ratio to a peer that uses it.
    blas = {
        f"{pool['internal_api']} {pool.get('architecture')}" for pool in threadpool_info() if pool["user_api"] == "blas"
    }
    print(f"BLAS: {', '.join(sorted(blas))}", flush=True)
    results: dict[str, dict[str, object]] = {}
    for title in options.parts or named:
        rows, began = list[dict[str, object]](), time.monotonic()
        print(f"[{title}] {named[title].__doc__}", flush=True)
        for item in _supervise(named[title], options, parts[named[title]]):
            if isinstance(item, Row):
                rows.append(item._asdict() | {"met": bool(item.met), "value": float(item.value)})
            results[title] = {
                "rows": rows,
                "status": item if isinstance(item, str) else "running",
                "seconds": time.monotonic() - began,
            }
            write_text(options.output / f"{name}.json", json.dumps(results, indent=1))
            if item != "finished":
                print(f"  {item}", flush=True)
    return int(any(result["status"] != "finished" for result in results.values()))


def _supervise(part: Part, options: argparse.Namespace, cap: float) -> Iterator[Row | str]:
    """The part's rows, then its status. This process never starts CUDA, so it is safe to fork."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child, deadline = context.Process(target=_work, args=(part, options, sender)), time.monotonic() + cap
    child.start()
    sender.close()
    try:
        while receiver.poll(max(deadline - time.monotonic(), 0)):
            yield (item := receiver.recv())
            if isinstance(item, str):
                return
        yield f"failed: stopped at its cap of {cap} s"
    except EOFError:
        yield "failed: its process died"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid or 0, signal.SIGKILL)
        child.join()


def _work(part: Part, options: argparse.Namespace, sender: Connection) -> None:
    os.setpgrp()  # so that whatever it starts can be stopped with it
    try:
        for row in part(options):
            sender.send(row)
    except Exception:
        sender.send(f"failed: {traceback.format_exc(-6)}")
    else:
        sender.send("finished")
