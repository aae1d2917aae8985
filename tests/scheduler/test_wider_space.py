"""The decisions that no default takes: each changes the loops, and none the result."""

import numpy as np
import pytest

import loopwright as lw
from loopwright.compute_dag.evaluate import evaluate
from loopwright.loop_state.loops import LoopKind
from loopwright.loop_state.resolved import resolve
from loopwright.scheduler.rules.space import Space
from loopwright.scheduler.search.task_state import Setting, SizeState
from loopwright.scheduler.task import Task
from loopwright.target import resolve_target
from loopwright.tools import workloads as w
from tests.scheduler.test_rules import arrays_for
from tests.support.execution import Runner

TARGET = resolve_target("cpu:x86-64-v3")


def departing(dag, base, change, threads=2, **sizes):
    space = Space(dag, TARGET, threads, sizes)
    candidate = space.realize(base | change)
    assert change.items() <= candidate.values.items()
    assert candidate.schedule.steps != space.realize(base).schedule.steps
    return candidate.schedule


def assert_multiplies(schedule, **sizes):
    x, weights, *bias = arrays = arrays_for(schedule.dag, **sizes)
    want = x.astype(np.float64) @ weights + sum(bias)
    np.testing.assert_allclose(Runner(schedule)(*arrays)[0], want, atol=2e-4)


@pytest.mark.parametrize("order", [2, 5])
def test_the_loops_of_a_sum_can_be_permuted(order):
    dag = w.conv2d(5, 9, 11, 13, stride=2, padding=1)
    schedule = departing(dag, {}, {"contraction0.sum_order": order})
    arrays = arrays_for(dag)
    np.testing.assert_allclose(Runner(schedule)(*arrays)[0], evaluate(dag, arrays)[0], atol=1e-5)


@pytest.mark.parametrize("place", ["depth", "panel"])
def test_a_panel_can_take_its_depth_blocks_in_turn(place):
    base = {"contraction0.depth": 104, "contraction0.panels": 3, "contraction0.pack1": place}
    assert_multiplies(departing(w.matmul(21, 150, 301), base, {"contraction0.depth_inside": True}))


def test_blocks_can_go_through_a_large_operand_in_bands():
    dag = w.dense(lw.dim("m"), 250, 301)
    base = {"contraction0.block0": 4, "contraction0.columns_first": True}
    schedule = departing(dag, base, {"map0.band": 4}, m=250)
    for rows in (1, 250, 333):
        assert_multiplies(schedule, m=rows)


def test_a_kernel_can_keep_to_fewer_threads():
    schedule = departing(w.dense(lw.dim("m"), 250, 40), {}, {"map0.tasks": 2}, threads=8, m=100)
    loops = [loop for stage in resolve(schedule, {"m": 100}).values() for loop in stage.loops]
    assert [loop.extent for loop in loops if loop.kind is LoopKind.PARALLEL] == [2]
    for rows in (1, 100, 333):
        assert_multiplies(schedule, m=rows)


@pytest.mark.parametrize("make", [w.matmul, w.dense])
def test_a_deep_product_with_few_results_can_split_its_sum(make):
    assert_multiplies(departing(make(9, 20, 1100), {}, {"contraction0.rfactor": True}))


def test_the_tiles_on_offer_reach_beyond_the_estimate_s_favourites():
    space = Space(w.dense(128, 768, 768), resolve_target("cpu:znver5"), 2, {})
    assert {"4x4", "8x2", "14x2", "3x7"} <= {
        *space.realize({}).decisions["contraction0.registers"].options
    }


def test_fewer_threads_are_tried_only_where_a_kernel_is_short():
    def serial_is_wasteful(size):
        task = Task.of(w.matmul(size, size, size), [{}])
        state = SizeState(task, 0, Setting(resolve_target("cpu:znver3"), 2))
        assert not state.wastes_threads(state.default)
        return state.wastes_threads(state.space.realize({"contraction0.parallel": False}).schedule)

    assert serial_is_wasteful(512) and not serial_is_wasteful(48)
