"""The Laplacian and Tanimoto kernels, bits, sparse points, general kernels and gradients, against dense float64."""

import tracemalloc
from importlib import import_module

import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels

from gpucg import KernelOperator
from gpucg.backends.gradient import gradient_product
from gpucg.backends.guard import Product
from gpucg.operators.inputs import find_profile
from gpucg_kernels import dense, numba_engine
from gpucg_kernels.arrays import to_host
from gpucg_kernels.blocks import BlockKernel
from gpucg_kernels.formulas import gaussian, laplacian, tanimoto
from gpucg_kernels.problem import Shard
from tests.reference import RADIAL, gram, relative

CPU = pytest.mark.parametrize("backend", ["numba", "numpy"])
TOLERANCE = {"f4": 1e-5, "f8": 1e-12}
KERNELS = [*RADIAL, "laplacian", "tanimoto", "linear", "polynomial"]


def reference(kernel, X, Z, lengthscale=1.0):
    if kernel in RADIAL:
        return gram(kernel, X, Z, lengthscale)
    X, Z = (np.asarray(points, float) / lengthscale for points in (X, Z))
    if kernel == "laplacian":
        return np.exp(-cdist(X, Z, "cityblock"))
    shared = X @ Z.T
    if kernel == "tanimoto":
        union = cdist(X, Z, "sqeuclidean") + shared
        return np.divide(shared, union, out=np.ones_like(union), where=union > 0)
    return shared if kernel == "linear" else (shared + 1) ** 3


def words(random, rows, features=200):
    """Like text: a few common columns and many rare ones, with empty and repeated rows."""
    X = random.random((rows, features)) * (random.random((rows, features)) < 1 / np.arange(1, features + 1) ** 0.8)
    X[:2], X[-5:] = 0, X[2:7]
    return X


def differences(kernel, x, z, v, lengthscale, step=1e-5):
    changes = [
        reference(kernel, x + step * axis, z, lengthscale) - reference(kernel, x - step * axis, z, lengthscale)
        for axis in np.eye(x.shape[1])
    ]
    return np.stack([v @ change.T for change in changes], axis=-1) / (2 * step)


@CPU
@pytest.mark.parametrize(
    ("kernel", "lengthscale", "dtype"),
    [("laplacian", 3.0, "f4"), ("laplacian", [1, 2, 3], "f8"), ("tanimoto", 3.0, "f8"), ("tanimoto", [1, 2, 3], "f4")],
)
def test_laplacian_and_tanimoto_match_dense(random, backend, kernel, lengthscale, dtype):
    X, V = random.standard_normal((613, 3)).astype(dtype), random.standard_normal((613, 2))
    X[:3] = 0
    K = KernelOperator(X, kernel=kernel, lengthscale=lengthscale, backend=backend)
    assert relative(K @ V, reference(kernel, X, X, lengthscale) @ V) < TOLERANCE[dtype]


@pytest.mark.parametrize(("backend", "columns"), [("triton", 1), ("triton", 5), ("keops", 2), ("cupy", 2)])
@pytest.mark.parametrize("kernel", ["laplacian", "tanimoto"])
def test_laplacian_and_tanimoto_run_on_every_cuda_engine(cupy, random, backend, columns, kernel):
    X, V = random.standard_normal((140, 3)).astype("f4"), random.standard_normal((140, columns))
    X[:3] = 0
    for rows, lengthscale in ((X, 2.0), (X[:30], [1, 2, 3])):
        K = KernelOperator(rows, X, kernel=kernel, lengthscale=lengthscale, backend=backend)
        assert relative(K @ V, reference(kernel, rows, X, lengthscale) @ V) < 1e-5
        assert K.reason.startswith(f"{backend} (float32") and ";" not in K.reason


@pytest.mark.parametrize(("kernel", "dtype"), [("tanimoto", "f4"), ("laplacian", "f8"), ("polynomial", "f4")])
def test_binary_features_are_packed_and_give_the_same_product(random, kernel, dtype):
    X = ((words(random, 300, 77) > 0) * 0.5).astype(dtype)
    V = random.standard_normal((300, 2))
    for rows in (X, X[:41]):
        K = KernelOperator(
            rows,
            scipy.sparse.csr_array(X) if kernel == "tanimoto" else X,
            kernel=kernel,
            lengthscale=3,
            backend="numba",
        )
        assert K._product.engine.spec.encoding == "bits"
        assert relative(K @ V, reference(kernel, rows, X, 3) @ V) < TOLERANCE[dtype]


def test_one_count_among_bits_is_not_lost(random):
    X, v = (random.random((5000, 64)) < 0.1).astype(np.uint8), random.standard_normal(5000)
    X[-1, 5] = 200
    assert relative(KernelOperator(X[-9:], X, kernel="tanimoto") @ v, reference("tanimoto", X[-9:], X) @ v) < 1e-12


def check_l1(xp, random):
    x, weights = random.integers(0, 4, (3, 21, 6)).astype(float), random.standard_normal((3, 21, 21))
    gaps = x[:, :, None] - x[:, None]
    points = xp.asarray(x)
    assert relative(to_host(dense.l1_distances(points, points[:, :5])), np.abs(gaps[:, :, :5]).sum(axis=-1)) < 1e-14
    assert relative(to_host(dense.block(laplacian, points, points)), np.exp(-np.abs(gaps).sum(axis=-1))) < 1e-14
    expected = np.einsum("bij,bijf->bif", weights, np.sign(gaps))
    assert relative(to_host(dense.signed_sums(points, xp.asarray(weights))), expected) < 1e-14


def test_l1_distances_and_their_signs_over_batches(random):
    check_l1(np, random)


def test_l1_distances_and_their_signs_on_the_device(cupy, random):
    check_l1(cupy, random)


@pytest.mark.parametrize("kernel", [kernel for kernel in KERNELS if kernel != "laplacian"])
def test_sparse_blocks_equal_dense_ones(random, kernel):
    X, scales, profile = words(random, 90), random.uniform(1, 3, 200), find_profile(kernel)
    x, expected = scipy.sparse.csr_array(X), reference(kernel, X, X)
    assert relative(dense.block(profile, x, x), expected) < 1e-12
    assert relative(dense.block(profile, X[:9], x), expected[:9]) < 1e-12
    assert relative(dense.diagonal(profile, x), expected.diagonal()) < 1e-12
    assert np.allclose(dense.block(profile, x[:2], x[:2]), expected[:2, :2])
    assert relative(dense.exact_block(profile, x, x[:20], 1 / scales), reference(kernel, X, X[:20], scales)) < 1e-12


@CPU
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [("matern32", "f4"), ("matern12", "f8"), ("tanimoto", "f4"), ("polynomial", "f8"), ("linear", "f8")],
)
def test_sparse_products_equal_dense_ones(random, monkeypatch, backend, kernel, dtype):
    monkeypatch.setattr(numba_engine, "SPARSE_COLUMNS", 256)
    X, scales, V = words(random, 1301).astype(dtype), random.uniform(1, 3, 200), random.standard_normal((1301, 2))
    x, expected = scipy.sparse.csr_array(X), reference(kernel, X, X, scales) @ V
    for rows, columns in ((x, None), (x[:77].tocoo(), X), (X[:77], x.tocsc())):
        K = KernelOperator(rows, columns, kernel=kernel, lengthscale=scales, backend=backend)
        assert relative(K @ V, expected[: K.shape[0]]) < TOLERANCE[dtype]


@CPU
def test_a_sparse_matrix_may_have_a_column_far_from_zero(random, backend):
    X, v = words(random, 300).astype("f4"), random.standard_normal(300)
    X[:, 7] = 1e6 + random.standard_normal(300)
    K = KernelOperator(scipy.sparse.csr_array(X), kernel="matern32", backend=backend)
    assert relative(K @ v, gram("matern32", X) @ v) < 1e-5


@CPU
def test_a_million_columns_cost_only_their_non_zeros(random, backend):
    X, v = words(random, 1000).astype("f4"), random.standard_normal(1000)
    narrow = scipy.sparse.csr_array(X)
    wide = scipy.sparse.csr_array((narrow.data, narrow.indices * 5000, narrow.indptr), (1000, 10**6))
    KernelOperator(narrow, kernel="matern32", backend=backend) @ v
    tracemalloc.start()
    result = KernelOperator(wide, kernel="matern32", backend=backend) @ v
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert relative(result, gram("matern32", X) @ v) < 1e-5
    assert peak < 100e6


@pytest.mark.parametrize("kernel", ["matern32", "polynomial", "tanimoto"])
def test_the_operator_gives_its_diagonal(random, kernel):
    X = words(random, 20)
    for points in (X, scipy.sparse.csr_array(X)):
        K = KernelOperator(points, kernel=kernel, lengthscale=2, backend="numpy")
        assert relative(K.diagonal(), reference(kernel, X, X, 2).diagonal()) < 1e-12


def test_unsorted_sparse_points_are_not_changed(random):
    X, v = words(random, 60).astype("f4"), random.standard_normal((1, 60))
    x = scipy.sparse.csr_array(X[:, ::-1])[:, np.arange(200)[::-1]]
    indices = x.indices.copy()
    assert relative(Product(x, None, tanimoto, 2.0, "numpy")(v), v @ reference("tanimoto", X, X)) < 1e-5
    assert not x.has_sorted_indices and np.array_equal(x.indices, indices)


def test_repeated_sparse_entries_add_up_and_the_input_is_left_alone():
    X = scipy.sparse.csr_array(([1.0, 2.0, 1.0], [1, 1, 0], [0, 2, 3]), (2, 2))
    assert relative(KernelOperator(X, backend="numpy") @ np.eye(2), gram("gaussian", [[0, 3], [1, 0]])) < 1e-12
    assert X.nnz == 3


@pytest.mark.parametrize("kernel", ["gaussian", "tanimoto", "linear"])
def test_sparse_points_on_the_device(cupy, random, kernel):
    X, scales, v = words(random, 150).astype("f4"), random.uniform(1, 3, 200), random.standard_normal(150)
    host, expected = scipy.sparse.csr_matrix(X), reference(kernel, X, X, scales) @ v
    for x in (host, import_module("cupyx.scipy.sparse").csr_matrix(host)):
        K = KernelOperator(x, kernel=kernel, lengthscale=scales)
        assert K.backend == "cupy"
        assert relative((K @ cupy.asarray(v)).get(), expected) < 1e-5


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_many_columns_and_their_shards_add_up_to_the_product(random, form):
    X, v = words(random, 1301, 40), random.standard_normal((numba_engine.BLAS_COLUMNS, 1301))
    parts = (Product(form(X), None, gaussian, 2.0, "numba", shard=Shard(index, 2)) for index in range(2))
    assert relative(sum(part(v) for part in parts), v @ gram("gaussian", X, X, 2.0)) < 1e-5


class Periodic:
    def block(self, X, Z):
        return np.cos(X[:, :1] - Z[:, 0])


def test_general_kernels_run_by_tiles(random):
    X, v, theirs = (
        random.standard_normal((700, 3)),
        random.standard_normal(700),
        kernels.RBF([1, 2, 3]) + kernels.DotProduct(),
    )
    for kernel, expected in [
        (Periodic(), Periodic().block(X / 2, X / 2)),
        (theirs, theirs(X / 2, X / 2)),
        (lambda r2, m: r2 @ m.T, X @ X.T / 4),
    ]:
        assert relative(KernelOperator(X, kernel=kernel, lengthscale=2) @ v, expected @ v) < 1e-12
        batches, profile = X[:140].reshape(2, 70, 3) / 2, find_profile(kernel)
        assert relative(dense.block(profile, batches, batches)[1], expected[70:140, 70:140]) < 1e-12
        assert relative(dense.diagonal(profile, batches).ravel(), expected.diagonal()[:140]) < 1e-12
    assert not isinstance(find_profile(lambda X, Z: Z.exp(-X)), BlockKernel)


def test_general_kernels_get_host_arrays_unless_they_ask_for_the_devices(cupy, random):
    class Linear:
        on_device = True

        def block(self, X, Z):
            assert isinstance(X, cupy.ndarray)
            return X @ Z.T

    X, v = random.standard_normal((50, 3)), random.standard_normal(50)
    for kernel, expected in ((kernels.RBF(), gram("gaussian", X)), (Linear(), X @ X.T)):
        assert relative((KernelOperator(cupy.asarray(X), kernel=kernel) @ cupy.asarray(v)).get(), expected @ v) < 1e-12


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda x, z: np.exp(-((x - z) ** 2).sum()), r"gave float64 of shape \(\)"),
        (lambda X, Z: X @ Z.T * np.nan, "NaN or infinity"),
        (lambda X: X, "raised TypeError"),
        (lambda r2, m: np.exp(-r2), "may use only"),
    ],
)
def test_a_bad_kernel_function_is_named(kernel, message):
    with pytest.raises(ValueError, match=message):
        KernelOperator(np.ones((3, 2)), kernel=kernel) @ np.ones(3)


@pytest.mark.parametrize(
    ("backend", "kernel"),
    [*(("numpy", name) for name in KERNELS), *(("numba", name) for name in ("matern12", "laplacian", "tanimoto"))],
)
def test_gradients_match_differences(random, backend, kernel):
    x, z, v = (random.standard_normal(shape) for shape in ((21, 3), (301, 3), (2, 301)))
    x[:5] = z[:5]  # central differences also count a cusp as 0
    scales = np.array([1.0, 2.0, 3.0])
    found = gradient_product(x, z, find_profile(kernel), v, scales, backend)
    assert relative(found, differences(kernel, x, z, v, scales, 1e-6)) < 1e-5


def test_gradients_of_a_users_formula_are_exact(random):
    x, z, v = (random.standard_normal(shape) for shape in ((9, 70), (50, 70), (3, 50)))
    gaps = x[:, None] - z
    r2 = (gaps**2).sum(axis=2)
    slopes = -1.3 / 3 * (1 + r2 / 3) ** -2.3 - 1 / (1 + np.log1p(r2)) ** 2 / (1 + r2)
    found = gradient_product(x, z, lambda r2, m: (1 + r2 / 3) ** -1.3 + 1 / (1 + m.log(1 + r2)), v, precision="float64")
    assert relative(found, 2 * np.einsum("cj,ij,ijf->cif", v, slopes, gaps)) < 1e-12


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("far", ["offset", "clusters"])
def test_gradients_lose_no_digits_far_from_the_origin(random, dtype, far):
    z, v = random.standard_normal((200, 3)), random.standard_normal((1, 200))
    z = (z + 1e4 * (1 if far == "offset" else np.sign(z[:, :1]))).astype(dtype)
    gaps = z[:20, None].astype(float) - z
    expected = -np.einsum("cj,ij,ijf->cif", v, gram("gaussian", z[:20], z), gaps)
    assert relative(gradient_product(z[:20], z, gaussian, v), expected) < 1e-5


@pytest.mark.parametrize(
    ("backend", "kernel"),
    [("auto", "matern12"), ("keops", "laplacian"), ("cupy", "laplacian"), ("auto", "tanimoto"), ("cupy", "linear")],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Triton's interpreter reports overflow between padding points
def test_gradients_on_the_device(cupy, random, backend, kernel):
    x, z, v = (random.standard_normal(shape) for shape in ((21, 3), (140, 3), (2, 140)))
    x[:5] = z[:5]
    found = gradient_product(cupy.asarray(x), cupy.asarray(z), find_profile(kernel), cupy.asarray(v), 2.0, backend)
    assert relative(found.get(), differences(kernel, x, z, v, 2.0, 1e-6)) < 1e-5


def test_what_has_no_gradient_or_no_sparse_form_says_so():
    x, v = scipy.sparse.eye_array(3, format="csr"), np.ones((1, 3))
    with pytest.raises(ValueError, match="need dense points"):
        gradient_product(x, x, tanimoto, v)
    with pytest.raises(ValueError, match="gives only blocks"):
        gradient_product(np.eye(3), np.eye(3), find_profile(Periodic()), v)
    with pytest.raises(ValueError, match="laplacian kernel needs dense points"):
        KernelOperator(x, kernel="laplacian")
