"""A random program is run on NumPy arrays and traced as a graph, by the same code."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as g


def python_loop(condition, body, state):
    while condition(*state):
        state = body(*state)
    return state


def numpy_put(x, row):
    return np.concatenate([row, x[1:]])


NUMPY = SimpleNamespace(
    lib=np,
    if_=lambda test, yes, no: yes() if test else no(),
    loop=python_loop,
    put=numpy_put,
)
GRAPH = SimpleNamespace(
    lib=g,
    if_=g.if_,
    loop=g.while_loop,
    put=lambda x, row: g.update_slice(x, row, np.int64(0)),
)

# Each step makes an (n, 6) tensor of small integers from two others, so every result is exact.
STEPS = (
    lambda m, a, b: a + b,
    lambda m, a, b: a * b % 7,
    lambda m, a, b: m.lib.maximum(a, b - 1),
    lambda m, a, b: m.lib.where(a > b, a, 2 - b),
    lambda m, a, b: a - m.lib.max(b, axis=1, keepdims=True),
    lambda m, a, b: (a + m.lib.sum(b, axis=0)) % 11,
    lambda m, a, b: a @ (m.lib.transpose(b) @ a % 3) % 13,
    lambda m, a, b: m.lib.reshape(
        m.lib.transpose(m.lib.reshape(a, (-1, 2, 3)), (0, 2, 1)), (-1, 6)
    ),
    lambda m, a, b: m.lib.concatenate([a[:, 2:], b[:, :2]], axis=1),
    lambda m, a, b: m.lib.flip(a, 0) + b,
    lambda m, a, b: m.lib.take_along_axis(a, b % 6, 1),
    lambda m, a, b: m.lib.cumsum(a, axis=0) % 9,
    lambda m, a, b: m.lib.sort(a, axis=1),
    lambda m, a, b: m.put(a, b[-1:]),
    lambda m, a, b: a + m.lib.sum(m.lib.unique(b % 5)[0] if m is GRAPH else np.unique(b % 5)),
)


def program(m, seed, inputs):
    """Every choice comes from a seed, since a loop's body is run or traced more than once."""

    def block(seed, values, length, depth):
        rng, values = random.Random(seed), list(values)
        for _ in range(length):
            a, b, kind = rng.choice(values[-3:]), rng.choice(values), rng.random()
            if depth and kind < 0.3:
                values.append(control(rng.random(), a, b, list(values), depth - 1, kind < 0.15))
            else:
                values.append(rng.choice(STEPS)(m, a, b))
        return values

    def control(seed, a, b, outer, depth, branches):
        def inner(salt, *extra):
            return block(seed + salt, [*outer, *extra], salt + 1, depth)[-1]

        if branches:
            return m.if_(
                m.lib.sum(a) % 2 > 0, lambda: inner(1), lambda: b if seed < 0.5 else inner(2)
            )
        steps = m.lib.sum(b) % 3
        return m.loop(lambda i, *_: i < steps, lambda i, p, q: (i + 1, q, inner(1, p)), (0, a, b))[
            2
        ]

    values = block(seed, inputs, 7, 2)
    return values[-1], values[-2], random.Random(seed).choice(values)


@pytest.mark.parametrize(
    "seed", [2, 3, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 30))]
)
def test_executors_levels_and_numpy_agree(seed):
    matrix = g.TensorType(("n", 6), "int64")
    module = g.trace(lambda x, y: program(GRAPH, seed, [x, y]), matrix, matrix)
    rng = np.random.default_rng(seed)
    samples = [list(rng.integers(-4, 5, (2, rows, 6))) for rows in (1, 5, 19, 2)]
    for opt_level in (0, 2):
        for executor in ("debug", "vm"):
            options = {"opt_level": opt_level, "executor": executor, "threads": 1}
            model = lw.compile(module, records=False, **options)
            for sample in samples:
                expected = program(NUMPY, seed, sample)
                np.testing.assert_array_equal(model.run(sample), expected, err_msg=str(options))
