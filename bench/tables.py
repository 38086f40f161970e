"""Tables as users have them, straight from a DataFrame, beside default CatBoost and LightGBM."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import TimeSeriesSplit

from bench.common import Row, timed
from bench.runner import run_parts
from gpucg import KernelCGClassifier, KernelCGRegressor

UNTUNED = ("chicago", "gas", "skillcraft", "wine", "credit", "juice", "satellite")
"""No constant of the kernel search was chosen with these."""
TOY_ROWS = 300


class Score(NamedTuple):
    error: float
    seconds: float
    log_loss: float = np.nan


class Result(NamedTuple):
    name: str
    classes: bool
    ours: Score
    catboost: Score
    lightgbm: Score

    @property
    def ratio(self) -> float:
        return self.ours.error / self.catboost.error


def for_trees(frame: pd.DataFrame) -> pd.DataFrame:
    """Dates become the day, the weekday and the day of the year. Other text becomes categories."""
    columns = {}
    for name, column in frame.items():
        if pd.api.types.is_numeric_dtype(column):
            columns[name] = column
        elif (dates := pd.to_datetime(column, format="ISO8601", errors="coerce")).notna().all():
            day = (dates - dates.min()) / pd.Timedelta(days=1)
            columns |= {name: day, f"{name} weekday": dates.dt.weekday, f"{name} yearday": dates.dt.dayofyear}
        else:
            columns[name] = column.fillna("").astype("category")
    return pd.DataFrame({f"x{index}": column for index, column in enumerate(columns.values())})


def ours(classes: bool, frame: pd.DataFrame) -> Any:
    return KernelCGClassifier() if classes else KernelCGRegressor()


def catboost(classes: bool, frame: pd.DataFrame) -> Any:
    from catboost import CatBoostClassifier, CatBoostRegressor

    text = list(frame.select_dtypes("category"))
    return (CatBoostClassifier if classes else CatBoostRegressor)(
        cat_features=text, verbose=0, allow_writing_files=False
    )


def lightgbm(classes: bool, frame: pd.DataFrame) -> Any:
    from lightgbm import LGBMClassifier, LGBMRegressor

    return (LGBMClassifier if classes else LGBMRegressor)(verbose=-1)


def score(make: Callable[[bool, pd.DataFrame], Any], classes: bool, frame: pd.DataFrame, y: Any, seed: int) -> Score:
    """On a fifth of the shuffled rows: RMSE in deviations, 1 − AUC for two classes, or the share of wrong labels."""
    test, train = np.split(np.random.default_rng(seed).permutation(len(y)), [len(y) // 5])
    seconds, model = timed(lambda: make(classes, frame).fit(frame.iloc[train], y[train]))
    if not classes:
        return Score(root_mean_squared_error(y[test], model.predict(frame.iloc[test])) / y[train].std(), seconds)
    chances, labels = model.predict_proba(frame.iloc[test]), model.classes_
    wrong = np.mean(labels[chances.argmax(axis=1)] != y[test])
    error = 1 - roc_auc_score(y[test], chances[:, 1]) if len(labels) == 2 else wrong
    seen = np.isin(y[test], labels)
    return Score(float(error), seconds, log_loss(y[test][seen], chances[seen], labels=labels))


def read(path: Path, toy: bool) -> tuple[bool, pd.DataFrame, Any]:
    """Whether the target is a class, the features, and the target."""
    frame, classes = pd.read_csv(path, nrows=TOY_ROWS if toy else None), path.parent.name == "classification"
    y = frame.pop("target").to_numpy()
    return classes, frame, np.unique(y, return_inverse=True)[1] if classes else y


def compare(path: Path, shuffles: int, toy: bool) -> Result:
    classes, frame, y = read(path, toy)
    tree_frame = for_trees(frame)
    scores = (
        Score(*np.mean([score(make, classes, features, y, seed) for seed in range(shuffles)], axis=0))
        for make, features in ((ours, frame), (catboost, tree_frame), (lightgbm, tree_frame))
    )
    return Result(path.name.split(".")[0], classes, *scores)


def summary(results: list[Result]) -> Iterator[Row]:
    usual = [result for result in results if result.name != "poker"]
    groups = {
        "regression": ([result for result in usual if not result.classes], "<= 0.91"),
        "classification without poker": ([result for result in usual if result.classes], "<= 0.96"),
        "untuned regression": ([each for each in usual if each.name in UNTUNED and not each.classes], ""),
        "untuned classification": ([each for each in usual if each.name in UNTUNED and each.classes], ""),
    }
    for name, (group, target) in groups.items():
        if group:
            over_lightgbm = gmean([result.ours.error / result.lightgbm.error for result in group])
            ratio = gmean([result.ratio for result in group])
            yield Row(f"{name}: geometric mean", ratio, target, f"{over_lightgbm:.3f} of LightGBM's")
    if losses := [result.ours.log_loss / result.catboost.log_loss for result in usual if result.classes]:
        yield Row("log loss without poker: geometric mean", gmean(losses), "<= 0.97")
    yield Row(f"tables won, of {len(results)}", sum(result.ratio < 1 for result in results), ">= 17")
    worst = max(usual, key=lambda result: result.ratio)
    yield Row("worst table but poker", worst.ratio, "<= 1.05", worst.name)
    seconds = np.sum([[each.ours.seconds, each.catboost.seconds, each.lightgbm.seconds] for each in results], axis=0)
    detail = "{:.0f} s; CatBoost {:.0f} s; LightGBM {:.0f} s".format(*seconds)
    yield Row("total fit time over CatBoost's", seconds[0] / seconds[1], "<= 0.75", detail)


def race(options: Namespace, shuffles: int) -> Iterator[Row]:
    results = []
    for path in sorted(options.data.glob("tables/*/*.csv*")):
        results.append(result := compare(path, shuffles, options.toy))
        scores = zip(("ours", "CatBoost", "LightGBM"), result[2:], strict=True)
        detail = "; ".join(f"{name} {own.error:.4f} in {own.seconds:.1f} s" for name, own in scores)
        yield Row(result.name, result.ratio, "<= 1.1" if result.name == "poker" else "", detail)
    if not results:
        raise FileNotFoundError(f"{options.data} has no tables/regression or tables/classification")
    yield from summary(results)


def three_shuffles(options: Namespace) -> Iterator[Row]:
    """Our error over CatBoost's, each the mean of three shuffles of the 80% split."""
    return race(options, 3)


def one_shuffle(options: Namespace) -> Iterator[Row]:
    """The same on the first shuffle alone."""
    return race(options, 1)


def forwards(options: Namespace) -> Iterator[Row]:
    """Trained on the first four-fifths of bike, in time order, and tested on the rest."""
    _, frame, y = read(options.data / "tables/regression/bike.csv.gz", options.toy)
    cut, tree_frame = len(frame) * 4 // 5, for_trees(frame)
    model = KernelCGRegressor(cv=TimeSeriesSplit(3)).fit(frame[:cut], y[:cut])
    peer = lightgbm(False, tree_frame).fit(tree_frame[:cut], y[:cut])
    own, theirs = (
        root_mean_squared_error(y[cut:], predicted)
        for predicted in (model.predict(frame[cut:]), peer.predict(tree_frame[cut:]))
    )
    yield Row("RMSE over LightGBM's", own / theirs, "<= 1.1", f"{own:.1f} against {theirs:.1f}")
    lower, upper = model.predict_interval(frame[cut:])
    yield Row("coverage of 90% intervals", float(np.mean((lower <= y[cut:]) & (y[cut:] <= upper))), ">= 0.8")


PARTS = {three_shuffles: 3600, one_shuffle: 1200, forwards: 120}

if __name__ == "__main__":
    raise SystemExit(run_parts("tables", __doc__, PARTS))
