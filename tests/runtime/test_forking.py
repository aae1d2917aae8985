import os
import signal
import threading
import time
import traceback
from contextlib import contextmanager

import pytest

from loopwright.runtime import forking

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
