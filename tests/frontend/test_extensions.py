"""The operators that onnxruntime's tools write give what onnxruntime gives for them."""

import numpy as np
import pytest
from onnxruntime.capi._pybind_state import get_all_operator_schema

import loopwright as lw
from loopwright.frontend.onnx.coverage import is_supported
from loopwright.frontend.onnx.extensions import SIGNATURES, extension_schema
from tests.support.onnx.models import extended
from tests.support.peer import assert_agrees, feeds_for, session_of, values

slow = pytest.mark.slow
X = "float[n, t, 8] x"
ROWS = {"g": values((8,)), "b": values((8,), seed=1), "c": values((8,), seed=2)}
PACKED = {"w": values((8, 24)) / 3, "b": values((24,))}


def test_every_signature_can_be_imported():
    assert all(is_supported(*key, opset=8) for key in SIGNATURES)


def test_signatures_have_all_that_onnxruntimes_schemas_have():
    schemas = {(s.domain, s.name): s for s in get_all_operator_schema() if s.since_version == 1}
    for key in SIGNATURES:
        ours, theirs = extension_schema(*key), schemas[key]
        assert (key, len(ours.inputs)) == (key, len(theirs.inputs))
        assert (key, len(ours.outputs)) == (key, len(theirs.outputs))
        assert (key, set(ours.attributes)) == (key, set(theirs.attributes))


def test_activations_and_norms():
    body = """e = ms.Gelu(x) f = ms.BiasGelu(x, b) h = ms.FastGelu(x, b) q = ms.QuickGelu(x)
        l, "", "", s = ms.SkipLayerNormalization(x, e, g, b, c)
        r = ms.SkipSimplifiedLayerNormalization<epsilon = 0.1>(x, e, g, c)
        p = SimplifiedLayerNormalization<axis = -1, epsilon = 0.1>(x, g)
        y = ms.FusedMatMul<alpha = 0.5, transA = 1>(x, e)"""
    model = extended(body, "float[2, 3, 8] x", "f h q l s r p y", **ROWS)
    assert_agrees(model)


def test_embeddings_and_attention_over_a_padded_batch():
    body = """e, lengths = ms.EmbedLayerNormalization(x, kinds, words, places, sorts, g, c, mask)
        y = ms.Attention<num_heads = 2>(e, w, b, lengths)"""
    tables = {"words": values((9, 8)), "places": values((7, 8)), "sorts": values((2, 8))}
    inputs = "int32[n, t] x, int32[n, t] kinds, int32[n, t] mask"
    model = extended(body, inputs, "y lengths", **tables, **ROWS | PACKED)
    ids = np.array([[3, 8, 0, 1, 1], [2, 2, 7, 5, 4]], "int32")
    mask = np.array([[1, 1, 1, 0, 0], [1] * 5], "int32")
    assert_agrees(model, {"x": ids, "kinds": ids % 2, "mask": mask})


@slow
@pytest.mark.parametrize("mask", ["n, s", "n, t, s"])
def test_causal_attention_with_a_past(mask):
    body = "y, present = ms.Attention<num_heads = 2, unidirectional = 1>(x, w, b, mask, past)"
    inputs = f"{X}, int32[{mask}] mask, float[2, n, 2, p, 4] past"
    model = extended(body, inputs, "y present", **PACKED)
    feeds = [feeds_for(model, n=2, t=3, p=4, s=7), feeds_for(model, n=1, t=1, p=2, s=3)]
    for feed in feeds:
        feed["mask"] &= 1
        feed["mask"][..., 0] = 1
    assert_agrees(model, *feeds)


@slow
@pytest.mark.parametrize(
    ("call", "inputs"),
    [
        (
            '<num_heads = 2, scale = 0.3>(x, k, v, b, "", bias)',
            "float[n, s, 8] k, float[n, s, 8] v, float[1, 2, t, s] bias",
        ),
        ("<num_heads = 2>(x, k, v)", "float[n, 2, s, 4] k, float[n, 2, s, 4] v"),
        (
            '<num_heads = 2, unidirectional = 1>(x, x, x, b, "", "", k, v)',
            "float[n, 2, s, 4] k, float[n, 2, s, 4] v",
        ),
    ],
)
def test_multi_head_attention(call, inputs):
    outputs = "y keys values" if "unidirectional" in call else "y"
    body = f"{', '.join(outputs.split())} = ms.MultiHeadAttention{call}"
    model = extended(body, f"{X}, {inputs}", outputs, b=PACKED["b"])
    assert_agrees(model, feeds_for(model, n=2, t=3, s=5))


QUANTA = {"s": 0.02, "z": np.uint8(120), "t": 0.037, "u": np.uint8(90)}


def test_quantised_products():
    body = """d = ms.DynamicQuantizeMatMul(f, w, each, zeros, bias)
        m = ms.MatMulIntegerToFloat(x, w, s, each, z, zeros, bias)
        y = ms.QGemm<alpha = 0.5>(x, s, z, w, each, zeros, sums)"""
    columns = {"each": values((5,)) ** 2, "zeros": values((5,), "uint8"), "bias": values((5,))}
    constants = columns | {"w": values((8, 5), "uint8"), "sums": np.arange(5, dtype="int32") * 99}
    inputs = "uint8[3, 8] x, float[3, 8] f"
    assert_agrees(extended(body, inputs, "d m y", **constants, **QUANTA))


@slow
def test_quantised_results_differ_by_at_most_a_tie():
    body = """a = ms.QLinearAdd(x, s, z, v, t, u, t, z) m = ms.QLinearMul(x, s, z, v, t, u, t, z)
        g = ms.QLinearSigmoid(x, t, z, s, u) l = ms.QLinearLeakyRelu<alpha = 0.3>(x, s, z, t, u)
        p = ms.QLinearGlobalAveragePool(x, t, z, s, u)
        j = ms.QLinearConcat<axis = 1>(t, z, x, s, z, v, t, u)
        y = ms.QGemm<transB = 1>(r, s, z, r, s, u, "", t, u)"""
    inputs = "uint8[2, 3, 4, 5] x, uint8[2, 3, 4, 5] v, uint8[9, 3] r"
    model = extended(body, inputs, "a m g l p j y", **QUANTA)
    feeds = feeds_for(model)
    results = lw.compile(model, records=False).run(feeds)
    for got, wanted in zip(results, session_of(model).run(None, feeds), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert np.abs(got.astype(int) - wanted).max() <= 1 and np.mean(got != wanted) < 0.03


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("Attention<num_heads = 2, do_rotary = 1>(x, w)", lw.UnsupportedError, "do_rotary"),
        ("Attention<num_heads = 2, window = 1>(x, w)", lw.InputError, "window"),
        ("Attention(x, w)", lw.InputError, "num_heads"),
        ("Attention<num_heads = 3>(x, w)", lw.ShapeError, "3 heads"),
        ("Attention<num_heads = 2>(w, w)", lw.ShapeError, "input 0"),
        ("Attention<num_heads = 2>(x, w, b, x)", lw.InputError, "mask_index"),
        ("MultiHeadAttention<num_heads = 2>(x)", lw.UnsupportedError, "packed"),
        ("BiasGelu(x)", lw.InputError, "bias"),
        ("SparseAttention(x)", lw.UnsupportedError, "SparseAttention"),
        ('MultiHeadAttention<num_heads = 2>(x, x, x, "", "", "", "", "", one)', lw.InputError, "6"),
        ('FusedGemm<activation = "Exp", transB = 1>(w, w)', lw.UnsupportedError, "'Exp'"),
        ('FusedConv<activation = "Clip">(x, x)', lw.InputError, "activation_params"),
        ("FusedGemm(w, w)", lw.ShapeError, "FusedGemm.*its Gemm"),
        ("FusedMatMul<transBatchA = 1>(w, w)", lw.ShapeError, "transBatchA"),
    ],
)
def test_other_forms_are_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        lw.compile(extended(f"y = ms.{call}", X, one=np.int32(1), **PACKED), records=False)
