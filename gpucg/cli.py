"""The `gpucg` command. Each subcommand imports what it needs, so that `--help` answers at once."""

import argparse
import shlex
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gpucg

NOTATION = {
    "encoding": "the text encoding, such as windows-1252",
    "delimiter": "the character between cells",
    "sheet": "the workbook's sheet",
    "decimal": "the decimal mark, . or ,",
    "thousands": "the thousands separator",
    "date_format": "the form of dates, such as %%d/%%m/%%Y",
    "skip_rows": "rows below the header that hold no data",
    "first_index": "0 or 1: the index of an svmlight file's first feature",
}
WORD_LISTS = {"missing": "a word that means no value", "not_missing": "a label that looks like no value, such as NA"}


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _say(f"Warning: {message}")
            options.command(options)
    except (ValueError, OSError, MemoryError, RuntimeError, FloatingPointError) as error:
        _say(f"gpucg: error: {_explain(error, has_job=options.command is _run)}")
        return 1
    except KeyboardInterrupt as stop:
        _say("gpucg: stopped." + " Run the same command again to resume." * (options.command is _run))
        return 128 + int(stop.args[0] if stop.args else 2)
    return 0


def _explain(error: Exception, has_job: bool) -> str:
    """Without a job file, a remedy is an option."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if has_job or not hasattr(error, "problem") or not hasattr(error, "remedies"):
        return str(error)
    advice = [
        f"{condition}, pass {_flag(name)}={shlex.quote(str(value[0] if name in WORD_LISTS else value))}."
        for condition, name, value in error.remedies
        if name in NOTATION | WORD_LISTS
    ]
    return " ".join([error.problem, *advice])


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpucg", description=gpucg.__doc__)
    parser.add_argument("--version", action="version", version=f"gpucg {gpucg.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Any) -> argparse.ArgumentParser:
        subparser = commands.add_parser(function.__name__[1:], help=function.__doc__, description=function.__doc__)
        subparser.set_defaults(command=function)
        return subparser

    run, predict, init = command(_run), command(_predict), command(_init)
    command(_info).add_argument(
        "--check", action="store_true", help="run every engine and solver at small size, and fail if one is wrong"
    )
    run.add_argument("job", type=Path, help="a YAML job file")
    run.add_argument("--output", type=Path, metavar="DIR", help="the folder for results, in place of the job's")
    run.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="override a key, such as model.kernel=gaussian"
    )
    run.add_argument(
        "--dry-run", action="store_true", help="show the columns, the plan and its cost, and write nothing"
    )
    run.add_argument("--overwrite", action="store_true", help="replace results in the output folder")
    predict.add_argument("model", type=Path, help="a model.npz")
    predict.add_argument("data", type=Path, help="a table with the model's columns")
    predict.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the CSV file to write")
    predict.add_argument("--overwrite", action="store_true", help="replace that file even if gpucg did not write it")
    predict.add_argument("--id", metavar="COL", help="a column to copy into the output, in place of the job's")
    predict.add_argument(
        "--coverage",
        "--intervals",
        type=float,
        nargs="?",
        const=0.9,
        metavar="P",
        help="add intervals of this coverage (0.9 if none is given)",
    )
    predict.add_argument("--std", action="store_true", help="add standard deviations")
    init.add_argument("data", type=Path, help="a table")
    init.add_argument("--target", action="append", required=True, metavar="COL", help="a column, or an .npy file")
    init.add_argument("-o", "--output", type=Path, default=Path("job.yaml"), metavar="FILE", help="default: job.yaml")
    for reader in (predict, init):
        for name, meaning in NOTATION.items():
            reader.add_argument(_flag(name), help=f"{meaning} (a job's data.{name})")
        for name, meaning in WORD_LISTS.items():
            reader.add_argument(_flag(name), action="append", metavar="WORD", help=f"{meaning} (a job's data.{name})")
    return parser


def _run(options: argparse.Namespace) -> None:
    """Fit what a job file describes, resuming if it was interrupted."""
    from gpucg.jobs.jobfile import read_job
    from gpucg.jobs.run import Runner

    job = read_job(options.job, options.set)
    output = options.output or job.output or options.job.parent / "runs" / options.job.stem
    if options.dry_run:
        Runner(job, output, False, print).dry_run()
    else:
        Runner(job, output, options.overwrite, lambda message: print(message, flush=True)).run()


def _predict(options: argparse.Namespace) -> None:
    """Predict every row of a table with a saved model."""
    from gpucg.jobs.predicting import check_output, predict_file

    check_output(options.output, [options.model, options.data], options.overwrite)
    predict_file(
        options.model, options.data, options.output, options.id, options.coverage, options.std, _notation(options), _say
    )


def _init(options: argparse.Namespace) -> None:
    """Write a commented job file for a table."""
    from gpucg.jobs.starter import write_starter
    from gpucg.tables.table import Notation

    time = write_starter(options.data, options.target, options.output, Notation(**_notation(options)))
    if time is not None:
        print(f"The rows are in order of {time!r}, so data.time is set: the job is tested on the latest of them")
    print(f"Wrote {options.output}")


def _info(options: argparse.Namespace) -> None:
    """Show which hardware and backends were found, and which will be used."""
    from gpucg.diagnostics import show_info

    show_info(options.check)


def _notation(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in NOTATION | WORD_LISTS if (value := getattr(options, name)) is not None}


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
