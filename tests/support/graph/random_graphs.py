"""Seeded random programs, each written twice: as a graph, and with NumPy alone."""

import random
from dataclasses import dataclass

import numpy as np

from loopwright import graph as g

# No two sizes of one trial are equal, except by chance with a fixed extent.
SIZES = [{"n": 5, "m": 3}, {"n": 1, "m": 7}, {"n": 9, "m": 1}, {"n": 2, "m": 17}]
EXTENTS = ["n", "m", 1, 2, 3, 4, 6, 9]


@dataclass
class Value:
    node: object
    arrays: list  # one for each of SIZES


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.pool = []

    def floats(self, shape):
        return np.asarray(self.numbers.uniform(-1, 1, shape), np.float32)

    def pick(self, rank=0):
        fitting = [value for value in self.pool if value.node.ndim >= rank] or [self.filled()]
        return self.random.choice(fitting[-3:] if self.random.random() < 0.75 else fitting)

    def filled(self):
        return self.constant((2, 3, 4))

    def constant(self, shape):
        array = self.floats(shape)
        return Value(g.constant(array), [array] * len(SIZES))

    def axis(self, value):
        return self.random.randrange(value.node.ndim)

    @staticmethod
    def both(graph, numpy, *values):
        arrays = [numpy(*row) for row in zip(*(value.arrays for value in values), strict=True)]
        arrays = [np.asarray(array, np.float32) for array in arrays]
        return Value(graph(*(value.node for value in values)), arrays)

    def same(self, function, *values):
        """A function that is spelled alike in both, given the namespace."""
        return self.both(lambda *x: function(g, *x), lambda *x: function(np, *x), *values)

    def partner(self, x):
        """A value that broadcasts against x at every size."""

        def fits(other):
            try:
                pairs = zip(x.arrays, other.arrays, strict=True)
                return all(np.broadcast(a, b).size < 4000 for a, b in pairs)
            except ValueError:
                return False

        if self.random.random() < 0.3:
            shape = x.node.shape[self.random.randint(0, x.node.ndim) :]
            return self.constant([e if isinstance(e, int) else 1 for e in shape])
        return self.random.choice([x, *filter(fits, self.pool)])

    def unary(self):
        choices = [
            lambda m, x: m.tanh(x),
            lambda m, x: m.maximum(x, 0),
            lambda m, x: -x * 0.5 + 0.25,
            lambda m, x: m.exp(-abs(x)),
        ]
        return self.same(self.random.choice(choices), self.pick())

    def binary(self):
        choices = [
            lambda m, a, b: a + b,
            lambda m, a, b: a * m.tanh(b),
            lambda m, a, b: m.minimum(a, b),
            lambda m, a, b: m.where(a < b, a - b, b - a),
        ]
        x = self.pick()
        return self.same(self.random.choice(choices), x, self.partner(x))

    def transpose(self):
        x = self.pick(2)
        order = self.random.sample(range(x.node.ndim), x.node.ndim)
        return self.same(lambda m, a: m.transpose(a, order), x)

    def reshape(self):
        x = self.pick(1)
        at = self.axis(x)
        size, merge = x.node.shape[at], self.random.random() < 0.5
        fixed = size if isinstance(size, int) else None
        factor = self.random.choice([f for f in (1, 2, 3) if f == 1 or fixed in (f, 2 * f, 3 * f)])

        def reshaped(m, a):
            shape = list(a.shape)
            if merge and at + 1 < len(shape):
                shape[at : at + 2] = [shape[at] * shape[at + 1]]
            elif len(shape) < 5:
                shape[at : at + 1] = [shape[at] // factor, factor]
            return m.reshape(a, shape)

        return self.same(reshaped, x)

    def subscript(self):
        x = self.pick(1)
        choices = [0, -1, np.s_[::2], np.s_[::-1], np.s_[:2], np.s_[-3:], np.array([0, -1, 0])]
        key = (slice(None),) * self.axis(x) + (self.random.choice(choices),)
        return self.same(lambda m, a: a[key], x)

    def concatenate(self):
        x = self.pick(1)
        at = self.axis(x)
        return self.same(lambda m, a: m.concatenate([m.tanh(a), a], at), x)

    def pad_or_tile(self):
        x = self.pick(1)
        counts = [self.random.choice([0, 0, 1]) for _ in range(x.node.ndim)]
        if self.random.random() < 0.5:
            return self.same(lambda m, a: m.tile(a, [count + 1 for count in counts]), x)
        return self.same(lambda m, a: m.pad(a, [(count, 2 * count) for count in counts]), x)

    def reduce(self):
        x = self.pick(1)
        axes = tuple({self.axis(x), self.axis(x)})
        name, keep = self.random.choice(["sum", "max", "mean"]), self.random.random() < 0.5
        return self.same(lambda m, a: getattr(m, name)(a, axis=axes, keepdims=keep), x)

    def softmax(self):
        x = self.pick(1)
        at = self.axis(x)
        return self.both(lambda a: g.softmax(a, axis=at), lambda a: softmax(a, at), x)

    def matmul(self):
        x = self.pick(2)
        if isinstance(depth := x.node.shape[-1], int) and self.random.random() < 0.7:
            weights = self.constant((depth, self.random.choice([1, 4, 6])))
            return self.same(lambda m, a, b: a @ b, x, weights)
        order = [*range(x.node.ndim - 2), x.node.ndim - 1, x.node.ndim - 2]
        return self.same(lambda m, a: m.tanh(a @ m.transpose(a, order)), x)

    def branch(self):
        x = self.pick(1)
        return self.both(
            lambda a: g.if_(g.size_of(a) % 2 < 1, lambda: a[:1] + 1, lambda: g.tanh(a)),
            lambda a: a[:1] + 1 if a.size % 2 < 1 else np.tanh(a),
            x,
        )

    def loop(self):
        def graph(a, b):
            return g.while_loop(lambda i, s: i < 2, lambda i, s: (i + 1, g.tanh(s) + b), (0, a))[1]

        x = self.pick()
        twin = self.same(lambda m, a: a * 0.5, x)
        return self.both(graph, lambda a, b: np.tanh(np.tanh(a) + b) + b, x, twin)

    def call(self):
        def graph(a):
            helper = g.function(g.TensorType([g.Any] * a.ndim))(lambda b: g.tanh(b) + a)
            return helper(helper(a))

        return self.both(graph, lambda a: np.tanh(np.tanh(a) + a) + a, self.pick())

    def step(self):
        common = [self.unary, self.binary, self.binary, self.transpose, self.reshape, self.matmul]
        rare = [self.subscript, self.concatenate, self.pad_or_tile, self.reduce, self.softmax]
        control = [self.branch, self.loop, self.call]
        value = self.random.choice(common * 4 + rare * 2 + control)()
        if all(array.size < 4000 for array in value.arrays):
            self.pool.append(value)


def random_program(seed, steps=10):
    """A module, and for each of SIZES a pair of its inputs and its expected outputs."""
    maker = Generator(seed)
    shapes = [maker.random.choices(EXTENTS, k=maker.random.randint(1, 4)) for _ in range(2)]
    inputs = [[maker.floats([at.get(e, e) for e in shape]) for at in SIZES] for shape in shapes]
    results = []

    def main(x, y):
        maker.pool += [Value(x, inputs[0]), Value(y, inputs[1])]
        for _ in range(steps):
            maker.step()
        results.extend([maker.pool[-1], *maker.random.sample(maker.pool, 2)])
        return tuple(value.node for value in results)

    module = g.trace(main, *map(g.TensorType, shapes))
    expected = zip(*(value.arrays for value in results), strict=True)
    return module, list(zip(zip(*inputs, strict=True), expected, strict=True))
