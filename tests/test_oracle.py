"""The float64 oracle of the real models computes what onnxruntime does, and finds a fault."""

import numpy as np
import pytest

from benchmarks.oracle import Oracle, faults
from tests.support.peer import feeds_for, model_of, session_of, values


def audited(model):
    oracle, feeds = Oracle(model), feeds_for(model)
    return oracle, feeds, session_of(oracle.exposed).run(None, feeds)


@pytest.mark.parametrize(
    "node", ["Conv <group = 2, {}> (x, w, b)", "ConvTranspose <{}> (x, w)", "MaxPool <{}> (x)"]
)
def test_sliding_windows_agree_with_onnxruntime(node):
    geometry = "kernel_shape = [3, 2], pads = [2, 0, 1, 1], strides = [1, 2], dilations = [2, 1]"
    weights = {"w": values((4, 2, 3, 2)), "b": values((4,))}
    model = model_of(f"y = {node.format(geometry)}", "float[2, 4, 7, 9] x", **weights)
    oracle, feeds, outputs = audited(model)
    (layer,) = oracle.audit(feeds, outputs)
    assert layer.exact.dtype == "float64"
    assert 0 <= layer.error < 1e-6


TWO_LAYERS = """
    a, a_scale, a_zero = DynamicQuantizeLinear(x)
    sums = MatMulInteger(a, w, a_zero)
    floats = Cast <to = 1> (sums)
    hidden = Mul(floats, a_scale)
    b, b_scale, b_zero = DynamicQuantizeLinear(hidden)
    y = DequantizeLinear(b, b_scale, b_zero)
"""


@pytest.mark.parametrize("name", ["a", "a_scale", "a_zero", "b", "y"])
def test_one_wrong_value_is_a_fault_of_its_layer(name):
    weights = values((16, 8), "int8") // 2  # so that onnxruntime's AVX2 products cannot saturate
    oracle, feeds, outputs = audited(model_of(TWO_LAYERS, "float[5, 16] x", w=weights))
    assert faults(oracle.audit(feeds, outputs)) == {}

    place = [output.name for output in oracle.exposed.graph.output].index(name)
    wrong = outputs[place] = np.array(outputs[place])
    wrong.flat[0] = wrong.flat[0] * 1.001 if wrong.dtype.kind == "f" else wrong.flat[0] ^ 1
    assert name in faults(oracle.audit(feeds, outputs))
