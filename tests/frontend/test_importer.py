import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import loopwright as lw
from loopwright import onnx_backend
from loopwright.frontend.onnx import NeedsValues, import_model, schemas
from loopwright.graph import ir
from loopwright.graph.tracing.dead_code import remove_dead_code
from tests.support.graph.reference import Reference
from tests.support.graph.running import floats
from tests.support.onnx import operator_table
from tests.support.onnx.models import assert_agrees, ints, parse


def result_shape(module):
    return module.main.returns.fields[0].shape


def test_shape_arithmetic_leaves_no_operator_behind():
    model = parse("""
    g (float[b, s, 12] x) => (float[] y) <int64[1] one = {1}, int64[1] rest = {-1}> {
        shape = Shape(x)
        batch = Shape <end = 1> (x)
        length = Gather(shape, one)
        narrow = Cast <to = 6> (length)
        wide = Cast <to = 7> (narrow)
        twice = Add(wide, wide)
        target = Concat <axis = 0> (batch, twice, rest)
        y = Reshape(x, target)
    }""")
    module = remove_dead_code(import_model(model))
    assert result_shape(module) == (lw.dim("b"), 2 * lw.dim("s"), 6)
    assert [n.op.name for n in module.main.body.nodes if isinstance(n, ir.Apply)] == ["view"]


def test_a_length_past_the_position_table_is_an_error():
    model = parse("""
    g (float[s] x) => (float[s] y) <float[4] table = {1, 2, 3, 4}, int64[1] zero = {0}> {
        length = Shape(x)
        positions = Slice(table, zero, length)
        [embed] y = Add(x, positions)
    }""")
    compiled = assert_agrees(model, [floats(0)], [floats(1)], [floats(4)])
    with pytest.raises(lw.ShapeError, match=r"embed.* 5 against 4"):
        compiled.run({"x": floats(5)})


def with_dimension_names(*names):
    inputs = ", ".join(f"float[1] x{place}" for place in range(len(names)))
    model = parse(f"g ({inputs}) => (float[] y) {{ y = Identity(x{len(names) - 1}) }}")
    for value, name in zip(model.graph.input, names, strict=True):
        dim = value.type.tensor_type.shape.dim[0]
        setattr(dim, "dim_value" if isinstance(name, int) else "dim_param", name)
    return import_model(model)


def test_a_dimension_name_may_be_an_expression():
    module = with_dimension_names("past", "seq", "past + 2*seq")
    assert result_shape(module) == (lw.dim("past") + 2 * lw.dim("seq"),)
    assert Reference(module)(floats(0), floats(2), floats(4))[0].shape == (4,)
    with pytest.raises(lw.ShapeError, match="'x2' is 5"):
        Reference(module)(floats(0), floats(2), floats(5))


@pytest.mark.parametrize("name", ["batch-size", "past + seq", "n(", "é", "__import__('os')"])
def test_any_other_text_is_just_a_name(name):
    assert result_shape(with_dimension_names(name)) == (lw.dim(name),)


@pytest.mark.parametrize("unknown", ["?", "None", "-1", "", -1])
def test_two_unknown_sizes_need_not_be_equal(unknown):
    assert Reference(with_dimension_names(unknown, unknown))(floats(2), floats(3))[0].shape == (3,)


def test_local_functions_take_attributes_defaults_and_absent_inputs():
    model = parse("""
    g (float[n] x, float top) => (float[n] y, float[n] z) {
        y = local.Outer <slope = 0.5> (x, top)
        z = local.Inner(x)
    }
    <domain: "local", opset_import: ["": 18, "local": 1]>
    Outer <slope> (p, limit) => (q) { q = local.Inner <leak: float = @slope> (p, limit) }
    <domain: "local", opset_import: ["": 18]>
    Inner <leak: float = 0.25> (p, limit) => (q) {
        r = LeakyRelu <alpha: float = @leak> (p)
        q = Clip(r, "", limit)
    }""")
    y, z = Reference(import_model(model))(np.float32([-4, 1, 9]), np.array(2, "float32"))
    assert (y.tolist(), z.tolist()) == ([-2, 1, 2], [-1, 1, 9])


def test_nodes_may_come_in_any_order_and_any_number():
    model = parse("g (float[2] v0) => (float[2] v3000) { v1 = Neg(v0) }")
    model.graph.node.extend(
        helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in range(2999, 0, -1)
    )
    assert len(import_model(model).main.body.nodes) == 3001


def test_a_sparse_initializer_is_made_dense():
    model = parse("g (float[2, 2] x) => (float[2, 2] y) { y = Add(x, w) }")
    parts = numpy_helper.from_array(np.float32([5, 7]), "w"), numpy_helper.from_array(ints([1, 2]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, (2, 2)))
    assert Reference(import_model(model))(np.ones((2, 2), "f"))[0].tolist() == [[1, 6], [8, 1]]


SUM_ALONG = """
g (float[a, b] x, int64[1] axis) => (float[] y) <int64[1] one = {1}> {
    shifted = Sub(axis, one)
    y = ReduceSum <keepdims = 0> (x, shifted)
}"""


def test_an_axis_that_is_an_input_is_asked_for():
    with pytest.raises(NeedsValues) as caught:
        import_model(parse(SUM_ALONG))
    assert pickle.loads(pickle.dumps(caught.value)).names == ("axis",)
    assert result_shape(import_model(parse(SUM_ALONG), values={"axis": ints([1])})) == (
        lw.dim("b"),
    )


def test_a_model_is_specialised_for_each_axis_that_it_is_given():
    x = floats(2, 3)
    assert_agrees(parse(SUM_ALONG), [x, ints([1])], [x, ints([2])], [floats(4, 1), ints([1])])


def test_an_input_of_unknown_rank_is_specialised_on_its_shape():
    assert_agrees(parse("g (float[] x) => (float[] y) { y = Neg(x) }"), [floats(2)], [floats(2, 3)])


@pytest.mark.parametrize(
    ("operator", "lists"),
    [
        ("Reshape(x, p)", [[0, -1], [-1, 2], [4, 3], [-1, 0]]),
        ("Expand(x, p)", [[1, 1], [3, 4], [3, 1]]),
        ("Tile(x, p)", [[1, 1], [2, 3], [0, 1]]),
        ("ConstantOfShape(p)", [[2, 3], [0, 5]]),
        ("Slice(x, p, far)", [[0, 0], [-2, 1], [-99, 99]]),
        ("Slice(x, far, near, axes, p)", [[-1, -1], [-2, 1], [-9, -3]]),
        ("Slice(x, p, near, axes, back)", [[-1, 2], [-9, -9], [9, 0]]),
        ("Pad(x, p, , last)", [[1, 2], [-1, 3], [0, -4]]),
        ('Pad <mode = "reflect"> (x, p, , last)', [[1, 2], [3, 0], [0, 0]]),
        ('Pad <mode = "edge"> (x, p, , last)', [[5, 2], [-1, 3]]),
    ],
)
def test_sizes_that_are_data_need_only_one_compile(operator, lists):
    model = parse(f"""
    g (float[n, 4] x, int64[2] p) => (float[] y) <
        int64[2] far = {{9223372036854775807, 9223372036854775807}}, int64[2] near = {{-99, -99}},
        int64[2] axes = {{0, 1}}, int64[2] back = {{-1, -2}}, int64[1] last = {{-1}}
    > {{ y = {operator} }}""")
    import_model(model)
    assert_agrees(model, *([floats(3, 4), ints(numbers)] for numbers in lists))


def test_a_length_may_come_from_the_data():
    model = parse("""
    g (float[n] durations) => (float[] y) <int64 zero = {0}, int64 one = {1}> {
        whole = Ceil(durations)
        total = ReduceSum <keepdims = 0> (whole)
        count = Cast <to = 7> (total)
        frames = Range(zero, count, one)
        y = Cast <to = 1> (frames)
    }""")
    assert_agrees(model, [np.float32([1.5, 2.2])], [np.float32([-3])], [floats(0)])


def test_old_opsets_keep_their_attributes():
    model = parse(
        """
    g (float[n, 6] x) => (float[] y, float[] z) {
        a = Slice <starts = [1], ends = [2147483647], axes = [1]> (x)
        b = Pad <pads = [0, 1, 1, 0], value = 0.5> (a)
        c = Clip <min = -0.5> (b)
        d, e = Split <axis = 1, split = [2, 4]> (c)
        f = Unsqueeze <axes = [0]> (d)
        y = Selu(f)
        z = ReduceL2 <axes = [1]> (e)
    }""",
        opset=7,
    )
    assert_agrees(model, [floats(3, 6)], [floats(0, 6)])


def test_squeezing_unnamed_axes_never_gives_the_wrong_rank():
    model = parse("g (float[n, 1] x) => (float[] y) { y = Squeeze(x) }")
    assert_agrees(model, [floats(3, 1)], [floats(1, 1)])
    model = parse("g (int64[2] s) => (float[] y) { x = ConstantOfShape(s) y = Squeeze(x) }")
    with pytest.raises(lw.ShapeError, match="would change the rank"):
        assert_agrees(model, [ints([2, 3])]).run([ints([2, 1])])


def test_sequences_of_a_known_length_cost_nothing():
    model = parse("""
    g (float[n, 3] x) => (float[] y, int64 count) <int64 first = {0}> {
        parts = SplitToSequence <axis = 1, keepdims = 0> (x)
        head = SequenceAt(parts, first)
        tail = SequenceErase(parts, first)
        longer = SequenceInsert(tail, head)
        negated = SequenceMap(longer) <body = b (float[n] p) => (float[n] q) { q = Neg(p) }>
        count = SequenceLength(negated)
        y = ConcatFromSequence <axis = 0, new_axis = 1> (negated)
    }""")
    assert_agrees(model, [floats(2, 3)])


def test_the_backend_runs_models_and_single_nodes():
    model, x = parse("g (float[n] x) => (float[n] y) { y = Neg(x) }"), floats(3)
    prepared = onnx_backend.prepare(model)
    for outputs in (prepared.run(x), prepared.run([x]), prepared.run({"x": x})):
        assert outputs[0].tolist() == outputs["y"].tolist() == (-x).tolist()
    (doubled,) = onnx_backend.run_node(helper.make_node("Add", ["a", "a"], ["b"]), [x, x])
    assert doubled.tolist() == (2 * x).tolist()
    assert onnx_backend.is_compatible(model)
    assert not onnx_backend.is_compatible(parse("g (float x) => (float y) { y = Invented(x) }"))
    with pytest.raises(lw.UnsupportedError, match="CUDA"):
        onnx_backend.prepare(model, "CUDA")


@pytest.mark.skipif(onnx.defs.onnx_opset_version() != schemas.NEWEST_OPSET, reason="a newer onnx")
def test_the_operator_table_is_current():
    page = Path(__file__).parents[2] / "docs" / "operators.md"
    assert page.read_text() == operator_table.render(), "regenerate it as its first lines say"
