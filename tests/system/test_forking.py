import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import onnx.parser
import pytest

import loopwright as lw
from loopwright import graph as g
from loopwright.compute_dag import dag as dag_module
from loopwright.lowering.llvm import codegen
from loopwright.system import forking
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
    with repeating(lambda: codegen.object_code(text, host_target())):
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


@pytest.mark.parametrize("executor", ["vm", "debug"])
def test_a_child_gets_the_state_of_a_whole_call(executor):
    first, second = (g.state(np.zeros(1 << 18, np.float32), name=name) for name in "ab")

    def step(x):
        a = g.assign(first, g.fetch(first) + x)
        return g.max(g.abs(a - g.assign(second, g.fetch(second) + x + 0 * g.tanh(a))))

    module = g.trace(step, g.TensorType(()))
    model = lw.compile(module, records=False, threads=2, executor=executor)

    def check():
        assert model.run([1])[0] == 0
        assert np.array_equal(*model.state.values())
        model.reset()

    with repeating(lambda: model.run([1]), lambda: model.profile([1], repeat=2)):
        assert [in_child(check) for _ in range(5)] == [0] * 5


def test_a_child_draws_random_numbers():
    source = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 17]> noise (float[n] x) => (float[n] y)'
        "{ y = RandomUniformLike(x) }"
    )
    model, x = lw.compile(source, records=False), np.zeros(1 << 18, np.float32)

    def check():
        assert model.run([x])[0].mean() == pytest.approx(0.5, abs=0.01)

    with repeating(check):
        assert [in_child(check) for _ in range(3)] == [0] * 3


USE_OF_A_LOADED_MODEL = """
import contextlib, sys, numpy as np, loopwright as lw
model, error = lw.load(sys.argv[1]), lw.InputError
before = set(sys.modules)
for x in ([1, 2], np.ones(2, np.float16), np.ones(4, np.float32)[::2], np.ones(2), "text"):
    with contextlib.suppress(error):
        model.run({"x": x})
model.profile([[1, 2]], repeat=1), model.state, model.reset(), model.to_bytes()
assert set(sys.modules) == before, set(sys.modules) - before
"""


def test_using_a_model_imports_nothing(tmp_path):
    """Python locks a module while it is imported, and a child would inherit that lock."""
    total = g.state(np.zeros(2, np.float32))
    module = g.trace(lambda x: g.assign(total, g.fetch(total) + x), g.TensorType((2,)))
    lw.compile(module, records=False).save(tmp_path / "m.lwx")
    subprocess.run([sys.executable, "-c", USE_OF_A_LOADED_MODEL, tmp_path / "m.lwx"], check=True)


FORK_DURING_THE_FIRST_COMPILE = """
import os, signal, sys, threading, time, loopwright as lw
compile = lambda: lw.compile(open(sys.argv[1], "rb").read())
threading.Thread(target=compile).start()
while "onnx" not in sys.modules:
    time.sleep(0.001)
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(60)
os._exit(int(compile().run([[-1, 2]])[0].tolist() != [0, 2]))
"""


def test_a_child_compiles_though_a_thread_was_importing_the_compiler(tmp_path):
    text = '<ir_version: 9, opset_import: ["" : 17]> m (float[n] x) => (float[n] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "m.onnx")
    subprocess.run([sys.executable, "-c", FORK_DURING_THE_FIRST_COMPILE, path], check=True)
