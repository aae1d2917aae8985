"""Random chains of moves, reductions and broadcasts mean the same after the rewrites."""

import math

import numpy as np
import pytest

from loopwright.graph import TensorType, ops, trace
from loopwright.graph.pipeline import prepare
from tests.support.graph.reference import Reference


def random_shape(size, random):
    shape = []
    while size > 1:
        shape.append(int(random.choice([d for d in range(1, size + 1) if size % d == 0])))
        size //= shape[-1]
    return [*shape, 1][: max(len(shape), 1) + int(random.integers(2))]


def random_step(shape, random):
    """A function of a library, NumPy or the graph's, and a tensor."""
    order = tuple(map(int, random.permutation(len(shape))))
    axis, keep = order[0], len(shape) == 1 or bool(random.integers(2))
    target = random_shape(math.prod(shape), random)
    other = [n if random.integers(2) else 1 for n in shape][random.integers(len(shape)) :]
    bias = random.standard_normal(other).astype("float32")
    widths = [(int(place == axis), 0) for place in range(len(shape))]
    steps = [
        *[lambda xp, x: xp.transpose(x, order)] * 4,
        *[lambda xp, x: xp.reshape(x, target)] * 2,
        lambda xp, x: xp.expand_dims(x, axis),
        lambda xp, x: xp.tanh(x) + bias,
        lambda xp, x: x - xp.max(x, axis=axis, keepdims=True),
        lambda xp, x: xp.sum(x, axis=axis, keepdims=keep),
        lambda xp, x: xp.concatenate([x, x * 2], axis),
        lambda xp, x: xp.flip(x, axis) + x,
        lambda xp, x: xp.pad(x, widths),
    ]
    return steps[random.integers(len(steps))]


@pytest.mark.parametrize("seed", range(60))
def test_moving_transposes_changes_nothing(seed):
    random = np.random.default_rng(seed)
    x = expected = random.standard_normal((2, 3, 4, 2), "float32")
    steps = []
    for _ in range(8):
        steps.append(random_step(expected.shape, random))
        expected = steps[-1](np, expected)

    def program(value):
        for step in steps:
            value = step(ops, value)
        return value

    actual = Reference(prepare(trace(program, TensorType(x.shape))))(x)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=1e-4)
