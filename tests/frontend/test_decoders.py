"""onnxruntime's attention over a cache and its rotary positions give what onnxruntime gives."""

import numpy as np
import pytest

import loopwright as lw
from tests.support.onnx.models import extended
from tests.support.peer import assert_agrees, assert_close, feeds_for, session_of, values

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


def step(model, tokens, past, lengths, keys=None):
    feeds = feeds_for(model, n=len(lengths), t=tokens, p=past, s=max(lengths), u=keys)
    feeds |= {"last": np.array(lengths, "int32") - 1, "total": np.array(max(lengths), "int32")}
    if "places" in feeds:
        feeds["places"] %= 7
    return feeds


def assert_agrees_but_for_padding(model, *calls):
    """Each call is its feeds, and each sequence's count of rows. Later rows are unspecified."""
    compiled, peer = lw.compile(model, records=False), session_of(model)
    for feeds, counts in calls:
        got, wanted = compiled.run(feeds), peer.run(None, feeds)
        assert [x.shape for x in got] == [x.shape for x in wanted]
        for place, pair in enumerate(zip(got, wanted, strict=True)):
            for sequence, rows in enumerate(feeds["last"] + 1 if place in (1, 2) else counts):
                assert_close(*([x[sequence, ..., :rows, :]] for x in pair))
    return compiled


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
        (", sliding_window_cache = 1, qk_output = 1", "", lw.UnsupportedError, "qk_output"),
        (", sliding_window_cache = 1", "", lw.InputError, "local_window_size"),
        (', k_quant_type = "PER_TENSOR"', "", lw.InputError, "kv_cache_bit_width"),
        ("", ', "", "", "", "", cos', lw.ShapeError, "12, 8"),
        (", causal = 0", ', ""' * 9 + ", last", lw.UnsupportedError, "causal"),
        (", local_window_size = 0", "", lw.InputError, "local_window_size"),
        (", do_rotary = 1", "", lw.InputError, "input 7"),
    ],
)
def test_other_forms_are_refused_by_name(attributes, operands, error, message):
    model = grouped(attributes, f"x, k, v, keys, values, last, total{operands}", SPLIT, **TABLES)
    with pytest.raises(error, match=message):
        lw.compile(model, records=False)


def test_rotary_attributes_that_change_nothing():
    body = "y = ms.RotaryEmbedding<is_packed_batching = 1, scale = 2.0>(x, first, cos, sin)"
    assert_agrees(extended(body, "float[1, 3, 16] x", first=[2], **TABLES))


def test_a_layer_that_shares_its_cache_has_no_new_keys():
    operands = "x, k, v, keys, values, last, total, cos, sin"
    model = grouped(", do_rotary = 1", operands, SPLIT.replace("t, 32", "u, 32"), **TABLES)
    shared = [(1, 6, [6, 3]), (3, 7, [7]), (5, 5, [5, 2]), (2, 9, [4])]
    feeds = [step(model, *call, keys=0) for call in shared] + [step(model, *CALLS[2], keys=3)]
    compiled = assert_agrees(model, *feeds)
    with pytest.raises(lw.ShapeError, match="must agree"):
        compiled.run(step(model, *CALLS[2], keys=1))
    with pytest.raises(lw.ShapeError, match="too many for a past of 4 and 0 new"):
        compiled.run(step(model, *CALLS[2], keys=0))


@slow
def test_new_keys_that_are_declared_empty():
    operands = "x, k, v, keys, values, last, total, cos, sin"
    model = grouped(", do_rotary = 1", operands, SPLIT.replace("t, 32", "0, 32"), **TABLES)
    assert_agrees(model, step(model, 1, 6, [6, 3]), step(model, 3, 7, [7]))


@slow
@pytest.mark.parametrize(
    ("attributes", "sink"),
    [
        (", qk_output = 1, softcap = 1.5, local_window_size = 2", ""),
        (", qk_output = 2, smooth_softmax = 1, local_window_size = 2", ""),
        (", qk_output = 2", ", sink"),
    ],
)
def test_sinks_and_the_scores_as_an_output(attributes, sink):
    operands = f'x, k, v, keys, values, last, total, "", "", "", bias{sink}'
    model = grouped(attributes, operands, f"{SPLIT}, float[n, 1, t, s] bias", sink=values((4,)))
    model.graph.node[0].output.append("scores")
    model.graph.output.add(name="scores")
    calls = [step(model, *call) for call in CALLS]
    assert_agrees_but_for_padding(model, *((feeds, feeds["last"] + 1) for feeds in calls))


@slow
@pytest.mark.parametrize(
    ("bits", "kind", "scale"), [(8, "PER_CHANNEL", (1, 2, 1, 16)), (4, "PER_TENSOR", (1,))]
)
def test_a_quantised_cache(bits, kind, scale):
    attributes = f', kv_cache_bit_width = {bits}, k_quant_type = "{kind}", v_quant_type = "{kind}"'
    stored = "int8[n, 2, p, 16]" if bits == 8 else "uint8[n, 2, p, 8]"
    scales = {n: (abs(values(scale, seed=seed)) + 2) / 2**bits for seed, n in enumerate("ab")}
    operands = "x, k, v, keys, values, last, total" + ', ""' * 5 + ", a, b"
    model = grouped(attributes, operands, SPLIT.replace("float[n, 2, p, 16]", stored), **scales)
    assert_agrees(model, *(step(model, *call) for call in CALLS))


@slow
def test_padded_chunks_of_a_batch():
    operands = "x, k, v, keys, values, last, total, cos, sin" + ', ""' * 7 + ", counts"
    model = grouped(", do_rotary = 1", operands, f"{SPLIT}, int32[n] counts", **TABLES)
    feeds = step(model, 3, 9, [9, 4, 2]) | {"total": np.array(12, "int32")}
    counts = np.array([[3, 1, 2], [2, 0, 1]], "int32")
    compiled = assert_agrees_but_for_padding(model, *((feeds | {"counts": n}, n) for n in counts))
    with pytest.raises(lw.ShapeError, match="query_seqlens"):
        compiled.run(feeds | {"counts": np.array([1, 1, 3], "int32")})


@slow
def test_the_bias_of_a_sliding_cache_counts_from_the_start_of_the_sequence():
    operands = 'x, k, v, keys, values, last, total, "", "", "", bias'
    attributes = ", sliding_window_cache = 1, local_window_size = 3"
    model = grouped(attributes, operands, f"{SPLIT}, float[1, 4, t, s] bias")
    compiled, peer = lw.compile(model, records=False), session_of(model)
    for call in [(2, 5, [2, 2]), (1, 5, [5, 6, 7, 8, 9]), (6, 5, [11])]:
        feeds = step(model, *call)
        assert_close(compiled.run(feeds)[:1], peer.run(None, feeds)[:1])
