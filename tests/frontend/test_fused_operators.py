"""Node by node: what onnxruntime's optimiser and quantisers fuse gives what onnxruntime gives."""

import numpy as np
import pytest
from onnx import TensorProto

import loopwright as lw
from tests.support.onnx.models import extended
from tests.support.peer import assert_agrees, assert_close, feeds_for, session_of, values

slow = pytest.mark.slow
QUANTA = {"s": 0.02, "z": np.uint8(120), "t": 0.037, "u": np.uint8(90)}


def listed(calls, inputs, opset=21, **constants):
    """A model with an output for each call."""
    names = [f"y{place}" for place in range(len(calls))]
    body = " ".join(f"{name} = {call}" for name, call in zip(names, calls, strict=True))
    model = extended(body, inputs, " ".join(names), **constants)
    model.opset_import[0].version = opset
    return model


def assert_equal_but_for_ties(model):
    feeds = feeds_for(model)
    results = lw.compile(model, records=False).run(feeds)
    for got, wanted in zip(results, session_of(model).run(None, feeds), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert np.abs(got.astype(int) - wanted).max() <= 1 and np.mean(got != wanted) < 0.03


@slow
def test_fused_convolutions():
    activations = {"Relu": "", "Tanh": "", "Sigmoid": "", "LeakyRelu": "0.3"}
    activations |= {"Clip": "-0.5, 2.0", "HardSigmoid": "0.3, 0.4", "HardSwish": "0.3, 0.4"}
    calls = ['ms.FusedConv<auto_pad = "SAME_LOWER", group = 2>(x, w, "", x)']
    for name, numbers in activations.items():
        given = f'activation = "{name}"' + f", activation_params = [{numbers}]" * bool(numbers)
        calls.append(f"ms.FusedConv<{given}, pads = [1, 0, 0, 1], group = 2>(x, w, b, x)")
    assert_agrees(listed(calls, "float[2, 4, 5, 6] x", w=values((4, 2, 2, 2)), b=values((4,))))


def test_fused_products():
    names = "Relu Tanh Sigmoid LeakyRelu HardSigmoid Elu Selu Celu Softplus Softsign ScaledTanh"
    numbers = "activation_alpha = 0.3, activation_beta = 0.4, activation_gamma = 1.5, beta = 2.0"
    calls = [
        f'ms.FusedGemm<activation = "{name}", {numbers}, transB = 1>(x, x, c)'
        for name in [*names.split(), "ThresholdedRelu", "ParametricSoftplus"]
    ]
    calls += [
        "ms.FusedMatMul<transBatchA = 1, transBatchB = 1, transB = 1>(v, v)",
        "ms.TransposeMatMul<transA = 1, alpha = 0.5>(x, x)",
    ]
    assert_agrees(listed(calls, "float[5, 3] x, float[2, 3, 4, 5] v", opset=11, c=values((5,))))


def test_a_transposed_matrix_times_a_vector():
    """onnxruntime 1.32 forgets the transposition here, so NumPy is the oracle."""
    model = listed(["ms.FusedMatMul<transA = 1, transB = 1>(x, c)"], "float[5, 3] x, float[5] c")
    feeds = feeds_for(model)
    assert_close(lw.compile(model, records=False).run(feeds), [feeds["x"].T @ feeds["c"]])


def test_norms_before_their_opset_with_their_statistics():
    body = """y, m, i = LayerNormalization<axis = 1, epsilon = 0.1>(x, w, w)
        a, am, ai, s = ms.SkipLayerNormalization<epsilon = 0.1>(x, w, g, g, g)
        b, bm, bi = ms.SkipSimplifiedLayerNormalization(x, w, g)
        r, ri = SimplifiedLayerNormalization<axis = 1>(x, w)"""
    outputs = "y m i a am ai s b bm bi r ri"
    model = extended(body, "float[2, 3, 8] x", outputs, w=values((3, 8)), g=values((8,)))
    model.opset_import[0].version = 14
    assert_agrees(model)


@pytest.mark.parametrize("dtype", ["uint8", pytest.param("int8", marks=slow)])
def test_the_qlinear_family(dtype):
    pool = "kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 1]"
    calls = [
        "ms.QLinearSoftmax<opset = 13, axis = 1>(x, t, z, whole, least)",
        'ms.QLinearSoftmax<opset = 11, axis = 3>(x, s, "", whole, least)',
        "ms.QLinearSoftmax<opset = 11, axis = 2>(x, t, z, whole, least)",
        "ms.QLinearWhere(c, x, s, z, v, t, u, t, z)",
        f"ms.QLinearAveragePool<{pool}>(x, s, z, t, u)",
        f"ms.QLinearAveragePool<{pool}, channels_last = 1, count_include_pad = 1>(x, s, z, t, u)",
        f"ms.QLinearAveragePool<{pool}, ceil_mode = 1>(x, s, z, t, u)",
        f"ms.QLinearAveragePool<{pool}, ceil_mode = 1, count_include_pad = 1>(x, s, z, t, u)",
        f"ms.NhwcMaxPool<{pool}>(x)",
        "ms.QLinearConv<channels_last = 1>(x, s, z, w, s, none, t, u)",
    ]
    inputs = f"{dtype}[2, 5, 6, 7] x, {dtype}[6, 7] v, bool[5, 1, 7] c"
    zeros = {"z": 120, "u": 90, "none": 0, "least": np.iinfo(dtype).min}
    constants = QUANTA | {name: np.array(zero, dtype) for name, zero in zeros.items()}
    filters = values((3, 7, 2, 2), dtype) // 16
    assert_equal_but_for_ties(listed(calls, inputs, whole=1 / 255, w=filters, **constants))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int16"])
def test_onnxruntimes_own_quantize_and_dequantize(dtype):
    body = "q = ms.QuantizeLinear<axis = 0>(x, s, z) y = ms.DequantizeLinear<axis = 0>(q, s, z)"
    scales, zeros = np.float32([1e-5, 0.01, 0.3]), np.array([5, 100, 0], dtype)
    assert_agrees(extended(body, "float[3, 9] x", "q y", s=scales, z=zeros))


def test_quantised_embeddings_and_attention():
    body = """e, lengths = ms.QEmbedLayerNormalization(
            x, kinds, words, places, sorts, g, c, mask, s, t, s, t, s, z, u, u, z, u)
        y, present = ms.QAttention<num_heads = 2, unidirectional = 1>(
            q, w, b, s, each, lengths, z, zeros, past)"""
    shapes = {"words": (9, 8), "places": (7, 8), "sorts": (2, 8), "g": (8,), "c": (8,)}
    shapes |= {"w": (8, 24), "zeros": (24,)}
    constants = {n: values(shape, "uint8", len(n) + ord(n[0])) for n, shape in shapes.items()}
    constants |= QUANTA | {"b": values((24,)), "each": abs(values((24,))) / 300}
    ids = "int32[2, 5] x, int32[2, 5] kinds, int32[2, 5] mask"
    inputs = f"{ids}, uint8[2, 5, 8] q, float[2, 2, 2, 1, 4] past"
    model = extended(body, inputs, "e y present", **constants)
    feeds = feeds_for(model)
    mask = np.array([[1, 1, 1, 0, 0], [1] * 5], "int32")
    assert_agrees(model, feeds | {"x": feeds["x"] % 9, "kinds": feeds["x"] % 2, "mask": mask})


@pytest.mark.parametrize(
    ("outputs", "optional", "scales"),
    [
        ("y, h, c", '"", "", "", "", ""', (2,)),
        pytest.param("y, h, c", "b, lengths, first, first, p", (2, 12), marks=slow),
        pytest.param('"", h, c', 'b, lengths, "", "", ""', (2,), marks=slow),
    ],
)
def test_an_lstm_with_quantised_weights(outputs, optional, scales):
    call = 'ms.DynamicQuantizeLSTM<hidden_size = 3, direction = "bidirectional">'
    constants = {"w": values((2, 5, 12), "int8") // 2, "r": values((2, 3, 12), "int8") // 2}
    constants |= {"s": abs(values(scales)) / 50 + 0.01, "z": np.zeros(scales, "int8")}
    constants |= {"b": values((2, 24)), "p": values((2, 9)), "first": values((2, 4, 3))}
    body = f"{outputs} = {call}(x, w, r, {optional}, s, z, s, z)"
    names = outputs.replace('""', "").replace(",", " ")
    model = extended(body, "float[t, 4, 5] x, int32[4] lengths", names, **constants)
    # Without Y, onnxruntime reads memory that it never set for an empty sequence.
    lengths = np.int32([6, 2, 0 if "y" in outputs else 1, 4])
    assert_agrees(model, feeds_for(model, t=7) | {"lengths": lengths})


@slow
def test_mask_vectors_with_starts_or_offsets():
    body = """y = ms.Attention<num_heads = 2>(x, w, b, mask)
        z = ms.Attention<num_heads = 2>(x, w, b, flag)"""
    constants = {"w": values((8, 24)) / 3, "b": values((24,)), "flag": np.int32([[0]])}
    model = extended(body, "float[n, 5, 8] x, int32[m] mask", "y z", **constants)
    x, masks = values((2, 5, 8)), ([3, 5], [4, 5, 1, 3], [2, 4, 0, 5, 10, 0, 5, 10])
    compiled = assert_agrees(model, *({"x": x, "mask": np.int32(mask)} for mask in masks))
    with pytest.raises(lw.ShapeError, match="3 entries"):
        compiled.run({"x": x, "mask": np.int32([1, 2, 3])})


def with_scores(call, inputs, **constants):
    body = f"y, a, c, scores = ms.MultiHeadAttention{call}"
    model = extended(body, inputs, "y a c scores", **constants)
    model.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT
    return model


@slow
def test_causal_attention_over_cached_keys_with_a_bias_and_its_scores():
    inputs = "float[2, t, 8] x, float[2, 2, s, 4] k"
    model = with_scores("<num_heads = 2, unidirectional = 1>(x, k, k, b)", inputs, b=values((24,)))
    compiled, peer = lw.compile(model, records=False), session_of(model)
    for rows, keys in [(3, 5), (4, 4), (1, 3), (4, 2)]:
        feeds = feeds_for(model, t=rows, s=keys)
        for got, wanted in zip(compiled.run(feeds), peer.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5, strict=True)


@slow
@pytest.mark.parametrize("beams", ["", ", beams"])
def test_attention_over_shared_buffers(beams):
    past = "float[4, 2, 7, 4] k, float[4, 2, 7, 4] v, int32[1] used, int32[2, 2, 7] beams"
    call = f'<num_heads = 2>(x, x, x, b, "", "", k, v, used{beams})'
    model = with_scores(call, f"float[4, t, 8] x, {past}", b=values((24,)))
    calls = [feeds_for(model, t=t) | {"used": np.int32([n])} for t, n in [(1, 4), (3, 0), (2, 5)]]
    calls = [feeds | {"beams": feeds["beams"] % 2} for feeds in calls]
    compiled = assert_agrees(model, *calls)
    with pytest.raises(lw.ShapeError, match="a buffer of 7 rows cannot take 2 more after 6"):
        compiled.run(calls[2] | {"used": np.int32([6])})


def test_float16_is_rounded_once():
    """Each sum or product on the way is beyond float16, or loses the digits that matter."""
    calls = [
        "ms.SkipLayerNormalization(x, x, ones)",
        "ms.SkipSimplifiedLayerNormalization(x, x, ones)",
        "ms.FusedMatMul<alpha = 0.015625>(a, a)",
        'ms.FusedGemm<activation = "ScaledTanh", activation_alpha = 2.0, '
        "activation_beta = 0.0000152587890625>(a, a)",
        'ms.FusedConv<activation = "Relu">(p, q, c)',
        "Affine<alpha = 2.0, beta = -70000.0>(x)",
    ]
    feeds = {"x": [[[40000, -40000]]], "a": [[256]], "p": [[[256.5]]], "q": [[[25]]], "c": [-6400]}
    feeds = {name: np.float16(value) for name, value in feeds.items()}
    inputs = ", ".join(f"float16{list(value.shape)} {name}" for name, value in feeds.items())
    model = listed(calls, inputs, opset=9, ones=np.ones(2, "float16"))
    wanted = [
        [[[1, -1]]],
        [[[1, -1]]],
        [[1024]],
        [[2 * np.tanh(1)]],
        [[[12.5]]],
        [[[1e4, -np.inf]]],
    ]
    assert_close(lw.compile(model, records=False).run(feeds), list(map(np.float16, wanted)), 0)
