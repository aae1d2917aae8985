"""Calls that need another compile: fed defaults, unequal sizes of one name, and values of axes."""

import contextlib
import multiprocessing
import os
import threading

import numpy as np
import onnx
import pytest

import loopwright as lw
from loopwright import graph as g
from loopwright import onnx_backend
from loopwright.api import compiling, origin
from loopwright.api.model_tasks import model_tasks
from loopwright.records import open_records
from tests.support.onnx.models import assert_agrees, ints, parse
from tests.support.peer import model_of, session_of, values

X, GAIN = np.float32([1, 10]), np.float32([3, 5])
OPTIONS = {"records": False, "threads": 1}


def scaled(gain=2, bias=1):
    constants = {"gain": np.full(2, gain, "float32"), "bias": np.full(2, bias, "float32")}
    return model_of("t = Mul(x, gain) y = Add(t, bias)", "float[2] x, float[2] gain", **constants)


def joined(bias=1):
    body = "t = Concat <axis = 1> (a, b) y = Add(t, bias)"
    return model_of(body, "float[1, len] a, float[1, len] b", bias=np.float32([bias]))


def summed(bias=1):
    body = "t = Add(x, bias) y = ReduceSum(t, axes)"
    return model_of(body, "float[1, 2] x, int64[1] axes", bias=np.full(2, bias, "float32"))


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """Each module that is compiled, with a cache of the test's own."""
    monkeypatch.setenv("LOOPWRIGHT_CACHE", str(tmp_path / "cache"))
    seen, prepare = [], compiling.prepare
    monkeypatch.setattr(compiling, "prepare", lambda *a, **k: seen.append(a[0]) or prepare(*a, **k))
    return seen


def test_a_default_may_be_fed_also_to_a_model_from_the_cache(compiles, tmp_path):
    onnx.save(scaled(), path := tmp_path / "m.onnx")
    for expected_compiles in (2, 3):
        model = lw.compile(path, **OPTIONS)
        assert [port.name for port in model.inputs] == ["x"]
        for _ in range(2):
            assert model.run({"x": X})[0].tolist() == model.run([X])[0].tolist() == [3, 21]
            assert model.run({"x": X, "gain": GAIN})[0].tolist() == [4, 51]
            assert model.run({"gain": -GAIN, "x": X})[0].tolist() == [-2, -49]
        assert model.profile({"x": X, "gain": GAIN}, 1)[0].calls == 1
        assert len(compiles) == expected_compiles
        for feeds, message in [
            ({"x": X, "bias": X}, "no input 'bias'"),
            ({"gain": GAIN}, "missing input 'x'"),
            ({"x": X, "gain": GAIN[:1]}, "input 'gain' must be float32\\[2\\]"),
        ]:
            with pytest.raises(lw.InputError, match=message):
                model.run(feeds)
    with pytest.raises(lw.InputError, match="no input 'gain'"):
        lw.load(model.to_bytes()).run({"x": X, "gain": GAIN})


def test_unfed_defaults_give_the_executable_of_constants():
    body, w = "t = Transpose(w) y = MatMul(x, t)", values((32, 16))
    plain = model_of(body, "float[n, 16] x", w=w)
    listed = model_of(body, "float[n, 16] x, float[m, 16] w", w=w)
    model = lw.compile(listed, dims={"n": 3}, **OPTIONS)
    assert model.to_bytes() == lw.compile(plain, dims={"n": 3}, **OPTIONS).to_bytes()
    feeds = {"x": values((3, 16)), "w": values((5, 16))}
    np.testing.assert_allclose(model.run(feeds)[0], feeds["x"] @ feeds["w"].T, atol=1e-5)


def test_a_fed_default_may_be_an_axis():
    source = model_of("y = ReduceSum(x, axes)", "float[2, 3] x, int64[1] axes", axes=ints([0]))
    prepared, x = onnx_backend.prepare(source, **OPTIONS), values((2, 3))
    for extra in ({}, {"axes": ints([1])}, {"axes": ints([0])}):
        (want,) = session_of(source).run(None, {"x": x, **extra})
        np.testing.assert_allclose(prepared.run({"x": x, **extra})[0], want, rtol=1e-6)


def test_one_name_may_stand_for_sizes_that_differ(compiles):
    calls = [(values((1, a)), values((1, b))) for a, b in [(3, 3), (3, 5), (2, 0), (4, 4)]]
    model = assert_agrees(joined(), *calls, dims={"len": 4})
    assert len(compiles) == 2
    with pytest.raises(lw.ShapeError, match="is 5, but len is 3"):
        lw.load(model.to_bytes()).run(calls[1])
    tasks = model_tasks(joined(), inputs=[dict(zip("ab", call, strict=True)) for call in calls])
    assert len(tasks.dims) == 4


def test_only_the_graph_decides_which_sizes_must_agree():
    source = model_of("y = Add(a, b)", "float[n] a, float[n] b")
    model = assert_agrees(source, (values((3,)), values((1,))), (values((1,)), values((3,))))
    with pytest.raises(lw.ShapeError, match="cannot broadcast"):
        model.run([values((3,)), values((5,))])
    square = model_of("y = Transpose(x)", "float[n, n] x")
    assert_agrees(square, [values((2, 3))], [values((2, 2))])
    formula = model_of("y = Concat <axis = 0> (a, b)", 'float[n] a, float["n + 1"] b')
    assert_agrees(formula, (values((2,)), values((3,))), (values((2,)), values((7,))))


def test_a_graph_may_need_sizes_of_one_name_to_differ():
    body = "t = Concat <axis = 0> (a, one) y = MatMul(t, b)"
    source = model_of(body, "float[n] a, float[n] b", one=np.float32([1]))
    assert_agrees(source, (values((2,)), values((3,))))


LATER = {
    "default": (scaled, {"x": X, "gain": GAIN}, [4, 51]),
    "names": (joined, {"a": X[None, :1], "b": X[None]}, [[2, 2, 11]]),
    "axis": (summed, {"x": X[None], "axes": ints([1])}, [[13]]),
}


def write(model, path):
    path.parent.mkdir(exist_ok=True)
    path.with_suffix(".data").unlink(missing_ok=True)
    with contextlib.chdir(path.parent):
        onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=0)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("kind", LATER)
def test_a_later_compile_sees_the_same_model_or_fails(
    kind, cached, compiles, tmp_path, monkeypatch
):
    make, feeds, expected = LATER[kind]
    write(make(), path := tmp_path / "here" / "m.onnx")
    write(make(bias=100), tmp_path / "there" / "m.onnx")
    monkeypatch.chdir(path.parent)
    with open_records("records.db", create=True):
        pass
    if not cached:
        monkeypatch.setenv("LOOPWRIGHT_CACHE", "off")
    _, moved, rewritten, replaced = (
        lw.compile("m.onnx", records="records.db", threads=1) for _ in range(4)
    )
    monkeypatch.chdir(tmp_path / "there")
    assert moved.run(feeds)[0].tolist() == expected
    write(make(bias=100), path)
    assert moved.run(feeds)[0].tolist() == expected
    with pytest.raises(lw.InputError, match=r"m\.data has changed"):
        rewritten.run(feeds)
    onnx.save(make(bias=100), path)
    with pytest.raises(lw.InputError, match="has changed"):
        replaced.run(feeds)
    write(make(), path)
    assert rewritten.run(feeds)[0].tolist() == expected


def test_data_that_only_a_later_compile_reads_is_checked_too(tmp_path):
    def chosen(weight):
        source = parse("""m (float[2] x, bool on) => (float[2] y) <bool on = {0}> {
            y = If(on) <then_branch = t () => (float[2] a) { a = Mul(x, w) },
                        else_branch = e () => (float[2] b) { b = Neg(x) }> }""")
        source.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
        return source

    write(chosen(GAIN), path := tmp_path / "m.onnx")
    first, second = (lw.compile(path, **OPTIONS) for _ in range(2))
    assert first.run({"x": X, "on": True})[0].tolist() == [3, 50]
    write(chosen(-GAIN), path)
    with pytest.raises(lw.InputError, match="has changed"):
        second.run({"x": X, "on": True})


@pytest.mark.parametrize("large", [1, 1 << 20])
@pytest.mark.parametrize("kind", LATER)
def test_a_proto_may_be_edited_after_it_was_compiled(kind, large, monkeypatch):
    monkeypatch.setattr(origin, "_LARGE", large)
    make, feeds, expected = LATER[kind]
    model = lw.compile(source := make(), **OPTIONS)
    source.CopyFrom(make(bias=100))
    assert model.run(feeds)[0].tolist() == expected


def counting():
    first, second = g.state(np.zeros(4096, "int64")), g.state(np.zeros(4096, "int64"))
    module = g.trace(lambda: tuple(g.assign(s, g.fetch(s) + 1) for s in (first, second)))
    model = lw.compile(module, **OPTIONS)
    return lambda: np.array_equal(*model.run())


def specializing():
    model, (_, feeds, expected) = lw.compile(summed(), **OPTIONS), LATER["axis"]
    return lambda: model.run(feeds)[0].tolist() == expected


def recompiling():
    model, (_, feeds, expected) = lw.compile(scaled(), **OPTIONS), LATER["default"]
    return lambda: model.run(feeds)[0].tolist() == expected


@pytest.mark.parametrize("make", [counting, specializing, recompiling])
def test_a_child_can_call_a_model_that_a_thread_was_calling_at_the_fork(make):
    is_right, started, done = make(), threading.Event(), threading.Event()

    def keep_calling():
        while not done.is_set():
            started.set()
            is_right()

    (thread := threading.Thread(target=keep_calling)).start()
    started.wait()
    try:
        for _ in range(5):
            fork = multiprocessing.get_context("fork")
            (child := fork.Process(target=lambda: os._exit(not is_right()))).start()
            child.join(60)
            child.kill()
            assert child.exitcode == 0
    finally:
        done.set()
        thread.join()
