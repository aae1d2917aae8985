"""`install` changes a whole process, so each of these programs has one to itself."""

import subprocess
import sys

import onnx
import pytest

from tests.support.peer import model_of

PRELUDE = """
import sys, warnings
import numpy as np
warnings.simplefilter("error", RuntimeWarning)
x = np.float32([-1, 2])
def check(session):
    assert session.loopwright_model is not None
    assert session.run(None, {"x": x})[0].tolist() == [0, 2]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    onnx.save(model_of("y = Relu(x)", "float[n] x"), folder / "m.onnx")
    onnx.save(model_of('y = RegexFullMatch<pattern="a">(x)', "string[n] x"), folder / "text.onnx")
    return folder


def run(folder, program, *command, status=0):
    (folder / "program.py").write_text(PRELUDE + program)
    done = subprocess.run(
        [sys.executable, *(command or ["program.py"])], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    return done


def test_libraries_that_were_imported_first_get_our_sessions(folder):
    program = """
import onnxruntime
from onnxruntime import InferenceSession, IOBinding
class Mine(InferenceSession):
    def __init__(self, name):
        super().__init__(f"{name}.onnx", providers=["CPUExecutionProvider"])
    def run(self, names, feed):
        return super().run(names, feed)
earlier = InferenceSession("m.onnx")

import loopwright.onnxruntime as ort
ort.install()
ort.install()
check(Mine("m"))
check(session := InferenceSession("m.onnx"))
assert isinstance(session, ort.InferenceSession)
assert isinstance(session, onnxruntime.InferenceSession)
assert earlier.loopwright_model is None
for each in (session, earlier):
    binding = IOBinding(each)
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    each.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].tolist() == each.run(None, {"x": x})[0].tolist()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert Mine("text").run(None, {"x": np.array(["a"], object)})[0].all()
assert [warning.category for warning in caught] == [ort.FallbackWarning]
"""
    run(folder, program)


def test_without_the_real_package(folder):
    program = """
sys.modules["onnxruntime"] = None  # as if it were not installed
import importlib.metadata, importlib.util
import loopwright as lw
import loopwright.onnxruntime
loopwright.onnxruntime.install()
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as errors
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

assert importlib.util.find_spec("onnxruntime")
assert ort.__version__ in [d.version for d in sys.meta_path[-1].find_distributions(
    importlib.metadata.DistributionFinder.Context(name="onnxruntime"))]
ort.set_default_logger_severity(3)
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
options.add_session_config_entry("session.intra_op.allow_spinning", "0")
check(session := InferenceSession("m.onnx", options, ort.get_available_providers()))
y, binding = ort.OrtValue.ortvalue_from_shape_and_type([2], np.float32), session.io_binding()
binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(x))
binding.bind_ortvalue_output("y", y)
session.run_with_iobinding(binding, ort.RunOptions())
assert (y.numpy().tolist(), y.shape(), y.data_type()) == ([0, 2], [2], "tensor(float)")
for error, action in [
    (errors.NoSuchFile, lambda: InferenceSession("none.onnx")),
    (errors.InvalidProtobuf, lambda: InferenceSession(b"not a model")),
    (errors.NotImplemented, lambda: InferenceSession("text.onnx")),
    (errors.InvalidArgument, lambda: session.run(None, {"x": x[None]})),
]:
    try:
        action()
        sys.exit(f"no {error}")
    except error as raised:
        assert isinstance(raised, lw.LoopwrightError)
"""
    run(folder, program)


def test_the_command_runs_a_script_and_a_second_opening_imports_no_compiler(folder):
    program = """
import onnxruntime
assert __name__ == "__main__"
check(onnxruntime.InferenceSession("m.onnx"))
heavy = "onnx", "sqlalchemy", "loopwright.graph", "loopwright.scheduler.dispatch"
print(sys.argv[1:], [name for name in heavy if name in sys.modules])
sys.exit(3)
"""
    for command in (["-m", "program"], ["program.py"], ["program.py"]):
        done = run(folder, program, "-m", "loopwright.onnxruntime", *command, "--tune", status=3)
        assert done.stdout.startswith("['--tune']")
    assert done.stdout == "['--tune'] []\n"
