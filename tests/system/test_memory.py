"""What is given back after linking stays usable."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as g


def llvm_kilobytes():
    mappings = Path("/proc/self/smaps").read_text()
    return sum(map(int, re.findall(r"libllvmlite\.so\n(?:.*\n)*?Rss: +(\d+)", mappings)))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_loading_leaves_little_of_llvm_resident_and_llvm_working(monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_CACHE", "off")
    for factor in (2, 3):
        module = g.trace(lambda x, factor=factor: x * factor, g.TensorType(("n",)))
        data = lw.compile(module, records=False).to_bytes()
        before = llvm_kilobytes()
        model = lw.load(data)
        assert llvm_kilobytes() < before / 2
        assert model.run([np.float32([1, 2])])[0].tolist() == [factor, 2 * factor]
