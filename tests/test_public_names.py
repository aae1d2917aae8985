"""What editors, type checkers and `import *` see of the package."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import loopwright as lw

ROOT = Path(__file__).parents[1]


def test_every_listed_name_loads():
    assert {"compile", "tune", "graph", "onnx_backend"} <= set(dir(lw))
    assert all(getattr(lw, name) is not None for name in dir(lw))
    assert not hasattr(lw, "compiel")


@pytest.mark.parametrize("package", [lw, lw.graph])
def test_a_star_import_brings_only_functions_and_classes(package):
    assert {"sum", "register_op"} <= set(package.__all__)
    assert all(callable(getattr(package, name)) for name in package.__all__)


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, loopwright; assert not {'numpy', 'onnx', 'llvmlite'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_a_type_checker_sees_every_name_and_real_signatures(tmp_path):
    lines = ["import loopwright as lw"]
    lines += [f"lw.{name}" for name in lw.__all__]
    lines += [f"lw.graph.{name}" for name in lw.graph.__all__]
    lines += [f"reveal_type(lw.{name})" for name in ("compile", "tune", "graph.trace")]
    lines += ["lw.compile('model.onnx', thred=1)", "lw.graph.trce"]
    (script := tmp_path / "use.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", script]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout

    compile_, tune, trace = re.findall(r'Revealed type is "(.*)"', report)
    assert "opt_level: int" in compile_
    assert "trials: int" in tune
    assert re.search(r"-> loopwright\.graph\..*Module$", trace)
    keyword, name = re.findall("error: (.*)", report)
    assert '"thred"' in keyword
    assert '"trce"' in name
