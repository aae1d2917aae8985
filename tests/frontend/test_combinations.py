"""Faults that showed only where operators meet, each with its right answer."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as g
from loopwright.errors import InputError, ShapeError
from loopwright.frontend.onnx import import_model
from tests.support.graph.reference import Reference
from tests.support.graph.running import dags
from tests.support.peer import assert_agrees, feeds_for, model_of, values

GROWING = """y = Loop(turns, yes, start) <body = b (int64 i, bool c, float[?, 4] rows)
        => (bool d, float[?, 4] longer) {
    d = Identity(c)
    later = Greater(i, after)
    row = If(later) <
        then_branch = t () => (float[1, 4] a) { l = Gather(rows, last)  a = Add(l, x) },
        else_branch = e () => (float[1, 4] b) { b = Identity(x) }>
    longer = Concat<axis=0>(rows, row)
}>"""


def test_a_branch_need_not_fit_the_shapes_that_a_loop_starts_with():
    start = np.zeros((0, 4), "float32")
    model = model_of(
        GROWING, "float[1, 4] x, int64 turns, int64 after", yes=True, start=start, last=[-1]
    )
    feeds = [{"x": values((1, 4)), "turns": np.array(n), "after": np.array(0)} for n in (0, 1, 4)]
    compiled = assert_agrees(model, *feeds)
    with pytest.raises(ShapeError, match="index -1 is out of range"):
        compiled.run(feeds[1] | {"after": np.array(-1)})


@pytest.mark.parametrize("taken", [True, False])
def test_a_branch_that_cannot_fit_fails_only_when_data_takes_it(taken):
    bad, good = "b () => (float r) { r = Gather(k, far) }", "g () => (float s) { s = Neg(total) }"
    then, otherwise = (bad, good) if taken else (good, bad)
    body = f"""total = ReduceSum<keepdims=0>(x)  c = Greater(total, zero)  k = ConstantOfShape(two)
        y = If(c) <then_branch = {then}, else_branch = {otherwise}>"""
    compiled = lw.compile(model_of(body, "float[n, m] x", zero=0.0, two=[2], far=5), records=False)
    x = np.full((2, 3), -1 if taken else 1, "float32")
    assert compiled.run([x])[0] == -x.sum()
    with pytest.raises(ShapeError, match="index 5 is out of range"):
        compiled.run([-x])


@pytest.mark.parametrize("name", ["?0", "?offset0"])
def test_a_dimension_cannot_take_a_name_of_the_compiler(name):
    body = "a = NonZero(x)  b = Cast<to=1>(a)  c = Concat<axis=1>(b, z)  y = Softmax(c)"
    model = model_of(body, "float[n] x, float[1, m] z")
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = name
    assert_agrees(model, {"x": np.array([1, 0, 2, 0, 0], "float32"), "z": values((1, 7))})
    with pytest.raises(InputError, match="cannot start with"):
        g.TensorType((name,))


@pytest.mark.parametrize("source", ["r = Shape(x)", "n = Size(x)  r = Range(zero, n, one)"])
@pytest.mark.parametrize("factor", [6364136223846793005, 2654435761])
def test_a_hash_of_positions_wraps_around(source, factor):
    body = f"""{source}  a = Mul(r, factor)  b = Add(a, one)  c = Mul(b, factor)  d = Add(c, r)
        y = Less(d, zero)  rest = Mod(d, k)  quotient = Div(d, factor)"""
    model = model_of(body, "float[n] x", "y rest quotient", zero=0, one=1, k=1000, factor=factor)
    assert_agrees(model, *(feeds_for(model, n=n) for n in (2, 3, 5, 90)))


def test_a_product_of_many_sizes_stays_a_size():
    body = "s = Shape(x)  p = ReduceProd<keepdims=1>(s)  q = Min(p, far)  y = Reshape(x, q)"
    assert dags(import_model(model_of(body, "float[a, b, c, d, 4096] x", far=[2**63 - 1]))) == []


def test_a_range_from_the_lowest_integer_is_refused_not_shifted():
    model = model_of("y = Range(a, b, one)", "int64 a, int64 b", one=1)
    compiled = assert_agrees(model, {"a": np.array(2 - 2**63), "b": np.array(5 - 2**63)})
    with pytest.raises(ShapeError, match="lowest"):
        compiled.run({"a": np.array(-(2**63)), "b": np.array(5 - 2**63)})


def test_a_join_of_many_parts_makes_a_few_small_kernels():
    parts = {f"k{place}": values((4,), seed=place) for place in range(300)}
    body = " ".join(f"{name}x = Add(x, {name})" for name in parts)
    body += f" y = Concat<axis=0>({', '.join(f'{name}x' for name in parts)})"
    model = model_of(body, "float[n, 4] x", **parts)
    kernels = dags(import_model(model))
    assert len(kernels) < 8
    assert max(len(dag.inputs) for dag in kernels) <= 160
    assert_agrees(model, *(feeds_for(model, n=n) for n in (0, 3)))


def test_a_proof_that_divides_by_a_long_size_is_given_up():
    body = """pads = Concat<axis=0>(p, q)  a = Pad(x, pads, , last)
        b = ConvTranspose<pads=[1, 1]>(a, w)  length = Shape<start=2>(b)
        width = Mul(four, length)  shape = Concat<axis=0>(last, width)  y = Reshape(b, shape)"""
    inputs = "float[k, 4, n] x, int64[1] p, int64[1] q"
    model = model_of(body, inputs, last=[-1], four=[4], w=values((4, 4, 2)))
    assert_agrees(model, {"x": values((3, 4, 5)), "p": np.array([2]), "q": np.array([-1])})


@pytest.mark.parametrize("far", [2**63 - 1, -(2**63), 2**63 - 3])
@pytest.mark.parametrize("source", ["Identity(i)", "Shape(x)", "Range(zero, n, one)"])
def test_the_ends_of_int64_compare_like_other_numbers(source, far):
    body = f"""n = Size(x)  r = {source}  a = Sub(r, five)  b = Add(r, five)
        same = Equal(a, far)  above = Greater(a, far)  below = Less(b, far)
        low = Min(a, far)  high = Max(b, far)  both = Less(low, high)
        end = Where(above, a, far)  y = Min(end, b)"""
    outputs = "same above below low high both y"
    model = model_of(body, "float[n] x, int64[3] i", outputs, zero=0, one=1, five=5, far=far)
    i = np.array([far, 0, -5]) + np.array([5, 0, 0])
    assert_agrees(model, *({"x": values((n,)), "i": i} for n in (1, 7)))


def test_a_range_from_a_computed_start_keeps_its_elements():
    model = model_of("a = Mod(i, four)  y = Range(a, four, two)", "int64 i", four=4, two=2)
    assert_agrees(model, *({"i": np.array(i)} for i in range(-1, 4)))


@pytest.mark.parametrize("upper", [0, 1])
def test_a_diagonal_may_lie_far_outside_the_matrix(upper):
    model = model_of(f"y = Trilu<upper={upper}>(x, k)", "float[n, m] x, int64 k")
    compiled, x = lw.compile(model, records=False), values((5, 40))
    for k in (2**63 - 1, -(2**63), 1, -4, 39):
        expected = (np.triu if upper else np.tril)(x, max(min(k, 99), -99))
        np.testing.assert_array_equal(compiled.run([x, np.array(k)])[0], expected)


@pytest.mark.parametrize(
    ("start", "mixing"),
    [(0, "a = Mul(r, r)  b = Mul(a, a)  c = Mul(b, b)  d = Mul(c, c)"), (2**40, "d = Mul(r, k)")],
)
def test_powers_and_multiples_of_a_range_wrap_around(start, mixing):
    body = f"r = Range(first, end, one)  {mixing}  y = Less(d, one)  rest = Mod(d, k)"
    model = model_of(body, "int64 first, int64 end", "y rest", one=1, k=2654435761)
    assert_agrees(model, {"first": np.array(start), "end": np.array(start + 30)})


def test_an_inner_loop_may_index_what_starts_empty():
    body = """y = Loop(n, yes, empty) <body = outer (int64 i, bool c, float[?] all)
            => (bool d, float[?] more) {
        d = Identity(c)
        total = Loop(i, yes, x) <body = inner (int64 j, bool e, float[1] s)
                => (bool f, float[1] t) {
            f = Identity(e)  item = Gather(all, j)  t = Add(s, item) }>
        more = Concat<axis=0>(all, total) }>"""
    model = model_of(body, "float[1] x, int64 n", yes=True, empty=np.zeros(0, "float32"))
    assert_agrees(model, *({"x": values((1,)), "n": np.array(n)} for n in (0, 1, 4)))


def test_a_backward_slice_may_start_at_the_largest_integer():
    model = model_of(
        "y = Slice(x, start, end, end, step)", "float[n] x, int64[1] start", end=[0], step=[-1]
    )
    feed = {"x": values((5,)), "start": np.array([2**63 - 1])}
    assert_agrees(model, feed)
    (in_plain_int64,) = Reference(import_model(model))(*feed.values())
    np.testing.assert_array_equal(in_plain_int64, feed["x"][:0:-1])
