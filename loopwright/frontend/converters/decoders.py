"""onnxruntime's operators for language models: rotary positions, and attention over a cache."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from loopwright.compute_dag import Extent, scalar
from loopwright.compute_dag.functions import maximum
from loopwright.errors import InputError, UnsupportedError
from loopwright.frontend.converters.transformers import (
    by_head,
    joined_heads,
    positive,
    ranked,
    refuse,
)
from loopwright.frontend.extensions import MICROSOFT
from loopwright.frontend.node import Node
from loopwright.frontend.registry import converter
from loopwright.graph import ir, ops
from loopwright.graph.builder import constant, require, shape_now, simplify
from loopwright.graph.ops.attention import extend_cache
from loopwright.graph.values import as_node, sizes_of, view

_QUANTIZED_CACHE = ("k_quant_type", "v_quant_type", "kv_cache_bit_width", "k_scale", "v_scale")

_Parts = list[tuple[ir.Node, ir.Node]]  # the past and the new rows, of the keys and of the values


@converter("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(node: Node) -> ir.Node:
    refuse(node, "is_packed_batching", "scale")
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


def _head_count(node: Node, width: Extent, turned: Extent) -> int:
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


def _angles(node: Node, place: int, positions: ir.Node) -> tuple[ir.Node, ir.Node]:
    """The cosines and sines of [batch, length] positions, from the two tables at `place`."""
    tables = ranked(node, place, 2), ranked(node, place + 1, 2)
    require(tables[0].shape[1] == tables[1].shape[1], "cos_cache and sin_cache differ in width")
    least = sizes_of(ops.min(positions))
    require(least >= 0, "a position cannot be {}", least)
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
def group_query_attention(node: Node) -> list[ir.Node]:
    refuse(node, *_QUANTIZED_CACHE, "head_sink", "query_seqlens", "qk_output")
    if node.attr("smooth_softmax") != -1:  # which also means none
        refuse(node, "smooth_softmax")
    query, key, value = _projections(node)
    pasts = _pasts(node, key)
    step = _step(node, query)
    if node.optional(14) is not None or node.optional(15) is not None:
        query, key = _normalized(node, query, 14, "q"), _normalized(node, key, 15, "k")
    if node.attr("do_rotary"):
        angles = _angles(node, 7, _rotary_positions(node, step))
        query, key = (_rotated(x, angles, node.attr("rotary_interleaved")) for x in (query, key))
    over = _over_sliding_cache if node.attr("sliding_window_cache") else _over_whole_cache
    return over(node, step, query, list(zip(pasts, (key, value), strict=True)))


def _over_whole_cache(node: Node, step: _Step, query: ir.Node, parts: _Parts) -> list[ir.Node]:
    stored = parts[0][0].shape[2]
    message = "total_sequence_length is {}, too many for a past of {} and {} new tokens"
    require(step.total <= stored + step.rows, message, step.total, stored, step.rows)
    # A past that is longer than the sequences is a buffer of fixed size, and stays one.
    length = simplify(maximum(step.total, stored))
    caches = [extend_cache(past, new, step.starts, length=length) for past, new in parts]
    return [_attend(node, step, query, *(x[:, :, : step.total] for x in caches)), *caches]


def _over_sliding_cache(node: Node, step: _Step, query: ir.Node, parts: _Parts) -> list[ir.Node]:
    """The cache keeps its size, and holds only the latest tokens, oldest first."""
    refuse(node, "attention_bias")
    room, window = parts[0][0].shape[2], positive(node, "local_window_size")
    require(room >= window, "a sliding cache of {} cannot hold a window of {}", room, window)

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
    return [_attend(node, inner, query, *staged), *caches]


def _normalized(node: Node, x: ir.Node, place: int, letter: str) -> ir.Node:
    epsilon = node.attr(f"{letter}_norm_epsilon", node.attr("qk_norm_epsilon"))
    return ops.rms_norm(x, view(node[place], x.shape[-1:]), epsilon=epsilon)


def _projections(node: Node) -> tuple[ir.Node, ...]:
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
        for axis in (0, 2, 3):
            require(part.shape[axis] == parts[0].shape[axis], message, *map(node.shape, range(3)))
    return tuple(parts)


def _pasts(node: Node, key: ir.Node) -> list[ir.Node]:
    if node.optional(3) is None and node.optional(4) is None:
        return [key[:, :, :0]] * 2
    pasts = [ranked(node, 3, 4), ranked(node, 4, 4)]
    if pasts[0].dtype != key.dtype:
        raise InputError(f"past_key is {pasts[0].dtype}, but must be {key.dtype} like the query")
    require(pasts[0].shape[2] == pasts[1].shape[2], "past_key and past_value differ in length")
    return pasts


def _step(node: Node, query: ir.Node) -> _Step:
    """The lengths, once they are checked. The layers of a model share them, and so the checks."""
    batch, _, rows, _ = shape_now(query)
    require(node[5].tensor_type.size == batch, "seqlens_k must have {} elements", batch)
    require(node[6].tensor_type.size == 1, "total_sequence_length must have one element")
    total = sizes_of(view(node[6], ()).astype("int64"), signed=False)
    require(total >= rows, "total_sequence_length is {}, but {} tokens are new", total, rows)
    ends = view(node[5], (batch,)).astype("int64") + 1
    shortest, longest = (sizes_of(pick(ends), signed=False) for pick in (ops.min, ops.max))
    # Only a prompt, which has no past, may be padded.
    fewest = scalar.where(total == rows, 1, maximum(rows, 1))
    message = "seqlens_k must lie between {} and {}, which is total_sequence_length - 1"
    require((shortest >= fewest) & (longest <= total), message, fewest - 1, total - 1)
    return _Step(rows, simplify(total), ops.maximum(ends - rows, 0), ends)


def _rotary_positions(node: Node, step: _Step) -> ir.Node:
    if node.optional(9) is None:
        return step.positions
    # The operator defines a whole prompt's positions to count up from the very first one.
    given = _by_token(ranked(node, 9, 2), step.ends.shape[0], step.rows)
    is_prompt = as_node(step.total == step.rows)
    positions: ir.Node = ops.where(is_prompt, given[:1, :1] + ops.arange(step.rows), given)
    return positions


def _attend(node: Node, step: _Step, query: ir.Node, key: ir.Node, value: ir.Node) -> ir.Node:
    steps: list[str] = []
    operands: list[ir.Node] = []
    if (cap := node.attr("softcap")) > 0:
        steps += ["divide", "tanh", "multiply"]
        operands += [constant(cap, "float32")] * 2
    if node.optional(10) is not None:
        bias = ranked(node, 10, 4)
        message = "attention_bias has {} columns, but total_sequence_length is {}"
        require(bias.shape[3] == step.total, message, bias.shape[3], step.total)
        steps.append("add")
        operands.append(bias)
    seen, blank = _visible(node, step)
    operands += [seen, ops.full((), -math.inf, query.dtype), *blank]
    result = ops.attention(
        query,
        key,
        value,
        *operands,
        scale=node.attr("scale") or None,
        steps=[*steps, "keep"],
        blank_rows=bool(blank),
        group=node.attr("num_heads") // node.attr("kv_num_heads"),
    )
    return joined_heads(result)


def _visible(node: Node, step: _Step) -> tuple[ir.Node, list[ir.Node]]:
    """Which keys each token sees; and with a window, the padding that is too far out to see any."""
    keys, window = ops.arange(step.total), node.attr("local_window_size")
    own, ends = ops.expand_dims(step.positions, (1, 3)), ops.expand_dims(step.ends, (1, 2, 3))
    if (causal := node.attr("causal")) not in (0, 1):
        raise InputError(f"causal must be 0 or 1, not {causal}")
    if window != -1 and (window < 1 or not causal):
        raise InputError(f"local_window_size cannot be {window} with causal={causal}")
    seen = (keys < ends) & (keys <= own) if causal else keys < ends
    if window == -1:
        return seen, []
    first = own - (window - 1)
    return seen & (keys >= first), [first >= ends]
