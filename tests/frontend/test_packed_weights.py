"""Weights of a few bits mean what they do to onnxruntime."""

import math

import numpy as np
import pytest
from onnx import TensorProto, helper

import loopwright as lw
from tests.frontend.models import extended
from tests.peer import assert_agrees, values

slow = pytest.mark.slow
X = "float[2, 3, 40] x"  # two and a half blocks
MATRIX = "K = 40, N = 5, block_size = 16"


def four_bit(model, name, kind, *shape):
    data = values(((math.prod(shape) + 1) // 2,), "uint8").tobytes()
    model.graph.initializer.append(helper.make_tensor(name, kind, shape, data, raw=True))


def test_products_of_every_width_and_zero_point():
    constants = {"s": values((5, 3)), "bias": values((5,)), "real": values((15,)) + 8}
    constants["groups"] = (np.arange(40, dtype="int32") * 7) % 3
    # Not packed zero points with groups: onnxruntime 1.32 ignores them there.
    calls = {"real": "bits = 4>(x, w4, s, real)", "groups": "bits = 4>(x, w4, s, real, groups)"}
    for bits in (2, 4, 8):
        constants[f"w{bits}"] = values((5, 3, 2 * bits), "uint8")
        constants[f"z{bits}"] = values((5, math.ceil(3 * bits / 8)), "uint8")
        calls[f"plain{bits}"] = f"bits = {bits}>(x, w{bits}, s)"
        calls[f"full{bits}"] = f'bits = {bits}>(x, w{bits}, s, z{bits}, "", bias)'
    body = " ".join(f"y_{name} = ms.MatMulNBits<{MATRIX}, {call}" for name, call in calls.items())
    assert_agrees(extended(body, X, " ".join(f"y_{name}" for name in calls), **constants))


def test_every_code_of_bitsandbytes():
    body = f"""y = ms.MatMulBnb4<{MATRIX}, quant_type = 0>(x, w, s)
        z = ms.MatMulBnb4<{MATRIX}, quant_type = 1>(x, w, s)"""
    model = extended(body, X, "y z", w=values((100,), "uint8"), s=values((13,)))
    assert_agrees(model, tolerance=1e-6)


@pytest.mark.parametrize("bits", [pytest.param(2, marks=slow), 4, pytest.param(8, marks=slow)])
def test_rows_of_a_packed_table(bits):
    call = f"ms.GatherBlockQuantized<bits = {bits}, block_size = 16>"
    table, zeros = values((7, 6 * bits), "uint8"), values((7, math.ceil(3 * bits / 8)), "uint8")
    body = f"y = {call}(w, x, s) z = {call}(w, x, s, zeros)"
    model = extended(body, "int64[n, t] x", "y z", w=table, s=values((7, 3)), zeros=zeros)
    assert_agrees(model, {"x": np.array([[6, 0, -7], [-1, 7, -8]])})


@pytest.mark.parametrize(
    ("kind", "gathered", "blocked"),
    [
        (TensorProto.INT4, 0, 1),
        pytest.param(TensorProto.UINT4, 1, 0, marks=slow),
        pytest.param(TensorProto.INT4, 1, -1, marks=slow),
    ],
)
def test_four_bit_initializers(kind, gathered, blocked):
    axes = f"gather_axis = {gathered}, quantize_axis = {blocked}"
    body = f"""y = ms.GatherBlockQuantized<block_size = 16, {axes}>(w, x, s, zeros)
        plain = ms.GatherBlockQuantized<block_size = 16, {axes}>(w, x, s)
        whole = DequantizeLinear<block_size = 16, axis = {blocked}>(w, s, zeros)"""
    blocks = (35, 3) if blocked else (3, 35)
    model = extended(body, "int32[n, t] x", "y plain whole", s=values(blocks))
    four_bit(model, "w", kind, 35, 35)
    four_bit(model, "zeros", kind, *blocks)
    assert_agrees(model, {"x": np.array([[34, 0, -3], [16, 15, 2]], "int32")})


def test_weights_in_blocks_are_dequantised_once():
    body = "d = DequantizeLinear<block_size = 32, axis = 0>(w, s) y = MatMul(x, d)"
    model = extended(body, "float[2, 200] x", s=values((7, 100)))
    four_bit(model, "w", TensorProto.INT4, 200, 100)
    assert [kernel.name for kernel in assert_agrees(model).kernels] == ["matmul"]


def test_four_bits_are_refused_where_eight_would_give_other_values():
    body = "d = DequantizeLinear(z, s) q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s)"
    model = extended(body, X, "d y", s=0.1)
    four_bit(model, "z", TensorProto.INT4)
    with pytest.raises(lw.UnsupportedError, match="int4"):
        lw.compile(model, records=False)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (f"MatMulNBits<{MATRIX}, bits = 3>(x, w, s)", lw.UnsupportedError, "bits=3"),
        (f"MatMulNBits<{MATRIX}, weight_prepacked = 1>(x, w, s)", lw.UnsupportedError, "prepacked"),
        (f"MatMulNBits<{MATRIX}>(x, w, x)", lw.UnsupportedError, "'scales' must be a constant"),
        (f"MatMulNBits<{MATRIX}, bits = 8>(x, w, s)", lw.ShapeError, "'b' has the shape"),
        (f'MatMulNBits<{MATRIX}>(x, w, s, "", groups)', lw.InputError, "g_idx"),
        ("MatMulNBits<K = 40, N = 5>(x, w, s)", lw.InputError, "block_size"),
        (f"MatMulBnb4<{MATRIX}>(x, w, s)", lw.InputError, "quant_type"),
        (f"MatMulBnb4<{MATRIX}, transB = 0>(x, w, s)", lw.UnsupportedError, "transB"),
        ("GatherBlockQuantized(w, groups, s)", lw.UnsupportedError, "quantize_axis"),
        ("GatherBlockQuantized<quantize_axis = 2>(w, groups, s)", lw.ShapeError, "input 2"),
    ],
)
def test_other_forms_are_refused_by_name(call, error, message):
    constants = {"w": values((5, 3, 8), "uint8"), "s": values((5, 3))}
    model = extended(f"y = ms.{call}", X, groups=np.arange(40, dtype="int32"), **constants)
    with pytest.raises(error, match=message):
        lw.compile(model, records=False)
