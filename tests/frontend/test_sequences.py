"""Sequences whose length or positions only a run can tell, against onnxruntime."""

import numpy as np
import pytest

import loopwright as lw
from tests.support.onnx.models import assert_agrees, ints, parse
from tests.support.peer import values

APPEND = """
    empty = SequenceEmpty()
    rows = Loop(count, , empty) <body = b (int64 i, bool c, seq(float) s) => (bool d, t) {
        d = Identity(c)
        step = Cast <to = 1> (i)
        row = Add(x, step)
        t = SequenceInsert(s, row)
    }>"""


def model(inputs, body, outputs="float[?, ?] y"):
    return parse(f"m ({inputs}) => ({outputs}) {{ {body} }}")


@pytest.mark.parametrize(
    ("attributes", "executor"), [("axis = 0", "vm"), ("axis = -1, new_axis = 1", "debug")]
)
def test_a_loop_appends_rows_that_are_then_joined(attributes, executor):
    source = model(
        "float[n, 3] x, int64 count", APPEND + f"y = ConcatFromSequence <{attributes}> (rows)"
    )
    source.graph.output[0].type.tensor_type.ClearField("shape")
    calls = [(values((n, 3)), ints(count)) for n, count in [(2, 1), (1, 7), (0, 2), (3, 300)]]
    compiled = assert_agrees(source, *calls, executor=executor)
    assert 3 in compiled.outputs[0].shape
    with pytest.raises(lw.ShapeError, match="at least one tensor"):
        compiled.run([values((2, 3)), ints(0)])


def test_elements_are_inserted_erased_and_read_at_any_position():
    source = model(
        "float[1, 3] x, int64 count, int64 put, int32 drop, int64 pick, float[m, 3] other",
        APPEND
        + """
        longer = SequenceInsert(rows, other, put)
        shorter = SequenceErase(longer, drop)
        y = ConcatFromSequence <axis = 0> (shorter)
        z = SequenceAt(longer, pick)
        popped = SequenceErase(longer)
        again = SequenceInsert(popped, x)
        w = ConcatFromSequence <axis = 0> (again)
        size = SequenceLength(longer)""",
        "float[?, 3] y, float[?, 3] z, float[?, 3] w, int64 size",
    )
    x, other = values((1, 3)), values((2, 3))
    calls = [
        (x, ints(count), ints(put), np.int32(drop), ints(-1 - drop), other)
        for count in (1, 2, 6)
        for put in range(-count, count + 1)
        for drop in range(-count - 1, count + 1)
    ]
    saved = lw.load(assert_agrees(source, *calls).to_bytes())
    for positions in [(3, 0, 0), (-3, 0, 0), (0, 3, 0), (0, 0, -4), (0, 0, 2**63 - 1)]:
        with pytest.raises(lw.ShapeError, match="out of range for a sequence of"):
            saved.run([x, 2, *positions, other])


@pytest.mark.parametrize(
    ("declared", "split", "given"),
    [
        ("", "<axis = 1, keepdims = 0> (x)", []),
        ("", "<axis = 1> (x)", []),
        (", int64 size", "<axis = 1> (x, size)", [2]),
        (", int64[k] sizes", "<axis = -1> (x, sizes)", [[1, 0, 4]]),
    ],
)
def test_a_split_into_any_number_of_parts_is_mapped(declared, split, given):
    source = model(
        f"float[2, n] x, float scale{declared}",
        f"""parts = SplitToSequence {split}
        sums, same = SequenceMap(parts, scale, parts) <body = b (float[] p, float s, float[] q)
        => (float[] t, float[] u) {{
            scaled = Mul(p, s)
            t = Softmax <axis = -1> (scaled)
            u = Identity(q)
        }}>
        y = ConcatFromSequence <axis = -1> (sums)
        last = Constant <value_int = -1> ()
        z = SequenceAt(same, last)""",
        "y, z",
    )
    compiled = assert_agrees(source, (values((2, 5)), np.float32(3), *map(ints, given)))
    assert compiled.to_bytes()  # one compile serves every size


def test_branches_give_sequences_of_different_lengths_and_a_loop_reads_its_own():
    source = model(
        "float[2] x, int64 count",
        """empty = SequenceEmpty()
        zero = Constant <value_int = 0> ()
        last = Constant <value_int = -1> ()
        all = Loop(count, , empty) <body = b (int64 i, bool c, seq(float) s) => (bool d, t) {
            d = Identity(c)
            later = Greater(i, zero)
            t = If(later) <
                then_branch = a () => (grown) {
                    previous = SequenceAt(s, last)
                    next = Mul(previous, x)
                    grown = SequenceInsert(s, next)
                },
                else_branch = e () => (pair) { pair = SequenceConstruct(x, x) }>
        }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (all)""",
    )
    assert_agrees(source, *[(values((2,)), ints(count)) for count in (1, 2, 5)])


def test_nested_loops_share_a_list_and_index_a_tuple():
    source = model(
        "float[3, 2] x, int64 count",
        """parts = SplitToSequence(x)
        start = SequenceConstruct(x)
        all = Loop(count, , start) <body = b (int64 i, bool c, seq(float) s) => (bool d, t) {
            d = Identity(c)
            t = Loop(i, , s) <body = inner (int64 j, bool e, seq(float) u) => (bool f, v) {
                f = Identity(e)
                part = SequenceAt(parts, j)
                v = SequenceInsert(u, part, j)
            }>
        }>
        y = ConcatFromSequence <axis = 0> (all)""",
    )
    assert_agrees(source, *[(values((3, 2)), ints(count)) for count in (0, 1, 4)])


@pytest.mark.parametrize("start", ["SequenceEmpty()", "SequenceConstruct(x)"])
def test_a_body_may_read_what_only_later_turns_have(start):
    source = model(
        "float[2] x, int64 count",
        f"""start = {start}
        one = Constant <value_int = 1> ()
        all = Loop(count, , start) <body = b (int64 i, bool c, seq(float[2]) s) => (bool d, t) {{
            d = Identity(c)
            turns = Sub(i, one)
            sum = Loop(turns, , x) <body = inner (int64 j, bool e, float[2] u) => (bool f, v) {{
                f = Identity(e)
                second = SequenceAt(s, one)
                v = Add(u, second)
            }}>
            t = SequenceInsert(s, sum)
        }}>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (all)""",
    )
    assert_agrees(source, *[(values((2,)), ints(count)) for count in (1, 5)])


def test_tensors_of_different_ranks_need_known_positions():
    pair = "pair = SequenceConstruct(x, scalar)\n"
    inputs = "float[2] x, float scalar, int64 count"
    calls = [(values((2,)), values(()), ints(at)) for at in (0, 1)]
    assert_agrees(model(inputs, pair + "y = SequenceAt(pair, count)", "y"), *calls)
    growing = model(inputs, APPEND + "s = SequenceInsert(rows, scalar) y = SequenceLength(s)", "y")
    with pytest.raises(lw.UnsupportedError, match="the ranks 0 and 1"):
        lw.compile(growing, records=False)
