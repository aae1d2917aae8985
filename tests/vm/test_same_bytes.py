"""The same model, records, target and thread count give the same file, however it is compiled."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest

import loopwright as lw
from tests.support.peer import model_of, values

OPTIONS = {"records": False, "threads": 2, "target": "cpu:x86-64-v3"}
BODY = """
    c = Conv<pads = [1, 1, 1, 1]>(image, filters)  r = Relu(c)  rows = Reshape(r, shape)
    q = MatMul(rows, a)  k = MatMul(rows, b)  t = Transpose<perm = [0, 2, 1]>(k)
    s = MatMul(q, t)  p = Softmax(s)  mixed = Add(p, mask)  y, places = TopK(mixed, two)
"""


@pytest.mark.slow
def test_hash_seeds_threads_and_the_cache_change_no_byte(tmp_path, monkeypatch):
    weights = {"filters": values((4, 3, 3, 3)), "a": values((16, 8)), "b": values((16, 8), seed=1)}
    inputs = "float[n, 3, 4, 4] image, float[m, 1, j] mask"
    model = model_of(BODY, inputs, "y places", shape=[0, 4, 16], two=[2], **weights)
    onnx.save(model, source := tmp_path / "model.onnx")

    monkeypatch.setenv("LOOPWRIGHT_CACHE", str(tmp_path / "cache"))
    script = f"import loopwright as lw; lw.compile('model.onnx', **{OPTIONS}).save('cold.lwx')"
    environment = os.environ | {"PYTHONHASHSEED": "7", "LOOPWRIGHT_THREADS": "1"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    cold = (tmp_path / "cold.lwx").read_bytes()

    def same(_=None):
        return lw.compile(source, **OPTIONS).to_bytes() == cold

    assert same(), "from a warm cache"
    monkeypatch.setenv("LOOPWRIGHT_CACHE", "off")
    with ThreadPoolExecutor(2) as threads:
        assert all(threads.map(same, range(2))), "in two threads at once, with no cache"
