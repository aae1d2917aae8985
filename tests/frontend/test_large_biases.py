"""A quantised product whose bias lies near the limit of int32 does not wrap."""

import numpy as np
import pytest
from onnx import numpy_helper, parser

import loopwright as lw


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ("QLinearConv(x, one, zero, w, tiny, w_zero, one, middle, bias)", [1, 1, 1, 1]),
        ("com.microsoft.QGemm(x, one, zero, w, tiny, w_zero, bias, one, middle)", [1, 1]),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_sum_added_to_a_large_bias_keeps_its_sign(node, shape, sign):
    header = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>'
    model = parser.parse_model(f"{header} g (uint8{shape} x) => (uint8{shape} y) {{ y = {node} }}")
    constants = {
        "one": np.float32(1),
        "tiny": np.float32(2**-25),
        "zero": np.uint8(0),
        "middle": np.uint8(128),
        "w": np.full(shape, sign * 100, "int8"),
        "w_zero": np.int8(0),
        "bias": np.array([sign * (2**31 - 10)], "int32"),
    }
    for name, value in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    (y,) = lw.compile(model, records=False).run({"x": np.full(shape, 200, "uint8")})
    assert y.item() == 128 + sign * 64
