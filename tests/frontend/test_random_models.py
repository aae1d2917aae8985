"""Random ONNX models of many operators agree with onnxruntime at several sizes.

LOOPWRIGHT_RANDOM_MODELS=2000 runs the long mode.
"""

import os

import onnx
import pytest

import loopwright as lw
from tests.support.onnx.random_models import disagreement, grow

QUICK = 6
COUNT = int(os.environ.get("LOOPWRIGHT_RANDOM_MODELS", "40"))


def _versions(model, seed, folder):
    compiled = lw.compile(model, records=False, executor="debug" if seed % 3 == 2 else "vm")
    yield compiled
    if seed % 3 == 0:  # its kernels now come from the cache
        lw.compile(model, records=False).save(folder / "model.lwx")
        yield lw.load(folder / "model.lwx")


@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK)) for seed in range(COUNT)],
)
def test_a_random_model_agrees_with_onnxruntime(seed, tmp_path):
    growth, outputs = grow(seed)
    model = growth.model(outputs)
    for compiled in _versions(model, seed, tmp_path):
        for sample in growth.live:
            found = disagreement(outputs, sample, compiled.run(growth.feeds(sample)))
            assert found is None, f"sample {sample} of\n{onnx.printer.to_text(model)}"
