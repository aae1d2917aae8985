"""Backends are found by name, and each level that they make can be dumped."""

import subprocess
import sys

import numpy as np
import pytest

import loopwright as lw
from loopwright.graph import TensorType
from tests.support.compiled import compiled


def doubling(**options):
    return compiled(lambda x: x * 2, TensorType(("n",)), **options)


@pytest.mark.parametrize("target", ["cpu", ["cpu", "cuda:sm_80"]])
def test_loading_imports_gpu_code_only_for_a_gpu_and_never_the_search(target, tmp_path):
    doubling(target=target).save(path := tmp_path / "model.lwx")
    code = "import sys, loopwright as lw; lw.load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, path], text=True).split()
    assert ("loopwright.cuda" in modules) == (target != "cpu")
    assert not {"loopwright.scheduler", "loopwright.graph", "loopwright.records"} & set(modules)
    assert lw.load(path).run([np.ones(2, np.float32)])[0].tolist() == [2, 2]


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
def test_the_levels_below_the_graph_are_dumped_even_from_a_warm_cache(
    target, tmp_path, monkeypatch
):
    monkeypatch.setenv("LOOPWRIGHT_CACHE", str(tmp_path / "cache"))
    doubling(target=target)
    monkeypatch.setenv("LOOPWRIGHT_DUMP", f"all:{tmp_path / 'dump'}")
    model = doubling(target=target)
    texts = {path.name.split("-")[2]: path.read_text() for path in (tmp_path / "dump").iterdir()}
    assert "for " in texts["schedule"] and "for " in texts["loops"]
    assert model.kernels[0].native.symbol in texts["llvm"]
    assert texts["bytecode"].strip() == str(model).strip()
