"""Types, errors, folding and printing: what happens before anything is compiled."""

import textwrap

import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as g
from loopwright.graph import Any, ir
from loopwright.graph import TensorType as T
from loopwright.graph.pipeline import prepare
from tests.support.graph.running import floats, nodes

INT, BOOL = T((), "int64"), T((), "bool")
Option = g.DataType("Option")
Empty, Full = Option.case("Empty"), Option.case("Full", T((3,)))


def operators(module):
    return [node.op.name for node in nodes(module, ir.Apply)]


def test_shape_arithmetic_never_becomes_a_kernel():
    def main(x):
        sizes = g.shape_of(x).astype("int32").astype("int64")
        return g.reshape(x, g.concatenate([sizes[:1] * sizes[1], [2], sizes[2:] // 2]))

    module = g.trace(main, T(("batch", "length", 8)))
    assert operators(module) == ["view"]
    assert module.main.returns == T((lw.dim("batch") * lw.dim("length"), 2, 4))


def test_a_guard_makes_two_sizes_one():
    module = g.trace(lambda x: x + g.constant(floats(512, 4))[: x.shape[0]], T(("n", 4)))
    assert module.main.returns == T(("n", 4))
    assert len(nodes(module, ir.Check)) == 1


def test_constants_fold_and_a_transposed_weight_is_not_copied():
    weights = floats(40, 30)
    weights.flags.writeable = False

    def main():
        w = g.constant(weights)
        return g.transpose(w)[2:], g.sum(g.exp(w) * w[0], 1), g.pad(w, [(1, 0), (0, 2)])

    moved, summed, padded = (node.array for node in g.trace(main).main.body.result.args)
    assert np.shares_memory(moved, weights)
    np.testing.assert_array_equal(moved, weights.T[2:])
    np.testing.assert_allclose(summed, (np.exp(weights) * weights[0]).sum(1), rtol=1e-4, atol=1e-4)
    np.testing.assert_array_equal(padded, np.pad(weights, [(1, 0), (0, 2)]))


def test_a_constant_does_not_follow_its_array():
    weights = floats(100)
    node = g.constant(weights)
    weights[:] = 0
    np.testing.assert_array_equal(node.array, floats(100))


def test_a_large_fill_is_not_stored():
    assert operators(g.trace(lambda: g.zeros((1000, 1000)))) != []


def test_equal_nodes_are_shared_and_dead_ones_dropped():
    def main(x):
        g.tanh(x)
        return g.exp(x + 0.0) * g.exp(x + 0.0) + (x + -0.0)

    assert operators(g.trace(main, T((4,)))) == ["add", "exp", "multiply", "add", "add"]


def leak(flag, x):
    inside = []
    g.if_(flag, lambda: inside.append(g.exp(x)) or x, lambda: x)
    return inside[0] + 1


def labelled(flag, x):
    with g.named("encoder"):
        return x @ floats(4, 2)


@g.function(INT)
def endless(n):
    return endless(n)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda c, x: x + floats(2), r"add: .*\(3,\) and \(2,\): dimension 0 is 3 against 2"),
        (labelled, r"matmul at encoder: .*\(3,\) and \(4, 2\)"),
        (lambda c, x: x if c else -x, "use if_"),
        (lambda c, x: g.if_(c, x, x), "each branch as a function"),
        (lambda c, x: g.if_(c, lambda: x, lambda: c), r"different types: float32\[3\] and bool"),
        (lambda c, x: g.if_(x > 0, lambda: x, lambda: x), "a condition has one element"),
        (leak, "made in another function or branch"),
        (lambda c, x: endless(0), "must declare its type in returns="),
        (lambda c, x: endless(x), r"returns="),
        (lambda c, x: x(c), "cannot be called"),
        (lambda c, x: None, "main returned nothing"),
        (lambda c, x: g.match(Full(x), {Full: lambda v: v}), "no case for Option.Empty"),
        (lambda c, x: g.match(Full(x), {"Ful": lambda v: v}), "did you mean 'Full'"),
        (lambda c, x: Full(x[:2]), "field 0 of Option.Full .* dimension 0 is 2 against 3"),
        (lambda c, x: g.while_loop(lambda s: c, lambda s: s[0], [x]), "variable 0 of while_loop"),
        (lambda c, x: g.while_loop(lambda s: c, lambda s: (s, s), [x]), "got 2 from its body"),
        (lambda c, x: g.assign(g.state(floats(2), name="s"), x), "new value of s .* 3 against 2"),
        (lambda c, x: g.zeros([lw.dim("q")]), "no input here has the dimension 'q'"),
        (lambda c, x: g.exp(x, 2), "exp: too many positional"),
        (lambda c, x: x + "1", "expected a graph value"),
        (lambda c, x: x[0, 0], "too many indices"),
        (lambda x: x, "2 types were given"),
    ],
)
def test_mistakes_are_named(body, message):
    with pytest.raises(lw.InputError, match=message):
        g.trace(body, BOOL, T((3,)))


def test_bad_types_are_refused():
    for shape in [(-1,), (2.5,), 3, "n"]:
        with pytest.raises(lw.InputError):
            T(shape)
    with pytest.raises(lw.InputError, match="expected a type"):
        g.trace(lambda x: x, "float32")
    with pytest.raises(lw.InputError, match="inside a function"):
        g.exp(floats(3))


def test_printing():
    def main(x, count):
        scaled = g.let("scaled", g.relu(x * 0.5))
        first = g.if_(count > 2, lambda: scaled @ floats(4, 4), lambda: scaled)
        return g.match(Full([1, 2, 3.5]), {Full: lambda v: first, ...: lambda: x})

    expected = """
    def @main(%x: float32[?0, 4], %count: int64[]) -> float32[?, 4]:
        ?0 = %x.shape[0]
        %0: float32[?0, 4] = multiply(%x, float32(0.5))
        %scaled: float32[?0, 4] = relu(%0)
        %1: bool[] = less(int64(2), %count)
        ?1 = max(%1.flat[0], 0)
        %2: float32[?0, 4] = if ?1 != 0:
            %3: float32[?0, 4] = matmul(%scaled, $0: float32[4, 4], transpose_b=False)
            yield %3
        else:
            yield %scaled
        %4: Option = Option.Full(float32([1., 2., 3.5]))
        %5: float32[?0, 4] = match %4:
        case Empty():
            yield %x
        case Full(%6: float32[3]):
            yield %2
        return %5
    """
    module = g.trace(main, T((Any, 4)), INT)
    assert str(module) == textwrap.dedent(expected).strip()
    assert "kernel multiply_relu(%x, d0=?0 * 4)" in str(prepare(module))


@pytest.mark.parametrize(
    "test",
    [
        lambda a, b: a == b,
        lambda a, b: a != b,
        lambda a, b: a != a,
        lambda a, b: a[0] == 0,
        lambda a, b: a.shape[0] == b[0],
        lambda a, b: a in [b],
    ],
)
def test_python_cannot_branch_on_equality(test):
    with pytest.raises(lw.InputError, match="Python cannot branch on it; use if_"):
        g.trace(lambda a, b: a if test(a, b) else b, T(("n",), "int64"), T(("n",), "int64"))


def test_equality_is_a_tensor_and_values_still_serve_as_keys():
    def main(a, b):
        assert {a: 1, b: 2}[b] == 2 and a not in (None, "a")
        assert ((a == b).shape, (a != 1).dtype) == ((2, 3), "bool")
        return a == b

    assert operators(g.trace(main, T((2, 1)), T((3,)))) == ["equal"]
