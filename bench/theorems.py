"""Both theorems' rates, on problems whose r and s are known.

x is uniform on [0, 1]. The kernel has eigenfunctions √2 cos(πjx) and eigenvalues j^(−1/s), and the target is K^r u.
"""

import warnings
from argparse import Namespace
from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from bench.common import Row
from bench.runner import run_parts
from gpucg import Discrepancy, KernelCGRegressor
from gpucg_kernels.arrays import Array

TERMS = np.arange(1, 201)
NOISE = 0.2
RULES = ("theorem's rule", "default rule", "best iterate")


def squared_errors(r: float, s: float, n: int, seed: int) -> list[float]:
    random, eigenvalues = np.random.default_rng((n, seed)), TERMS ** (-1 / s)
    weights = eigenvalues ** (r - 0.5) * (-1.0) ** TERMS / TERMS**0.5  # u is barely square-summable
    weights /= np.linalg.norm(weights * eigenvalues**0.5)

    def features(x: Array) -> Array:
        return np.cos(np.pi * np.outer(x, TERMS)) * np.sqrt(2 * eigenvalues)

    grid, X = features((np.arange(1000) + 0.5) / 1000), features(random.uniform(size=n))
    y, lambdas = (
        X @ weights + random.uniform(-NOISE, NOISE, n),
        np.geomspace(1e-6, 1, 50)[:, None] * 2 * eigenvalues.sum(),
    )
    D = max(1.0, np.sqrt((eigenvalues / (eigenvalues + lambdas) * (lambdas / lambdas[-1]) ** s).sum(axis=1).max()))
    # Theorem 2.2 may take the noise's Bernstein constant, but Theorem 2.3 needs a bound on |y|.
    rule = Discrepancy(
        r=r, s=s, D=D, M=NOISE if r >= 0.5 else np.abs(grid @ weights).max() + NOISE, gamma=0.3, tau=1.51
    )
    unlabelled = features(random.uniform(size=rule.unlabeled_needed(n))) if r < 0.5 else None
    errors = []
    for stopping in (rule, "auto", 40):
        with warnings.catch_warnings(action="ignore"):
            model = KernelCGRegressor("linear", stopping=stopping, standardize=False).fit(X, y, X_unlabeled=unlabelled)
        stages = model.staged_predict(grid) if stopping == 40 else [model.predict(grid)]
        errors.append(min(float(np.mean((stage - grid @ weights) ** 2)) for stage in stages))
    return errors


def rates(options: Namespace) -> Iterator[Row]:
    """Squared error against n, averaged over 5 draws."""
    figure = Figure((11, 3.6), layout="constrained")
    for ax, (r, s) in zip(figure.subplots(1, 3), ((0.5, 0.5), (1.0, 0.5), (0.35, 0.5)), strict=True):
        sizes, slope = 1000 * 2 ** np.arange(2 if options.toy else 7 if r >= 0.5 else 6), -2 * r / (2 * r + s)
        errors = np.array(
            [
                np.mean([squared_errors(r, s, int(n), seed) for seed in range(1 if options.toy else 5)], axis=0)
                for n in sizes
            ]
        )
        title, fitted = (
            f"Theorem {2.2 if r >= 0.5 else 2.3}, r = {r}, s = {s}",
            np.polyfit(np.log(sizes), np.log(errors), 1)[0],
        )
        slopes = ", ".join(f"{rule} {value:.2f}" for rule, value in zip(RULES, fitted, strict=True))
        yield Row(
            f"{title}: worst default / theorem",
            (errors[:, 1] / errors[:, 0]).max(),
            "<= 1.05",
            f"slopes: theory {slope:.2f}, {slopes}",
        )
        ax.loglog(sizes, errors, ".-", label=RULES)
        ax.loglog(sizes, errors[-1, 0] * (sizes / sizes[-1]) ** slope, "k--", linewidth=1, label=f"slope {slope:.2f}")
        ax.set(title=title, xlabel="labelled rows", ylabel="squared error")
        ax.legend(fontsize=8)
    figure.savefig(options.output / "theorems.png", dpi=90)


PARTS = {rates: 1800}

if __name__ == "__main__":
    raise SystemExit(run_parts("theorems", __doc__, PARTS))
