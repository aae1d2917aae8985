"""onnxruntime's operators for language models: rotary positions, and attention over a cache."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from loopwright.compute_dag import Extent
from loopwright.compute_dag.expr import scalar
from loopwright.compute_dag.functions import maximum
from loopwright.errors import InputError, UnsupportedError
from loopwright.frontend.onnx.converters.packed import fields
from loopwright.frontend.onnx.converters.scores import Scores
from loopwright.frontend.onnx.converters.transformers import (
    by_head,
    joined_heads,
    positive,
    ranked,
    refuse,
)
from loopwright.frontend.onnx.extensions import MICROSOFT
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.registry import converter
from loopwright.graph import ir, ops
from loopwright.graph.ops.attention import extend_cache
from loopwright.graph.ops.quantization import dequantize, quantize
from loopwright.graph.tracing.builder import constant, holds, require, shape_now, simplify
from loopwright.graph.tracing.values import as_condition, as_node, sizes_of, view

_Parts = list[tuple[ir.Node, ir.Node]]  # the past and the new rows, of the keys and of the values


@converter("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(node: OnnxNode) -> ir.Node:
    """`scale` and `is_packed_batching` do not change what onnxruntime computes."""
    x, turned = ranked(node, 0, 3, 4), 2 * ranked(node, 2, 2).shape[1]
    if x.ndim == 3:
        x = by_head(x, _head_count(node, x.shape[2], turned))
    batch, _, length, depth = shape_now(x)
    wanted = node.attr("rotary_embedding_dim") or depth
    require(turned == wanted, "cos_cache turns {} elements of a head, not {}", turned, wanted)
    if ranked(node, 1, 0, 1, 2).ndim == 2:
        positions = _by_token(node[1], batch, length)
    else:
        positions = view(node[1], (1, 1)) + ops.arange(length)
    y = _rotated(x, _angles(node, 2, positions), node.attr("interleaved"))
    return joined_heads(y) if node.rank(0) == 3 else y


def _head_count(node: OnnxNode, width: Extent, turned: Extent) -> int:
    if node.attr("num_heads") or node.attr("rotary_embedding_dim"):
        return positive(node, "num_heads")
    if not isinstance(width, int) or not isinstance(turned, int):
        raise UnsupportedError("without num_heads, the input and cos_cache need fixed widths")
    return max(width // max(turned, 1), 1)


def _by_token(positions: ir.Node, batch: Extent, length: Extent) -> ir.Node:
    for got, wanted in zip(positions.shape, (batch, length), strict=True):
        message = "position_ids must have the shape {}, not {}"
        require(got == wanted, message, (batch, length), positions.shape)
    return positions


def _angles(node: OnnxNode, place: int, positions: ir.Node) -> tuple[ir.Node, ir.Node]:
    """The cosines and sines of [batch, length] positions, from the two tables at `place`."""
    tables = ranked(node, place, 2), ranked(node, place + 1, 2)
    require(tables[0].shape[1] == tables[1].shape[1], "cos_cache and sin_cache differ in width")
    least = sizes_of(ops.min(positions))
    require(least >= 0, "a position cannot be {}", least)
    last, known = sizes_of(ops.max(positions)), tables[0].shape[0]
    require(last < known, "position {} is out of range: the model has {} positions", last, known)
    cos, sin = (ops.expand_dims(ops.take(table, positions, 0), 1) for table in tables)
    return cos, sin


def _rotated(x: ir.Node, angles: tuple[ir.Node, ir.Node], interleaved: bool) -> ir.Node:
    """[batch, heads, length, depth], with the first pairs of each head turned by their angles.

    A pair's two elements get an axis of their own, so that every read is strided and none branches.
    """
    (*outer, depth), pairs = shape_now(x), angles[0].shape[-1]
    require(2 * pairs <= depth, "cannot turn {} pairs in a head of {} elements", pairs, depth)
    wide = np.promote_types(x.dtype, "float32").name
    axis, inner = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    cos, sin = (ops.expand_dims(angle.astype(wide), axis) for angle in angles)
    signs = constant([-1, 1] if interleaved else [[-1], [1]], wide)
    front, rest = ops.split(x, [2 * pairs, depth - 2 * pairs], -1)
    own = view(front, (*outer, *inner))
    y = own.astype(wide) * cos + ops.flip(own, axis).astype(wide) * (sin * signs)
    return ops.concatenate([view(y.astype(x.dtype), (*outer, 2 * pairs)), rest], -1)


class _Step(NamedTuple):
    """Where the tokens of one call stand in their sequences."""

    rows: Extent  # new tokens of each sequence, padding included
    total: Extent  # no sequence is longer afterwards
    starts: ir.Node  # [batch], the tokens before them
    ends: ir.Node  # [batch], the tokens afterwards, without padding

    @property
    def positions(self) -> ir.Node:
        return ops.expand_dims(self.starts, 1) + ops.arange(self.rows)


@converter("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(node: OnnxNode) -> list[ir.Node | None]:
    query, key, value = _projections(node)
    step = _step(node, query) if node.optional(16) is None else _padded_step(node, query)
    if node.optional(14) is not None or node.optional(15) is not None:
        query, key = _normalized(node, query, 14, "q"), _normalized(node, key, 15, "k")
    if node.attr("do_rotary"):
        cos, sin = _angles(node, 7, _rotary_positions(node, step))
        query, key = (
            _rotated(x, (_first_rows(cos, x), _first_rows(sin, x)), node.attr("rotary_interleaved"))
            for x in (query, key)
        )
    fresh = [_encoded(node, key, "k"), _encoded(node, value, "v")]
    if node.optional(16) is not None:
        fresh = [ops.where(_padding(step), 0, x) for x in fresh]
    over = _over_sliding_cache if node.attr("sliding_window_cache") else _over_whole_cache
    return over(node, step, query, list(zip(_pasts(node, fresh[0]), fresh, strict=True)))


def _first_rows(angles: ir.Node, x: ir.Node) -> ir.Node:
    """The angles for the rows of `x`, which has a row for each token or else none."""
    (batch, heads, tokens, pairs), rows = shape_now(angles), x.shape[2]
    return (
        angles if holds(rows == tokens) else view(angles[:, :, :rows], (batch, heads, rows, pairs))
    )


def _over_whole_cache(
    node: OnnxNode, step: _Step, query: ir.Node, parts: _Parts
) -> list[ir.Node | None]:
    stored, fresh = (x.shape[2] for x in parts[0])
    if node.optional(16) is None:
        message = "total_sequence_length is {}, too many for a past of {} and {} new tokens"
        require(step.total <= stored + fresh, message, step.total, stored, fresh)
    else:
        before = sizes_of(ops.max(step.starts), signed=False)
        require(before <= stored, "a past of {} cannot hold {} earlier tokens", stored, before)
    # Without new keys, another layer has already put this step's keys into the past.
    starts = step.starts
    if not holds(fresh == step.rows):
        starts = ops.where(as_node(fresh == 0), step.ends, starts)
    # A past that is longer than the sequences is a buffer of fixed size, and stays one.
    length = simplify(maximum(step.total, stored))
    caches = [extend_cache(past, new, starts, length=length) for past, new in parts]
    key, value = (x[:, :, : step.total] for x in caches)
    y, scores = _attend(node, step, query, key, value, _bias(node, step))
    return [y, *caches, scores]


def _over_sliding_cache(
    node: OnnxNode, step: _Step, query: ir.Node, parts: _Parts
) -> list[ir.Node | None]:
    """The cache keeps its size, and holds only the latest tokens, oldest first."""
    refuse(node, "qk_output")
    room, window = parts[0][0].shape[2], positive(node, "local_window_size")
    require(room >= window, "a sliding cache of {} cannot hold a window of {}", room, window)
    require(parts[0][1].shape[2] == step.rows, "a sliding cache needs a new key for each query")

    def resident(tokens: ir.Node) -> ir.Node:
        """Whenever the cache is full, all but the next token's window is dropped."""
        dropped = room - window + 1
        excess: ir.Node = ops.maximum(tokens - room, 0)
        return tokens - (excess + (dropped - 1)) // dropped * dropped

    held = resident(step.starts)
    inner = _Step(step.rows, room + step.rows, held, held + (step.ends - step.starts))
    staged = [extend_cache(past, new, held, length=inner.total) for past, new in parts]
    shift = resident(step.ends) - inner.ends
    caches = [extend_cache(x[:, :, :0], x, shift, length=room) for x in staged]
    if (bias := _bias(node, step)) is not None:  # its columns count from the sequence's start
        first = ops.expand_dims(step.starts - held, (1, 2, 3))
        columns = ops.minimum(first + ops.arange(inner.total), step.total - 1)
        outer = (query.shape[0], *bias.shape[1:3])
        bias = ops.broadcast_to(bias, (*outer, step.total))
        bias = ops.take_along_axis(bias, ops.broadcast_to(columns, (*outer, inner.total)), 3)
    return [_attend(node, inner, query, staged[0], staged[1], bias)[0], *caches]


def _cache_scale(node: OnnxNode, letter: str, heads: Extent, depth: Extent) -> ir.Node | None:
    """The scale of the quantised keys ("k") or values ("v"), or None if they are floats."""
    kind = node.choice(f"{letter}_quant_type", ("NONE", "PER_TENSOR", "PER_CHANNEL"))
    if kind == "NONE":
        return None
    if (bits := node.attr("kv_cache_bit_width")) not in (4, 8):
        raise InputError(f"kv_cache_bit_width must be 4 or 8 for {kind}, not {bits}")
    return view(
        node[12 if letter == "k" else 13], () if kind == "PER_TENSOR" else (heads, 1, depth)
    )


def _encoded(node: OnnxNode, x: ir.Node, letter: str) -> ir.Node:
    """Rows as the cache stores them. Four bits are offset by 8, and the first of two is lower."""
    *outer, depth = shape_now(x)
    if (scale := _cache_scale(node, letter, outer[1], depth)) is None:
        return x
    codes: ir.Node = quantize(x.astype("float32"), scale, constant(0, "int8"))
    if node.attr("kv_cache_bit_width") == 8:
        return codes
    pairs = view((ops.clip(codes, -8, 7) + 8).astype("uint8"), (*outer, depth // 2, 2))
    return pairs[..., 0] + pairs[..., 1] * 16


def _decoded(node: OnnxNode, cache: ir.Node, letter: str, query: ir.Node) -> ir.Node:
    if (scale := _cache_scale(node, letter, cache.shape[1], query.shape[3])) is None:
        return cache
    bits = node.attr("kv_cache_bit_width")
    x: ir.Node = dequantize(fields(cache, bits), scale, constant(8 * (bits == 4), cache.dtype))
    return x.astype(query.dtype)


def _normalized(node: OnnxNode, x: ir.Node, place: int, letter: str) -> ir.Node:
    epsilon = node.attr(f"{letter}_norm_epsilon", node.attr("qk_norm_epsilon"))
    return ops.rms_norm(x, view(node[place], x.shape[-1:]), epsilon=epsilon)


def _projections(node: OnnxNode) -> tuple[ir.Node, ...]:
    """The query, key and value, each as [batch, heads, length, depth]."""
    heads, shared = positive(node, "num_heads"), positive(node, "kv_num_heads")
    if heads % shared:
        raise InputError(f"num_heads is {heads}, not a multiple of kv_num_heads, {shared}")
    counts = (heads, shared, shared)
    if node.optional(1) is None and node.optional(2) is None:
        return ops.split(by_head(ranked(node, 0, 3), sum(counts)), counts, 1)
    parts = [by_head(ranked(node, place, 3), count) for place, count in enumerate(counts)]
    message = "the query, key and value must agree in batch, length and depth, but are {}, {}, {}"
    for part in parts[1:]:
        for axis in (0, 3):
            require(part.shape[axis] == parts[0].shape[axis], message, *map(node.shape, range(3)))
    rows, keys, values = (part.shape[2] for part in parts)
    require(keys == values, message, *map(node.shape, range(3)))
    if not holds(keys == rows):
        may_share = node.optional(3) is not None and node.optional(16) is None
        fits = (keys == rows) | (keys == 0) if may_share else keys == rows
        require(fits, message, *map(node.shape, range(3)))
    return tuple(parts)


def _pasts(node: OnnxNode, key: ir.Node) -> list[ir.Node]:
    if node.optional(3) is None and node.optional(4) is None:
        return [key[:, :, :0]] * 2
    pasts = [ranked(node, 3, 4), ranked(node, 4, 4)]
    if pasts[0].dtype != key.dtype:
        raise InputError(f"past_key is {pasts[0].dtype}, but the new keys are {key.dtype}")
    require(pasts[0].shape[2] == pasts[1].shape[2], "past_key and past_value differ in length")
    return pasts


def _lengths(node: OnnxNode, batch: Extent) -> tuple[Extent, ir.Node]:
    """The total length, and each sequence's."""
    require(node[5].tensor_type.size == batch, "seqlens_k must have {} elements", batch)
    require(node[6].tensor_type.size == 1, "total_sequence_length must have one element")
    total = sizes_of(view(node[6], ()).astype("int64"), signed=False)
    return total, view(node[5], (batch,)).astype("int64") + 1


def _step(node: OnnxNode, query: ir.Node) -> _Step:
    """The lengths, once they are checked. The layers of a model share them, and so the checks."""
    batch, _, rows, _ = shape_now(query)
    total, ends = _lengths(node, batch)
    require(total >= rows, "total_sequence_length is {}, but {} tokens are new", total, rows)
    shortest, longest = (sizes_of(pick(ends), signed=False) for pick in (ops.min, ops.max))
    # Only a prompt, which has no past, may be padded.
    fewest = scalar.where(total == rows, 1, maximum(rows, 1))
    message = "seqlens_k must lie between {} and {}, which is total_sequence_length - 1"
    require((shortest >= fewest) & (longest <= total), message, fewest - 1, total - 1)
    return _Step(rows, simplify(total), ops.maximum(ends - rows, 0), ends)


def _padded_step(node: OnnxNode, query: ir.Node) -> _Step:
    """With `query_seqlens`, any step may be padded, and the total length is only a bound."""
    refuse(node, "causal")
    batch, _, rows, _ = shape_now(query)
    total, ends = _lengths(node, batch)
    counts = view(node[16], (batch,)).astype("int64")
    message = "seqlens_k must lie between 0 and {}, which is total_sequence_length - 1"
    require(as_condition(ops.all((ends >= 1) & (ends <= total))), message, total - 1)
    fitting = ops.all((counts >= 0) & (counts <= rows) & (counts <= ends))
    message = "query_seqlens must lie between 0 and {}, and be at most seqlens_k + 1"
    require(as_condition(fitting), message, rows)
    return _Step(rows, simplify(total), ends - counts, ends)


def _padding(step: _Step) -> ir.Node:
    """Whether a token is padding, as [batch, 1, rows, 1]."""
    return ops.expand_dims(step.positions >= ops.expand_dims(step.ends, 1), (1, 3))


def _rotary_positions(node: OnnxNode, step: _Step) -> ir.Node:
    if node.optional(16) is not None:  # padding may stand beyond the tables
        shape = (step.ends.shape[0], step.rows)
        own = step.positions if node.optional(9) is None else _by_token(ranked(node, 9, 2), *shape)
        valid: ir.Node = ops.where(view(_padding(step), shape), 0, own)
        return valid
    if node.optional(9) is None:
        return step.positions
    # The operator defines a whole prompt's positions to count up from the very first one.
    given = _by_token(ranked(node, 9, 2), step.ends.shape[0], step.rows)
    is_prompt = as_node(step.total == step.rows)
    positions: ir.Node = ops.where(is_prompt, given[:1, :1] + ops.arange(step.rows), given)
    return positions


def _bias(node: OnnxNode, step: _Step) -> ir.Node | None:
    if node.optional(10) is None:
        return None
    bias = ranked(node, 10, 4)
    message = "attention_bias has {} columns, but total_sequence_length is {}"
    require(bias.shape[3] == step.total, message, bias.shape[3], step.total)
    return bias


def _attend(
    node: OnnxNode, step: _Step, query: ir.Node, key: ir.Node, value: ir.Node, bias: ir.Node | None
) -> tuple[ir.Node, ir.Node | None]:
    """The output, and the scores that `qk_output` asks for."""
    key, value = _decoded(node, key, "k", query), _decoded(node, value, "v", query)
    (seen, blank), sink = _visible(node, step), _sink(node)
    mask = seen
    if sink is not None:  # a sink is the score of one more key, whose value is zero
        key, value, mask = _one_more(key, 2), _one_more(value, 2), _one_more(seen, 3)
        bias = None if bias is None else _one_more(bias, 3)
    group = node.attr("num_heads") // node.attr("kv_num_heads")
    scores = Scores(query, key, node.attr("scale") or None, group)
    if (cap := node.attr("softcap")) > 0:
        scores.then("divide", constant(cap, "float32"))
        scores.then("tanh")
        scores.then("multiply", constant(cap, "float32"))
    if bias is not None:
        scores.then("add", bias)
    scores.then("keep", mask, ops.full((), -math.inf, query.dtype))
    if sink is not None:
        scores.then("keep", ops.arange(step.total + 1) < step.total, sink)
    y = joined_heads(scores.attend(value, blank))
    if not node.wants(3):
        return y, None
    if (stage := node.attr("qk_output")) not in (1, 2):
        raise InputError(f"qk_output must be 1 or 2 for the output output_qk, not {stage}")
    whole = scores.whole() if stage == 1 else ops.softmax(scores.whole())
    whole = view(whole[..., : step.total], (*query.shape[:3], step.total))
    return y, ops.where(seen if blank is None else seen & ~blank, whole, 0)


def _sink(node: OnnxNode) -> ir.Node | None:
    """A score of each head that takes part in the softmax, but attends to nothing."""
    if node.optional(11) is not None:
        return view(node[11], (node.attr("num_heads"), 1, 1))
    return constant(0, node.dtype(0)) if node.attr("smooth_softmax") == 1 else None


def _one_more(x: ir.Node, axis: int) -> ir.Node:
    return ops.pad(x, [(0, int(place == axis)) for place in range(x.ndim)])


def _visible(node: OnnxNode, step: _Step) -> tuple[ir.Node, ir.Node | None]:
    """Which keys each token sees, and the padding that sees none."""
    keys, window = ops.arange(step.total), node.attr("local_window_size")
    own, ends = ops.expand_dims(step.positions, (1, 3)), ops.expand_dims(step.ends, (1, 2, 3))
    if (causal := node.attr("causal")) not in (0, 1):
        raise InputError(f"causal must be 0 or 1, not {causal}")
    if window != -1 and (window < 1 or not causal):
        raise InputError(f"local_window_size cannot be {window} with causal={causal}")
    seen = (keys < ends) & (keys <= own) if causal else keys < ends
    padding = None if node.optional(16) is None else _padding(step)
    if window == -1:
        return seen, padding
    first = own - (window - 1)
    return seen & (keys >= first), first >= ends if padding is None else padding
