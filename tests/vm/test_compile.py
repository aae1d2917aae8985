"""The options of `lw.compile`, its cache, and the kernels that it shows to the tuner."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper

import loopwright as lw
from loopwright import graph as g
from loopwright.api.model_tasks import model_tasks
from loopwright.graph import TensorType
from loopwright.target import host_target
from loopwright.vm.compiler import kernel_code, kernel_table
from loopwright.vm.compiler.object_cache import ObjectCache
from tests.support.compiled import compiled

VECTOR = TensorType(("n",))
X = np.arange(8, dtype=np.float32)


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """The functions that reach LLVM, with a cache that starts empty."""
    monkeypatch.setenv("LOOPWRIGHT_CACHE", str(tmp_path))
    built, original = [], kernel_table.compile_function

    def counting(function, *rest):
        built.append(function.name)
        return original(function, *rest)

    monkeypatch.setenv("LOOPWRIGHT_THREADS", "1")  # so no other process builds any
    for module in (kernel_code, kernel_table):
        monkeypatch.setattr(module, "compile_function", counting)
    return built


def check_layer(seed, **options):
    weights = np.random.default_rng(seed).random((8, 32), np.float32)
    model = compiled(lambda x: g.sort(x @ weights), TensorType(("n", 8)), **options)
    x = np.tile(X, (5, 1))
    assert_allclose(model.run([x])[0], np.sort(x @ weights), rtol=1e-5)


def test_a_second_compile_takes_code_but_not_weights_from_the_cache(builds):
    check_layer(0)
    assert builds
    builds.clear()
    check_layer(1)
    assert not builds


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-9] + b"123456789"]
)
def test_a_damaged_entry_is_rebuilt(builds, tmp_path, damage):
    check_layer(0)
    first = len(builds)
    for path in tmp_path.rglob("*.lwobj"):
        path.write_bytes(damage(path.read_bytes()))
    check_layer(0)
    check_layer(0)
    assert len(builds) == 2 * first


def test_the_cache_tells_targets_and_constants_apart(builds):
    for target in ("cpu:x86-64-v2", "cpu:x86-64-v3"):
        compiled(lambda x: x + 1, VECTOR, target=target)
    assert len(builds) == 2
    for number in (1, 2):
        assert_array_equal(compiled(lambda x, n=number: x + n, VECTOR).run([X])[0], X + number)


@pytest.mark.parametrize("setting", ["off", "file"])
def test_compiling_works_without_a_usable_cache(builds, tmp_path, monkeypatch, setting):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOOPWRIGHT_CACHE", setting)
    (tmp_path / "file").touch()
    assert_array_equal(compiled(lambda x: x + 1, VECTOR).run([X])[0], X + 1)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_readers_never_see_half_an_entry(tmp_path):
    ObjectCache(tmp_path).put("key", 0, [b"", b"\0" * 100_000])

    def work(number):
        for _ in range(20):
            ObjectCache(tmp_path).put("key", number, [b"", bytes([number]) * 100_000])
            writer, pieces = ObjectCache(tmp_path).get("key")
            assert pieces == [b"", bytes([writer]) * 100_000]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert len(list(tmp_path.iterdir())) == 1


def test_pruning_keeps_what_was_used_last(tmp_path):
    cache = ObjectCache(tmp_path, max_bytes=2500)
    for age, key in enumerate("abc"):
        cache.put(key, None, [bytes(1000)])
        os.utime(tmp_path / f"{key}.lwobj", (age, age))
    cache.get("a")
    cache.prune()
    assert [key for key in "abc" if cache.get(key)] == ["a", "c"]


def test_a_list_of_targets_runs_the_one_that_fits(tmp_path):
    foreign = "cpu:neoverse-n1" if host_target().architecture == "x86_64" else "cpu:x86-64-v3"
    compiled(lambda x: x * 2, VECTOR, target=[foreign, "cpu"]).save(tmp_path / "two.lwx")
    model = lw.load(tmp_path / "two.lwx")
    assert (len(model.targets), model.target) == (2, host_target())
    assert_array_equal(model.run([X])[0], X * 2)


def test_require_tuned_lists_every_miss():
    def main(x):
        return g.cumsum(x + 1) * 2

    keys = [kernel.workload_key for kernel in compiled(main, VECTOR).kernels]
    with pytest.raises(lw.InputError, match="2 of 2 kernels have no record") as caught:
        compiled(main, VECTOR, require="tuned")
    assert all(key in str(caught.value) for key in keys)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"executor": "degub"}, "'debug'"),
        ({"require": True}, "'tuned'"),
        ({"opt_level": 3}, "opt_level"),
        ({"target": []}, "empty list"),
        ({"threads": 0}, "threads"),
        ({"dims": {"m": 1}}, "'m'"),
        ({"records": "no-such-file.db"}, "no-such-file.db"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(lw.InputError, match=message):
        compiled(lambda x: x + 1, VECTOR, **options)


def test_what_is_not_a_model_is_refused():
    x = lw.placeholder((2,))
    with pytest.raises(lw.InputError, match=r"lw\.build"):
        lw.compile(lw.ComputeDAG([x, lw.compute((2,), lambda i: x[i] + 1)]))


def sum_over_given_axes():
    inputs = [
        helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", "m"]),
        helper.make_tensor_value_info("axes", TensorProto.INT64, [1]),
    ]
    node = helper.make_node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, [None])
    graph = helper.make_graph([node], "sum", inputs, [output])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


def test_an_axis_that_is_an_input_is_compiled_once_for_each_value(builds, monkeypatch, tmp_path):
    monkeypatch.setenv("LOOPWRIGHT_CACHE", "off")
    model = lw.compile(sum_over_given_axes(), records=False, threads=1)
    assert [(port.name, port.shape) for port in model.inputs] == [("x", ("n", "m")), ("axes", (1,))]
    for axis, rows in ((0, 2), (1, 2), (0, 4), (1, 1)):
        x = X.reshape(rows, -1)
        assert_array_equal(model.run({"x": x, "axes": [axis]})[0], x.sum(axis))
    assert len(builds) == 2
    with pytest.raises(lw.ShapeError, match="axis 2"):
        model.run({"x": x, "axes": [2]})
    with pytest.raises(lw.InputError, match="'axes'"):
        model.run({"x": x})
    with pytest.raises(lw.UnsupportedError, match=r"value of 'axes'.*cannot be saved"):
        model.save(tmp_path / "sum.lwx")
    assert_array_equal(model.run([x, [0]])[0], X)


def test_the_tuner_sees_the_kernels_that_compile_uses():
    module = g.trace(lambda x: g.cumsum(g.exp(g.cumsum(g.exp(x)))) + 1, TensorType(("n", 3)))
    found = model_tasks(module, dims={"n": [2, 5]})
    keys = [kernel.workload_key for kernel in lw.compile(module, records=False).kernels]
    assert [task.dag.workload_key for task in found.tasks] == keys
    assert found.dims == [{"n": 2}, {"n": 5}]
    assert [(use.scenario, use.calls) for use in found.tasks[0].uses] == [(0, 2), (1, 2)]


def test_sample_inputs_show_sizes_and_counts_that_depend_on_data():
    def main(x, steps):
        step = lambda i, y: (i + 1, g.exp(y))  # noqa: E731
        return g.while_loop(lambda i, y: i < steps, step, (0, g.compress(x, x > 4)))

    module = g.trace(main, VECTOR, TensorType((), "int64"))
    found = model_tasks(module, inputs={"x": X, "steps": 7})
    (uses,) = [task.uses for task in found.tasks if "exp" in task.name]
    assert [(use.sizes, use.calls) for use in uses] == [((3,), 7)]
    assert found.dims == [{"n": 8}]
    with pytest.raises(lw.InputError, match="inputs="):
        model_tasks(sum_over_given_axes())


@pytest.mark.slow
def test_an_operator_too_deep_to_lower_is_refused_by_name():
    def mixed_many_times(x):
        stages, k = [x], lw.reduce_axis(2)
        for _ in range(299):
            stages.append(lw.compute((2,), lambda i: lw.sum(stages[-1][(i + k) % 2], axis=k)))
        return lw.compute((2,), lambda i: sum(stage[i] + stage[1 - i] for stage in stages))

    deep = lw.register_op(mixed_many_times)
    try:
        with pytest.raises(lw.UnsupportedError, match=r"300 stages.* too deep"):
            lw.compile(g.trace(lambda x: deep(x), TensorType((2,))), records=False)
    finally:
        g.unregister("mixed_many_times")
    x = lw.placeholder((2,))
    dag = lw.ComputeDAG([x, mixed_many_times(x)])
    with pytest.raises(lw.UnsupportedError, match=r"300 stages.* too deep"):
        lw.build(dag, lw.Schedule(dag))
