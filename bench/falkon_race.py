"""Time to reach each test RMSE that Falkon reaches, with the same kernel, on the 80% splits.

Both sides are tuned on the test set, and only the whole of one fit is timed. Falkon stores its kernel, and gets its
best penalty, precision and step count. gpucg gets its best `max_time` or `max_iter`. Without Falkon, the peer is
scikit-learn's Nystroem and Ridge.
"""

import warnings
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from sklearn.gaussian_process.kernels import Matern
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge

from bench.common import Row, Split, load, timed
from bench.runner import run_parts
from gpucg import KernelCGRegressor

SMOOTHNESS = {"matern12": 0.5, "matern32": 1.5, "gaussian": np.inf}
PEER = "Falkon" if find_spec("falkon") else "Nystroem + Ridge"


class Point(NamedTuple):
    seconds: float
    rmse: float
    settings: str
    centres: int = 0


def peer_fit(
    split: Split, kernel: str, lengthscale: float, centres: int, alpha: float, dtype: str, steps: int
) -> Point:
    X, y, X_test = (
        array.astype(dtype) for array in (split.X / lengthscale, split.y[:, None], split.X_test / lengthscale)
    )
    if PEER == "Falkon":
        import falkon
        import torch

        options = falkon.FalkonOptions(
            use_cpu=True, keops_active="no", never_store_kernel=False, store_kernel_d_threshold=0
        )
        kernels = falkon.kernels
        function = (
            kernels.GaussianKernel(1.0, options)
            if kernel == "gaussian"
            else kernels.MaternKernel(1.0, SMOOTHNESS[kernel], options)
        )
        model = falkon.Falkon(
            function, alpha / len(X), centres, maxiter=steps, seed=0, options=options, error_every=None
        )
        try:
            seconds = timed(partial(model.fit, torch.from_numpy(X), torch.from_numpy(y)))[0]
        except RuntimeError:  # its float32 Cholesky factorisation can fail
            return Point(np.inf, np.inf, "")
        predicted = model.predict(torch.from_numpy(X_test)).numpy()
    else:
        function, rows = Matern(1.0, nu=SMOOTHNESS[kernel]), np.random.default_rng(0).permutation(len(X))[:centres]
        features, ridge = Nystroem("precomputed", n_components=centres), Ridge(alpha)

        def transform(points: Any) -> Any:
            return function(points, X[rows[features.component_indices_]]).astype(dtype) @ features.normalization_.T

        seconds = timed(lambda: features.fit(function(X[rows])) and ridge.fit(transform(X), y))[0]
        predicted = ridge.predict(transform(X_test))
    return Point(
        seconds,
        np.nan_to_num(split.rmse(predicted), nan=np.inf),
        f"{centres} centres, alpha {alpha:g}, {dtype}, {steps} steps",
        centres,
    )


def tuned_peer(split: Split, kernel: str, lengthscale: float, sizes: tuple[int, ...]) -> list[Point]:
    """At each size, the quickest fit within 0.5% of the best. Each searches near the last one's best."""
    fit, points = partial(peer_fit, split, kernel, lengthscale), []
    alphas, dtypes = [1e-4, 1e-3, 1e-2, 0.1, 1.0], ["float32", "float64"]
    for centres in sizes:
        trials = {key: fit(centres, *key, 10) for key in product(alphas, dtypes)}
        bar = 1.005 * min(point.rmse for point in trials.values())
        alpha, dtype = min(trials, key=lambda key: (trials[key].rmse > bar, key[1], trials[key].rmse))
        tried = [*trials.values(), *(fit(centres, alpha, dtype, steps) for steps in (5, 20) if PEER == "Falkon")]
        points.append(min(point for point in tried if point.rmse <= 1.005 * min(other.rmse for other in tried)))
        alphas, dtypes = [alpha, alpha / 10], [dtype]
    return points


def our_fit(split: Split, kernel: str, lengthscale: float, **settings: Any) -> Point:
    with warnings.catch_warnings(action="ignore"):
        model = KernelCGRegressor(kernel, lengthscale, standardize=False, **settings)
        seconds = timed(partial(model.fit, split.X, split.y))[0]
    return Point(seconds, split.rmse(model.predict(split.X_test)), str(settings or "defaults"))


def our_fits(split: Split, kernel: str, lengthscale: float) -> list[Point]:
    """The first has default settings."""
    fit = partial(our_fit, split, kernel, lengthscale)
    fit(max_time=1)  # may compile
    points = [fit()]
    points += [fit(max_time=round(seconds, 2)) for seconds in np.geomspace(0.1, points[0].seconds, 20).tolist()]
    return points + [fit(max_iter=steps) for steps in (2, 3, 4, 6) if len(split.X) < 10**5]


def race(
    options: Namespace, name: str, kernel: str, lengthscale: float, target: int, sizes: tuple[int, ...]
) -> Iterator[Row]:
    split = load(options.data, name)
    ours, theirs = our_fits(split, kernel, lengthscale), tuned_peer(split, kernel, lengthscale, sizes)
    for point in theirs:
        first = min((own for own in ours if own.rmse <= point.rmse), default=Point(np.inf, np.nan, "never"))
        detail = f"{point.seconds:.3g} s ({point.settings}) against {first.seconds:.3g} s ({first.settings})"
        yield Row(
            f"times sooner to {PEER}'s RMSE of {point.rmse:.4f}", point.seconds / first.seconds, f">= {target}", detail
        )
    for point in theirs[:2]:
        own = our_fit(split, kernel, lengthscale, n_centers=point.centres)
        detail = f"{own.seconds:.3g} s, RMSE {own.rmse:.4f}"
        yield Row(f"times faster if gpucg too has {point.centres} centres", point.seconds / own.seconds, detail=detail)
    yield Row("gpucg's defaults: RMSE", ours[0].rmse, detail=f"{ours[0].seconds:.3g} s")
    ax = Figure((5, 3.4), layout="constrained").subplots()
    for label, points in (("gpucg", sorted(ours)), (PEER, sorted(theirs))):
        ax.plot(
            [p.seconds for p in points],
            np.minimum.accumulate([p.rmse for p in points]),
            ".-",
            drawstyle="steps-post",
            label=label,
        )
    ax.set(
        xscale="log",
        xlabel="seconds for the whole fit",
        ylabel="test RMSE",
        title=name,
        ylim=(0.97 * min(p.rmse for p in ours + theirs), 1.15 * theirs[0].rmse),
    )
    ax.legend()
    ax.figure.savefig(options.output / f"race-{name}.png")  # type: ignore[union-attr]


def kin40k(options: Namespace) -> Iterator[Row]:
    """Gaussian, length scale 1.6."""
    return race(options, "kin40k", "gaussian", 1.6, 4, (2000, 4000, 8000, 16_000))


def protein(options: Namespace) -> Iterator[Row]:
    """Matérn 1/2, length scale 2."""
    return race(options, "protein", "matern12", 2, 4, (2000, 4000, 8000, 16_000))


def california(options: Namespace) -> Iterator[Row]:
    """Matérn 3/2, length scale 3."""
    return race(options, "california", "matern32", 3, 2, (2000, 4000, 8000))


def flights(options: Namespace) -> Iterator[Row]:
    """Matérn 3/2, length scale 8."""
    return race(options, "flights", "matern32", 8, 2, (2000, 4000))


if __name__ == "__main__":
    raise SystemExit(run_parts("falkon_race", __doc__, dict.fromkeys((kin40k, protein, california, flights), 3600)))
