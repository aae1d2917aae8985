"""Real kernels in real worker processes."""

from dataclasses import replace

import numpy as np
import pytest

import loopwright as lw
from loopwright.scheduler.measure.bench import Problem
from loopwright.scheduler.measure.measurer import Measurer
from loopwright.scheduler.measure.timing import TimingLimits
from loopwright.scheduler.measure.weights import WeightRing
from loopwright.target import host_target
from tests.support.workloads import attention, convolution, dense, elementwise


@pytest.fixture(scope="module")
def measurer():
    with Measurer(host_target(), 1) as started:
        yield started


def verdict(measurer, dag, schedule, sizes=()):
    (binary,) = measurer.compile([schedule])
    # The schedule of one DAG poses as a miscompiled kernel of another.
    binary = (
        replace(binary, schedule_json=lw.Schedule(dag).to_json())
        if schedule.dag is not dag
        else binary
    )
    return measurer.check(Problem(dag.to_json(), sizes, 1), binary, 1)


def gather():
    table = lw.placeholder((9, 4), name="table", constant=True)
    ids = lw.placeholder((30,), "int64", name="ids")
    return lw.ComputeDAG([table, ids, lw.compute((30, 4), lambda i, j: table[ids[i] + 3, j])])


RIGHT = {
    "dense": dense(7, 300, 37),
    "attention": attention(2, 19, 8),
    "logarithm": elementwise((100,), lw.log),
    "half": elementwise((100,), lambda x: lw.exp(x) * x, "float16"),
    "shifted indices": gather(),
}


@pytest.mark.parametrize("name", RIGHT)
def test_right_kernels_pass(measurer, name):
    dag = RIGHT[name]
    for schedule in lw.sample_schedules(dag, 2):
        assert verdict(measurer, dag, schedule) is None


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize("channels", [3, 256])
def test_winograd_passes(measurer, tile, channels):
    dag = convolution(9, channels, 8)
    assert verdict(measurer, dag, lw.Schedule(dag).winograd("y", tile)) is None


@pytest.mark.parametrize(
    ("length", "step", "message"),
    [(100, 1.001, "wrong result"), (99, 1.0, "y[99] is nan"), (101, 1.0, "outside its arrays")],
)
def test_wrong_kernels_are_caught(measurer, length, step, message):
    x = lw.placeholder((100,), name="x")
    right, wrong = (
        lw.ComputeDAG([x, lw.compute((n,), lambda i, by=by: x[lw.minimum(i, 99)] + by, "y")])
        for n, by in ((100, 1.0), (length, step))
    )
    assert message in verdict(measurer, right, lw.Schedule(wrong)).message
    assert verdict(measurer, right, lw.Schedule(right)) is None


def test_arrays_beyond_the_machines_memory_are_refused(measurer):
    dag = elementwise((lw.dim("n"),), lambda x: x + 1.0)
    assert verdict(measurer, dag, lw.Schedule(dag), (2**45,)).kind == "resources"


def test_cold_weights_come_round_only_after_the_whole_footprint():
    ring = WeightRing()
    assert ring.starts(1 << 16, 1 << 20).tolist() == list(range(0, 1 << 20, 1 << 16))
    assert [ring.take(count, 1 << 16, 16) for count in (10, 5, 2, 1)] == [0, 10, 15, 1]
    assert ring.take(1, 1 << 15, 32) == 4  # a kernel with smaller weights goes on from there
    assert np.isfinite(ring.memory.view(np.float32)).all()


def test_interleaved_timing_with_cold_weights_times_every_kernel(measurer):
    dag = dense(2, 128, 128)
    binaries = measurer.compile(lw.sample_schedules(dag, 3))
    problem = Problem(dag.to_json(), (), 1, footprint=4 << 20)
    timings = measurer.time_interleaved(
        problem, binaries, TimingLimits(0, 5, 5, drop_losers=False), 1
    )
    assert [len(samples) for samples in timings.samples] == [5, 5, 5]
