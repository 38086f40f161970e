"""The iterates u_m = V_m c of each method, from small matrices. Every factorisation grows by one column a step.

Scalars have shape (runs, targets, ridges), and coefficient vectors one more axis. Only the ridge methods have
several ridges. A run that has broken down keeps its last iterate while the others go on.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from gpucg.krylov.lanczos import Column, Lanczos
from gpucg_kernels.arrays import Array, namespace


class Iterate(NamedTuple):
    coefficients: Array
    residual: Array
    """‖b − A u_m‖, in the method's own norm."""
    fresh: Array
    """False where the run has broken down, so that this iterate only repeats the one before."""


Method = Callable[[Lanczos], Iterator[Iterate]]


class Pivot(NamedTuple):
    """Column j of the bidiagonal L in T + ridge·I = L Lᵀ."""

    column: Column
    diagonal: Array
    below: Array
    direction: Array
    """Column j of L⁻ᵀ. These directions are orthonormal in A's inner product."""
    sound: Array
    """Whether all pivots so far stand clear of rounding error. Where not, the fields above are zero."""
    null: Array
    """Whether this is the first unsound pivot and is zero to working precision: A is singular on the basis."""


class Overlaps(NamedTuple):
    """Inner products of basis vector j's values K α_j. The last axis is i ≤ j."""

    fitted: Array
    """With K α_i."""
    dual: Array
    """With α_i."""
    targets: Array
    """With y."""


def cholesky(lanczos: Lanczos, ridge: Array | float = 0.0) -> Iterator[Pivot]:
    xp = lanczos.xp
    below = xp.zeros_like(lanczos.norm + ridge)
    direction, sound = xp.zeros((*below.shape, 0)), below == 0
    for column in lanczos.columns():
        pivot = column.diagonal + ridge - below**2
        direction = _lengthen(-below[..., None] * direction, 1.0)
        noise = column.noise * (direction**2).sum(axis=-1)  # the pivot is directionᵀ T direction
        null, sound = sound & (xp.abs(pivot) <= noise), sound & (pivot > noise)
        inverse = sound / xp.sqrt(xp.where(sound, pivot, 1.0))
        below, direction = column.below * inverse, direction * inverse[..., None]
        yield Pivot(column, pivot * inverse, below, direction, sound, null)


def conjugate_gradient(lanczos: Lanczos) -> Iterator[Iterate]:
    """The paper's iterate: minimise ‖b − A u‖_A over span{b, A b, …, A^(m−1) b}. Iterate m costs m + 1 products.

    That is the Euclidean problem for A^½ b, whose tridiagonal matrix is LᵀL and whose basis is A^½ V L⁻ᵀ.
    """
    pivots = cholesky(lanczos)
    first = next(pivots)

    def columns(this: Pivot) -> Iterator[tuple[Array, Array, Array, Array]]:
        for following in pivots:
            # A null pivot ends the run at the least-squares solution, which needs only the pivots before it.
            sound = following.sound | following.null
            yield this.diagonal**2 + this.below**2, this.below * following.diagonal, this.direction, sound
            this = following

    return _minimal_residual(lanczos.norm * first.diagonal, columns(first))


def partial_least_squares(lanczos: Lanczos) -> Iterator[Iterate]:
    """Minimise the Euclidean ‖b − A u‖ over the same space. Iterate m costs m products."""
    xp = lanczos.xp
    columns = (
        (
            pivot.column.diagonal,
            pivot.column.below,
            _lengthen(xp.zeros_like(pivot.direction[..., 1:]), 1.0),
            pivot.sound,
        )
        for pivot in cholesky(lanczos)
    )
    return _minimal_residual(lanczos.norm, columns)


def ridge_regression(lanczos: Lanczos, ridges: Array) -> Iterator[Iterate]:
    """Solve (T_m + ridge·I) c = ‖b‖ e_1 for each ridge: textbook CG on A + ridge·I."""
    xp = lanczos.xp
    iterate = _start(lanczos.norm + xp.zeros_like(ridges))
    yield iterate
    for pivot in cholesky(lanczos, ridges):
        c = _lengthen(iterate.coefficients) + (lanczos.norm * pivot.direction[..., 0])[..., None] * pivot.direction
        residual = xp.where(pivot.sound, pivot.column.below * xp.abs(c[..., -1]), iterate.residual)
        iterate = Iterate(c, residual, pivot.sound)
        yield iterate


def penalised_least_squares(lanczos: Lanczos, ridges: Array, overlaps: Sequence[Overlaps]) -> Iterator[Iterate]:
    """Minimise ‖y − K α‖² + ridge · αᵀK α over the basis of a whitened system. Iterate m costs m products.

    A whitened residual all but ignores K's large eigenvalues, which are what predictions depend on. So it is only
    reported, as a measure of how nearly the basis solves the system. Each product must add an item to `overlaps`.
    """
    xp, progress = lanczos.xp, partial_least_squares(lanczos)
    iterate = _start(next(progress).residual + xp.zeros_like(ridges))
    yield iterate
    directions = xp.zeros((*iterate.residual.shape, 0, 0))  # rows, orthonormal in the objective's quadratic form
    moments = xp.zeros((*lanczos.norm.shape, 0))
    for j, (whitened, column) in enumerate(zip(progress, lanczos.columns(), strict=True)):
        fitted, dual, targets = (overlap[:, :, None] for overlap in overlaps[j])
        form, moments = fitted + ridges[:, None] * dual, xp.concatenate([moments, targets], axis=-1)
        known = (directions * form[..., None, :-1]).sum(axis=-1)
        direction = _lengthen(-(known[..., None] * directions).sum(axis=-2), 1.0)
        pivot = form[..., -1] - (known**2).sum(axis=-1)
        noise = ridges * column.noise * (direction**2).sum(axis=-1) + 1e-13 * fitted[..., -1]
        sound = whitened.fresh & (pivot > noise)
        direction = _times(sound / xp.sqrt(xp.where(sound, pivot, 1.0)), direction)
        directions = xp.concatenate([_lengthen(directions), direction[..., None, :]], axis=-2)
        c = _lengthen(iterate.coefficients) + _times((direction * moments).sum(axis=-1), direction)
        iterate = Iterate(c, whitened.residual + xp.zeros_like(ridges), whitened.fresh & iterate.fresh)
        yield iterate


def from_name(method: str, ridges: Array) -> Method:
    """The iterate that users call `method`. Only "ridge" uses the ridges."""
    if method == "ridge":
        return partial(ridge_regression, ridges=ridges)
    return {"cg": conjugate_gradient, "pls": partial_least_squares}[method]


def residual_unit(method: str, rows: Array | float) -> Array:
    """The paper's norms are ‖r‖²_Kn = rᵀK r / n² and ‖r‖² = rᵀr / n."""
    return rows if method == "cg" else rows**0.5


def _minimal_residual(norm: Array, columns: Iterator[tuple[Array, Array, Array, Array]]) -> Iterator[Iterate]:
    """Minimise ‖norm·e_1 − T̄ c‖ by Givens rotations, given T̄'s diagonal, subdiagonal and basis vectors."""
    xp = namespace(norm)
    iterate = _start(norm)
    yield iterate
    sine = above = far_above = xp.zeros_like(norm)
    cosine, remainder = sine - 1, norm
    step = older_step = iterate.coefficients
    for diagonal, below, direction, sound in columns:
        # The two earlier rotations act on the new column, and a new one removes its subdiagonal.
        near, corner = cosine * above + sine * diagonal, sine * above - cosine * diagonal
        length = xp.hypot(corner, below)
        inverse = sound / xp.where(sound, length, 1.0)
        step, older_step = _lengthen(step), _lengthen(older_step)
        step, older_step = (direction - _times(near, step) - _times(far_above, older_step)) * inverse[..., None], step
        above, far_above = -cosine * below, sine * below
        cosine, sine = corner * inverse, xp.where(sound, below * inverse, 1.0)
        c = _lengthen(iterate.coefficients) + _times(cosine * remainder, step)
        remainder = sine * remainder
        iterate = Iterate(c, remainder, sound)
        yield iterate


def _start(residual: Array) -> Iterate:
    xp = namespace(residual)
    return Iterate(xp.zeros((*residual.shape, 0)), residual, xp.ones(residual.shape, bool))


def _lengthen(vectors: Array, value: float = 0.0) -> Array:
    xp = namespace(vectors)
    return xp.concatenate([vectors, xp.full((*vectors.shape[:-1], 1), value)], axis=-1)


def _times(scalars: Array, vectors: Array) -> Array:
    return scalars[..., None] * vectors
