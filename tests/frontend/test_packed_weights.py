"""Weights of a few bits mean what they do to onnxruntime."""

import math

import numpy as np
import pytest
from onnx import TensorProto, helper

import loopwright as lw
from tests.support.onnx.models import extended
from tests.support.peer import assert_agrees, assert_close, feeds_for, session_of, values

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


def test_weights_in_blocks_are_decoded_by_their_product():
    body = "d = DequantizeLinear<block_size = 32, axis = 0>(w, s) y = MatMul(x, d)"
    model = extended(body, "float[2, 200] x", s=values((7, 100)))
    four_bit(model, "w", TensorProto.INT4, 200, 100)
    assert [kernel.name for kernel in assert_agrees(model).kernels][-1] == "block_matmul"


@pytest.mark.slow
def test_weights_that_are_inputs():
    body = f"""y = ms.MatMulNBits<{MATRIX}>(x, w, s, z) u = ms.MatMulNBits<{MATRIX}>(x, w, s, "", g)
        v = ms.MatMulBnb4<{MATRIX}, quant_type = 1>(x, b, m)"""
    inputs = (
        "uint8[5, 3, 8] w, float[5, 3] s, uint8[5, 2] z, int32[40] g, uint8[100] b, float[13] m"
    )
    model = extended(body, f"float[2, 40] x, {inputs}", "y u v")
    feeds = feeds_for(model)
    compiled = assert_agrees(model, feeds | {"g": feeds["g"] % 3})
    with pytest.raises(lw.ShapeError, match="g_idx"):
        compiled.run(feeds)


def test_empty_weights_leave_the_bias():
    body = f'y = ms.MatMulNBits<{MATRIX}>(x, w, s, "", "", bias)'
    constants = {"w": values((5, 3, 0), "uint8"), "s": values((0,)), "bias": values((5,))}
    assert_agrees(extended(body, X, **constants))


def test_weights_that_are_not_transposed():
    """onnxruntime 1.32 misreads these on a CPU, so it only gives the matrix."""
    constants = {"b": values((100,), "uint8"), "m": values((13,))}
    call = f"y = ms.MatMulBnb4<{MATRIX}, quant_type = 1"
    peer = session_of(extended(f"{call}>(x, b, m)", "float[40, 40] x", **constants))
    (matrix,), x = peer.run(None, {"x": np.eye(40, dtype="float32")}), values((2, 5))
    body = f"{call}, transB = 0, training_mode = 1>(x, b, m)"
    compiled = lw.compile(extended(body, "float[2, 5] x", **constants), records=False)
    assert_close(compiled.run({"x": x}), [x @ matrix.T])


def test_nothing_is_cast_like_a_result_of_four_bits():
    quantize = f"QuantizeLinear<output_dtype = {TensorProto.INT4}>(x, s)"
    model = extended(f"q = {quantize} t = Transpose(q) y = CastLike(x, t)", X, s=0.1)
    with pytest.raises(lw.UnsupportedError, match="four bits"):
        lw.compile(model, records=False)


@pytest.mark.parametrize("kind", [TensorProto.INT4, TensorProto.UINT4])
def test_activations_saturate_at_four_bits(kind):
    body = f"""p = QuantizeLinear(x, s, z) y = DequantizeLinear(p, s, z)
        q = ms.QuantizeLinear(x, each, zs) m = ms.DequantizeLinear(q, each, zs)
        r = QuantizeLinear<output_dtype = {kind}>(x, s) o = DequantizeLinear(r, s)"""
    model = extended(body, X, "y m o", s=0.1, each=[0.1, 0.2, 0.05])
    four_bit(model, "z", kind)
    four_bit(model, "zs", kind, 3)
    assert_agrees(model)


def test_four_bits_are_refused_where_eight_would_give_other_values():
    model = extended("d = DequantizeLinear(z, s) y = CastLike(x, z)", X, "d y", s=0.1)
    four_bit(model, "z", TensorProto.INT4)
    with pytest.raises(lw.UnsupportedError, match="int4"):
        lw.compile(model, records=False)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (f"MatMulNBits<{MATRIX}, bits = 3>(x, w, s)", lw.UnsupportedError, "bits=3"),
        (f"MatMulNBits<{MATRIX}, weight_prepacked = 1>(x, w, s)", lw.UnsupportedError, "prepacked"),
        (f"MatMulNBits<{MATRIX}>(x, w, x)", lw.ShapeError, "'scales' has the shape"),
        (f"MatMulNBits<{MATRIX}, bits = 8>(x, w, s)", lw.ShapeError, "'b' has the shape"),
        (f'MatMulNBits<{MATRIX}>(x, w, s, "", groups)', lw.InputError, "g_idx"),
        ("MatMulNBits<K = 40, N = 5>(x, w, s)", lw.InputError, "block_size"),
        (f"MatMulBnb4<{MATRIX}>(x, w, s)", lw.InputError, "quant_type"),
        ("GatherBlockQuantized(w, groups, s)", lw.UnsupportedError, "quantize_axis"),
        ("GatherBlockQuantized<quantize_axis = 2>(w, groups, s)", lw.ShapeError, "input 2"),
    ],
)
def test_other_forms_are_refused_by_name(call, error, message):
    constants = {"w": values((5, 3, 8), "uint8"), "s": values((5, 3))}
    model = extended(f"y = ms.{call}", X, groups=np.arange(40, dtype="int32"), **constants)
    with pytest.raises(error, match=message):
        lw.compile(model, records=False)
