"""onnxruntime's attention over a cache and its rotary positions give what onnxruntime gives."""

import numpy as np
import pytest

import loopwright as lw
from tests.frontend.models import extended
from tests.peer import assert_agrees, assert_close, feeds_for, session_of, values

slow = pytest.mark.slow
PAST = "float[n, 2, p, 16] keys, float[n, 2, p, 16] values"
LENGTHS = "int32[n] last, int32 total"
SPLIT = f"float[n, t, 64] x, float[n, t, 32] k, float[n, t, 32] v, {PAST}, {LENGTHS}"
PACKED = f"float[n, t, 128] x, {PAST}, {LENGTHS}"
TABLES = {"cos": values((12, 8)), "sin": values((12, 8), seed=1)}
#: (new tokens, length of the past, each sequence's length afterwards)
CALLS = [
    (5, 0, [5, 2]),  # prompts, one of them padded
    (1, 5, [6, 3]),  # decoding after them
    (3, 4, [7]),  # a prompt that continues
    (1, 9, [4, 6]),  # a cache of fixed size
    (3, 9, [3, 3]),  # and a prompt into it
]


def grouped(attributes, operands, inputs, **constants):
    call = f"ms.GroupQueryAttention<num_heads = 4, kv_num_heads = 2{attributes}>({operands})"
    return extended(
        f"y, new_keys, new_values = {call}", inputs, "y new_keys new_values", **constants
    )


def step(model, tokens, past, lengths):
    feeds = feeds_for(model, n=len(lengths), t=tokens, p=past, s=max(lengths))
    feeds |= {"last": np.array(lengths, "int32") - 1, "total": np.array(max(lengths), "int32")}
    if "places" in feeds:
        feeds["places"] %= 7
    return feeds


def test_a_rotary_decoder_through_prompts_and_steps():
    operands = 'x, "", "", keys, values, last, total, cos, sin'
    model = grouped(", do_rotary = 1", operands, PACKED, **TABLES)
    compiled = assert_agrees(model, *(step(model, *call) for call in CALLS))
    good = step(model, 1, 5, [6, 3])
    for name, value, message in [
        ("last", [6, 2], "seqlens_k must lie between 0 and 5"),
        ("last", [5, -1], "seqlens_k must lie between 0 and 5"),
        ("total", 7, "total_sequence_length is 7"),
        ("total", -1, "total_sequence_length"),
    ]:
        with pytest.raises(lw.ShapeError, match=message):
            compiled.run(good | {name: np.array(value, "int32")})
    with pytest.raises(lw.ShapeError, match="out of range"):
        compiled.run(step(model, 1, 12, [13]))


@slow
@pytest.mark.parametrize(
    ("attributes", "operands", "inputs"),
    [
        (", local_window_size = 2, scale = 0.4", "", ""),
        (", softcap = 1.5", ', "", "", "", bias', ", float[n, 1, t, s] bias"),
        (", causal = 0, smooth_softmax = -1", "", ""),
        (", do_rotary = 1, rotary_interleaved = 1", ", cos, sin, places", ", int64[n, t] places"),
    ],
)
def test_forms_of_grouped_attention(attributes, operands, inputs):
    operands = f"x, k, v, keys, values, last, total{operands}"
    model = grouped(attributes, operands, SPLIT + inputs, **TABLES)
    assert_agrees(model, *(step(model, *call) for call in CALLS))


@slow
def test_half_precision_and_partly_turned_heads_without_a_past():
    tables = {name: table.astype("float16") / 2 for name, table in TABLES.items()}
    operands = 'x, "", "", "", "", last, total, cos, sin'
    model = grouped(", do_rotary = 1", operands, f"float16[n, t, 256] x, {LENGTHS}", **tables)
    assert_agrees(model, step(model, *CALLS[0]), tolerance=2e-3)


@slow
def test_a_sliding_cache_keeps_the_rows_that_onnxruntime_keeps():
    attributes = ", do_rotary = 1, sliding_window_cache = 1, local_window_size = 3"
    model = grouped(attributes, "x, k, v, keys, values, last, total, cos, sin", SPLIT, **TABLES)
    compiled, peer = lw.compile(model, records=False), session_of(model)
    for tokens, room, lengths, kept in [
        (2, 5, [2, 2], [2, 2]),
        (7, 3, [7, 7], [3, 3]),
        (1, 3, [9, 3, 4], [3, 3, 3]),
        (1, 5, [5, 6, 7, 8, 9], [5, 3, 4, 5, 3]),
        (6, 5, [11], [5]),
    ]:
        feeds = step(model, tokens, room, lengths)
        (y, *got), (wanted, *theirs) = compiled.run(feeds), peer.run(None, feeds)
        assert_close([y], [wanted])
        unspecified = (np.arange(room) >= np.array(kept)[:, None])[:, None, :, None]
        assert_close(*([np.where(unspecified, 0, x) for x in caches] for caches in (got, theirs)))
    with pytest.raises(lw.ShapeError, match="cannot hold a window of 3"):
        compiled.run(step(model, 1, 2, [2]))


@slow
def test_heads_are_normalised_before_they_are_turned():
    """onnxruntime has no CPU kernel for these inputs, so it gets the norms as nodes."""
    norms = {"g": values((16,)), "h": values((16,), seed=1), **TABLES}
    attributes = ", do_rotary = 1, qk_norm_epsilon = 0.5, k_norm_epsilon = 0.1"
    rest = "v, keys, values, last, total, cos, sin"
    fused = grouped(attributes, f"x, k, {rest}" + ', ""' * 5 + ", g, h", SPLIT, **norms)
    body = """xs = Reshape(x, heads) xn = SimplifiedLayerNormalization<epsilon = 0.5>(xs, g)
        ks = Reshape(k, heads) kn = SimplifiedLayerNormalization<epsilon = 0.1>(ks, h)
        a = Reshape(xn, flat) b = Reshape(kn, flat)"""
    apart = extended(body, SPLIT, "a b", heads=[0, 0, -1, 16], flat=[0, 0, -1], **norms)
    feeds = step(fused, *CALLS[2])
    normed = dict(zip("xk", session_of(apart).run(None, feeds), strict=True))
    plain = session_of(grouped(", do_rotary = 1", f"x, k, {rest}", SPLIT, **TABLES))
    assert_close(lw.compile(fused, records=False).run(feeds), plain.run(None, feeds | normed))


def test_rotary_embeddings():
    body = """y = ms.RotaryEmbedding(x, places, cos, sin)
        z = ms.RotaryEmbedding<interleaved = 1, num_heads = 3, rotary_embedding_dim = 16>(
            heads, first, cos, sin)"""
    inputs = "float[n, t, 32] x, float[n, 3, t, 20] heads, int64[n, t] places, int64[1] first"
    model = extended(body, inputs, "y z", **TABLES)
    feeds = feeds_for(model, n=2, t=5) | {"first": np.array([4])}
    feeds["places"] %= 12
    compiled = assert_agrees(model, feeds)
    for wrong in (-1, 8):
        with pytest.raises(lw.ShapeError):
            compiled.run(feeds | {"first": np.array([wrong])})


@pytest.mark.parametrize(
    ("attributes", "operands", "error", "message"),
    [
        (", smooth_softmax = 1", "", lw.UnsupportedError, "smooth_softmax"),
        (", qk_output = 1", "", lw.UnsupportedError, "qk_output"),
        (", sliding_window_cache = 1", "", lw.InputError, "local_window_size"),
        (', k_quant_type = "PER_TENSOR"', "", lw.UnsupportedError, "k_quant_type"),
        ("", ', "", "", "", "", cos', lw.UnsupportedError, "head_sink"),
        ("", ', ""' * 9 + ", last", lw.UnsupportedError, "query_seqlens"),
        (", local_window_size = 0", "", lw.InputError, "local_window_size"),
        (", do_rotary = 1", "", lw.InputError, "input 7"),
    ],
)
def test_other_forms_are_refused_by_name(attributes, operands, error, message):
    model = grouped(attributes, f"x, k, v, keys, values, last, total{operands}", SPLIT, **TABLES)
    with pytest.raises(error, match=message):
        lw.compile(model, records=False)


@pytest.mark.parametrize("attribute", ["is_packed_batching = 1", "scale = 2.0"])
def test_other_rotary_forms_are_refused_by_name(attribute):
    body = f"y = ms.RotaryEmbedding<{attribute}>(x, first, cos, sin)"
    model = extended(body, "float[1, 3, 16] x, int64[1] first", **TABLES)
    with pytest.raises(lw.UnsupportedError, match=attribute.split()[0]):
        lw.compile(model, records=False)
