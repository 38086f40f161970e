"""A kernel product on the first route that proves accurate on a few rows of this very data."""

import warnings
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gpucg.backends.devices import BackendError, BackendWarning
from gpucg.backends.routes import COMPILED, Route, Workload, routes, warn_if_slow
from gpucg_kernels import bits, sparse
from gpucg_kernels.arrays import Array, is_sparse, namespace, to_host
from gpucg_kernels.dense import exact_block
from gpucg_kernels.formulas import Profile
from gpucg_kernels.problem import Engine, EngineError, Problem, Progress, Shard, median_point, values_at_once
from gpucg_kernels.threads import in_order

TOLERANCE = {"float32": 1e-5, "float64": 1e-12}
DTYPES = {"auto": ("float32", "float64"), "float32": ("float32",), "float64": ("float64",)}
SAMPLE_ROWS = 8
"""This many of the farthest rows are checked, and as many spread over the rest."""


class Product:
    """K times each row of an array. `route` is the engine in use, and `reason` says why.

    The points may be CSR matrices with no repeated entries.
    `precision` "auto" means float32's accuracy, in float64 arithmetic if this data needs it for that.
    A `route` that is given is used unchecked, and `backend` may move on from it only if its engine fails.
    """

    def __init__(
        self,
        x: Array,
        z: Array | None,
        profile: Profile,
        lengthscale: Array | float = 1.0,
        backend: str = "auto",
        precision: str = "auto",
        route: Route | None = None,
        shard: Shard = Shard(),
    ) -> None:
        features = x.shape[1]
        centre = None if is_sparse(x) else median_point(x)
        scales = np.broadcast_to(np.asarray(lengthscale, float), features)
        level = bits.common_level(x, x if z is None else z, scales)
        self._problem = Problem(x, z, profile, scales, centre, x.dtype, "dot", shard, level)
        self._tolerance = TOLERANCE[DTYPES[precision][0]]
        self._named = backend
        self.workload = Workload.of(self._problem)
        self._candidates = partial(routes, backend, self.workload, DTYPES[precision])
        self._left = [route] if route else self._candidates()
        self._rejected: list[str] = []
        self._given = route is not None
        self._advance()
        if backend == "auto" and not route:
            warn_if_slow(self.route, self.workload)

    @property
    def reason(self) -> str:
        return "; ".join([*self._rejected, f"{self.route} {self._verdict}"])

    @property
    def nbytes(self) -> int:
        """What the engine holds, which is all that a settled product does."""
        held = {id(value): value for value in vars(self.engine).values()}
        return sum(map(_bytes, held.values()))

    @cached_property
    def engine(self) -> Engine:
        with np.errstate(over="ignore"):  # the route has been checked on the farthest rows
            return self.route.engine(self._posed(self._problem))

    def __call__(self, v: Array, progress: Progress | None = None) -> Array:
        xp = namespace(v)
        largest = xp.abs(v).max(axis=1, keepdims=True).astype(float)
        scale = xp.exp2(xp.ceil(xp.log2(xp.maximum(largest, 1e-300))))  # a power of two costs no digits
        while True:
            try:
                result = self.engine.product(v / scale, progress)
            except EngineError as error:
                self._replace(error)
            else:
                result *= scale
                return result

    def prepare(self, columns: int) -> None:
        """Find out now whether the engine works with this many columns, and move on if not."""
        while prepare := getattr(self.engine, "prepare", None):
            try:
                prepare(columns)
                return
            except EngineError as error:
                self._replace(error)

    def settle(self) -> None:
        """Keep to this engine, and let go of the points, of which it has its own copy."""
        if self.engine:
            self._left, self._given = [], False
            self._forget("_problem", "_reference")

    def _forget(self, *names: str) -> None:
        for name in names:
            with suppress(AttributeError):  # it has not been computed
                delattr(self, name)

    def _posed(self, problem: Problem) -> Problem:
        return replace(problem, dtype=np.dtype(self.route.dtype), form=self.route.form)

    def _advance(self) -> None:
        self._forget("engine")
        while True:
            self.route: Route = self._left.pop(0)
            if not self._left or (self.route.dtype, self.route.form) == ("float64", "difference"):
                self._verdict = "is the most accurate route"
                return
            try:
                error = self._sampled_error()
            except EngineError as failure:
                self._give_up(failure)
                continue
            if error <= self._tolerance:
                self._verdict = f"is the fastest accurate route, with error {error:.1e} on sampled rows"
                return
            self._rejected.append(f"{self.route} had error {error:.1e}")
            if self.route.backend != "triton":  # the others all round alike
                alike = (self.route.dtype, self.route.form)
                self._left = [route for route in self._left if (route.dtype, route.form) != alike] or [self.route]

    def _replace(self, error: EngineError) -> None:
        # Engines cut a product into shares differently, so ranks that were given one route must all keep to it.
        if self._given and self._problem.shard.count == 1:
            self._left, self._given = self._candidates(), False
        self._give_up(error)
        self._advance()

    def _give_up(self, error: EngineError) -> None:
        backend = self.route.backend
        self._left = [route for route in self._left if route.backend != backend]
        if backend == self._named or not self._left:
            raise BackendError(f"backend {backend!r} failed, so name another. {error}") from error
        self._rejected.append(f"{self.route} failed: {error}")
        if backend in COMPILED:
            warnings.warn(f"{self.route} failed, so gpucg uses a slower engine. {error}", BackendWarning, stacklevel=2)

    def _sampled_error(self) -> float:
        """The worst error of a sampled row, relative to that row's typical result."""
        rows, v, expected, sizes = self._reference
        sample = replace(self._problem, x=rows, z=self._problem.columns, shard=Shard())
        with np.errstate(all="ignore"):
            engine = self.route.engine(self._posed(sample))
            errors = np.abs(to_host(engine.product(v))[0] - expected) + getattr(engine, "resolution", 0.0)
            return float((errors / sizes).max())

    @cached_property
    def _reference(self) -> tuple[Array, Array, Array, Array]:
        problem = self._problem
        x, z, xp = problem.x, problem.columns, namespace(problem.x)
        last, count = x.shape[0] - 1, z.shape[0]
        step = max(1, values_at_once(x) // (sparse.width(z) + 2 * SAMPLE_ROWS))
        with np.errstate(over="ignore"):
            norms = problem.squared_radii(x)
        farthest = xp.argsort(-norms)[xp.asarray(np.minimum(2 ** np.arange(SAMPLE_ROWS) - 1, last))]
        spread = xp.asarray(np.linspace(0, last, SAMPLE_ROWS).astype(int))
        rows = x[xp.concatenate([farthest, spread])]
        v = xp.asarray(np.random.default_rng(0).integers(0, 2, (1, count), np.int8)) * 2.0 - 1.0
        weights = problem.needed_weights()

        def sums(start: int) -> Array:
            block = exact_block(problem.profile, rows, z[start : start + step], weights)
            return xp.stack([block @ v[0, start : start + step], (block * block).sum(axis=1)])

        expected, squares = to_host(sum(in_order(sums, range(0, count, step), not self.workload.device)))
        # A row far smaller than the others cannot spoil the product, so it is not held to its own size.
        return rows, v, expected, np.sqrt(squares + 0.01 * np.median(squares) + 1e-40)


def _bytes(held: Any) -> int:
    if is_sparse(held):
        held = (held.data, held.indices, held.indptr)
    return sum(map(_bytes, held)) if isinstance(held, tuple) else int(getattr(held, "nbytes", 0))
