"""Strings, sequences and optionals as a model's inputs and outputs."""

import numpy as np
import onnx
import pytest

import loopwright as lw
from loopwright.vm.executable.c_export import export_c
from tests.support.onnx.classical import assert_agrees, assert_equal_values

OPSETS = '<ir_version: 10, opset_import: ["": 20, "ai.onnx.ml": 3]>'
STRINGS = """m (string[n] a, string[n] b) => (bool[n] same, string[?] all, string[n] chosen)
    <string[1] own = {"own"}> {
    same = Equal(a, b)
    all = Concat <axis = 0> (a, own, b)
    chosen = Where(same, own, b)
}"""
SEQUENCES = """m (seq(float[?, 2]) xs, float[k, 2] x) => (seq(float[?, 2]) ys, float[?, 2] all) {
    ys = SequenceInsert(xs, x)
    all = ConcatFromSequence <axis = 0> (ys)
}"""
OPTIONALS = """m (float[n] x, optional(float[n]) bias) => (float[n] y, optional(float[n]) twice) {
    has = OptionalHasElement(bias)
    y, twice = If (has) <
        then_branch = a () => (float[n] y1, optional(float[n]) t1) {
            b = OptionalGetElement(bias)
            y1 = Add(x, b)
            d = Add(b, b)
            t1 = Optional(d)
        },
        else_branch = b () => (float[n] y2, optional(float[n]) t2) {
            y2 = Identity(x)
            t2 = Identity(bias)
        }>
}"""
LOOP = """m (int64 count, optional(float[2]) start) => (optional(float[2]) last) {
    go = Constant <value = bool {1}> ()
    last = Loop (count, go, start) <
        body = step (int64 i, bool c, optional(float[2]) old) => (bool on, optional(float[2]) new) {
            on = Identity(c)
            has = OptionalHasElement(old)
            value = If (has) <
                then_branch = a () => (float[2] p) { v = OptionalGetElement(old)  p = Add(v, v) },
                else_branch = b () => (float[2] q) { q = Constant <value = float[2] {1, 3}> () }>
            new = Optional(value)
        }>
}"""


def parsed(text):
    return onnx.parser.parse_model(OPSETS + text)


def texts(*items):
    return np.array(items, object)


def assert_saved_agrees(text, *calls, **options):
    model = assert_agrees(parsed(text), *calls, **options)
    loaded = lw.load(model.to_bytes())
    assert (loaded.inputs, loaded.outputs) == (model.inputs, model.outputs)
    for feeds in calls:
        assert_equal_values(loaded.run(feeds), model.run(feeds), 0)
    return model


def test_strings_that_the_model_has_never_seen_keep_their_identity(tmp_path):
    first = {"a": texts("x", "own", "", "a\0", "字"), "b": texts("x", "y", "own", "a", "字")}
    second = {"a": np.array(["q", "r"]), "b": texts("r", None)}
    model = assert_saved_agrees(STRINGS, first, second)
    assert repr(model.inputs) == "[a: string[n], b: string[n]]"
    assert model.run([["k"], np.array([b"k"])], ["same"])[0].tolist() == [True]
    with pytest.raises(lw.InputError, match="must hold strings, but it is int64"):
        model.run({"a": np.int64([0]), "b": texts("own")})
    with pytest.raises(lw.ShapeError, match=r"must be string\[n\], but it has shape \(1, 1\)"):
        model.run({"a": [["k"]], "b": texts("own")})
    with pytest.raises(lw.InputError, match=r"missing input 'b' \(string\[n\]\)"):
        model.run({"a": texts("k")})
    with pytest.raises(lw.UnsupportedError, match=r"only numbers, not a: string\[n\]"):
        export_c(model, tmp_path / "m")


@pytest.mark.parametrize("executor", ["vm", "debug"])
def test_one_compile_serves_sequences_of_every_length(executor, tmp_path):
    items = [np.full((i % 3, 2), i, "float32") for i in range(12)]
    calls = [{"xs": items[:count], "x": items[-1]} for count in (0, 1, 2, 6, 11)]
    model = assert_saved_agrees(SEQUENCES, *calls, executor=executor)
    assert repr(model.inputs[0]) == "xs: seq(float32[?, 2])"
    with pytest.raises(lw.ShapeError, match=r"'xs'\[1\] must be float32\[\?, 2\]"):
        model.run({"xs": [items[1], np.ones((1, 3), "float32")], "x": items[1]})
    with pytest.raises(lw.InputError, match="must be a list, not ndarray"):
        model.run({"xs": items[1], "x": items[1]})
    with pytest.raises(lw.UnsupportedError, match="only tensors, not xs: seq"):
        export_c(model, tmp_path / "m")


def test_a_sequence_of_unstated_ranks_is_compiled_when_called():
    proto = parsed("m (seq(float[]) xs) => (seq(float[]) ys) { ys = SequenceErase(xs) }")
    ones = [np.ones((2,) * rank, "float32") for rank in (1, 1, 3, 0)]
    assert_agrees(proto, {"xs": ones[:2]}, {"xs": ones}, {"xs": ones[:1]})


def test_an_optional_may_be_none_or_left_out():
    x = np.float32([1, 2, 3])
    assert_saved_agrees(OPTIONALS, {"x": x, "bias": -2 * x}, {"x": x, "bias": None}, {"x": x})


def test_an_optional_as_a_loop_variable():
    starts = None, np.float32([5, 7])
    assert_saved_agrees(LOOP, *({"count": np.array(n), "start": s} for n in (0, 3) for s in starts))


def test_reading_an_empty_optional_is_an_error():
    text = "m (optional(float[2]) x) => (float[2] y) { y = OptionalGetElement(x) }"
    with pytest.raises(lw.InputError, match="the optional is empty"):
        lw.compile(parsed(text), records=False).run({})


def test_zipmap_is_refused_by_the_c_export(tmp_path):
    text = """m (float[n, 2] x) => (seq(map(string, float)) y) {
        y = ai.onnx.ml.ZipMap <classlabels_strings = ["no", "yes"]> (x)
    }"""
    model = assert_saved_agrees(text, {"x": np.float32([[1, 2], [3, 4]])})
    with pytest.raises(lw.UnsupportedError, match=r"not y: seq\(map\(string, float32\)\)"):
        export_c(model, tmp_path / "m")


def test_tuning_takes_such_inputs(tmp_path):
    sample = {"a": texts("x", "y"), "b": texts("x", "z")}
    lw.tune(parsed(STRINGS), inputs=sample, trials=2, records=tmp_path / "records.db")
    model = lw.compile(parsed(STRINGS), records=tmp_path / "records.db")
    assert model.run(sample)[0].tolist() == [True, False]
    assert sum(timing.calls for timing in model.profile(sample, 1)) > 0


def test_carrying_state_beside_them_is_refused():
    text = """m (string[1] s, float[1] old) => (string[1] t, float[1] new) {
        t = Identity(s)  new = Neg(old)
    }"""
    with pytest.raises(lw.UnsupportedError, match="only for models that take and give numbers"):
        lw.compile(parsed(text), carry={"old": "new"}, records=False)
