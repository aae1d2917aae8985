"""The DAGs that GPU tests share, and numbers to try functions on."""

import math

import numpy as np

import loopwright as lw
from loopwright.compute_dag.expr import scalar

EDGES = [sign * x for x in (0.0, 0.5, 1.0, 2.0, 3.0, math.inf, math.nan) for sign in (1, -1)]


def product(m, n, depth, dtype="float32"):
    a, b = lw.placeholder((m, depth), dtype, "a"), lw.placeholder((depth, n), dtype, "b")
    k = lw.reduce_axis(depth)
    return lw.ComputeDAG([a, b, lw.compute((m, n), lambda i, j: lw.sum(a[i, k] * b[k, j], k), "c")])


def softmax(m, n):
    x, k = lw.placeholder((m, n), name="x"), lw.reduce_axis(n)
    top = lw.compute((m,), lambda i: lw.max(x[i, k], k), "top")
    e = lw.compute((m, n), lambda i, j: lw.exp(x[i, j] - top[i]), "e")
    total = lw.compute((m,), lambda i: lw.sum(e[i, k], k), "total")
    return lw.ComputeDAG([x, lw.compute((m, n), lambda i, j: e[i, j] / total[i], "y")])


def layer_norm(m, n):
    x, k = lw.placeholder((m, n), name="x"), lw.reduce_axis(n)
    total = lw.compute((m,), lambda i: lw.sum(x[i, k], k), "total")
    centred = lw.compute((m, n), lambda i, j: x[i, j] - total[i] / n, "centred")
    squares = lw.compute((m,), lambda i: lw.sum(centred[i, k] * centred[i, k], k), "squares")
    scale = lw.compute((m,), lambda i: 1 / lw.sqrt(squares[i] / n + 1e-5), "scale")
    return lw.ComputeDAG([x, lw.compute((m, n), lambda i, j: centred[i, j] * scale[i], "y")])


def row_reduction(m, n, reduce, dtype):
    x, k = lw.placeholder((m, n), dtype, "x"), lw.reduce_axis(n)
    return lw.ComputeDAG([x, lw.compute((m,), lambda i: reduce(x[i, k], k), "y")])


def elementwise(n, function, dtype="float32"):
    x = lw.placeholder((n,), dtype, "x")
    return lw.ComputeDAG([x, lw.compute((n,), lambda i: function(x[i]), "y")])


def convolution(batch, side, channels, filters):
    x = lw.placeholder((batch, side, side, channels), name="x")
    w = lw.placeholder((filters, channels, 3, 3), name="w", constant=True)

    def pad(n, i, j, c):
        return lw.where((i >= 1) & (i <= side) & (j >= 1) & (j <= side), x[n, i - 1, j - 1, c], 0)

    padded = lw.compute((batch, side + 2, side + 2, channels), pad, "padded")
    r, s, c = lw.reduce_axis(3, "r"), lw.reduce_axis(3, "s"), lw.reduce_axis(channels, "c")
    shape = (batch, side, side, filters)
    sums = lw.compute(
        shape, lambda n, i, j, f: lw.sum(padded[n, i + r, j + s, c] * w[f, c, r, s], [r, s, c])
    )
    relu = lw.compute(shape, lambda n, i, j, f: lw.maximum(sums[n, i, j, f], 0))
    return lw.ComputeDAG([x, w, relu])


def attention(batch, length, heads, width):
    q, k, v = (lw.placeholder((batch, heads, length, width), name=name) for name in "qkv")
    d, t = lw.reduce_axis(width, "d"), lw.reduce_axis(length, "t")
    rows, square = (batch, heads, length), (batch, heads, length, length)
    scores = lw.compute(square, lambda b, h, i, j: lw.sum(q[b, h, i, d] * k[b, h, j, d], d))
    logits = lw.compute(square, lambda *at: scores[at] * 0.25)
    top = lw.compute(rows, lambda b, h, i: lw.max(logits[b, h, i, t], t))
    e = lw.compute(square, lambda b, h, i, j: lw.exp(logits[b, h, i, j] - top[b, h, i]))
    mixed = lw.compute(q.shape, lambda b, h, i, c: lw.sum(e[b, h, i, t] * v[b, h, t, c], t))
    total = lw.compute(rows, lambda b, h, i: lw.sum(e[b, h, i, t], t))
    y = lw.compute(
        (batch, length, heads, width), lambda b, i, h, c: mixed[b, h, i, c] / total[b, h, i]
    )
    return lw.ComputeDAG([q, k, v, y])


def applied(op, count, dtype):
    n = lw.dim("n")
    xs = [lw.placeholder((n,), dtype, f"x{place}") for place in range(count)]
    return lw.ComputeDAG([*xs, lw.compute((n,), lambda i: scalar.apply(op, *(x[i] for x in xs)))])


def awkward_floats(dtype):
    """Every exponent, the neighbours of 1, the ends of exp's range, and ordinary numbers."""
    rng, kind = np.random.default_rng(0), np.finfo(dtype)
    exponents = np.arange(kind.minexp - kind.nmant, kind.maxexp)
    sizes = np.ldexp(rng.uniform(1, 1.99, len(exponents)), exponents)
    near = [1 + sign * 0.7 ** np.arange(100) for sign in (1, -1)]
    spans = [rng.uniform(low, high, 500) for low, high in ((0, 1), (0, 8), (0, 50), (700, 750))]
    values = np.concatenate([sizes, [kind.max], *near, *spans])
    return np.concatenate([EDGES, values, -values]).astype(dtype)


def assert_close_in_ulp(op, arrays, got):
    oracle = np.vectorize(math.erf) if op == "erf" else getattr(np, op)
    with np.errstate(all="ignore"):
        want = oracle(*(array.astype("float64") for array in arrays)).astype(got.dtype)
    kind = np.finfo(got.dtype)
    ulp = 1 if got.dtype != "float64" else 16 if op == "erf" else 4
    np.testing.assert_allclose(got, want, ulp * kind.eps, kind.smallest_subnormal, err_msg=op)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))
