"""The fused Triton kernel.

A program keeps BN "resident" points and streams BM others past them at a time, so a tile is [streamed, resident].
Sums for resident points stay unreduced in each thread's registers until the program ends. By symmetry the same
tile also serves the streamed points, whose sums need only two shuffles within a warp. All sums land by integer
atomics in fixed point, so their order cannot change the result.
"""

import triton
import triton.language as tl

HALF_RANGE = tl.constexpr(2.0**14)
"""Lifts values of at most 1 clear of float16's subnormals before they are split."""


@triton.jit
def real(literal):
    return literal


@triton.jit
def sqrt(x):
    # The dot form can round a zero distance below zero, and an absolute value is free.
    return tl.sqrt(tl.abs(x))


@triton.jit
def exp2(x):
    return tl.exp2(x)


@triton.jit
def log2(x):
    return tl.log2(tl.abs(x))


@triton.jit
def load_rows(points, first, ROWS: tl.constexpr, STRIDE: tl.constexpr, start, WIDTH: tl.constexpr):
    corner = points + first.to(tl.int64) * STRIDE + start
    return tl.load(corner + tl.arange(0, ROWS)[:, None] * STRIDE + tl.arange(0, WIDTH)[None, :])


@triton.jit
def load_split(points, first, ROWS: tl.constexpr, STRIDE: tl.constexpr, start, WIDTH: tl.constexpr):
    high = load_rows(points, first, ROWS, STRIDE, start, WIDTH)
    return high, load_rows(points, first, ROWS, STRIDE, start + WIDTH, WIDTH)


@triton.jit
def split(x):
    high = (x * HALF_RANGE).to(tl.float16)
    return high, (x * HALF_RANGE - high.to(tl.float32)).to(tl.float16)


@triton.jit
def split_dot(a, b, total):
    """total + a bᵀ for (high, low) pairs. The small terms go first, since tensor cores truncate as they add."""
    total = tl.dot(a[1], tl.trans(b[0]), total)
    total = tl.dot(a[0], tl.trans(b[1]), total)
    return tl.dot(a[0], tl.trans(b[0]), total)


@triton.jit
def thread_rows(x, BM: tl.constexpr, BN: tl.constexpr):
    """Rows 0-7 and 8-15 of every 16, which is the pair that one thread holds of a tensor core's output."""
    return tl.split(tl.permute(tl.reshape(x, (BM // 16, 2, 8, BN)), (0, 2, 3, 1)))


@triton.jit
def add_fixed(out, sums, unit, mask):
    tl.atomic_add(out, (sums * unit).to(tl.int64), mask=mask, sem="relaxed")


@triton.jit
def product(
    streamed,
    resident,
    weights,
    v,
    out,
    n_streamed,
    n_resident,
    first_resident,
    span,
    unit,
    PROFILE: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    COLUMNS: tl.constexpr,
    FEATURES: tl.constexpr,
    ISOTROPIC: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK: tl.constexpr,
    TAIL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    TRICK: tl.constexpr,
):
    STRIDE: tl.constexpr = 2 * CHUNKS * CHUNK + TAIL
    MANY: tl.constexpr = COLUMNS >= 16
    here = first_resident + tl.program_id(0) * BN
    begin = tl.program_id(1) * span
    end = tl.minimum(begin + span, n_streamed)
    if SYMMETRIC:
        begin = tl.maximum(begin, here // BM * BM)
    if begin >= end:
        return
    m, n = tl.arange(0, BM), here + tl.arange(0, BN)

    if TAIL:
        resident_tail = load_rows(resident, here, BN, STRIDE, STRIDE - TAIL, TAIL)
    if CHUNKS == 1:
        resident_split = load_split(resident, here, BN, STRIDE, 0, CHUNK)
    if MANY:
        c = tl.arange(0, COLUMNS)
        sums = tl.zeros((BN, COLUMNS), tl.float32)
        if SYMMETRIC:
            v_resident = load_split(v, here, BN, 2 * COLUMNS, 0, COLUMNS)
    else:
        sums = ()
        v_resident = ()
        for c in tl.static_range(COLUMNS):
            if TRICK == 0:
                sums += (tl.zeros((BM, BN), tl.float32),)
            elif TRICK == 3:
                sums += (tl.zeros((BN, BM), tl.float32),)
            elif TRICK == 4:
                sums += (tl.zeros((BN, ), tl.float32),)
            else:
                sums += (tl.zeros((BM // 16, 8, BN), tl.float32),)
            if SYMMETRIC:
                v_resident += (tl.load(v + c * n_streamed.to(tl.int64) + n),)
    FLIP: tl.constexpr = MANY or TRICK >= 3
    for first in range(begin, end, BM):
        first = tl.multiple_of(first, BM)
        if FLIP:
            u = tl.zeros((BN, BM), tl.float32)
        else:
            u = tl.zeros((BM, BN), tl.float32)
        if TAIL:
            if CHUNKS == 1:
                if FLIP:
                    u = split_dot(resident_split, load_split(streamed, first, BM, STRIDE, 0, CHUNK), u)
                else:
                    u = split_dot(load_split(streamed, first, BM, STRIDE, 0, CHUNK), resident_split, u)
            elif CHUNKS > 1:
                for start in range(0, STRIDE - TAIL, 2 * CHUNK):
                    a = load_split(streamed, first, BM, STRIDE, start, CHUNK)
                    b = load_split(resident, here, BN, STRIDE, start, CHUNK)
                    if FLIP:
                        u = split_dot(b, a, u)
                    else:
                        u = split_dot(a, b, u)
            if FLIP:
                u = -1.0 * tl.dot(resident_tail, tl.trans(load_rows(streamed, first, BM, STRIDE, STRIDE - TAIL, TAIL)), u)
            else:
                u = -1.0 * tl.dot(load_rows(streamed, first, BM, STRIDE, STRIDE - TAIL, TAIL), tl.trans(resident_tail), u)
        else:
            if TRICK == 1:
                u = tl.dot(tl.zeros((BM, 16), tl.float16), tl.zeros((16, BN), tl.float16), u)
            for f in tl.range(FEATURES, loop_unroll_factor=4):
                a = tl.load(streamed + f * n_streamed.to(tl.int64) + first + m)
                b = tl.load(resident + f * n_resident.to(tl.int64) + n)
                if FLIP:
                    gap = b[:, None] - a[None, :]
                else:
                    gap = a[:, None] - b[None, :]
                if not ISOTROPIC:
                    gap *= tl.load(weights + f)
                u += gap * gap
            if ISOTROPIC:
                u *= tl.load(weights) * tl.load(weights)
        k = PROFILE(u)
        mirrored = first + m >= here + BN
        if MANY:
            k = split(k)
            w = load_split(v, first, BM, 2 * COLUMNS, 0, COLUMNS)
            sums += split_dot(k, (tl.trans(w[0]), tl.trans(w[1])), tl.zeros((BN, COLUMNS), tl.float32))
            if SYMMETRIC:
                back = split_dot((tl.trans(v_resident[0]), tl.trans(v_resident[1])), (tl.trans(k[0]), tl.trans(k[1])), tl.zeros((COLUMNS, BM), tl.float32))
                add_fixed(out + c[:, None] * n_resident.to(tl.int64) + first + m[None, :], back, unit, mirrored[None, :])
        else:
            updated = ()
            for c in tl.static_range(COLUMNS):
                w = tl.load(v + c * n_streamed.to(tl.int64) + first + m)
                if TRICK == 0:
                    updated += (sums[c] + k * w[:, None],)
                elif TRICK == 1:
                    k0, k1 = thread_rows(k, BM, BN)
                    w0, w1 = thread_rows(tl.broadcast_to(w[:, None], (BM, BN)), BM, BN)
                    updated += (sums[c] + k0 * w0 + k1 * w1,)
                elif TRICK == 2:
                    updated += (sums[c] + tl.sum(tl.reshape(k * w[:, None], (BM // 16, 2, 8, BN)), axis=1),)
                elif TRICK == 3:
                    updated += (sums[c] + k * w[None, :],)
                else:
                    updated += (sums[c] + tl.sum(k * w[None, :], axis=1),)
                if SYMMETRIC:
                    if FLIP:
                        back = tl.sum(k * v_resident[c][:, None], axis=0)
                    else:
                        back = tl.sum(k * v_resident[c][None, :], axis=1)
                    add_fixed(out + c * n_resident.to(tl.int64) + first + m, back, unit, mirrored)
            sums = updated

    if MANY:
        add_fixed(out + c[None, :] * n_resident.to(tl.int64) + n[:, None], sums, unit, None)
    else:
        for c in tl.static_range(COLUMNS):
            if TRICK == 0:
                total = tl.sum(sums[c], axis=0)
            elif TRICK == 3:
                total = tl.sum(sums[c], axis=1)
            elif TRICK == 4:
                total = sums[c]
            else:
                total = tl.sum(tl.sum(sums[c], axis=1), axis=0)
            add_fixed(out + c * n_resident.to(tl.int64) + n, total, unit, None)


@triton.jit
def poly(x):
    x = tl.maximum(x, -126.0)
    t = x + 12582912.0
    r = x - (t - 12582912.0)
    p = 1.3276468e-3 * r + 9.6755409e-3
    p = ((p * r + 5.5507134e-2) * r + 0.24022120) * r + 0.69314694
    p = p * r + 1.0000001
    return (p.to(tl.int32, bitcast=True) + (t.to(tl.int32, bitcast=True) << 23)).to(tl.float32, bitcast=True)


@triton.jit
def exp2_8(x):
    return tl.where((tl.arange(0, x.shape[1]) & 56 == 0)[None, :], poly(x), tl.exp2(x))


@triton.jit
def exp2_4(x):
    return tl.where((tl.arange(0, x.shape[1]) & 24 == 0)[None, :], poly(x), tl.exp2(x))


@triton.jit
def exp2_2(x):
    return tl.where((tl.arange(0, x.shape[1]) & 8 == 0)[None, :], poly(x), tl.exp2(x))
