"""lw.tune, lw.measure and their companions, from end to end."""

import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest

import loopwright as lw
from loopwright.api.tuning import work_of
from loopwright.records import open_records
from loopwright.scheduler.task import Task
from loopwright.target import host_target
from tests.support.workloads import convolution, dense, elementwise

DAG = dense(lw.dim("m"), 40, 24)


def test_a_tuned_kernel_is_right_at_sizes_that_were_never_measured(tmp_path):
    records, seen = tmp_path / "new.db", []
    result = lw.tune(DAG, trials=6, dims={"m": [1, 32]}, records=records, progress=seen.append)
    assert (result.trials, result.failures) == (6, ())
    assert result.dims == ({"m": 1}, {"m": 32})
    assert 0 < seen[0].trials < seen[-1].trials
    rng = np.random.default_rng(0)
    w = rng.standard_normal((40, 24), np.float32)
    kernel = lw.build(DAG, constants={"w": w}, records=records)
    assert (kernel.source, kernel.schedule) == ("tuned", result.schedule)
    for rows in (0, 1, 5, 77):
        x = rng.standard_normal((rows, 40), np.float32)
        np.testing.assert_allclose(kernel(x), x @ w, atol=1e-4)


def test_every_kernel_of_a_tuned_model_is_found_by_another_process(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        net (float[batch, rows, 16] x) => (float[batch, rows, 8] y) {
            hidden = MatMul(x, w)  scores = Relu(hidden)  y = Softmax<axis=-1>(scores)
        }""")
    weights = np.random.default_rng(0).standard_normal((16, 8), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, path := tmp_path / "net.onnx")
    result = lw.tune(path, trials=4, dims={"rows": 12}, records=tmp_path / "r.db")
    assert result.defaulted_dims == {"batch": 1}
    assert result.latency_seconds > 0
    script = "import loopwright as lw; lw.compile('net.onnx', records='r.db', require='tuned')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_one_element_exhausts_its_space():
    result = lw.tune(elementwise((1,), lambda x: x + 1.0), trials=1000, records=False)
    assert result.exhausted
    assert result.trials < 5


@pytest.mark.slow
def test_ctrl_c_in_a_script_without_a_main_guard_keeps_the_records(tmp_path):
    script = (
        "import sys, loopwright as lw\n"
        "from tests.support.workloads import dense\n"
        "lw.tune(dense(64, 64, 64), seconds=300, records=sys.argv[1],\n"
        "        progress=lambda result: print(result.trials, flush=True))"
    )
    command = [sys.executable, "-c", script, tmp_path / "r.db"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        reported = next(count for count in map(int, process.stdout) if count > 2)
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=120)[1]
    with open_records(tmp_path / "r.db") as store:
        assert len(list(store.find())) >= reported
        assert len(store.bests()) == 1


def test_a_budget_too_short_for_any_trial_is_no_error():
    result = lw.tune(DAG, seconds=0.001, records=False)
    assert (result.trials, result.stopped, result.schedule) == (0, "seconds", None)


def test_sample_inputs_give_the_sizes():
    samples = [{"x": np.zeros((rows, 40), np.float32)} for rows in (9, 3)]
    (task,) = work_of(DAG, inputs=samples).tasks
    assert Task.from_json(task.to_json()).points == ((3,), (9,))
    assert work_of(DAG, inputs=[samples[0]["x"]]).tasks[0].points == ((9,),)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"seconds": bad}, "seconds must be") for bad in (0, -1, float("nan"), "5")],
        *[({"trials": bad}, "trials must be") for bad in (0, 1.5, True)],
        ({"dims": {"n": 3}}, "unknown dimension 'n'"),
        ({"dims": {"m": 3}, "inputs": {}}, "either dims or inputs"),
        ({"inputs": {"z": np.zeros(3)}}, "no input 'z'"),
        ({"initial": ["split"]}, "takes lw.Schedule"),
        ({"initial": lw.Schedule(dense(2, 2, 2))}, "another computation"),
        ({"seed": "a"}, "seed must be"),
        ({"progress": True}, "progress takes"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(lw.InputError, match=message):
        lw.tune(DAG, records=False, **options)


def test_another_architecture_cannot_be_tuned_here():
    other = "cpu:neoverse-n1" if host_target().architecture == "x86_64" else "cpu:haswell"
    with pytest.raises(lw.UnsupportedError, match="URL of a service"):
        lw.tune(DAG, target=other, records=False)


def test_measure_times_each_schedule_at_each_size():
    schedules = [lw.Schedule(DAG), lw.sketches(DAG)[0]]
    timings = lw.measure(DAG, schedules, dims={"m": [8, 2]}, seconds=0.02)
    expected = [(schedule, {"m": m}) for m in (8, 2) for schedule in schedules]
    assert [(timing.schedule, timing.dims) for timing in timings] == expected
    assert all(t.seconds > 0 and t.spread >= 0 and t.samples >= 3 for t in timings)


def test_samples_are_seeded_and_distinct():
    samples = lw.sample_schedules(DAG, 20, seed=1)
    assert len(set(samples)) == 20
    assert samples == lw.sample_schedules(DAG, 20, seed=1) != lw.sample_schedules(DAG, 20, seed=2)
    assert len(lw.sample_schedules(elementwise((1,), lambda x: -x), 20)) == 20


def test_sketches_follow_the_winograd_switch():
    dag = convolution(16, 32, 32)
    assert any(sketch.uses_winograd for sketch in lw.sketches(dag))
    assert not any(sketch.uses_winograd for sketch in lw.sketches(dag, winograd=False))
