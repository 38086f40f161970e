"""The CUDA engines against dense float64: on a device if there is one, and otherwise on the stand-ins."""

import numpy as np
import pytest

from gpucg import BackendError, BackendWarning, KernelOperator
from gpucg.backends import devices, proof, verdicts
from gpucg.backends.guard import Product
from gpucg.backends.routes import Route
from gpucg_kernels import keops_engine, triton_build, triton_engine
from gpucg_kernels.formulas import gaussian
from gpucg_kernels.problem import Shard
from tests.reference import RADIAL, gram, relative
from tests.standins import fake_cuda

ENGINES = ["triton", "keops", "cupy"]


def check(cupy, backend, X, Z=None, kernel="gaussian", lengthscale=1.0, columns=1):
    V = np.random.default_rng(1).standard_normal((len(X if Z is None else Z), columns)).astype(X.dtype)
    K = KernelOperator(
        cupy.asarray(X), Z if Z is None else cupy.asarray(Z), kernel=kernel, lengthscale=lengthscale, backend=backend
    )
    result = K @ cupy.asarray(V)
    assert isinstance(result, cupy.ndarray)
    assert result.dtype == X.dtype
    assert relative(result.get(), gram(kernel, X, Z, lengthscale) @ V) < (1e-5 if X.dtype == np.float32 else 1e-12)
    return K


@pytest.mark.parametrize("kernel", RADIAL)
@pytest.mark.parametrize(("backend", "dtype"), [("triton", "f4"), ("keops", "f4"), ("keops", "f8"), ("cupy", "f4")])
def test_every_kernel_matches_dense(cupy, random, kernel, backend, dtype):
    K = check(cupy, backend, random.standard_normal((301, 5)).astype(dtype), kernel=kernel, lengthscale=[2, 2, 3, 2, 4])
    assert K.backend == backend
    assert "float32" in K.reason or dtype == "f8"


@pytest.mark.parametrize("d", [1, 9, 20, 21, 63, 65, 129, 200])
def test_triton_covers_any_d_on_tensor_cores(cupy, random, d):
    K = check(cupy, "triton", random.standard_normal((270, d)).astype("f4"), lengthscale=d**0.5)
    assert K.reason.startswith("triton (float32, dot form) is")


@pytest.mark.parametrize(("backend", "columns"), [*(("triton", c) for c in (2, 3, 5, 17, 100)), ("keops", 19)])
@pytest.mark.parametrize("rectangular", [False, True])
def test_many_columns(cupy, random, backend, columns, rectangular):
    X = random.standard_normal((290, 6)).astype("f4")
    check(cupy, backend, X[:37] if rectangular else X, X if rectangular else None, "matern32", 3.0, columns)


@pytest.mark.parametrize("backend", ENGINES)
@pytest.mark.parametrize("shape", [(1, 1), (2, 1500), (700, 3)])
def test_few_rows_or_few_columns(cupy, random, backend, shape):
    check(cupy, backend, *(random.standard_normal((rows, 3)).astype("f4") for rows in shape), lengthscale=2.0)


@pytest.mark.parametrize("backend", [*ENGINES, "auto"])
@pytest.mark.parametrize("columns", [1, 2, 6])
def test_far_clusters_move_to_differences(cupy, random, backend, columns):
    X = (random.standard_normal((260, 3)) + 1e4 * random.choice([-1, 1], (260, 1))).astype("f4")
    assert "difference form) is" in check(cupy, backend, X, columns=columns).reason


def test_triton_gives_way_where_every_entry_is_tiny(cupy, random):
    X = 0.1 * random.standard_normal((200, 3)).astype("f4")
    assert check(cupy, "triton", X + 3.6, X, columns=6).backend != "triton"


def test_triton_leaves_float64_to_keops(cupy, random):
    assert check(cupy, "triton", random.standard_normal((150, 3))).backend == "keops"


@pytest.mark.parametrize("backend", ENGINES)
def test_user_and_polynomial_kernels_run_on_every_engine(cupy, random, backend):
    X, V = random.standard_normal((140, 3)).astype("f4"), random.standard_normal((140, 5)).astype("f4")
    r2 = ((X[:, None].astype(float) - X) ** 2).sum(axis=2)
    for kernel, dense in (
        (lambda r2, m: 3 * (1 + r2 / 4) ** -0.7, 3 * (1 + r2 / 4) ** -0.7),
        ("polynomial", (X.astype(float) @ X.T + 1) ** 3),
    ):
        K = KernelOperator(X, kernel=kernel, backend=backend)
        assert relative(K @ V, dense @ V) < 1e-5
        assert K.backend == backend


@pytest.mark.parametrize("backend", ENGINES)
def test_shares_and_launches_add_up_to_the_product(cupy, random, backend, monkeypatch):
    monkeypatch.setattr(triton_engine, "LAUNCH_WORK", 1e6)
    monkeypatch.setattr(keops_engine, "LAUNCH_WORK", 1e4)
    X, v, seen = random.standard_normal((800, 3)), random.standard_normal((1, 800)), []
    route = Route(backend, "float32", "dot")
    parts = [Product(cupy.asarray(X), None, gaussian, 2.0, route=route, shard=Shard(i, 2)) for i in range(2)]
    total = sum(part(cupy.asarray(v), seen.append).get() for part in parts)
    assert relative(total, v @ gram("gaussian", X, None, 2.0)) < 1e-5
    assert seen


def test_an_operator_is_applied_on_the_device_that_holds_its_points(stand_in, random):
    X, y = random.standard_normal((50, 3)), random.standard_normal(50)
    with stand_in.cuda.Device(1):
        points, v = stand_in.asarray(X), stand_in.asarray(y)
    K = KernelOperator(points, X.copy(), backend="cupy")
    results = [K @ v, K @ stand_in.asarray(y)]
    assert [result.device.id for result in results] == [1, 0]
    assert K._product.engine.x.device.id == 1  # and the stand-in refuses to compute on another device's array
    assert all(relative(result.get(), gram("gaussian", X) @ y) < 1e-12 for result in results)
    assert relative(K.rmatmat(y[:, None])[:, 0], gram("gaussian", X) @ y) < 1e-12


def test_triton_sums_do_not_depend_on_order(cupy, random):
    X, v = (cupy.asarray(random.standard_normal(shape).astype("f4")) for shape in ((600, 4), 600))
    K = KernelOperator(X, lengthscale=2.0, backend="triton")
    assert np.array_equal((K @ v).get(), (K @ v).get())


def test_an_engine_that_fails_is_an_error_by_name_and_skipped_by_auto(cupy, random, monkeypatch):
    def fail(*_):
        raise OSError("no compiler today")

    monkeypatch.setattr(keops_engine, "source", fail)
    monkeypatch.setattr(triton_build, "load", fail)
    X = random.standard_normal((100, 3)).astype("f4")
    with pytest.raises(BackendError, match="no compiler today"):
        KernelOperator(X, backend="triton")
    with pytest.warns(BackendWarning, match="no compiler today"):
        K = check(cupy, "auto", X, lengthscale=2.0)
    assert K.backend == "cupy"
    assert "keops (float32, dot form) failed" in K.reason


@pytest.mark.parametrize(
    ("dtype", "d", "backend"), [("f4", 3, "triton"), ("f4", 120, "triton"), ("f8", 3, "keops"), ("f8", 120, "cupy")]
)
def test_auto_takes_triton_wherever_float32_serves(cupy, random, dtype, d, backend):
    assert check(cupy, "auto", random.standard_normal((100, d)).astype(dtype), lengthscale=d**0.5).backend == backend


@pytest.mark.usefixtures("stand_in")
def test_auto_takes_keops_on_an_older_gpu(random):
    with fake_cuda(capability=75) as cupy:
        assert check(cupy, "auto", random.standard_normal((100, 3)).astype("f4"), lengthscale=2.0).backend == "keops"


@pytest.mark.filterwarnings("error")
def test_missing_keops_is_mentioned_only_where_it_would_have_run(stand_in, random, monkeypatch):
    monkeypatch.setattr(devices, "find_spec", lambda _: None)
    check(stand_in, "auto", random.standard_normal((50, 120)), lengthscale=11.0)
    check(stand_in, "auto", random.standard_normal((50, 3)).astype("f4"), lengthscale=2.0)
    with pytest.warns(BackendWarning, match="keops cannot run, so gpucg uses the much slower cupy. .*keopscore"):
        check(stand_in, "auto", random.standard_normal((50, 3)), lengthscale=2.0)


def test_a_given_route_gives_way_unless_other_ranks_rely_on_it(cupy, random, monkeypatch):
    monkeypatch.setattr(verdicts, "fault", lambda subject, _: "it crashed" if "columns=2" in subject else None)
    monkeypatch.setattr(proof, "_faults", {})
    X, route = cupy.asarray(random.standard_normal((100, 3))), Route("triton", "float32", "dot")
    product = Product(X, None, gaussian, 2.0, route=route)
    product.prepare(1)
    assert product.route == route
    with pytest.warns(BackendWarning, match="it crashed"):
        product.prepare(2)
    assert product.route.backend == "keops"
    with pytest.raises(BackendError, match="it crashed"):
        Product(X, None, gaussian, 2.0, route=route, shard=Shard(1, 2))(cupy.ones((2, 100)))


@pytest.mark.parametrize("backend", ENGINES)
def test_a_product_runs_on_the_second_device(stand_in, random, backend):
    X, v = random.standard_normal((100, 3)).astype("f4"), random.standard_normal((1, 100))
    with stand_in.cuda.Device(1):
        result = Product(stand_in.asarray(X), None, gaussian, 2.0, backend)(stand_in.asarray(v))
    assert result.device.id == 1
    assert relative(result.get(), v @ gram("gaussian", X, None, 2.0)) < 1e-5


def test_a_product_knows_what_its_engine_holds(cupy, random):
    X, Z = (cupy.asarray(random.standard_normal((rows, 8))) for rows in (1024, 256))
    product = Product(X, Z, gaussian, 3.0, route=Route("triton", "float32", "dot"))
    assert product.nbytes == (1024 + 256) * 32 * 2 + 8 * 4  # rows of 32 halves, and a weight for each feature


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "keops"])
def test_more_than_two_billion_coordinates(cupy, backend):
    if not hasattr(cupy, "__version__") or cupy.cuda.Device().mem_info[0] < 40e9:
        pytest.skip("needs a device with 40 GB free")
    X = cupy.random.default_rng(0).standard_normal((2**26 + 999, 32), "f4")
    Z, route = X[-64:].copy(), Route(backend, "float32", "difference")
    expected = gram("gaussian", Z.get(), None, 6.0).sum(axis=1)
    result = Product(X, Z, gaussian, 6.0, route=route)(cupy.ones((1, 64)))
    assert relative(result[0, -64:].get(), expected) < 1e-5
    v = cupy.zeros((1, len(X)))
    v[0, -64:] = 1
    assert relative(Product(Z, X, gaussian, 6.0, route=route)(v)[0].get(), expected) < 1e-5
