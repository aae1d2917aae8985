import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import loopwright as lw
from loopwright import graph as g
from loopwright.cuda.runtime.driver import Driver
from loopwright.graph import TensorType
from loopwright.vm import bytecode
from tests.support.compiled import instructions
from tests.support.gpu.samples import Foreign, on_gpu
from tests.support.graph.running import floats
from tests.vm.test_random_graphs import GRAPH, NUMPY, program

pytestmark = pytest.mark.usefixtures("gpu")
VECTOR, ROWS, INT = TensorType(("n",)), TensorType(("n", 12)), TensorType((), "int64")
INDICES = TensorType(("m",), "int64")
W, V = floats(12, 20), floats(20, 6)


def network(m, x):
    y = m.exp(m.tanh(x @ W) @ V)
    return y / m.sum(y, axis=1, keepdims=True)


def devices_of(model):
    return [model.program.devices[kernel.device] for kernel in model.program.kernels]


def test_a_model_is_right_at_every_size_and_after_loading(tmp_path):
    model = on_gpu(lambda x: network(g, x), ROWS, target=["cpu", "cuda"])
    assert set(devices_of(model)) == {"cuda"}
    assert not instructions(model, bytecode.Copy)
    model.save(tmp_path / "model.lwx")
    for candidate in (model, lw.load(tmp_path / "model.lwx")):
        for seed, rows in enumerate((3, 0, 70, 3, 1, 3, 70, 3, 3, 0, 0)):
            x = floats(rows, 12, seed=seed)
            assert_allclose(candidate.run([x])[0], network(np, x), atol=1e-5)
    assert all(t.calls == 1 and t.seconds > 0 for t in model.profile([floats(3, 12)], repeat=2))


@pytest.mark.parametrize(("wrap", "copies"), [(np.asarray, 2), (Foreign, 0)])
def test_a_repeated_shape_is_one_graph_launch_with_no_allocation(calls, wrap, copies):
    model, x = on_gpu(lambda x: network(g, x), ROWS), floats(9, 12)
    given = wrap(x)
    for _ in range(4):
        model.run([given])
    calls.clear()
    (result,) = model.run([given])
    assert (calls["cuGraphLaunch"], calls["cuLaunchKernel"], calls["cuMemAlloc"]) == (1, 0, 0)
    assert sum(count for name, count in calls.items() if "Memcpy" in name) == copies
    assert_allclose(result, network(np, x), atol=1e-5)


@pytest.mark.parametrize("after", ["cuStreamBeginCapture", "cuLaunchKernel"])
def test_a_capture_that_another_thread_spoils_is_tried_again_later(mock, monkeypatch, after):
    model, x, call = on_gpu(lambda x: x * 2, VECTOR), floats(9), Driver._call

    def disturbed(driver, name, *arguments):
        result = call(driver, name, *arguments)
        if name == after and not mock.calls["cuStreamEndCapture"]:
            mock.answer("cuCtxSynchronize")  # as torch.cuda.synchronize() does
        return result

    monkeypatch.setattr(Driver, "_call", disturbed)
    for scale in range(5):
        assert_array_equal(model.run([x * scale])[0], x * scale * 2)
    assert (mock.calls["cuStreamEndCapture"], mock.calls["cuGraphInstantiate"]) == (2, 1)


def test_results_on_the_gpu_are_new_and_outlive_later_calls():
    def main(x, y):
        return x, (total := x + 2 * y), total

    model, xs = on_gpu(main, VECTOR, VECTOR), [floats(7, seed=seed) for seed in range(6)]
    given = [Foreign(x)._array for x in xs]
    pairs = [(0, 0), (1, 1), (1, 2), (3, 4), (5, 5), (1, 2), (1, 2)]
    results = [model.run([given[i], given[j]]) for i, j in pairs]
    arrays = [*given, *(array for result in results for array in result)]
    assert len({array.pointer.address for array in arrays}) == len(arrays)
    for (i, j), result in zip(pairs, results, strict=True):
        assert_allclose(result, [xs[i], *[xs[i] + 2 * xs[j]] * 2], atol=1e-6)


def test_an_index_out_of_range_is_an_error_in_a_replay_too(calls):
    model = on_gpu(lambda x, at: g.take(x, at, axis=0) * 2, VECTOR, INDICES)
    x = floats(5)
    for _ in range(4):
        with pytest.raises(lw.ShapeError, match=r"index 9 .* size 5"):
            model.run([x, [1, 9]])
        assert_array_equal(model.run([x, [4, 0]])[0], x[[4, 0]] * 2)
    assert calls["cuGraphLaunch"]


def test_a_routine_runs_on_the_host_and_is_reported(caplog):
    model = on_gpu(lambda x: g.sort(x * 2, axis=0) + 1, VECTOR)
    assert devices_of(model) == ["cuda", "cpu", "cuda"]
    assert "runs on the host" in caplog.text and "sort" in caplog.text
    assert [(c.source_device, c.target_device) for c in instructions(model, bytecode.Copy)] == [
        (1, 0),
        (0, 1),
    ]
    for seed in range(4):
        x = floats(9, seed=seed)
        assert_array_equal(lw.load(model.to_bytes()).run([x])[0], np.sort(x * 2) + 1)
        assert_array_equal(model.run([Foreign(x)])[0], np.sort(x * 2) + 1)


def test_a_kernel_with_no_gpu_code_runs_on_the_host(caplog):
    model = on_gpu(lambda x: x**x, TensorType(("n",), "float64"))
    assert devices_of(model) == ["cpu"]
    assert "pow on float64" in caplog.text
    assert_allclose(model.run([x := np.arange(5.0)])[0], x**x)


def test_a_loop_counts_on_the_host_and_copies_nothing():
    def main(x, steps):
        return g.while_loop(lambda i, y: i < steps, lambda i, y: (i + 1, y * 2 + x), (0, x))[1]

    model, x = on_gpu(main, VECTOR, INT), floats(6)
    assert set(devices_of(model)) == {"cpu", "cuda"}
    assert not instructions(model, bytecode.Copy)
    for steps in (3, 0, 5, 3):
        assert_allclose(model.run([x, steps])[0], x * (2 ** (steps + 1) - 1), rtol=1e-6)


def test_a_branch_on_data_is_taken_anew_by_every_call():
    model = on_gpu(lambda x: g.if_(g.sum(x) > 0, lambda: x * 2, lambda: -x), VECTOR)
    assert [copy.nbytes for copy in instructions(model, bytecode.Copy)] == [1]
    for value, expected in ((1, 2), (1, 2), (1, 2), (-3, 3), (4, 8)):
        assert_array_equal(model.run([np.full(40, value, np.float32)])[0], np.full(40, expected))


def test_state_stays_on_the_gpu_and_survives_a_failed_call():
    total = g.state(np.ones(2, np.float32), name="total")

    def main(x, at):
        return g.assign(total, g.fetch(total) + g.take(x, at, axis=0))

    model = on_gpu(main, VECTOR, TensorType((2,), "int64"))
    x = np.arange(4, dtype=np.float32)
    assert model.program.devices[model.program.states[0].device] == "cuda"
    assert_array_equal(model.run([x, [1, 3]])[0], [2, 4])
    with pytest.raises(lw.ShapeError):
        model.run([x, [1, 4]])
    assert_array_equal(model.run([x, [2, 2]])[0], [4, 6])
    assert_array_equal(model.state["total"], [4, 6])
    model.reset()
    assert_array_equal(model.state["total"], [1, 1])


def test_marks_keep_a_kernel_on_the_host():
    model = on_gpu(lambda x: g.device_copy(g.on_device(x + 1, "cpu"), "cuda") * 2, VECTOR)
    assert devices_of(model) == ["cpu", "cuda"]
    assert_array_equal(model.run([x := floats(5)])[0], (x + 1) * 2)


def test_the_memory_limit_covers_the_gpu():
    model = on_gpu(lambda x: x * 2, VECTOR, memory_limit=4096)
    with pytest.raises(lw.ResourceError, match="memory_limit"):
        model.run([floats(2000)])
    assert_array_equal(model.run([x := floats(10)])[0], x * 2)


@pytest.mark.parametrize(
    "seed", [2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 16))]
)
def test_random_programs_agree_with_numpy(seed):
    matrix, rng = TensorType(("n", 6), "int64"), np.random.default_rng(seed)
    model = on_gpu(lambda x, y: program(GRAPH, seed, [x, y]), matrix, matrix)
    for rows, wrap in ((1, np.asarray), (5, Foreign), (19, np.asarray), (5, np.asarray)):
        sample = list(rng.integers(-4, 5, (2, rows, 6)))
        assert_array_equal(model.run([*map(wrap, sample)]), program(NUMPY, seed, sample))
