"""Which kernels a graph becomes. NumPy checks that each still means the same."""

import sys

import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as g
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.graph import Any, ir
from loopwright.graph import TensorType as T
from loopwright.graph.fusion.groups import MAX_GROUP
from loopwright.graph.pipeline import kernels_of, prepare
from tests.support.graph.reference import Reference
from tests.support.graph.running import assert_same, compiled, dags, floats, nodes
from tests.support.graph.shape_needs import Need, shape_needs

SIZES = {"b": 2, "s": 5, "n": 7}
W = floats(8, 12)


def fused(body, *shapes):
    """The kernel calls of a program, after checking it against its unfused self."""
    module = g.trace(body, *map(T, shapes))
    prepared = prepare(module, 1)
    inputs = [floats(*(SIZES.get(e, e) for e in shape), seed=i) for i, shape in enumerate(shapes)]
    actual, expected = Reference(prepared)(*inputs), Reference(module)(*inputs)
    for pair in zip(
        *(r if isinstance(r, tuple) else (r,) for r in (actual, expected)), strict=True
    ):
        assert_same(*pair)
    calls = nodes(prepared, ir.KernelCall)
    for call in calls:
        parts = [part for body in call.kernel.dag.bodies.values() for part in body.walk()]
        assert not any(is_op(part, "checked", "floordiv", "mod") for part in parts)
    return calls


def names(calls):
    return [call.kernel.name for call in calls]


def test_element_wise_groups_are_one_loop():
    (call,) = fused(lambda a, b: g.exp(a) * b + 1, ("b", 1, "s", 3), ("b", 1, "s", 3))
    (tensor,) = call.kernel.dag.computed
    assert tensor.ndim == 1
    assert call.sizes == (lw.dim("b") * lw.dim("s") * 3,)


def test_level_zero_makes_a_kernel_of_each_operator():
    assert len(dags(g.trace(lambda x: g.exp(x @ W + 1), T((3, 8))), 0)) == 3


def test_a_diamond_after_a_convolution_fuses():
    def elu(x):
        y = g.conv(x, floats(4, 3, 3, 3))
        return g.relu(y) - g.relu(1 - g.exp(y))

    (call,) = fused(elu, ("b", 3, 6, 6))
    assert len(call.kernel.dag.outputs) == 1


def test_a_group_may_have_several_outputs():
    (call,) = fused(lambda x: (y := x @ W + 1, g.tanh(y)), ("n", 8))
    assert len(call.kernel.dag.outputs) == 2


def test_an_epilogue_fuses_past_reshapes_and_has_the_key_of_a_plain_layer():
    def folded(x, rest):
        y = g.reshape(g.reshape(x, (-1, 8)) @ W, (*x.shape[:2], 3, 4))
        return g.relu(y + floats(3, 4)) + rest

    (call,) = fused(folded, ("b", "s", 8), ("b", "s", 3, 4))
    (plain,) = fused(lambda x, rest: g.relu(x @ W + floats(12)) + rest, ("n", 8), ("n", 12))
    assert call.kernel.dag.workload_key == plain.kernel.dag.workload_key
    assert [tensor.constant for tensor in call.kernel.dag.inputs] == [False, True, True, False]


def test_a_reshape_that_merges_axes_dissolves_too():
    (call,) = fused(lambda x: g.relu(g.reshape(x @ W, (-1,))), ("b", "s", 8))
    assert [tensor.ndim for tensor in call.kernel.dag.computed] == [2, 2]


def test_attention_reads_its_heads_in_place_and_writes_them_merged():
    def block(x):
        both = x @ floats(8, 24)
        parts = [g.reshape(both[..., i : i + 8], (0, 0, 2, 4)) for i in (0, 8, 16)]
        heads = g.attention(*(g.transpose(part, (0, 2, 1, 3)) for part in parts))
        merged = g.reshape(g.transpose(heads, (0, 2, 1, 3)), (0, 0, 8))
        return g.layer_norm(merged @ floats(8, 8) + x, floats(8), floats(8))

    assert names(fused(block, ("b", "s", 8))) == [
        "matmul",
        "attention_transpose",
        "matmul_add",
        "normalize_multiply_add",
    ]


def test_a_reduction_takes_its_producers_but_a_matmul_does_not():
    assert names(fused(lambda x: g.sqrt(g.sum(x * x, 1)), ("n", 8))) == ["multiply_sum_sqrt"]
    assert names(fused(lambda x: g.exp(x) @ W, ("n", 8))) == ["exp", "matmul"]


def test_a_group_is_not_closed_into_a_cycle():
    def main(x):
        y = g.exp(x)
        return y + y @ floats(8, 8)

    assert names(fused(main, ("n", 8))) == ["exp", "matmul_add"]


def test_a_reshape_copies_nothing():
    assert fused(lambda x: g.reshape(x, (-1, 2))[None], ("n", 8)) == []


def test_equal_groups_are_one_kernel():
    def main(x):
        for seed in range(3):
            x = g.relu(x @ floats(8, 8, seed=seed))
        return x

    (use,) = kernels_of(prepare(g.trace(main, T(("b", "s", 8)))))
    assert use.calls == [(lw.dim("b") * lw.dim("s"),)] * 3


def test_a_module_does_not_depend_on_what_was_traced_before_it():
    halve = g.function(T((Any, Any)))(lambda x: x[::2, 1:])

    def build():
        prepared = prepare(g.trace(lambda x: halve(halve(x)) + 1, T((Any, Any))))
        return [(use.kernel.dag.workload_key, use.calls) for use in kernels_of(prepared)]

    assert build() == build()


def test_fusion_sees_through_calls():
    scale = g.function(T((Any, 12)))(lambda y: y * 2)
    assert names(fused(lambda x: scale(g.exp(scale(x @ W))), ("n", 8))) == ["matmul_multiply_exp"]


def test_a_guard_proves_the_reads_of_a_table():
    (call,) = fused(lambda x: x + g.constant(floats(9, 4))[: x.shape[0]], ("n", 4))
    assert call.kernel.dag.requires


def test_a_shape_needs_the_data_of_a_target_but_not_that_of_its_operand():
    def main(x, target):
        return g.tanh(g.reshape(g.exp(x) + 1, target * 2))

    prepared = prepare(g.trace(main, T((Any, 4)), T((2,), "int64")))
    calls = {call.kernel.name: call for call in nodes(prepared, ir.KernelCall)}
    assert set(calls) == {"multiply", "exp_add", "tanh"}
    x = prepared.inputs[0]
    assert shape_needs(prepared.main, calls["exp_add"]) == {x: Need.SHAPE}
    assert shape_needs(prepared.main, calls["multiply"]) == {prepared.inputs[1]: Need.NOTHING}
    needs = shape_needs(prepared.main, calls["tanh"])
    assert (needs[x], needs[calls["multiply"]]) == (Need.SHAPE, Need.DATA)


def chain(length):
    def main(x):
        for place in range(length // 2):
            x = (g.abs(x) if place % 2 else -x) + 0.25
        return x

    return g.trace(main, T((Any,)))


def test_groups_are_capped():
    assert len(nodes(prepare(chain(4 * MAX_GROUP)), ir.KernelCall)) == 4


def test_the_passes_do_work_in_proportion_to_a_chain():
    def calls(length):
        count = 0

        def tally(frame, event, arg):
            nonlocal count
            count += 1

        sys.setprofile(tally)
        try:
            prepare(chain(length))
        finally:
            sys.setprofile(None)
        return count

    assert calls(2000) < 4.4 * calls(500)


@pytest.mark.slow
def test_a_chain_of_twenty_thousand_nodes():
    expected = floats(5)
    for place in range(10_000):
        expected = (np.abs(expected) if place % 2 else -expected) + np.float32(0.25)
    assert_same(compiled(chain(20_000))(floats(5)), expected)
