"""Small computations for the tests of the search."""

import loopwright as lw


def dense(m, k, n, constant=True):
    x = lw.placeholder((m, k), name="x")
    w = lw.placeholder((k, n), name="w", constant=constant)
    r = lw.reduce_axis(k)
    return lw.ComputeDAG([x, w, lw.compute((m, n), lambda i, j: lw.sum(x[i, r] * w[r, j], r), "y")])


def convolution(size, channels, filters):
    """3x3, padded, channels last."""
    x = lw.placeholder((size, size, channels), name="x")
    w = lw.placeholder((3, 3, channels, filters), name="w", constant=True)

    def pad(h, v, c):
        inside = (h >= 1) & (h <= size) & (v >= 1) & (v <= size)
        return lw.where(inside, x[h - 1, v - 1, c], 0.0)

    padded = lw.compute((size + 2, size + 2, channels), pad, "padded")
    a, b, c = lw.reduce_axis(3, "a"), lw.reduce_axis(3, "b"), lw.reduce_axis(channels, "c")
    y = lw.compute(
        (size, size, filters),
        lambda h, v, f: lw.sum(padded[h + a, v + b, c] * w[a, b, c, f], [a, b, c]),
        "y",
    )
    return lw.ComputeDAG([x, w, y])


def attention(heads, length, width):
    q, k, v = (lw.placeholder((heads, length, width), name=name) for name in "qkv")
    d, (a, b, c) = lw.reduce_axis(width), (lw.reduce_axis(length) for _ in range(3))
    square, rows = (heads, length, length), (heads, length)
    score = lw.compute(square, lambda h, i, j: lw.sum(q[h, i, d] * k[h, j, d], d), "score")
    top = lw.compute(rows, lambda h, i: lw.max(score[h, i, a], a), "top")
    power = lw.compute(square, lambda h, i, j: lw.exp(score[h, i, j] - top[h, i]), "power")
    total = lw.compute(rows, lambda h, i: lw.sum(power[h, i, b], b), "total")
    mixed = lw.compute(q.shape, lambda h, i, e: lw.sum(power[h, i, c] * v[h, c, e], c), "mixed")
    y = lw.compute(q.shape, lambda h, i, e: mixed[h, i, e] / total[h, i], "y")
    return lw.ComputeDAG([q, k, v, y])


def elementwise(shape, fn, dtype="float32"):
    x = lw.placeholder(shape, dtype, name="x")
    return lw.ComputeDAG([x, lw.compute(shape, lambda *at: fn(x[at]), "y")])
