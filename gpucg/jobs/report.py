"""A job's report: one HTML file that needs nothing else. Every piece of users' text is escaped."""

import base64
import io
import platform
from collections.abc import Callable, Iterable, Sequence
from html import escape
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

import gpucg
from gpucg.backends.devices import CUDA_BACKENDS, array_module, describe
from gpucg.estimators.plots import plot_convergence
from gpucg.jobs.dataset import Dataset
from gpucg.jobs.folder import to_json
from gpucg.jobs.predictions import Predictions
from gpucg_kernels.arrays import Array

PLOTTED_ROWS = 4000
LISTED_CLASSES = 50
HEADINGS = {
    "test_log_loss": "Test log loss",
    "test_auc": "Test AUC",
    "test_accuracy": "Test accuracy",
    "test_rmse": "Test RMSE",
    "test_r2": "Test R²",
}
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d232a; max-width: 1040px; margin: 24px auto; padding: 0 16px }
h1 { margin: 0; overflow-wrap: anywhere } h2 { font-size: 17px; margin: 20px 0 6px } p { margin: 4px 0 }
.grid { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 0 28px }
table { border-collapse: collapse; width: 100% } img { width: 100% }
pre { background: #f4f6f8; padding: 10px; overflow: auto }
td, th { text-align: left; padding: 3px 12px 3px 0; border-bottom: 1px solid #dde2e7; overflow-wrap: anywhere }
td:first-child { min-width: 6em } meter { width: 100%; min-width: 160px }
"""


def render(estimator: Any, dataset: Dataset, predictions: Predictions | None, metrics: dict[str, Any]) -> str:
    targets = dataset.encoding.targets
    sections = {"Accuracy": _accuracy(metrics)}
    if "test_by_class" in metrics:
        sections["Classes"] = _classes(metrics["test_by_class"])
    sections["Fit"] = _table([], _fit_facts(estimator, metrics))
    if metrics.get("calibration"):
        subject = "probability" if hasattr(estimator, "classes_") else "coverage"
        sections["Calibration"] = _calibration(metrics["calibration"], subject)
    sections["Convergence"] = _figure("Convergence", lambda ax: plot_convergence(estimator, ax))
    if found := metrics["feature_relevance"]:
        top = max(found.values()) or 1
        rows = [(name, f"{value:.4g}", value / top) for name, value in sorted(found.items(), key=lambda pair: -pair[1])]
        sections["Feature relevance"] = _table(["Column", "Effect of shuffling it", ""], rows[:20])
    if predictions is not None and dataset.y_test is not None and "baselines" in metrics:
        actual, predicted = dataset.y_test[dataset.scored], predictions.values[dataset.scored]
        if hasattr(estimator, "classes_"):
            sections["Predicted against actual"] = _confusion(actual, predicted)
        else:
            step = -(-len(actual) // PLOTTED_ROWS)
            actual, predicted = (values.reshape(len(values), -1)[::step, 0] for values in (actual, predicted))
            sections |= _scatters(actual, predicted, targets[0])
    sections["Columns"] = _table([], ([str(column)] for column in dataset.encoding.columns[:200]))
    sections["Versions and hardware"] = _table([], _environment(estimator.backend_))
    grid = "".join(f"<section><h2>{name}</h2>{body}</section>" for name, body in sections.items())
    title = escape(f"gpucg: {', '.join(targets[:5])}")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        f"<title>{title}</title><style>{STYLE}</style><h1>{title}</h1>"
        + ("<p>The plots show the first target or class.</p>" if np.ndim(estimator.n_iter_) else "")
        + "".join(f"<p>Note: {escape(note)}</p>" for note in metrics["notes"])
        + f'<div class="grid">{grid}</div>'
        + f"<h2>Resolved job</h2><pre>{escape(to_json(metrics['job'], indent=2, ensure_ascii=False))}</pre></html>"
    )


def _accuracy(metrics: dict[str, Any]) -> str:
    if "baselines" not in metrics:
        return f"<p>There is no test set. Held-out RMSE: {_number(metrics['validation_rmse'])}</p>"
    keys = [key for key in HEADINGS if key in metrics]
    models = {"gpucg": metrics} | {f"{name} baseline": found for name, found in metrics["baselines"].items()}
    rows = ([name, *(_number(found[key]) for key in keys)] for name, found in models.items())
    table = _table(["Model", *(HEADINGS[key] for key in keys)], rows)
    if coverage := metrics.get("coverage"):
        return f"{table}<p>Achieved coverage of {coverage['promised']:.0%} intervals: {coverage['achieved']:.1%}</p>"
    return table + "<p>Set <code>coverage: 0.9</code> to test intervals too.</p>" * ("calibration" not in metrics)


def _classes(by_class: dict[str, dict[str, Any]]) -> str:
    commonest = sorted(by_class.items(), key=lambda pair: -pair[1]["rows"])[:LISTED_CLASSES]
    rows = ([label, _number(own["precision"]), _number(own["recall"]), f"{own['rows']:,}"] for label, own in commonest)
    return _table(["Class", "Precision", "Recall", "Test rows"], rows)


def _calibration(points: list[dict[str, float]], subject: str) -> str:
    promised, achieved, rows = (np.array([point[key] for point in points]) for key in ("promised", "achieved", "rows"))

    def draw(ax: Any) -> None:
        ax.axline((1, 1), slope=1, color="0.3", linewidth=1)
        ax.errorbar(promised, achieved, 2 * np.sqrt(promised * (1 - promised) / rows), fmt="o-", capsize=3)
        ax.set(xlabel=f"stated {subject}", ylabel="share of test rows, ± 2 s.e.")

    return _figure("Calibration", draw)


def _fit_facts(estimator: Any, metrics: dict[str, Any]) -> list[tuple[str, str]]:
    fitted = metrics["n_fitted"]
    sampled = f" (the model is fitted to {fitted:,} of them)" if fitted < metrics["n_train"] else ""
    return [
        ("Rows", f"{metrics['n_train']:,} training{sampled}, {metrics['n_test']:,} test"),
        ("Model", f"{estimator.kernel_} kernel, {estimator.solver_} solver, {estimator.backend_}, {estimator.dtype_}"),
        ("Stop", f"step {metrics['n_iter']}, {metrics['stop_reason']}"),
        ("Cost", f"{metrics['fit_seconds']:.3g} s, {metrics['n_passes']} passes"),
    ]


def _scatters(actual: Array, predicted: Array, name: str) -> dict[str, str]:
    def scatter(x: Array, y: Array, slope: int, labels: dict[str, str]) -> Callable[[Any], None]:
        def draw(ax: Any) -> None:
            ax.plot(x, y, ".", markersize=3, alpha=0.4)
            ax.axline((x[0], slope * x[0]), slope=slope, color="0.3", linewidth=1)
            ax.set(**labels)
            ax.locator_params(nbins=6)

        return draw

    plots = {
        "Predicted against actual": scatter(
            actual, predicted, 1, {"xlabel": f"actual {name:.40}", "ylabel": "predicted"}
        ),
        "Residuals": scatter(
            predicted, actual - predicted, 0, {"xlabel": f"predicted {name:.40}", "ylabel": "actual − predicted"}
        ),
    }
    return {title: _figure(title, draw) for title, draw in plots.items()}


def _confusion(actual: Array, predicted: Array) -> str:
    labels, counts = np.unique(actual, return_counts=True)
    labels = np.sort(labels[np.argsort(-counts)[:12]])
    rows = ([str(label), *(str(np.sum(predicted[actual == label] == other)) for other in labels)] for label in labels)
    return _table(["Actual ↓, predicted →", *map(str, labels)], rows)


def _environment(backend: str) -> list[tuple[str, str]]:
    found = [f"gpucg {gpucg.__version__}", f"Python {platform.python_version()}"]
    for package in ("numpy", "numba", "scikit-learn", "cupy-cuda12x", "cupy-cuda13x", "pykeops", "triton"):
        try:
            found.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            continue
    hardware = describe(array_module("cupy" if backend in CUDA_BACKENDS else "numpy"))
    return [("Software", ", ".join(found)), ("Hardware", f"{hardware}, {platform.system()} {platform.machine()}")]


def _figure(title: str, draw: Callable[[Any], Any]) -> str:
    with rc_context({"text.usetex": False}):
        figure, image = Figure((5.4, 3.3), dpi=130), io.BytesIO()
        ax = figure.add_axes((0.15, 0.15, 0.7, 0.8))
        draw(ax)
        ax.xaxis.label.set_parse_math(False)  # a dollar sign in a column's name is not TeX
        figure.savefig(image, format="png")
    return f'<img alt="{title}" src="data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}">'


def _table(headings: Sequence[str], rows: Iterable[Sequence[str | float]]) -> str:
    """A float becomes a bar."""

    def cell(value: str | float) -> str:
        return (
            f"<td>{escape(value)}</td>" if isinstance(value, str) else f'<td><meter value="{value:.3f}"></meter></td>'
        )

    head = f"<tr>{''.join(f'<th>{escape(heading)}</th>' for heading in headings)}</tr>" if headings else ""
    return f"<table>{head}{''.join('<tr>' + ''.join(map(cell, row)) + '</tr>' for row in rows)}</table>"


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.5g}"
