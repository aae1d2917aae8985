"""Sizes that are known only at run time, and awkward numbers, on both executors."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import loopwright as lw
from loopwright import graph as g
from loopwright.graph import Any
from loopwright.graph import TensorType as T
from tests.support.graph.running import assert_same, compiled, floats, on_both_executors

pytestmark = on_both_executors


def test_a_dimension_that_turns_out_to_be_one_broadcasts(executor):
    run = compiled(g.trace(lambda a, b: a + b, T((Any,)), T((3, 2))), executor)
    for size in (1, 2):
        assert_same(run(floats(size), floats(3, 2)), floats(size) + floats(3, 2))
    with pytest.raises(lw.ShapeError, match=r"\(3,\) and \(3, 2\)"):
        run(floats(3), floats(3, 2))


@pytest.mark.parametrize(
    ("declared", "fed"),
    [
        (((Any, 2), (3, 2)), [((3, 2), (3, 2)), ((1, 2), (3, 2))]),
        (((Any, 2), (3, Any)), [((1, 2), (3, 1)), ((3, 2), (3, 2))]),
        (((Any,), (Any,)), [((1,), (37,)), ((37,), (1,)), ((37,), (37,)), ((0,), (1,))]),
    ],
)
def test_broadcasting_on_either_side(executor, declared, fed):
    run = compiled(g.trace(lambda a, b: (a + b, a < b), *map(T, declared)), executor)
    for left, right in fed:
        a, b = floats(*left), floats(*right, seed=1)
        total, less = run(a, b)
        assert_same(total, a + b)
        assert_array_equal(less, a < b)


def test_concatenate_checks_the_other_axes(executor):
    run = compiled(g.trace(lambda a, b: g.concatenate([a, b]), T((Any, Any)), T((1, 2))), executor)
    assert_same(run(floats(3, 2), floats(1, 2)), np.concatenate([floats(3, 2), floats(1, 2)]))
    with pytest.raises(lw.ShapeError, match="concatenate"):
        run(floats(3, 5), floats(1, 2))


@pytest.mark.parametrize(
    ("fed", "targets"),
    [
        (
            (2, 3, 4),
            {
                (1, -1): (1, 24),
                (0, -1): (2, 12),
                (0, -2): (2, 3, 4),
                (1, -1, 0): (1, 6, 4),
                (-1, 1, 0): (6, 1, 4),
            },
        ),
        ((6, 3, 4), {(-4, 2, -1, -2): (2, 3, 3, 4), (-4, -1, 2, -3): (3, 2, 12)}),
    ],
)
def test_the_special_values_of_reshape(executor, fed, targets):
    module = g.trace(lambda x: [g.reshape(x, target) for target in targets], T((Any,) * 3))
    outputs = compiled(module, executor)(floats(*fed))
    for output, shape in zip(outputs, targets.values(), strict=True):
        assert_same(output, floats(*fed).reshape(shape))


def test_a_target_shape_that_is_data(executor):
    module = g.trace(lambda x, to: g.reshape(x + 1, to) * 2, T((Any, 4)), T((2,), "int64"))
    run = compiled(module, executor)
    for target, shape in [((2, -1), (2, 6)), ((0, 4), (3, 4)), ((12, 1), (12, 1))]:
        assert_same(run(floats(3, 4), np.array(target)), (floats(3, 4).reshape(shape) + 1) * 2)
    for target in [(5, -1), (-1, -1), (2**62, 4), (-7, 2)]:
        with pytest.raises(lw.ShapeError, match="reshape"):
            run(floats(3, 4), np.array(target))


@pytest.mark.parametrize("rank", range(5))
def test_take(executor, rank):
    axes = (0, 1, -1, None)
    types = T((Any,) * 3), T((Any,) * rank, "int64")
    run = compiled(g.trace(lambda x, i: [g.take(x, i, axis) for axis in axes], *types), executor)
    x = floats(3, 4, 5)
    indices = np.asarray(np.random.default_rng(0).integers(-3, 3, (2, 1, 3, 2)[:rank]))
    for output, axis in zip(run(x, indices), axes, strict=True):
        assert_same(output, np.take(x, indices, axis))
    for stray in (3, -4, 2**40):
        with pytest.raises(lw.ShapeError, match="out of range"):
            run(x, np.full_like(indices, stray))


@pytest.mark.parametrize("part", [np.s_[1:4], np.s_[2:3]])
def test_an_index_is_checked_against_the_slice_that_it_reads_through(executor, part):
    run = compiled(g.trace(lambda x, i: x[part][i], T((9,)), T((2,), "int64")), executor)
    assert_same(run(floats(9), np.array([0, -1])), floats(9)[part][[0, -1]])
    with pytest.raises(lw.ShapeError, match="out of range"):
        run(floats(9), np.array([0, 3]))


def test_a_range_as_long_as_a_dimension(executor):
    module = g.trace(lambda x: g.arange(g.take(g.shape_of(x), 0)) + 1, T((Any,) * 3))
    assert_array_equal(compiled(module, executor)(floats(10, 5, 3)), np.arange(1, 11))


def appending(state_type):
    @g.function(T((), "int32"), state_type, returns=state_type)
    def append(i, rows):
        def more():
            return append(i + 1, g.concatenate([rows, g.reshape(i, (1, 1))]))

        return g.if_(i < 10, more, lambda: rows)

    return g.trace(lambda: append(0, np.zeros((1, 1), np.int32)))


def test_a_recursive_function_grows_its_state(executor):
    rows = compiled(appending(T((Any, 1), "int32")), executor)()
    assert_array_equal(rows, np.array([0, *range(10)]).reshape(11, 1))
    with pytest.raises(lw.ShapeError, match=r"argument 1 of append.*dimension 0 is 2 against 1"):
        appending(T((1, 1), "int32"))


def test_a_convolution_serves_every_batch(executor):
    weights = floats(64, 3, 3, 3)
    run = compiled(g.trace(lambda x: g.conv(x, weights), T((Any, 3, 32, 32))), executor)
    outputs = {batch: run(floats(batch, 3, 32, 32)) for batch in (2, 1, 33)}
    for batch, output in outputs.items():
        windows = np.lib.stride_tricks.sliding_window_view(floats(batch, 3, 32, 32), (3, 3), (2, 3))
        assert_same(output, np.einsum("nchwyx,ocyx->nohw", windows, weights, optimize=True), 1e-4)


@pytest.mark.parametrize("empty", [0, "k"])
def test_empty_axes(executor, empty):
    module = g.trace(lambda a, b: (a @ b, g.sum(a, 1), g.prod(a, 1)), T((4, empty)), T((empty, 4)))
    product, sums, products = compiled(module, executor)(floats(4, 0), floats(0, 4))
    assert_same(product, np.zeros((4, 4)))
    assert_same(sums, np.zeros(4))
    assert_same(products, np.ones(4))


def test_a_table_shorter_than_the_input_is_an_error_even_if_unused(executor):
    def main(x):
        with g.named("positions"):
            x + g.constant(floats(8))[: x.shape[0]]
        return x * 2

    run = compiled(g.trace(main, T(("length",))), executor)
    assert_same(run(floats(8)), floats(8) * 2)
    with pytest.raises(lw.ShapeError, match=r"add at positions.*9 against 8"):
        run(floats(9))


def test_equal_names_mean_equal_sizes(executor):
    n = lw.dim("n")
    module = g.trace(lambda a, b, c: (a * b, c), T(("n",)), T(("n",)), T((n + lw.dim("past"),)))
    run = compiled(module, executor)
    assert_same(run(floats(3), floats(3), floats(5))[0], floats(3) ** 2)
    with pytest.raises(lw.ShapeError, match=r"input 'b' is 1, but n is 3, as input 'a' set it"):
        run(floats(3), floats(1), floats(5))
    with pytest.raises(lw.ShapeError, match="input 'c'"):
        run(floats(3), floats(3), floats(2))


def test_nan_behaves_as_in_numpy(executor):
    run = compiled(g.trace(lambda x: (g.relu(x), g.max(x), g.isnan(x + 1)), T((Any,))), executor)
    rectified, _, is_nan = run(np.array([np.nan, 1, np.nan, -2], np.float32))
    assert_array_equal(rectified, [np.nan, 1, np.nan, 0])
    assert_array_equal(is_nan, [True, False, True, False])
    for place in range(37):
        x = floats(37)
        x[place] = np.nan
        assert np.isnan(run(x)[1])


def test_infinities_survive_literals(executor):
    run = compiled(g.trace(lambda x: (x * 0, x - x, g.maximum(x, -np.inf)), T((3,))), executor)
    x = np.array([np.inf, -np.inf, 2], np.float32)
    assert_array_equal(run(x), [[np.nan, np.nan, 0], [np.nan, np.nan, 0], x])


def test_repeated_calls_are_bit_identical(executor):
    module = g.trace(lambda x: g.softmax(x @ floats(33, 19)), T((Any, 33)))
    run = compiled(module, executor)
    assert len({run(floats(21, 33)).tobytes() for _ in range(5)}) == 1


def test_negative_indices_at_run_time(executor):
    run = compiled(g.trace(lambda i: g.take([1, 2, 3, 4, 5], i), T((3,), "int64")), executor)
    assert_array_equal(run(np.array([-1, -3, 0])), [5, 3, 1])


def test_integer_division_by_zero_is_survived(executor):
    pair = T((Any,), "int32")
    run = compiled(g.trace(lambda a, b: (a // b, a % b), pair, pair), executor)
    a, b = np.array([[7, -7, -(2**31), 7], [0, 0, -1, -2]], np.int32)
    with np.errstate(all="ignore"):
        assert_array_equal(run(a, b), [a // b, a % b])
