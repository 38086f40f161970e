"""Independent references: scikit-learn's kernels, in dense float64."""

import numpy as np
from sklearn.gaussian_process import kernels

RADIAL = ["gaussian", "matern12", "matern32", "matern52", "cauchy"]


def gram(kernel, X, Z=None, lengthscale=1.0):
    X, Z = (np.asarray(points, float) for points in (X, X if Z is None else Z))
    X, Z = (X - Z[0]) / lengthscale, (Z - Z[0]) / lengthscale
    if kernel == "cauchy":
        return kernels.RationalQuadratic(0.5**0.5, 1.0)(X, Z)
    return kernels.Matern(1.0, nu={"gaussian": np.inf, "matern12": 0.5, "matern32": 1.5, "matern52": 2.5}[kernel])(X, Z)


def relative(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def rmse(actual, expected):
    return float(np.sqrt(np.mean((actual - expected) ** 2)))


def problem(n, d=3, noise=0.1, seed=0):
    """Training rows and targets, then test rows and their noise-free targets."""
    random = np.random.default_rng([seed, 1])
    X = random.standard_normal((n + 1000, d))
    f = np.sin(2 * X[:, 0]) + 0.5 * X[:, 1 % d] * X[:, 2 % d]
    return X[:n], f[:n] + noise * random.standard_normal(n), X[n:], f[n:]


def paper_iterate(K, y, steps, euclidean=False):
    """The arg-min that defines the paper's iterate, in 200 digits, with its residual norm."""
    import mpmath

    with mpmath.workdps(200):
        n = len(y)
        Kn, y = mpmath.matrix(K.tolist()) / n, mpmath.matrix(y.tolist())
        powers = [y]
        for _ in range(steps + 1):
            powers.append(Kn * powers[-1])
        shift = 0 if euclidean else 1
        normal = mpmath.matrix(
            [[mpmath.fdot(powers[i + 1], powers[j + 1 + shift]) for j in range(steps)] for i in range(steps)]
        )
        c = mpmath.lu_solve(normal, mpmath.matrix([mpmath.fdot(powers[i + 1], powers[shift]) for i in range(steps)]))
        alpha = sum((c[i] * powers[i] for i in range(1, steps)), c[0] * y)
        r = y - Kn * alpha
        return np.array(list(alpha), float) / n, float(mpmath.sqrt(mpmath.fdot(r, r if euclidean else Kn * r) / n))


def support(model, lengthscale=1.0):
    """The rows that a model's coefficients belong to, if it was fitted with that length scale and no standardising."""
    function = model.model_.function
    return function.points * lengthscale + function.kernel.geometry.centre
