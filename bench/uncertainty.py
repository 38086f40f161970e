"""Standard deviations, intervals and gradients, beside exact Gaussian processes and CatBoost."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd
import scipy.linalg
from scipy.stats import gmean, norm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from bench.common import Row, Split, best_time, friedman, load, timed
from bench.runner import run_parts
from gpucg import KernelCGRegressor
from gpucg.model.expansion import Expansion
from gpucg.operators.landmarks import large_block
from gpucg.operators.linalg import add_to_diagonal
from gpucg_kernels.arrays import Array

MATRICES = ("california", "protein", "kin40k", "pol", "elevators")
REGRESSION_TABLES = ("bike", "wine")
EXACT_ROWS, PEER_ROWS = 8000, 1000
QUIET = {"verbose": False, "allow_writing_files": False}


def table(options: Namespace, task: str, name: str) -> Split:
    frame = pd.read_csv(options.data / "tables" / task / f"{name}.csv.gz")
    frame = frame.iloc[np.random.default_rng(0).permutation(len(frame))]
    y, tested = frame.pop("target").to_numpy(), len(frame) // 5
    return Split(frame[tested:], y[tested:], frame[:tested], y[:tested])


def regression_sets(options: Namespace, rows: int) -> Iterator[tuple[str, Split]]:
    """The first `rows` of each 80% split."""
    if options.toy:
        yield "friedman", friedman(200, 100)
        return
    for name in (*MATRICES, *REGRESSION_TABLES):
        split = load(options.data, name) if name in MATRICES else table(options, "regression", name)
        yield name, split._replace(X=split.X[:rows], y=split.y[:rows])


def for_catboost(split: Split) -> tuple[Any, Any, list[int]]:
    """The training and test rows, and which columns are text."""
    frames = [pd.DataFrame(X) for X in (split.X, split.X_test)]
    text = frames[0].select_dtypes(exclude="number").columns
    train, test = (frame.fillna(dict.fromkeys(text, "")) for frame in frames)
    return train, test, [train.columns.get_loc(name) for name in text]


def interval_score(lower: Array, upper: Array, y: Array) -> float:
    return float(np.mean(upper - lower + 20 * ((lower - y).clip(0) + (y - upper).clip(0))))


def catboost_interval(split: Split) -> tuple[Array, Array]:
    """Its 5% and 95% quantiles, moved apart until they cover 90% of a held-out tenth."""
    (train, test, text), held = for_catboost(split), len(split.y) // 10
    model = import_module("catboost").CatBoostRegressor(loss_function="MultiQuantile:alpha=0.05,0.95", **QUIET)
    model.fit(train[held:], split.y[held:], cat_features=text)
    lower, upper = model.predict(train[:held]).T
    margin = np.quantile(np.maximum(lower - split.y[:held], split.y[:held] - upper), 0.9 * (1 + 1 / held))
    lower, upper = model.predict(test).T
    return lower - margin, upper + margin


def scikit_learn_process(split: Split) -> tuple[Array, Array]:
    kernel = ConstantKernel() * Matern(np.full(split.X.shape[1], 3.0), nu=1.5) + WhiteKernel(0.1)
    mean, deviation = GaussianProcessRegressor(kernel).fit(split.X, split.y).predict(split.X_test, return_std=True)
    return mean, deviation


def gpytorch_process(split: Split) -> tuple[Array, Array]:
    torch, gp = import_module("torch"), import_module("gpytorch")
    X, y, X_test = (torch.as_tensor(array, dtype=torch.float64) for array in split[:3])
    likelihood = gp.likelihoods.GaussianLikelihood()

    class Process(gp.models.ExactGP):  # type: ignore[name-defined,misc]
        def __init__(self) -> None:
            super().__init__(X, y, likelihood)
            self.kernel = gp.kernels.ScaleKernel(gp.kernels.MaternKernel(1.5, ard_num_dims=X.shape[1]))

        def forward(self, x: Any) -> Any:
            return gp.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))

    model = Process().double()
    evidence, adam = gp.mlls.ExactMarginalLogLikelihood(likelihood, model), torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(100):
        adam.zero_grad()
        (-evidence(model(X), y)).backward()
        adam.step()
    with torch.no_grad():
        predicted = likelihood(model.eval()(X_test))
        return predicted.mean.numpy(), predicted.stddev.numpy()


def gpucg_process(split: Split) -> tuple[Array, Array]:
    model = KernelCGRegressor().fit(split.X, split.y)
    mean, deviation = model.predict(split.X_test, return_std=True)
    return mean, np.hypot(deviation, model.noise_std_)


def deviations(options: Namespace) -> Iterator[Row]:
    """How far the deviation is from the dense one for the same kernel, ridge and amplitude: 5th or 95th percentile."""
    for name, split in regression_sets(options, EXACT_ROWS):
        model, rows = KernelCGRegressor(solver="preconditioned").fit(split.X, split.y), split.X_test[:500]
        function, X = model.model_.function, model.encoding_.transform(rows) if hasattr(model, "encoding_") else rows
        assert isinstance(function, Expansion)
        kernel, points, seen = function.kernel, function.points.astype(float), function.observations
        assert seen is not None
        noise = seen.ridges[0] / (1 if seen.weights is None else seen.weights)
        factor = scipy.linalg.cholesky(add_to_diagonal(large_block(kernel, points, points), noise), lower=True)
        whitened = scipy.linalg.solve_triangular(factor, kernel.block(points, kernel.points(X)), lower=True)
        exact = model.noise_std_**2 / seen.ridges[0] * (kernel.diagonal(kernel.points(X)) - (whitened**2).sum(axis=0))
        low, high = np.quantile(model.predict(rows, return_std=True)[1] / np.sqrt(exact), [0.05, 0.95])
        yield Row(f"{name}: % off", 100 * max(1 - low, high - 1), "<= 15", f"ratio {low:.3f} to {high:.3f}")


def speed(options: Namespace) -> Iterator[Row]:
    """10,000 queries of a model of 100,000 rows and 8 features. Two steps suffice, since only the size matters."""
    split = friedman(300, 50) if options.toy else friedman(100_000, 10_000)
    model = KernelCGRegressor(lengthscale=4, solver="preconditioned", stopping=2).fit(split.X, split.y)
    predicting = best_time(partial(model.predict, split.X_test), 2)
    for call in ("first", "later"):
        seconds = timed(partial(model.predict, split.X_test, return_std=True))[0]
        yield Row(f"return_std, {call} call: s", seconds, "<= 5")
    yield Row("gradient over predict", best_time(partial(model.predict_gradient, split.X_test), 2) / predicting, "<= 4")


def processes(options: Namespace) -> Iterator[Row]:
    """Test RMSE and log loss of exact Gaussian processes that learn a Matérn 3/2 kernel, on 1,000 rows."""
    peers: dict[str, Callable[[Split], tuple[Array, Array]]] = {"gpucg": gpucg_process}
    peers |= {"scikit-learn": scikit_learn_process} | ({"GPyTorch": gpytorch_process} if find_spec("gpytorch") else {})
    for name in MATRICES[:3]:
        split = friedman(50, 50) if options.toy else load(options.data, name)
        split = Split(*(array[:PEER_ROWS].astype(float) for array in split))
        for peer, predict in peers.items():
            seconds, (mean, deviation) = timed(partial(predict, split))
            loss = -norm.logpdf(split.y_test, mean, deviation).mean()
            yield Row(f"{name}: {peer}", split.rmse(mean), detail=f"log loss {loss:.3f}, {seconds:.2g} s")


def intervals(options: Namespace) -> Iterator[Row]:
    """90% intervals from 8,000 rows. A score is the width plus 20 times any miss."""
    ratios = []
    for name, split in regression_sets(options, EXACT_ROWS):
        model, y = KernelCGRegressor().fit(split.X, split.y), split.y_test
        lower, upper = model.predict_interval(split.X_test)
        score, inside, predicted = (
            interval_score(lower, upper, y),
            (lower <= y) & (y <= upper),
            model.predict(split.X_test),
        )
        constant = np.quantile(np.abs(model.model_.residuals), 0.9)
        ratios.append(score / interval_score(predicted - constant, predicted + constant, y))
        yield Row(f"{name}: score over one width's", ratios[-1])
        yield Row(f"{name}: points off 90% coverage", abs(100 * inside.mean() - 90), "<= 2", f"{inside.mean():.1%}")
        fifths = np.array_split(inside[np.argsort(upper - lower)], 5)
        yield Row(f"{name}: coverage of the worst fifth by width", min(fifth.mean() for fifth in fifths), ">= 0.8")
        if find_spec("catboost") and not options.toy:
            yield Row(f"{name}: score over CatBoost's", score / interval_score(*catboost_interval(split), y), "<= 1")
    yield Row("score over one width's, geometric mean", gmean(ratios), "<= 0.72")


PARTS = {deviations: 600, speed: 300, processes: 900, intervals: 1200}

if __name__ == "__main__":
    raise SystemExit(run_parts("uncertainty", __doc__, PARTS))
