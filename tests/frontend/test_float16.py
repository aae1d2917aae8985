"""Every operator works on float16 in float32, and rounds once."""

import numpy as np
import pytest

import loopwright as lw
from loopwright.frontend.onnx import import_model
from loopwright.graph import TensorType, ir, ops, trace
from loopwright.graph.ir.traversal import functions_of, nodes_in
from loopwright.graph.pipeline import prepare
from tests.support.hard_inputs import hard_inputs
from tests.support.onnx.every_type import difference, largest_finite
from tests.support.onnx.models import extended
from tests.support.peer import feeds_for, model_of, session_of, values


def half(value):
    return np.array(value, "float16")


def run(model, *inputs, **options):
    outputs = lw.compile(model, records=False, **options).run([half(x) for x in inputs])
    assert outputs[0].dtype == "float16"
    return outputs[0]


def traced(function, *inputs):
    return run(trace(function, *(TensorType(np.shape(x), "float16") for x in inputs)), *inputs)


def test_alpha_scales_a_product_that_float16_cannot_hold():
    inputs = "float16[1, 1] a, float16[1, 1] b"
    for name in ("Gemm", "ms.FusedMatMul"):
        model = extended(f"y = {name}<alpha = 0.015625>(a, b)", inputs)
        assert run(model, [[256]], [[256]]) == 1024


def test_an_attribute_is_not_rounded():
    model = model_of("y = LeakyRelu<alpha = 1e-8>(x)", "float16[1] x")
    assert run(model, [-60_000]) == half(-6e-4)


@pytest.mark.parametrize("opt_level", [0, 2])
@pytest.mark.parametrize(
    ("name", "shape", "weights"),
    [
        ("Gemm", (1, 100), (100, 1)),
        ("Conv", (1, 100, 1), (1, 100, 1)),
        ("ConvTranspose", (1, 100, 1), (100, 1, 1)),
    ],
)
def test_a_bias_is_added_before_the_rounding(name, shape, weights, opt_level):
    x = np.reshape([6400, 1.5] + [0] * 98, shape)
    constants = {"w": np.ones(weights, "float16"), "b": half([-6400])}
    model = model_of(f"y = {name}(x, w, b)", f"float16{list(shape)} x", **constants)
    assert run(model, x, opt_level=opt_level) == 1.5


def test_the_bias_of_packed_weights_is_added_before_the_rounding():
    body = 'y = ms.MatMulNBits<K = 16, N = 1, bits = 4, block_size = 16>(x, w, s, "", "", b)'
    constants = {"w": np.full((1, 1, 8), 0x99, "uint8"), "s": half([1]), "b": half([-6400])}
    assert run(extended(body, "float16[1, 16] x", **constants), [[6400, 1.5] + [0] * 14]) == 1.5


@pytest.mark.parametrize("name", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_a_skip_connection_may_pass_the_limit(name):
    model = extended(f"y = ms.{name}(x, x, g)", "float16[1, 1, 2] x", g=half([1, 1]))
    assert run(model, [[[40_000, -40_000]]]).ravel().tolist() == [1, -1]


@pytest.mark.parametrize(
    ("body", "x", "wanted"),
    [
        ("y = Mean(x, x, x)", [60_000], [60_000]),
        ("n = Neg(x) y = Sum(x, x, n)", [60_000], [60_000]),
        ("y = ReduceL2(x)", [30_000, 40_000], [50_000]),
        ("y = ms.QuickGelu(x)", [-8], [-8 / (1 + np.exp(8 * 1.702))]),
        ('y = Einsum<equation = "i,i,i->i">(x, x, small)', [1024], [1024]),
    ],
)
def test_intermediate_values_may_pass_the_limit(body, x, wanted):
    model = extended(body, f"float16[{len(x)}] x", small=half([2**-10]))
    assert run(model, x) == half(wanted)


def test_scores_of_attention_may_pass_the_limit():
    model = model_of("y = Attention(x, x, x)", "float16[1, 1, 2, 4] x", opset=23)
    x = [[[[1000] * 4, [-1000] * 4]]]
    assert run(model, x).tolist() == x


def test_folded_constants_are_rounded_once():
    c = np.linspace(-16, 16, 301).astype("float16")
    model = model_of("s = Sigmoid(c) y = Mul(s, x)", "float16[1] x", c=c)
    np.testing.assert_array_equal(run(model, [1]), half(1 / (1 + np.exp(-c.astype("float64")))))


def test_layers_of_traced_graphs_round_once():
    assert traced(ops.dense, [[6400, 1.5]], [[1], [1]], [-6400]) == 1.5
    y = traced(ops.layer_norm, [3, 0, 0, 0], [60_000] * 4, [-60_000, 0, 0, 0])
    assert y[0] == half(60_000 * (2.25 / np.sqrt(1.6875 + 1e-5) - 1))
    places = np.zeros(4096, "int64")
    ones = np.ones(4096)
    assert (
        traced(lambda x, u: ops.scatter_elements(x, places, u, reduction="add"), [0], ones) == 4096
    )


def kernel_operands(model):
    functions = functions_of(prepare(import_model(model)))
    calls = [n for f in functions for n in nodes_in(f.body) if isinstance(n, ir.KernelCall)]
    return [arg for call in calls for arg in call.args]


@pytest.mark.parametrize(
    "body",
    [
        "y = Gemm<transB = 1, alpha = 0.5>(x, w)",
        "t = Transpose(w) y = ms.FusedMatMul(x, t)",
        "u = Unsqueeze(x, one) y = GRU<hidden_size = 32>(u, stacked, stacked)",
    ],
)
def test_weights_of_matmuls_stay_float16(body):
    w = values((96, 32), "float16") / 8
    model = extended(body, "float16[n, 32] x", w=w, stacked=w[None], one=[1])
    stored = [arg for arg in kernel_operands(model) if isinstance(arg, ir.Constant)]
    assert {arg.dtype for arg in stored if arg.array.size >= 1024} == {"float16"}
    feeds = feeds_for(model, n=6)
    wanted = session_of(model).run(None, feeds)[0]
    np.testing.assert_allclose(run(model, feeds["x"]), wanted, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("body", "token"),
    [
        ('y, k, v = Attention(x, x, x, "", p, q)', "[1, 2, 1, 16]"),
        (
            "y, k, v = ms.GroupQueryAttention<num_heads=2, kv_num_heads=2>(x, x, x, p, q, s, t)",
            "[1, 1, 32]",
        ),
    ],
)
def test_a_cache_is_never_widened(body, token):
    inputs = f"float16{token} x, float16[1, 2, 99, 16] p, float16[1, 2, 99, 16] q"
    model = extended(body, inputs, "y k v", s=np.int32([99]), t=np.int32(100))
    model.opset_import[0].version = 23
    large = [arg for arg in kernel_operands(model) if arg.tensor_type.size >= 99 * 32]
    assert {arg.dtype for arg in large} == {"float16"}


def test_a_converter_can_read_a_large_constant():
    body = "y = ms.MatMulNBits<K = 16, N = 100, bits = 4, block_size = 16>(x, w, s)"
    scales = values((100,), "float16")
    model = extended(body, "float16[1, 16] x", w=np.full((100, 1, 8), 0x99, "uint8"), s=scales)
    np.testing.assert_array_equal(run(model, np.ones((1, 16)))[0], 16 * scales)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("y = ms.BiasGelu(x, b)", "y"),
        ("y = ms.FastGelu(x, b)", "y"),
        ("y = ms.FusedMatMul<alpha = 0.001>(x, w)", "y"),
        ('y = ms.FusedConv<activation = "Sigmoid">(x, filters, b)', "y"),
        ("y, mean, inverse, total = ms.SkipLayerNormalization(x, x, b, b, b)", "y total"),
        ("y, mean, inverse = LayerNormalization(x, b, b)", "y mean inverse"),
        ("y = SimplifiedLayerNormalization(x, b)", "y"),
        ("y = ms.RotaryEmbedding<num_heads = 1>(x, first, angles, angles)", "y"),
        ("y = ms.MultiHeadAttention<num_heads = 2>(x, x, x, biases)", "y"),
        ("y = ms.Attention<num_heads = 2>(x, w, biases)", "y"),
        ("y = ScaledTanh<alpha = 0.3, beta = 0.7>(x)", "y"),
    ],
)
def test_operators_of_onnxruntime_round_once(body, outputs):
    """The oracle is onnxruntime in float32, on the same values."""
    shapes = {"b": (16,), "biases": (48,), "w": (16, 48), "filters": (16, 16, 1), "angles": (16, 8)}
    weights = {name: values(shape, "float16") / 4 for name, shape in shapes.items()}

    def model_in(kind, dtype):
        constants = {name: array.astype(dtype) for name, array in weights.items()}
        model = extended(body, f"{kind}[1, 16, 16] x", outputs, first=[0], **constants)
        model.opset_import[0].version = 9 if "ScaledTanh" in body else 14
        return model

    compiled = lw.compile(model_in("float16", "float16"), records=False)
    peer = session_of(model_in("float", "float32"))
    inputs = hard_inputs((1, 16, 16), "float16")
    for kind in ("sparse", "near_zero", "near_the_limit_of_float16"):
        wanted = peer.run(None, {"x": inputs[kind].astype("float32")})
        for name, got, exact in zip(
            outputs.split(), compiled.run([inputs[kind]]), wanted, strict=True
        ):
            assert got.dtype == ("float32" if name in ("mean", "inverse") else "float16")
            slack = 1e-5 * largest_finite(exact)
            assert difference(got, exact.astype("float64"), slack) is None, kind
