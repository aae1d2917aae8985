"""LOOPWRIGHT_DUMP: which levels it shows, and where."""

import os
import re
import subprocess
import sys

import pytest

import loopwright as lw
from loopwright import graph as g
from loopwright.graph.pipeline import prepare
from loopwright.system import dump


def test_the_graph_is_printed_after_each_pass_that_ran(monkeypatch, capsys):
    module = g.trace(lambda x: g.exp(x) / 3, g.TensorType(("n",)))
    monkeypatch.setenv("LOOPWRIGHT_DUMP", "graph, dag")
    prepared = prepare(module)
    printed = capsys.readouterr().err
    assert re.findall("=== (.*) ===", printed) == [
        "graph: as traced",
        "graph: after RecognizeIdioms",
        "dag: exp_divide",
        "graph: after make_kernels",
    ]
    assert str(module) in printed and str(prepared) in printed


@pytest.mark.parametrize("setting", ["", "llvm"])
def test_a_level_that_is_not_asked_for_is_not_even_rendered(monkeypatch, setting):
    monkeypatch.setenv("LOOPWRIGHT_DUMP", setting)
    dump.write("graph", "any", pytest.fail)
    assert dump.enabled() == bool(setting)


def test_a_child_writes_its_own_files_into_the_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("LOOPWRIGHT_DUMP", f"all:{tmp_path / 'a:b'}")
    dump.write("loops", "../kernel", lambda: "parent")
    code = "from loopwright.system import dump; dump.write('loops', '../kernel', lambda: 'child')"
    subprocess.run([sys.executable, "-c", code], check=True)
    files = {path.read_text(): path.name for path in (tmp_path / "a:b").iterdir()}
    assert set(files) == {"parent\n", "child\n"}
    assert re.fullmatch(rf"{os.getpid()}-\d+-loops-_kernel\.txt", files["parent\n"])


@pytest.mark.parametrize(
    ("setting", "message"), [("grahp", "no level 'grahp'"), (f"all:{__file__}", "cannot write")]
)
def test_a_bad_setting_is_explained(monkeypatch, setting, message):
    monkeypatch.setenv("LOOPWRIGHT_DUMP", setting)
    with pytest.raises(lw.InputError, match=message):
        dump.write("graph", "any", str)
