"""Worker processes, and the lock that they work under."""

import os
import subprocess
import sys
import time
from collections import Counter

import pytest

import loopwright as lw
from loopwright.scheduler.measure.measurer import Failure, Measurer
from loopwright.system.processes import MAX_COMPILES
from loopwright.system.timing_lock import machine_lock
from loopwright.target import host_target


@pytest.fixture(scope="module")
def call():
    measurer = Measurer(host_target(), 1)
    yield lambda function, *args, limit=60: measurer._run(function, args, limit, measurer._timer)
    measurer.close()


def test_errors_keep_their_cause_and_their_kind(call):
    bug = call(divmod, 1, 0)
    assert bug.kind == "bug"
    assert "ZeroDivisionError" in bug.message
    assert call(lw.dim, "").kind == "input"


def test_a_crash_or_a_hang_costs_one_call(call):
    first = call(os.getpid)
    crash = call(os.abort)
    assert crash.kind == "bug"
    assert "Abort" in crash.message
    assert call(time.sleep, 600, limit=0.2) == Failure("timeout", "it did not finish within 0.2 s")
    assert call(os.getpid) not in (first, os.getpid())


def test_a_process_is_replaced_before_its_leaks_add_up(call):
    served = Counter(call(os.getpid) for _ in range(2 * MAX_COMPILES))
    assert max(served.values()) == MAX_COMPILES


class GaveUp(Exception):
    pass


def give_up():
    raise GaveUp


def test_the_lock_excludes_another_process_until_that_dies(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_LOCK", str(tmp_path / "lock"))
    script = (
        "from loopwright.system.timing_lock import machine_lock\n"
        "with machine_lock(): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(GaveUp), machine_lock(give_up):
            pass
        holder.kill()
    with machine_lock(give_up):
        pass


def test_a_lock_that_cannot_be_opened_names_the_setting(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_LOCK", str(tmp_path / "missing" / "lock"))
    with pytest.raises(lw.ResourceError, match="LOOPWRIGHT_LOCK"), machine_lock():
        pass
