"""If, Loop and Scan against onnxruntime, on both executors."""

import numpy as np
import pytest

import loopwright as lw
from tests.support.graph.running import floats
from tests.support.onnx.models import assert_agrees, ints, parse

pytestmark = pytest.mark.parametrize("executor", ["vm", "debug"])


def test_branches_capture_values_and_differ_in_size(executor):
    model = parse("""
    g (float[n] x, bool c) => (float[] y) {
        doubled = Add(x, x)
        chosen = If(c) <then_branch = t () => (float[] r) { r = Concat <axis = 0> (x, doubled) },
                        else_branch = e () => (float[] r) { r = Neg(doubled) }>
        y = Abs(chosen)
    }""")
    assert_agrees(
        model, [floats(3), True], [floats(3), False], [floats(0), True], executor=executor
    )


def test_branches_of_different_rank_are_chosen_by_the_input_shape(executor):
    model = parse("""
    g (float[n, m] x) => (float[] y) <int64[1] one = {1}> {
        width = Shape <start = 1> (x)
        thin = Equal(width, one)
        y = If(thin) <then_branch = t () => (float[] r) { r = Squeeze(x, one) },
                      else_branch = e () => (float[] r) { r = Neg(x) }>
    }""")
    assert_agrees(model, [floats(3, 1)], [floats(3, 2)], executor=executor)


def test_a_loop_stops_at_its_count_or_its_condition(executor):
    model = parse("""
    g (int64 most, bool go, float[n] x, float bound) => (float[n] y, float[?, n] ys, int64[?] is) {
        y, ys, is = Loop(most, go, x) <body = b (int64 i, bool c, float[n] v)
                => (bool more, float[n] next, float[n] seen, int64 turn) {
            next = Add(v, x)
            seen = Neg(next)
            turn = Identity(i)
            total = ReduceL1 <keepdims = 0> (next)
            more = Less(total, bound)
        }>
    }""")
    x, far = np.float32([1, 2]), np.float32(1e9)
    calls = [[ints(count), True, x, far] for count in (1, 2, 37)]
    compiled = assert_agrees(model, *calls, [ints(99), True, x, np.float32(20)], executor=executor)
    for most, go in ((0, True), (-1, True), (5, False)):
        y, ys, turns = compiled.run([ints(most), np.array(go), x, np.array(far)])
        assert (y.tolist(), ys.shape, turns.shape) == ([1, 2], (0, 2), (0,))


def test_a_loop_variable_may_grow_and_loops_may_nest(executor):
    model = parse("""
    g (int64 count, float[n] x) => (float[] y) <bool yes = {1}> {
        y = Loop(count, yes, x) <body = outer (int64 i, bool c, float[] v) => (bool d, float[] w) {
            d = Identity(c)
            u = Loop(i, yes, x) <body = inner (int64 j, bool e, float[] p) => (bool f, float[] q) {
                f = Identity(e)
                q = Add(p, x)
            }>
            w = Concat <axis = 0> (v, u)
        }>
    }""")
    assert_agrees(model, [ints(0), floats(2)], [ints(4), floats(3)], executor=executor)


def test_steps_of_different_shapes_cannot_be_stacked(executor):
    model = parse("""
    g (int64 count) => (int64[] y) <int64 zero = {0}, int64 one = {1}> {
        y = Loop(count, "") <body = b (int64 i, bool c) => (bool d, int64[] r) {
            d = Identity(c)
            r = Range(zero, i, one)
        }>
    }""")
    compiled = lw.compile(model, records=False, executor=executor)
    assert compiled.run([ints(1)])[0].shape == (1, 0)
    with pytest.raises(lw.ShapeError, match="cannot join"):
        compiled.run([ints(3)])


def test_a_scan_follows_its_axes_and_directions(executor):
    model = parse("""
    g (float[3] start, float[3, t] x, float[t, 3] z) => (float[3] y, float[3, t] a, float[t, 3] b) {
        y, a, b = Scan(start, x, z) <
            num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [0, 1],
            scan_output_axes = [-1, 0], scan_output_directions = [1, 0],
            body = s (float[3] h, float[3] p, float[3] q) => (float[3] k, float[3] m, float[3] n) {
                m = Mul(h, p)
                n = Add(m, q)
                k = Tanh(n)
            }>
    }""")
    calls = [[floats(3), floats(3, steps), floats(steps, 3)] for steps in (1, 6, 13)]
    assert_agrees(model, *calls, executor=executor)
