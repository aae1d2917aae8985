"""The DAGs that GPU tests share."""

import loopwright as lw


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
