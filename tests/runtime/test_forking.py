import os
import signal
import threading
import time
import traceback
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import pytest

import loopwright as lw
from loopwright.compute_dag import dag as dag_module
from loopwright.lowering.llvm import backend
from loopwright.runtime import forking
from loopwright.target import host_target

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")


def in_child(check):
    """The child's exit code: 0 if `check` passes, and that of SIGALRM if it hangs."""
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            check()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@contextmanager
def repeating(*steps):
    stop, started = threading.Event(), threading.Semaphore(0)

    def repeat(step):
        started.release()
        while not stop.is_set():
            step()

    threads = [threading.Thread(target=repeat, args=(step,), daemon=True) for step in steps]
    for thread in threads:
        thread.start()
        started.acquire()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def test_a_child_finds_nested_locks_free_and_their_data_whole():
    outer, inner, pair = forking.Lock(), forking.Lock(), [0, 0]

    def change():
        with inner:
            pair[0] += 1
            time.sleep(0.002)
            pair[1] += 1

    def change_within_outer():
        with outer:
            time.sleep(0.002)
            change()

    def check():
        with outer, inner:
            assert pair[0] == pair[1]

    with repeating(change, change_within_outer):
        assert [in_child(check) for _ in range(5)] == [0] * 5


def test_a_thread_may_fork_while_it_holds_a_lock():
    lock = forking.Lock()

    def check():
        with lock:
            pass

    with lock:
        assert in_child(check) == 0


def test_a_fork_waits_for_a_postponing_call():
    foreign = threading.Lock()

    @forking.postponing_fork
    def work():
        with foreign:
            time.sleep(0.002)

    def check():
        assert not foreign.locked()

    with repeating(work):
        assert [in_child(check) for _ in range(3)] == [0] * 3


def test_a_child_compiles_though_a_thread_was_inside_llvm():
    text = "".join(f"define i64 @f{n}(i64 %x) {{ ret i64 %x }}\n" for n in range(300))
    x = lw.placeholder((3,))
    dag = lw.ComputeDAG([x, lw.compute((3,), lambda i: x[i] * 2)])

    def check():
        assert lw.build(dag, records=False)(np.float32([1, 2, 3])).tolist() == [2, 4, 6]

    check()
    with repeating(lambda: backend.object_code(text, host_target())):
        assert [in_child(check) for _ in range(3)] == [0] * 3


def test_a_child_computes_a_cached_property_that_a_thread_was_computing(monkeypatch):
    class Slow:
        @cached_property
        def value(self):
            time.sleep(0.02)
            return 7

    def check():
        assert Slow().value == 7

    monkeypatch.setattr(dag_module, "Slow", Slow, raising=False)
    with repeating(check):
        assert in_child(check) == 0
