import os
import sys

import pytest
from numpy.testing import assert_allclose

import loopwright as lw
from loopwright import graph as g
from loopwright.cuda.timing import GpuBench
from loopwright.errors import InternalError
from loopwright.scheduler.measure.bench import Problem
from loopwright.scheduler.measure.binary import build
from loopwright.target import resolve_target
from tests.support.gpu.samples import matmul
from tests.support.graph.running import floats

pytestmark = pytest.mark.usefixtures("gpu")
A, B = floats(8, 24), floats(24, 20)


def test_schedules_are_checked_and_timed():
    dag = matmul(constant=True)
    schedules = lw.sample_schedules(dag, 2, dims={"n": 8}, target="cuda")
    timings = lw.measure(dag, schedules, {"n": 8}, target="cuda", seconds=0.1)
    assert [0 < timing.seconds < 1 for timing in timings] == [True, True]


def test_a_wrong_kernel_fails_its_check():
    x = lw.placeholder((40,), name="x")
    right, wrong = (lw.ComputeDAG([x, lw.compute((40,), lambda i: x[i] * n)]) for n in (2, 3))  # noqa: B023
    schedule = lw.build(wrong, target="cuda", records=False).schedule
    binary = build(wrong.to_json(), schedule.to_json(), resolve_target("cuda"))
    GpuBench(Problem(wrong.to_json(), (), 1)).check(binary)
    with pytest.raises(InternalError, match="wrong result"):
        GpuBench(Problem(right.to_json(), (), 1)).check(binary)


def test_tuning_outlives_a_fault_and_its_records_ignore_the_hosts_threads(
    mock, monkeypatch, tmp_path
):
    from tests.support.gpu.mock_driver import FAULT_FILE

    (fault := tmp_path / "fault").touch()
    monkeypatch.setenv(FAULT_FILE, str(fault))
    result = lw.tune(dag := matmul(), dims={"n": 8}, target="cuda", trials=4, threads=2)
    assert ["ILLEGAL_ADDRESS" in failure for failure in result.failures] == [True]
    kernel = lw.build(dag, dims={"n": 8}, target="cuda", threads=1)
    assert kernel.source == "tuned"
    assert_allclose(kernel(A, B), A @ B, atol=1e-4)


@pytest.mark.slow
def test_a_tuned_model_has_a_record_for_each_kernel_on_the_gpu():
    def main(x):
        return g.sort(g.tanh(x @ B), axis=1) * 2

    module = g.trace(main, g.TensorType(("n", 24)))
    assert not lw.tune(module, dims={"n": 8}, target="cuda", trials=24).failures
    model = lw.compile(module, dims={"n": 8}, target="cuda", require="tuned")
    assert_allclose(model.run([A])[0], lw.compile(module).run([A])[0], atol=1e-4)


@pytest.mark.slow
def test_a_worker_for_the_gpu_takes_its_jobs_from_a_service(tmp_path):
    pytest.importorskip("dbos")
    from tests.support.service.harness import Server, Worker

    records, target = tmp_path / "records.db", resolve_target("cuda").name
    path = os.pathsep.join(sys.path)  # with the mock's start-up folder, if that is in use
    with Worker(records, target="cuda", PYTHONPATH=path), Server(records) as server:
        assert server.await_workers(1)[0]["target"] == target
        settings = {"dims": {"n": 8}, "target": target, "threads": 2, "records": server.url}
        result = lw.tune(dag := matmul(), trials=3, **settings)
        assert result.trials == 3 and result.kernels[0].schedule is not None
        kernel = lw.build(dag, **settings)
    assert kernel.source == "tuned"
    assert_allclose(kernel(A, B), A @ B, atol=1e-4)
