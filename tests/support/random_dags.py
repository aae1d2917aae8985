"""Random DAGs, each operation stated twice: as a tensor expression and in plain NumPy."""

import random

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import loopwright as lw
from loopwright.compute_dag.evaluate import size_of

EXTENTS = (1, 2, 3, 5, 7, 8, 13, 16, 17, 24, 33)


class Case:
    """A chain of operations on matrices. `expected` replays it on arrays."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.inputs, self.recipes, self.dims = [], {}, []
        made = [self.input(self.extent(), self.extent())]
        for _ in range(self.random.randint(1, 4)):
            operation = self.random.choice(OPERATIONS)
            made.append(operation(self, made[-1]))
        extra = [t for t in made[1:-1] if self.random.random() < 0.15]
        self.dag = lw.ComputeDAG([*self.inputs, *extra, made[-1]])

    def extent(self):
        if self.random.random() < 0.3:
            self.dims.append(lw.dim(f"d{len(self.dims)}"))
            return self.dims[-1]
        return self.random.choice(EXTENTS)

    def input(self, *shape, dtype="float32"):
        constant = bool(self.inputs) and self.random.random() < 0.5
        self.inputs.append(lw.placeholder(shape, dtype, f"x{len(self.inputs)}", constant))
        return self.inputs[-1]

    def add(self, shape, fn, oracle, *sources):
        tensor = lw.compute(shape, fn, f"t{len(self.recipes)}")
        self.recipes[tensor] = (oracle, sources)
        return tensor

    def sample(self):
        sizes = {d.name: self.random.choice(EXTENTS) for d in self.dims}
        numbers = np.random.default_rng(self.random.getrandbits(32))
        shapes = [[size_of(e, sizes) for e in t.shape] for t in self.inputs]
        pairs = zip(shapes, self.inputs, strict=True)
        return [
            (
                numbers.uniform(-1, 1, s) if t.dtype == "float32" else numbers.integers(-99, 99, s)
            ).astype(t.dtype)
            for s, t in pairs
        ]

    def expected(self, arrays):
        values = {
            t: a.astype("float64") if a.dtype.kind == "f" else a
            for t, a in zip(self.inputs, arrays, strict=True)
        }
        for tensor, (oracle, sources) in self.recipes.items():
            values[tensor] = oracle(*(values[source] for source in sources))
        return [values[tensor] for tensor in self.dag.outputs]


def matmul(case, x):
    (m, n), width = x.shape, case.extent()
    k = lw.reduce_axis(n)
    if case.random.random() < 0.5:
        w = case.input(n, width)
        return case.add((m, width), lambda i, j: lw.sum(x[i, k] * w[k, j], k), np.matmul, x, w)
    w = case.input(width, n)
    return case.add(
        (m, width), lambda i, j: lw.sum(x[i, k] * w[j, k], k), lambda a, b: a @ b.T, x, w
    )


def integer_matmul(case, x):
    (m, n), depth = x.shape, case.extent()
    a = case.input(m, depth, dtype=case.random.choice(["uint8", "int8", "int16"]))
    b = case.input(depth, n, dtype=case.random.choice(["uint8", "int8"]))
    k = lw.reduce_axis(depth)
    total = case.add(
        (m, n),
        lambda i, j: lw.sum(a[i, k].astype("int32") * b[k, j].astype("int32"), k),
        lambda p, q: p.astype("int64") @ q.astype("int64"),
        a,
        b,
    )
    return case.add(
        (m, n), lambda i, j: x[i, j] + total[i, j] % 7, lambda p, q: p + q % 7, x, total
    )


def bias_relu(case, x):
    b = case.input(x.shape[1])
    fn = lambda i, j: lw.maximum(x[i, j] + b[j], 0)  # noqa: E731
    return case.add(x.shape, fn, lambda p, q: np.maximum(p + q, 0), x, b)


def squash(case, x):
    return case.add(x.shape, lambda i, j: lw.tanh(x[i, j]) * x[i, j], lambda a: np.tanh(a) * a, x)


def transpose(case, x):
    return case.add(x.shape[::-1], lambda i, j: x[j, i], np.transpose, x)


def flip_and_stride(case, x):
    m, n = x.shape
    shape = (m, (n + 1) // 2)
    return case.add(shape, lambda i, j: x[m - 1 - i, 2 * j], lambda a: a[::-1, ::2], x)


def reshape(case, x):
    m, n = x.shape
    fn = lambda i, j: x[(i * m + j) // n, (i * m + j) % n]  # noqa: E731
    return case.add((n, m), fn, lambda a: a.reshape(a.shape[::-1]), x)


def concatenate(case, x):
    (m, n), more = x.shape, case.extent()
    if case.random.random() < 0.5:
        y = case.input(m, more)
        fn = lambda i, j: lw.where(j < n, x[i, j], y[i, j - n])  # noqa: E731
        return case.add((m, n + more), fn, lambda a, b: np.hstack([a, b]), x, y)
    y = case.input(more, n)
    fn = lambda i, j: lw.where(i < m, x[i, j], y[i - m, j])  # noqa: E731
    return case.add((m + more, n), fn, lambda a, b: np.vstack([a, b]), x, y)


def pad(case, x, fill=0.0):
    m, n = x.shape
    return case.add(
        (m + 2, n + 2),
        lambda i, j: lw.where((i >= 1) & (i <= m) & (j >= 1) & (j <= n), x[i - 1, j - 1], fill),
        lambda a: np.pad(a, 1, constant_values=fill),
        x,
    )


def convolve(case, x):
    (m, n), padded, features = x.shape, pad(case, x), case.random.choice([1, 3, 8, 10])
    w = case.input(3, 3, features)
    r, s, f = lw.reduce_axis(3, "r"), lw.reduce_axis(3, "s"), lw.reduce_axis(features, "f")
    maps = case.add(
        (m, n, features),
        lambda i, j, c: lw.sum(padded[i + r, j + s] * w[r, s, c], [r, s]),
        lambda a, b: np.einsum("ijrs,rsc->ijc", sliding_window_view(a, (3, 3)), b),
        padded,
        w,
    )
    return case.add((m, n), lambda i, j: lw.max(maps[i, j, f], f), lambda a: a.max(2), maps)


def max_pool(case, x):
    (m, n), padded = x.shape, pad(case, x, -np.inf)
    r, s = lw.reduce_axis((-1, 2), "r"), lw.reduce_axis((-1, 2), "s")
    return case.add(
        ((m + 1) // 2, (n + 1) // 2),
        lambda i, j: lw.max(padded[2 * i + 1 + r, 2 * j + 1 + s], [r, s]),
        lambda a: sliding_window_view(a, (3, 3))[::2, ::2].max((2, 3)),
        padded,
    )


def softmax(case, x):
    m, n = x.shape
    k = lw.reduce_axis(n)
    top = case.add((m,), lambda i: lw.max(x[i, k], k), lambda a: a.max(1), x)
    e = case.add(
        (m, n), lambda i, j: lw.exp(x[i, j] - top[i]), lambda a, b: np.exp(a - b[:, None]), x, top
    )
    total = case.add((m,), lambda i: lw.sum(e[i, k], k), lambda a: a.sum(1), e)
    return case.add((m, n), lambda i, j: e[i, j] / total[i], lambda a, b: a / b[:, None], e, total)


def center(case, x):
    m, n = x.shape
    k, q = lw.reduce_axis(m), lw.reduce_axis(n, "q")
    if case.random.random() < 0.5:
        total = case.add((), lambda: lw.sum(x[k, q], [k, q]), np.sum, x)
        return case.add(
            (m, n),
            lambda i, j: x[i, j] - total[()] / (m * n),
            lambda a, b: a - b / a.size,
            x,
            total,
        )
    low = case.add((n,), lambda j: lw.min(x[k, j], k), lambda a: a.min(0), x)
    return case.add((m, n), lambda i, j: x[i, j] - low[j], np.subtract, x, low)


def gather(case, x):
    (m, n), count = x.shape, case.extent()
    at = case.input(count, dtype="int32")
    if case.random.random() < 0.5:
        return case.add((count, n), lambda i, j: x[at[i] % m, j], lambda a, b: a[b % len(a)], x, at)
    return case.add(
        (m, count), lambda i, j: x[i, at[j] % n], lambda a, b: a[:, b % a.shape[1]], x, at
    )


OPERATIONS = (
    *(matmul, matmul, matmul, integer_matmul, bias_relu, squash, transpose, flip_and_stride),
    *(reshape, concatenate, pad, convolve, max_pool, softmax, center, gather),
)
