"""One small model at each level of the compiler, for a fixed target, against tests/golden/.

After a change that is meant, rewrite the texts and review their diff:

    UPDATE_GOLDEN=1 pytest tests/test_golden.py
"""

import os
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as g

GOLDEN = Path(__file__).parent / "golden"
TARGET = "cpu:x86-64-v3@x86_64-unknown-linux-gnu"


def classifier(x):
    """A dense layer, and a softmax in basic operators. 13 columns leave a partial vector."""
    weight = np.arange(24 * 13, dtype=np.float32).reshape(24, 13) / 256
    scores = g.relu(x @ weight * 2 + np.ones(13, np.float32))
    e = g.exp(scores - g.max(scores, axis=1, keepdims=True))
    return e / g.sum(e, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def dumped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dump")
    module = g.trace(classifier, g.TensorType(("batch", 24)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOOPWRIGHT_DUMP", f"all:{folder}")
        lw.compile(module, target=TARGET, threads=1, records=False, dims={"batch": 8})
    return sorted(folder.iterdir())


@pytest.mark.parametrize("level", ["graph", "dag", "schedule", "loops", "bytecode"])
def test_the_text_is_unchanged(dumped, level):
    titles = {path: path.stem.split("-")[3] for path in dumped if f"-{level}-" in path.name}
    parts = [f"# {title}\n{path.read_text()}" for path, title in titles.items()]
    assert parts
    text = "\n".join(parts if level == "graph" else sorted(parts))  # kernels build in any order
    if os.environ.get("UPDATE_GOLDEN") == "1":
        (GOLDEN / f"{level}.txt").write_text(text)
    assert text == (GOLDEN / f"{level}.txt").read_text()
