"""The simplifier, the bounds and the prover against plain Python integers."""

import itertools
import operator
import random

import pytest

import loopwright as lw
from loopwright.compute_dag import Axis
from loopwright.compute_dag.evaluate import evaluate_expr
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.prover import facts_of, proves, running
from loopwright.loop_state.windows import window_of

N, M = lw.dim("n"), lw.dim("m")
I, J, K = Axis("i", 6), Axis("j", 4), Axis("k", N)  # noqa: E741
POINTS = [
    {N: n, M: m, I: i, J: j, K: k}
    for n, m in itertools.product((1, 2, 5), (1, 3))
    for i, j, k in itertools.product(range(6), range(4), range(n))
]
COLUMNS = {var: [point[var] for point in POINTS] for var in POINTS[0]}


def random_index(rng, depth):
    """An expression, and its value at every point as Python computes it."""
    if depth == 0 or rng.random() < 0.15:
        leaf = rng.choice([I, J, K, N, M, I, J, rng.randint(-9, 9)])
        return (
            (index.as_index(leaf), [leaf] * len(POINTS))
            if isinstance(leaf, int)
            else (leaf, COLUMNS[leaf])
        )
    a, left = random_index(rng, depth - 1)
    op = rng.choice(
        [
            operator.add,
            operator.add,
            operator.sub,
            operator.mul,
            operator.floordiv,
            operator.mod,
            min,
            max,
        ]
    )
    if op in (operator.mul, operator.floordiv, operator.mod):
        b = rng.choice([2, 3, 4, 8, 12, -3, N, M, N + 1, N * 2])
        right = [b] * len(POINTS) if isinstance(b, int) else values(b)
    else:
        b, right = random_index(rng, depth - 1)
    built = {min: lw.minimum, max: lw.maximum}.get(op, op)(a, b)
    return built, list(map(op, left, right))


def values(e):
    return (evaluate_expr(e, COLUMNS) + [0] * len(POINTS)).tolist()


@pytest.mark.parametrize("seed", range(4))
def test_simplified_indices_keep_their_values_and_bounds(seed):
    rng = random.Random(seed)
    for _ in range(250):
        e, expected = random_index(rng, 4)
        assert values(e) == expected, e
        assert values(index.recombine(e)) == expected, e
        assert e.lo <= min(expected) and max(expected) <= e.hi, e
        if (window := window_of(e, {I})) is not None:
            spans = zip(values(window.start), expected, values(window.reach), strict=True)
            assert all(start <= value <= start + reach for start, value, reach in spans), e


@pytest.mark.parametrize("seed", range(3))
def test_whatever_is_proved_is_true(seed):
    rng, proved = random.Random(seed), 0
    for _ in range(200):
        (a, left), (b, right), (c, guard) = (random_index(rng, 3) for _ in range(3))
        if proves(a <= b, running([K]) + facts_of(c >= 0)):
            proved += 1
            assert all(x <= y for x, y, z in zip(left, right, guard, strict=True) if z >= 0), (
                a,
                b,
                c,
            )
    assert proved > 20


def test_arithmetic_is_canonical():
    assert (M + 1) * (M - 1) is M * M - 1
    assert (I * 4 + J) // 4 is I and (I * 4 + J) % 4 is J
    assert (I * N + K) // N is I and (I * N + K) % N is K
    assert (M * N * 384) // (N * 12) is M * 32
    flat = Axis("f", M * N * 5)
    assert index.flat_offset(index.unflatten(flat, (M, N, 5)), (M, N, 5)) is flat


def test_data_may_overflow_so_is_not_simplified_like_a_size():
    x = lw.placeholder((1,), "int64")
    assert x[0] * 4 // 4 is not x[0]
