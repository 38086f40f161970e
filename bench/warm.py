"""`warm_start=True` on 1% more rows, against a fresh fit of the same rows."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial

from bench.common import Row, friedman, load, timed
from bench.runner import run_parts
from gpucg import KernelCGRegressor


def growth(options: Namespace) -> Iterator[Row]:
    """From 20,000 rows, or as many as a set has."""
    splits = {"Friedman 1": friedman(505 if options.toy else 20_200, 10_000)}
    splits |= {name: load(options.data, name) for name in ("kin40k", "protein", "california") if not options.toy}
    for name, split in splits.items():
        X, y = split.X[:20_200], split.y[:20_200]
        first = len(y) * 100 // 101
        warm, fresh = KernelCGRegressor(warm_start=True).fit(X[:first], y[:first]), KernelCGRegressor()
        quick, slow = (timed(partial(model.fit, X, y))[0] for model in (warm, fresh))
        yield Row(f"{name}: times faster", slow / quick, ">= 4", f"{quick:.2f} s, {warm.n_passes_} passes")
        ratio = split.rmse(warm.predict(split.X_test)) / split.rmse(fresh.predict(split.X_test))
        yield Row(f"{name}: RMSE over the fresh fit's", ratio, "<= 1.02")


PARTS = {growth: 300}

if __name__ == "__main__":
    raise SystemExit(run_parts("warm", __doc__, PARTS))
