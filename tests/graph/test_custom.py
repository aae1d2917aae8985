"""Users' operators and shape functions."""

import numpy as np
import onnx.parser
import pytest

import loopwright as lw
from loopwright import graph as g
from loopwright.graph import Any
from loopwright.graph import TensorType as T
from loopwright.graph.tracing.operator import OVERRIDES, SHAPE_FUNCTIONS
from tests.support.graph.running import assert_same, compiled, dags, floats, on_both_executors


@pytest.fixture(autouse=True)
def forget_registrations():
    yield
    for name in {*OVERRIDES, *SHAPE_FUNCTIONS}:
        g.unregister(name)


def test_an_operator_fuses_by_its_pattern():
    @lw.register_op(pattern="elementwise")
    def swish(x, *, beta=1.0):
        return lw.compute(x.shape, lambda *i: x[i] * lw.sigmoid(beta * x[i]))

    module = g.trace(lambda x: swish(x @ floats(4, 3), beta=2.0), T((Any, 4)))
    assert len(dags(module)) == 1
    y = floats(5, 4) @ floats(4, 3)
    assert_same(compiled(module)(floats(5, 4)), y / (1 + np.exp(-2 * y)))


@on_both_executors
def test_an_operator_that_needs_values(executor):
    @lw.register_op(pattern="injective", values=["count"])
    def head(x, count):
        g.require(count <= x.shape[0], "cannot take {} of {}", count, x.shape)
        return lw.compute((count,), lambda i: x[i])

    run = compiled(g.trace(lambda x, n: head(g.exp(x), n), T((Any,)), T((), "int64")), executor)
    assert_same(run(floats(5), np.array(2)), np.exp(floats(5)[:2]))
    with pytest.raises(lw.ShapeError, match=r"head: cannot take 6 of \(5,\)"):
        run(floats(5), np.array(6))
    with pytest.raises(lw.ShapeError, match=r"head: .*\(-1,\)"):
        run(floats(5), np.array(-1))


@on_both_executors
def test_a_loop_with_a_shape_function_that_reads_data(executor):
    def total(x, counts):
        assert x[0] == len(counts), f"{x[0]} elements, but {len(counts)} counts"
        size = 0
        for i in range(len(counts)):
            if counts[i] > 0:
                size += counts[i]
        return (size,)

    @lw.register_op(shape=total, data=["counts"])
    def repeat(x, counts, *, out):
        place = 0
        for i in range(len(x)):
            for _ in range(counts[i]):
                out[place] = x[i]
                place += 1

    module = g.trace(lambda x, n: repeat(x + 1, n) * 2, T((Any,)), T((Any,), "int64"))
    run = compiled(module, executor)
    assert_same(run(floats(3), np.array([2, -1, 3])), np.repeat(floats(3) + 1, [2, 0, 3]) * 2)
    with pytest.raises(lw.ShapeError, match="3 elements, but 2 counts"):
        run(floats(3), np.array([1, 1]))


@on_both_executors
def test_a_shape_function_keeps_the_extents_that_it_passes_on(executor):
    def power_of_two(x):
        size = 1
        while size < x[1]:
            size *= 2
        return x[0], size

    @lw.register_op(shape=power_of_two, pattern="injective")
    def widen(x, *, shape):
        return lw.compute(shape, lambda i, j: lw.where(j < x.shape[1], x[i, j], 0))

    module = g.trace(lambda x: widen(x), T(("rows", Any)))
    assert str(module.main.returns) == "float32[rows, ?]"
    assert_same(compiled(module, executor)(floats(2, 5)), np.pad(floats(2, 5), [(0, 0), (0, 3)]))


def test_the_highest_priority_wins():
    def scaling(factor):
        return lambda x: lw.compute(x.shape, lambda *i: x[i] * factor)

    def result():
        return compiled(g.trace(lambda x: g.relu(x), T((3,))))(floats(3))

    lw.register_op(scaling(5), name="relu", priority=5)
    lw.register_op(scaling(2), name="relu", priority=2)
    assert_same(result(), floats(3) * 5)
    g.unregister("relu")
    assert_same(result(), np.maximum(floats(3), 0))


@on_both_executors
def test_overriding_a_built_in_shape_function(executor):
    @g.register_shape_function("add", priority=3)
    def strict(a, b):
        for left, right in zip(a, b, strict=True):
            assert left == right, f"no broadcasting: {a} and {b}"
        return a

    g.register_shape_function("add", priority=2)(lambda a, b: (0,))
    run = compiled(g.trace(lambda a, b: a + b, T((Any,)), T((Any,))), executor)
    assert_same(run(floats(3), floats(3)), 2 * floats(3))
    with pytest.raises(lw.ShapeError, match=r"no broadcasting: \(3,?\) and \(1,?\)"):
        run(floats(3), floats(1))


@on_both_executors
def test_a_shape_function_must_give_whole_numbers(executor):
    g.register_shape_function("exp")(lambda x: (x[0] / 2,))
    run = compiled(g.trace(lambda x: g.exp(x), T((Any,))), executor)
    assert run(floats(4)).shape == (2,)
    with pytest.raises(lw.ShapeError, match="not a whole number"):
        run(floats(5))


def test_a_shape_function_cannot_make_an_operator_read_astray():
    g.register_shape_function("exp")(lambda x: (x[0] + 1,))
    with pytest.raises(lw.ShapeError, match="computes only"):
        g.trace(lambda x: g.exp(x), T((3,)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pattern": "elemwise"}, "did you mean 'elementwise'"),
        ({"priorty": 2}, "did you mean 'priority'"),
        ({"priority": 0}, "above 0"),
        ({"values": ["y"]}, "no tensor parameter 'y'"),
        ({"shape": 3}, "must be a function"),
    ],
)
def test_bad_registrations_change_nothing(options, message):
    with pytest.raises(lw.InputError, match=message):
        lw.register_op(lambda x: x, name="relu", **options)
    assert not OVERRIDES


def test_an_operator_for_an_onnx_domain():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18, "com.example": 1]>
        scaled (float[n] x) => (float[n] y) { y = com.example.Scale <factor = 3.0> (x) }
    """)
    with pytest.raises(lw.UnsupportedError, match="Scale"):
        lw.compile(model, records=False)

    @lw.register_op(domain="com.example", op_type="Scale")
    def scale(x, *, factor):
        return lw.compute(x.shape, lambda i: x[i] * factor)

    assert_same(lw.compile(model, records=False).run({"x": floats(5)})[0], floats(5) * 3)
