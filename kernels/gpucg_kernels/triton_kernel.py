"""The fused Triton kernel.

A program keeps BN "resident" points and streams BM others past them at a time, so a tile is [streamed, resident].
Sums for resident points stay unreduced in each thread's registers until the program ends. By symmetry the same
tile also serves the streamed points, whose sums need only two shuffles within a warp. All sums land by integer
atomics in fixed point, so their order cannot change the result.
"""

import triton
import triton.language as tl


@triton.jit
def real(literal: float) -> float:
    return literal


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    # The dot form can round a zero distance below zero, and an absolute value is free.
    return tl.sqrt(tl.abs(x))


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x)


@triton.jit
def log2(x: tl.tensor) -> tl.tensor:
    return tl.log2(tl.abs(x))


@triton.jit
def load_rows(
    points: tl.tensor, first: tl.tensor, ROWS: tl.constexpr, STRIDE: tl.constexpr, start: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    corner = points + first.to(tl.int64) * STRIDE + start
    return tl.load(corner + tl.arange(0, ROWS)[:, None] * STRIDE + tl.arange(0, WIDTH)[None, :])


@triton.jit
def load_split(
    points: tl.tensor, first: tl.tensor, ROWS: tl.constexpr, STRIDE: tl.constexpr, start: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    high = load_rows(points, first, ROWS, STRIDE, start, WIDTH)
    return high, load_rows(points, first, ROWS, STRIDE, start + WIDTH, WIDTH)


@triton.jit
def split(x: tl.tensor) -> tl.tuple:
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def transposed(pair: tl.tuple) -> tl.tuple:
    return tl.trans(pair[0]), tl.trans(pair[1])


@triton.jit
def split_dot(a: tl.tuple, b: tl.tuple, total: tl.tensor) -> tl.tensor:
    """total + a bᵀ for (high, low) pairs. The small terms go first, since tensor cores truncate as they add."""
    total = tl.dot(a[1], tl.trans(b[0]), total)
    total = tl.dot(a[0], tl.trans(b[1]), total)
    return tl.dot(a[0], tl.trans(b[0]), total)


@triton.jit
def thread_rows(x: tl.tensor, BM: tl.constexpr, BN: tl.constexpr) -> tl.tuple:
    """Rows 0-7 and 8-15 of every 16, which is the pair that one thread holds of a tensor core's output."""
    return tl.split(tl.permute(tl.reshape(x, (BM // 16, 2, 8, BN)), (0, 2, 3, 1)))


@triton.jit
def add_fixed(out: tl.tensor, sums: tl.tensor, unit: tl.tensor, mask: tl.tensor) -> None:
    tl.atomic_add(out, (sums * unit).to(tl.int64), mask=mask, sem="relaxed")


@triton.jit
def product(
    streamed: tl.tensor,
    resident: tl.tensor,
    weights: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    n_streamed: tl.tensor,
    n_resident: tl.tensor,
    span: tl.tensor,
    first_block: tl.tensor,
    block_stride: tl.tensor,
    unit: tl.tensor,
    lift: tl.tensor,
    PROFILE: tl.constexpr,
    MANHATTAN: tl.constexpr,
    OVERLAP: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    COLUMNS: tl.constexpr,
    FEATURES: tl.constexpr,
    ISOTROPIC: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK: tl.constexpr,
    TAIL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """With 16 columns or more, K meets V on the tensor cores too, and the tile is [resident, streamed].

    Under OVERLAP, `weights` holds the squared norms of the resident points and then of the streamed ones.
    """
    STRIDE: tl.constexpr = 2 * CHUNKS * CHUNK + TAIL
    MANY: tl.constexpr = COLUMNS >= 16
    here = (first_block + tl.program_id(0) * block_stride) * BN
    begin = tl.program_id(1) * span
    end = tl.minimum(begin + span, n_streamed)
    band = here // BM * BM  # the square on the diagonal, which is computed whole and not mirrored
    if SYMMETRIC:
        begin = tl.maximum(begin, band)
    if begin >= end:
        return
    m, n = tl.arange(0, BM), here + tl.arange(0, BN)
    v_stride, out_stride = n_streamed.to(tl.int64), n_resident.to(tl.int64)

    if TAIL:
        resident_tail = load_rows(resident, here, BN, STRIDE, STRIDE - TAIL, TAIL)
    if CHUNKS == 1:
        resident_split = load_split(resident, here, BN, STRIDE, 0, CHUNK)
    if OVERLAP:
        resident_norms = tl.load(weights + n)
    if MANY:
        c = tl.arange(0, COLUMNS)
        sums = tl.zeros((BN, COLUMNS), tl.float32)
        if SYMMETRIC:
            v_resident = load_split(v, here, BN, 2 * COLUMNS, 0, COLUMNS)
    else:
        sums = ()
        v_resident = ()
        for c in tl.static_range(COLUMNS):
            sums += (tl.zeros((BM // 16, 8, BN), tl.float32),)
            if SYMMETRIC:
                v_resident += (tl.load(v + c * v_stride + n),)

    for first in range(begin, end, BM):
        first = tl.multiple_of(first, BM)
        u = tl.zeros((BN, BM) if MANY else (BM, BN), tl.float32)
        if TAIL:
            if CHUNKS == 1:
                a = load_split(streamed, first, BM, STRIDE, 0, CHUNK)
                u = split_dot(resident_split, a, u) if MANY else split_dot(a, resident_split, u)
            elif CHUNKS > 1:
                for start in range(0, STRIDE - TAIL, 2 * CHUNK):
                    a = load_split(streamed, first, BM, STRIDE, start, CHUNK)
                    b = load_split(resident, here, BN, STRIDE, start, CHUNK)
                    u = split_dot(b, a, u) if MANY else split_dot(a, b, u)
            tail = load_rows(streamed, first, BM, STRIDE, STRIDE - TAIL, TAIL)
            u = tl.dot(resident_tail, tl.trans(tail), u) if MANY else tl.dot(tail, tl.trans(resident_tail), u)
            u *= -1.0
        else:
            if not MANY:  # an empty product gives the tile the tensor cores' layout, whose sums are cheap
                u = tl.dot(tl.zeros((BM, 16), tl.float16), tl.zeros((16, BN), tl.float16), u)
            for f in tl.range(FEATURES, loop_unroll_factor=4):
                x, z = tl.load(resident + f * out_stride + n), tl.load(streamed + f * v_stride + first + m)
                gap = x[:, None] - z[None, :] if MANY else z[:, None] - x[None, :]
                if not ISOTROPIC:
                    gap *= tl.load(weights + f)
                u += tl.abs(gap) if MANHATTAN else gap * gap
            if ISOTROPIC:
                u *= tl.load(weights) if MANHATTAN else tl.load(weights) * tl.load(weights)
        if OVERLAP:
            norms = tl.load(weights + out_stride + first + m)
            k = PROFILE(
                u, resident_norms[:, None] + norms[None, :] if MANY else norms[:, None] + resident_norms[None, :]
            )
        else:
            k = PROFILE(u)

        mirrored = first + m >= band + (BM if BM > BN else BN)
        if MANY:
            halves = split(k * lift)
            w = load_split(v, first, BM, 2 * COLUMNS, 0, COLUMNS)
            sums += split_dot(halves, transposed(w), tl.zeros((BN, COLUMNS), tl.float32))
            if SYMMETRIC:
                back = split_dot(transposed(v_resident), transposed(halves), tl.zeros((COLUMNS, BM), tl.float32))
                add_fixed(out + c[:, None] * out_stride + first + m[None, :], back, unit, mirrored[None, :])
        else:
            upper, lower = thread_rows(k, BM, BN)
            updated = ()
            for c in tl.static_range(COLUMNS):
                w = tl.load(v + c * v_stride + first + m)
                w_upper, w_lower = thread_rows(tl.broadcast_to(w[:, None], (BM, BN)), BM, BN)
                updated += (sums[c] + upper * w_upper + lower * w_lower,)  # type: ignore[assignment]
                if SYMMETRIC:
                    back = tl.sum(k * v_resident[c][None, :], axis=1)
                    add_fixed(out + c * out_stride + first + m, back, unit, mirrored)
            sums = updated

    if MANY:
        add_fixed(out + c[None, :] * out_stride + n[:, None], sums, unit, None)
    else:
        for c in tl.static_range(COLUMNS):
            add_fixed(out + c * out_stride + n, tl.sum(tl.sum(sums[c], axis=1), axis=0), unit, None)
