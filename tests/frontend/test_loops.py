"""When loops stop, and how the work of compiling grows with nesting and unrolling."""

import itertools

import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as g
from loopwright.frontend.onnx import import_model
from loopwright.frontend.onnx.namespace import Namespace
from loopwright.graph.pipeline import kernels_of, prepare
from tests.support.onnx.models import assert_agrees, ints, parse
from tests.support.peer import model_of, values


@pytest.mark.parametrize(("count", "condition"), [*itertools.product(["", "count"], ["", "go"])])
def test_the_body_can_stop_every_form_of_loop(count, condition):
    model = parse(f"""m (float x, int64 count, bool go) => (float y, float[?] steps) {{
        y, steps = Loop("{count}", "{condition}", x)
            <body = b (int64 i, bool c, float v) => (bool d, float w, float seen) {{
                w = Add(v, v)
                limit = Constant <value_float = 20.0> ()
                d = Less(w, limit)
                seen = Identity(w)
            }}>
    }}""")
    calls = itertools.product(np.float32([1, 50]), ints([-1, 0, 2, 100]), [True, False])
    assert_agrees(model, *calls)


def test_a_loop_that_is_known_never_to_run_stacks_nothing():
    model = parse("""m (float[2] x) => (float[2] y, float[?, 2] steps) <int64 count = {0}> {
        y, steps = Loop(count, , x)
            <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w, float[2] seen) {
                d = Identity(c)
                w = Neg(v)
                seen = Abs(v)
            }>
    }""")
    assert_agrees(model, [values((2,))])


def nested(depth, variable):
    """Each level has a variable of its own that keeps its size, grows, or is a growing list."""
    start, change, finish = {
        "fixed": ("Identity(x)", "Add(v{0}, inner{0})", "Identity"),
        "growing": ("Identity(x)", "Concat <axis = 0> (v{0}, inner{0})", "Identity"),
        "list": (
            "SequenceEmpty()",
            "SequenceInsert(v{0}, inner{0})",
            "ConcatFromSequence <axis=0>",
        ),
    }[variable]
    body = "inner0 = Neg(x)"
    for level in range(depth):
        body = f"""start{level} = {start}
            end{level} = Loop(count, , start{level})
                <body = b (int64 i{level}, bool c{level}, v{level}) => (bool d{level}, w{level}) {{
                    d{level} = Identity(c{level})
                    {body}
                    w{level} = {change.format(level)}
                }}>
            inner{level + 1} = {finish} (end{level})"""
    return parse(f"m (float[2] x, int64 count) => (float[?] inner{depth}) {{ {body} }}")


@pytest.mark.parametrize(("variable", "most"), [("fixed", 1), ("growing", 13), ("list", 25)])
def test_the_innermost_of_twelve_loops_is_traced_only_a_few_times(variable, most, monkeypatch):
    seen, convert = [], Namespace._convert
    monkeypatch.setattr(Namespace, "_convert", lambda *a: seen.append(a[1].op_type) or convert(*a))
    import_model(nested(12, variable))
    assert 1 <= seen.count("Neg") <= most


def test_twelve_nested_loops_run():
    (y,) = lw.compile(nested(12, "fixed"), records=False).run([np.float32([1, 2]), 2])
    factor = -1
    for _ in range(12):
        factor = 1 + 2 * factor
    assert y.tolist() == [factor, 2 * factor]


WEIGHTS = values((8, 8)) / 4
READS = {
    "index": lambda x, t: x[:, t],
    "from the end": lambda x, t: x[:, -1 - t],
    "slice": lambda x, t: (
        x[:, t : t + 1].reshape(-1, 8)
        if isinstance(x, np.ndarray)
        else g.squeeze(x[:, t : t + 1], 1)
    ),
}


def unrolled(steps, read, tanh=g.tanh):
    def run(h, x):
        for t in range(steps):
            h = tanh(h @ WEIGHTS + read(x, t))
        return h

    return run


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("shape", [(2, 12, 8), ("batch", "length", 8)])
def test_equal_steps_share_one_kernel(read, shape):
    types = g.TensorType((shape[0], 8)), g.TensorType(shape)
    model = lw.compile(g.trace(unrolled(12, READS[read]), *types), records=False)
    assert len(model.kernels) <= 1 + (read == "slice")  # one of unknown length is copied
    h, x = values((2, 8)), values((2, 12, 8))
    expected = unrolled(12, READS[read], np.tanh)(h.astype(float), x)
    np.testing.assert_allclose(model.run([h, x])[0], expected, atol=1e-5)
    with pytest.raises(lw.ShapeError):
        model.run([h, x[:, :11]])


@pytest.mark.parametrize(
    "read",
    [
        "x{t} = Gather <axis = 1> (x, at{t})",
        "p{t} = Slice(x, from{t}, to{t}, one) x{t} = Squeeze(p{t}, one)",
    ],
)
def test_the_steps_of_an_exported_model_share_one_kernel(read):
    step = read + " m{t} = MatMul(h{t}, w) s{t} = Add(m{t}, x{t}) h{next} = Tanh(s{t})\n"
    constants = {"w": WEIGHTS, "one": ints([1])}
    for t in range(10):
        constants |= {f"at{t}": ints(t), f"from{t}": ints([t]), f"to{t}": ints([t + 1])}
    body = "".join(step.format(t=t, next=t + 1) for t in range(10))
    model = model_of(body, "float[n, length, 8] x, float[n, 8] h0", "h10", **constants)
    compiled = assert_agrees(model, (values((3, 11, 8)), values((3, 8))))
    assert len(compiled.kernels) == 1
    with pytest.raises(lw.ShapeError):
        compiled.run([values((3, 9, 8)), values((3, 8))])


def test_a_hundred_steps_have_the_key_of_ten():
    types = g.TensorType((2, 8)), g.TensorType((2, 100, 8))
    modules = [prepare(g.trace(unrolled(steps, READS["index"]), *types)) for steps in (10, 100)]
    few, many = ([use.kernel.dag.workload_key for use in kernels_of(m)] for m in modules)
    assert few == many and len(many) == 1


def test_windows_that_run_backwards_or_past_the_end_keep_their_elements():
    def windows(x):
        return tuple(x[t : t + 3] * 2 for t in range(6)) + tuple(-x[t::-2] for t in range(8))

    for length in (4, "n"):
        model = lw.compile(
            g.trace(windows, g.TensorType((length,))), records=False, executor="debug"
        )
        for got, want in zip(model.run([values((4,))]), windows(values((4,))), strict=True):
            np.testing.assert_array_equal(got, want)
