"""Kernel products on the CPU, against dense float64."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import aslinearoperator, cg, eigsh

from gpucg import KernelOperator
from gpucg.backends.guard import Product
from gpucg_kernels import numba_engine
from gpucg_kernels.formulas import gaussian
from gpucg_kernels.problem import Shard
from tests.reference import RADIAL, gram, relative

CPU = pytest.mark.parametrize("backend", ["numba", "numpy"])
TOLERANCE = {"f4": 1e-5, "f8": 1e-12}
HARD = {
    "ordinary": lambda X: (X, 1.5),
    "offset": lambda X: (X + 1e4, 1.5),
    "repeated": lambda X: (np.repeat(X[:100], 7, axis=0), 1.0),
    "short": lambda X: (X, 0.05),
    "clusters": lambda X: (X + 1e4 * np.sign(X[:, :1]), [0.7, 1.1, 2.3]),
    "outlier": lambda X: (np.vstack([X, [1e25, 0, 0]]), 1.0),
}


@CPU
@pytest.mark.parametrize("kernel", RADIAL)
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_products_match_dense_on_hard_data(random, backend, kernel, dtype):
    for name, make in HARD.items():
        X, lengthscale = make(random.standard_normal((613, 3)))
        X, V = X.astype(dtype), random.standard_normal((len(X), 3)).astype(dtype)
        K = KernelOperator(X, kernel=kernel, lengthscale=lengthscale, backend=backend)
        assert (K.backend, K.dtype, (K @ V).dtype) == (backend, dtype, dtype)
        r2 = (((X[:, None].astype(float) - X) / lengthscale) ** 2).sum(axis=2)
        dense = gram(kernel, np.sqrt(r2).reshape(-1, 1), [[0.0]]).reshape(r2.shape)
        assert relative(K @ V, dense @ V) < TOLERANCE[dtype], name


@given(
    st.integers(1, 700),
    st.integers(1, 700),
    st.sampled_from([1, 2, 63, 64, 65, 129]),
    st.integers(1, 11),
    st.booleans(),
)
def test_backends_agree_on_any_shape(n, m, d, columns, symmetric):
    random = np.random.default_rng(n)
    X, Z = random.standard_normal((n, d)), None if symmetric else random.standard_normal((m, d))
    V = random.standard_normal((n if symmetric else m, columns))
    for backend in ("numba", "numpy"):
        K = KernelOperator(X, Z, kernel="matern32", lengthscale=d**0.5, backend=backend)
        assert relative(K @ V, gram("matern32", X, Z, d**0.5) @ V) < 1e-12


@given(st.integers(0, 1000), st.sampled_from(RADIAL))
def test_the_operator_is_symmetric(seed, kernel):
    X, u, v = (np.random.default_rng([seed, i]).standard_normal(shape) for i, shape in enumerate([(300, 2), 300, 300]))
    K = KernelOperator(X, kernel=kernel)
    assert u @ (K @ v) == pytest.approx(v @ (K @ u), abs=1e-9)


@CPU
def test_a_few_far_rows_are_enough_to_leave_the_dot_form(random, backend):
    X = random.standard_normal((3000, 8)).astype("f4")
    assert "dot form) is" in KernelOperator(X, lengthscale=2, backend=backend).reason
    X[1500:1505] += 300
    K, v = KernelOperator(X, lengthscale=2, backend=backend), random.standard_normal(3000)
    assert "dot form) had error" in K.reason
    assert relative((K @ v)[1500:1505], gram("gaussian", X[1500:1505], X, 2) @ v) < 1e-5


@CPU
def test_user_polynomial_and_linear_kernels(random, backend):
    X, v = random.standard_normal((200, 4)), random.standard_normal(200)
    r2 = ((X[:, None] - X) ** 2).sum(axis=2)
    for kernel, dense in [
        (lambda r2, m: (1 + r2 / 3) ** -1.3, (1 + r2 / 3) ** -1.3),
        (lambda r2, m: m.exp(-(r2**0.75)), np.exp(-(r2**0.75))),
        (lambda r2, m: 2 / (1 + m.log(1 + r2)), 2 / (1 + np.log1p(r2))),
        ("polynomial", (X @ X.T + 1) ** 3),
        ("linear", X @ X.T),
    ]:
        assert relative(KernelOperator(X, kernel=kernel, backend=backend) @ v, dense @ v) < 1e-12


@CPU
def test_shares_add_up_to_the_product(random, backend):
    X, v = random.standard_normal((3100, 2)), random.standard_normal((1, 3100))
    total = sum(Product(X, None, gaussian, 1.0, backend, "float64", shard=Shard(i, 3))(v) for i in range(3))
    assert relative(total, v @ gram("gaussian", X)) < 1e-12


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_narrower_registers_give_the_same_product(random, monkeypatch, dtype):
    monkeypatch.setattr(numba_engine, "register_shape", lambda dtype: (16 // dtype.itemsize, 2))
    X, V = random.standard_normal((301, 3)).astype(dtype), random.standard_normal((301, 2))
    X[-1] = 1e15
    r2 = ((X[:, None].astype(float) - X) ** 2).sum(axis=2)
    K = KernelOperator(X, kernel=lambda r2, m: m.exp(-(r2**0.75)), backend="numba")
    assert relative(K @ V, np.exp(-(r2**0.75)) @ V) < TOLERANCE[dtype]
    assert ";" not in K.reason


def test_results_do_not_depend_on_the_number_of_threads(random, monkeypatch):
    X, v = random.standard_normal((5000, 3), "f4"), random.standard_normal(5000)
    threaded = KernelOperator(X, backend="numba") @ v
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert np.array_equal(KernelOperator(X, backend="numba") @ v, threaded)


def test_scipy_solvers_accept_it(random):
    X, y = random.standard_normal((150, 3)), random.standard_normal(150)
    K, dense = KernelOperator(X, kernel="matern12"), gram("matern12", X)
    solution, _ = cg(K + aslinearoperator(np.eye(150)), y, rtol=1e-10)
    assert relative(solution, np.linalg.solve(dense + np.eye(150), y)) < 1e-8
    assert eigsh(K, 1)[0] == pytest.approx(np.linalg.eigvalsh(dense)[-1])
    assert relative(KernelOperator(X[:9], X).T @ y[:9], gram("gaussian", X, X[:9]) @ y[:9]) < 1e-12


@pytest.mark.parametrize("scale", [1e-30, 1e30, 0])
def test_the_size_of_v_does_not_matter(random, scale):
    K, v = KernelOperator(random.standard_normal((100, 2), "f4")), random.standard_normal(100, "f4")
    np.testing.assert_allclose(K @ (v * scale), (K @ v) * scale, atol=1e-5 * scale, rtol=0)


def test_more_than_two_billion_entries_take_little_memory(random):
    X, v = random.standard_normal((46_400, 2), "f4"), random.standard_normal(46_400)
    KernelOperator(X[:99], backend="numba") @ v[:99]
    tracemalloc.start()
    result = KernelOperator(X, backend="numba") @ v
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert relative(result[-20:], gram("gaussian", X[-20:], X) @ v) < 1e-5
    assert peak < 50e6


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([[[0, 1], [2, np.nan]]], {}, "X contains NaN at row 1, column 1"),
        ([np.ones((3, 2)), np.ones((3, 4))], {}, "X has 2 features, but Z has 4"),
        ([np.ones(3)], {}, "2-D"),
        ([np.ones((3, 2), complex)], {}, "real numbers"),
        ([scipy.sparse.csr_array([[0, 0], [1, np.inf]])], {}, "X contains infinity at row 1, column 1"),
        ([scipy.sparse.csr_array(([1.0], [5], [0, 1]), (1, 2))], {}, "must be < 2"),
        ([np.ones((3, 2))], {"lengthscale": [1, 2, 3]}, "each of 2 features"),
        ([np.ones((3, 2))], {"lengthscale": 0}, "positive"),
        ([np.ones((3, 2))], {"kernel": "rbf"}, "not one of gaussian"),
        ([np.ones((3, 2))], {"kernel": lambda r2, m: m.cos(r2)}, "may use only"),
        ([np.ones((3, 2))], {"backend": "torch"}, "not one of auto"),
    ],
)
def test_bad_input_is_named(arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        KernelOperator(*arguments, **options)
