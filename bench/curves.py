"""Test error against the number of rows and against time, beside those peers that are installed."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

from bench.common import Row, Split, load, terrain, timed
from bench.falkon_race import peer_fit
from bench.runner import run_parts
from bench.tables import catboost, lightgbm
from gpucg import KernelCGRegressor

FALKON_CENTRES = 4000


class Point(NamedTuple):
    rows: int
    seconds: float
    rmse: float


def fitted(model: Any, split: Split) -> tuple[float, float]:
    return timed(partial(model.fit, split.X, split.y))[0], split.rmse(model.predict(split.X_test))


def falkon(lengthscale: float, split: Split) -> tuple[float, float]:
    """It has no defaults, so it gets a Matérn 3/2 kernel at a length scale that suits the set."""
    return peer_fit(split, "matern32", lengthscale, FALKON_CENTRES, 0.01, "f8", 10)[:2]


def contestants(lengthscale: float) -> dict[str, Callable[[Split], tuple[float, float]]]:
    peers: dict[str, Callable[[Split], tuple[float, float]]] = {
        "CatBoost": lambda split: fitted(catboost(False, pd.DataFrame()), split),
        "LightGBM": lambda split: fitted(lightgbm(False, pd.DataFrame()), split),
        "Falkon": partial(falkon, lengthscale),
    }
    installed = {name: fit for name, fit in peers.items() if find_spec(name.lower())}
    return {"gpucg": lambda split: fitted(KernelCGRegressor(), split)} | installed


def curves(options: Namespace, name: str, split: Split, sizes: list[int], lengthscale: float) -> Iterator[Row]:
    found: dict[str, list[Point]] = {}
    for rows in sizes:
        for who, fit in contestants(lengthscale).items():
            point = Point(rows, *fit(split._replace(X=split.X[:rows], y=split.y[:rows])))
            found.setdefault(who, []).append(point)
            yield Row(f"n = {rows:,}: {who}", point.rmse, detail=f"{point.seconds:.2g} s")
    rise = max(later.rmse / earlier.rmse for earlier, later in pairwise(found["gpucg"]))
    yield Row("gpucg's largest ratio to the size before", rise, "<= 1")
    draw(name, found).savefig(options.output / f"curves-{name}.png", dpi=100)


def draw(name: str, found: dict[str, list[Point]]) -> Figure:
    figure = Figure((8, 3), layout="constrained")
    by_time, by_rows = figure.subplots(1, 2, sharey=True)
    for who, points in found.items():
        rows, seconds, errors = zip(*points, strict=True)
        by_time.loglog(seconds, errors, "o-", label=who, markersize=4)
        by_rows.loglog(rows, errors, "o-", markersize=4)
    by_time.set(xlabel="seconds to fit, on two cores", ylabel=f"test RMSE on {name}")
    by_rows.set(xlabel="training rows")
    narrow = by_time.get_ylim()[1] < 10 * by_time.get_ylim()[0]
    by_time.yaxis.set_minor_formatter(ScalarFormatter() if narrow else NullFormatter())
    by_time.legend()
    return figure


def flights(options: Namespace) -> Iterator[Row]:
    """The solver changes between 90,000 and 100,000 rows."""
    split = load(options.data, "flights")
    return curves(options, "flights", split, [10_000, 30_000, 90_000, 100_000, len(split.y)], 8)


def rough(options: Namespace) -> Iterator[Row]:
    """The same on a rough field."""
    return curves(options, "terrain", terrain(10**6), [10_000, 30_000, 90_000, 100_000, 300_000, 10**6], 200)


if __name__ == "__main__":
    raise SystemExit(run_parts("curves", __doc__, {flights: 1800, rough: 1800}))
