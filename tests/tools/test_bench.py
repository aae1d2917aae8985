"""The harness's method, with engines whose behaviour is known."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw
from loopwright.tools.bench import (
    EngineProcess,
    Timings,
    interleave,
    relative_error,
    replay_traffic,
)
from loopwright.tools.samples import samples_for
from loopwright.vm.program import Port, TensorSpec

ENGINE = """
import os

def open_model(path, threads, name="a"):
    print("libraries print")
    log = open(path, "a", buffering=1)

    def run(feeds):
        if feeds["x"] < 0:
            os._exit(9)
        log.write(f"{name}{feeds['x']}\\n")
        return [os.getpid(), 6 // int(feeds["x"])]

    return run
"""

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture
def engine(tmp_path):
    (script := tmp_path / "engine.py").write_text(ENGINE)
    with contextlib.ExitStack() as stack:

        def start(name, inputs):
            made = stack.enter_context(EngineProcess(str(script), tmp_path / "log", 1, name=name))
            made.feed([{"x": np.array(x)} for x in inputs])
            return made

        yield start


def reaches_state(pid, states):
    for _ in range(3000):
        try:
            state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        except OSError:
            state = "X"
        if state in states:
            return True
        time.sleep(0.02)
    return False


@on_linux
def test_an_engine_is_stopped_between_requests_and_gone_afterwards(engine):
    one = engine("a", [2])
    pid, answer = one.outputs()
    assert answer == 3
    assert reaches_state(pid, "T")
    assert one.peak_bytes() > 10**6
    one.close()
    assert reaches_state(pid, "X")


@on_linux
def test_a_stopped_engine_does_not_outlive_a_killed_parent(tmp_path):
    (tmp_path / "engine.py").write_text(ENGINE)
    code = (
        "from loopwright.tools.bench import EngineProcess; "
        "c = EngineProcess('engine.py', 'log', 1); c.feed([{'x': 1}]); "
        "print(c.outputs()[0], flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    options = {"cwd": tmp_path, "env": os.environ | {"TMPDIR": str(tmp_path)}, **pipes}
    with subprocess.Popen(
        [sys.executable, "-c", code], start_new_session=True, **options
    ) as parent:
        pid = int(parent.stdout.readline())
        assert reaches_state(pid, "T")
        parent.send_signal(signal.SIGKILL)
    assert reaches_state(pid, "XZ")


def test_turns_rotate_and_traffic_is_served_once(engine, tmp_path):
    both = {name: engine(name, [1, 2, 3]) for name in "ab"}
    times = replay_traffic(both, [2, 0, 1], per_turn=2)
    assert (tmp_path / "log").read_text().split() == ["a3", "a1", "b3", "b1", "b2", "a2"]
    assert [len(found) for found in times.values()] == [3, 3]
    timings = interleave(both, rounds=3, seconds=0)
    calls = (tmp_path / "log").read_text().split()[6:]
    assert "".join(call[0] for call in calls[::4]) == "ab" + "ab" + "ba" + "ab"
    assert [len(found) for found in timings.rounds.values()] == [3, 3]


def test_a_peer_that_fails_or_dies_is_reported(engine):
    one = engine("a", [0, -1])
    with pytest.raises(lw.UnsupportedError, match="ZeroDivisionError"):
        one.outputs(0)
    with pytest.raises(lw.UnsupportedError, match="ended with status 9"):
        one.outputs(1)


def test_speed_is_compared_within_rounds():
    timings = Timings({"ours": [1, 3, 5], "slow": [9, 9, 9], "fast": [2, 6, 4]})
    assert timings.fastest(["slow", "fast"]) == "fast"
    assert timings.speedup("ours", "fast") == 2


def test_errors_are_relative_and_never_hide_a_nan():
    right = np.array([100, 0, np.nan, -np.inf])
    assert relative_error([right + np.array([0, 1, 0, 0])], [right]) == 0.01
    assert relative_error([np.array([100, np.nan, np.nan, -np.inf])], [right]) == np.inf
    assert relative_error([np.array([100, 0, 0, -np.inf])], [right]) == np.inf
    assert relative_error([right[None]], [right]) == relative_error([], [right]) == np.inf
    assert relative_error([np.zeros(0)], [np.zeros(0)]) == 0


def test_made_up_inputs_follow_formulas():
    shapes = {"new": ("batch", "seq"), "old": ("past", 2), "mask": ("past + seq",)}
    ports = [Port(name, TensorSpec("int64", shape)) for name, shape in shapes.items()]
    found = samples_for(ports, {"seq": [1, 3], "past": 4}, None)
    assert [[x.shape for x in sample.feeds.values()] for sample in found] == [
        [(1, 1), (4, 2), (5,)],
        [(1, 3), (4, 2), (7,)],
    ]
