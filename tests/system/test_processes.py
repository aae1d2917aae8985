"""What a child process promises, whoever uses it."""

import os
import subprocess
import sys
import time
from contextlib import closing, suppress

import psutil
import pytest

from loopwright.system.processes import CallError, ChildProcess, ChildTimeoutError

STOPPING = "from loopwright.system.process_main import STOP, note; note('begun'); STOP.wait()"


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        for _ in range(3000):
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                break
            time.sleep(0.02)
        else:
            return False
    return True


def test_a_call_is_asked_to_stop_and_killed_if_it_does_not():
    with closing(ChildProcess()) as child:
        pid, notes = child.call(os.getpid), []
        options = {"should_stop": lambda: bool(notes), "on_note": notes.append}
        child.call(exec, (STOPPING, {}), grace_seconds=60, **options)
        assert (notes, child.call(os.getpid)) == (["begun"], pid)
        with pytest.raises(ChildTimeoutError, match="did not stop"):
            child.call(time.sleep, (600,), **options)
        assert has_ended(pid)


def test_an_untrusted_child_can_return_only_json():
    with closing(ChildProcess(trusted=False)) as child:
        assert child.call(divmod, (7, 2)) == [3, 1]
        with pytest.raises(CallError, match="not JSON serializable"):
            child.call(object)


def test_closing_ends_the_descendants_too():
    with closing(ChildProcess()) as child:
        pid = child.call(os.posix_spawnp, ("sleep", ["sleep", "600"], {}))
    assert has_ended(pid)


def test_a_busy_child_cleans_up_and_ends_though_a_fork_of_its_dead_parent_lives(tmp_path):
    script = """
import functools, os, sys, time
from loopwright.system.processes import ChildProcess
child = ChildProcess(cleanup=functools.partial(os.mkdir, sys.argv[1]))
pid = child.call(os.getpid)
child.submit(time.sleep, (600,))
if os.fork():
    print(pid, flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / "done"], **pipes) as parent:
        pid = int(parent.stdout.readline())
        parent.kill()
        assert has_ended(pid)
    assert (tmp_path / "done").exists()
