import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from loopwright.errors import ShapeError
from loopwright.runtime import buffers, pool
from loopwright.runtime.function import LoadedFunction
from tests.support.handmade_functions import DOUBLE, VISIT, N, native


@pytest.fixture(scope="module")
def visit():
    return native("visit", VISIT)


def run_visit(function, count):
    visits, workers = np.zeros(count, np.int64), np.full(count, -1)
    function([visits, workers], [count])
    assert (visits == 1).all()
    assert ((workers >= 0) & (workers < function.threads)).all()
    return set(workers.tolist())


def wait_for_a_worker(function):
    deadline = time.monotonic() + 60
    while run_visit(function, 200_000) == {0}:
        assert time.monotonic() < deadline, "no worker ever took part"


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
def test_every_index_is_visited_once(visit, threads):
    function = LoadedFunction(visit, threads)
    for count in [*range(20), 1000, 100_003]:
        run_visit(function, count)


def test_workers_take_part_again_after_sleeping(visit):
    function = LoadedFunction(visit, 2)
    for _ in range(3):
        wait_for_a_worker(function)
        time.sleep(pool.SPIN_NANOSECONDS / 1e9 * 20)


def test_many_short_loops_lose_no_index(visit):
    visits, workers = np.zeros(7, np.int64), np.zeros(7, np.int64)
    LoadedFunction(visit, 3).bind([visits, workers], [7]).time(20_000)
    assert (visits == 20_000).all()


def test_python_threads_share_the_pool(visit):
    function = LoadedFunction(visit, 2)
    with ThreadPoolExecutor(8) as callers:
        list(callers.map(lambda n: run_visit(function, 37 * n), range(400)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_workers_of_its_own(visit):
    function = LoadedFunction(visit, 2)
    wait_for_a_worker(function)
    if (child := os.fork()) == 0:
        signal.alarm(90)
        try:
            wait_for_a_worker(function)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_failure_shows_its_values_and_leaves_the_function_usable():
    function = LoadedFunction(native("twice", DOUBLE, N * 8), 2)
    x, y = np.arange(50_000), np.zeros(50_000, np.int64)
    x[49_000] = -7
    with pytest.raises(ShapeError, match="element 49000 is -7"):
        function([x, y], [x.size])
    x[49_000] = 7
    function([x, y], [x.size])
    np.testing.assert_array_equal(y, x * 2)


def test_timed_runs_move_through_their_memory_in_turn(visit):
    visits = np.zeros((3, 3), np.int64)
    call = LoadedFunction(visit, 1).bind([visits[0], np.zeros(3, np.int64)], [3])
    call.rotate([0], np.arange(3) * visits.strides[0])
    assert call.time(4) > 0
    call.time(1, turn=4)
    assert visits.tolist() == [[2] * 3, [2] * 3, [1] * 3]


def test_guards_notice_one_element_too_many():
    x = np.arange(6)
    for workspace, length, intact in [(48, 6, (True, True)), (40, 5, (False, False))]:
        y = buffers.Guarded((length,), "int64")
        function = LoadedFunction(native("twice", DOUBLE, workspace), 1)
        call = function.bind([x, y.array], [6], guarded=True)
        call()
        assert (y.intact(), call.workspace_intact()) == intact


def test_a_bound_call_keeps_its_code_loaded(visit):
    function = LoadedFunction(visit, 1)
    arrays = [np.zeros(2, np.int64), np.zeros(2, np.int64)]
    call = function.bind(arrays, [2])
    del function
    call()
    assert arrays[0].tolist() == [1, 1]
