"""The whole layers that `torch.nn` calls in place of its attention and its encoder layer."""

from __future__ import annotations

import math
from typing import Any

from loopwright.frontend.torch.registry import Call, as_dtype, converter
from loopwright.graph import ops
from loopwright.graph.ir import Node
from loopwright.graph.ops.elementwise import widened
from loopwright.graph.ops.movement import swapped
from loopwright.graph.tracing.builder import shape_now
from loopwright.graph.tracing.values import view

_PADDING_MASK = 1  # the mask_type of a mask of [batch, keys]


def _linear(x: Node, weight: Node, bias: Node) -> Node:
    product: Node = ops.matmul(widened(x), weight, transpose_b=True)
    return product + bias


def _attend(
    sources: tuple[Node, ...], heads: int, weights: tuple[Node, ...], mask: Any, mask_type: Any
) -> tuple[Node, Node]:
    """The result, and each head's softmax. The mask hides the keys at which it is not zero."""
    in_weight, in_bias, out_weight, out_bias = weights
    batch, length, width = shape_now(sources[0])
    depth = width // heads

    def by_head(x: Node, weight: Node, bias: Node) -> Node:
        rows = view(_linear(x, weight, bias), (batch, shape_now(x)[1], heads, depth))
        return ops.transpose(rows, (0, 2, 1, 3))

    query, key, value = map(by_head, sources, ops.split(in_weight, 3), ops.split(in_bias, 3))
    scores = (query @ swapped(key)) * (1 / ops.sqrt(as_dtype(depth, query.dtype)))
    if mask is not None:
        mask = ops.expand_dims(mask, (1, 2)) if mask_type == _PADDING_MASK else mask
        scores = ops.where(ops.cast(mask, "bool"), as_dtype(-math.inf, scores.dtype), scores)
    shares = ops.softmax(scores)
    joined = view(ops.transpose(shares @ value, (0, 2, 1, 3)), (batch, length, width))
    return _linear(joined, out_weight, out_bias), shares


@converter("_native_multi_head_attention")
def multi_head_attention(call: Call, *arguments: Any) -> tuple[Node, Node | None]:
    query, key, value, _, heads, *weights, mask, wants_shares, average, mask_type = arguments
    result, shares = _attend((query, key, value), heads, tuple(weights), mask, mask_type)
    return result, None if not wants_shares else ops.mean(shares, 1) if average else shares


@converter("_transformer_encoder_layer_fwd")
def encoder_layer(call: Call, x: Node, _: Any, heads: int, *arguments: Any) -> Node:
    weights, (gelu, norm_first, epsilon) = arguments[:4], arguments[4:7]
    scale1, shift1, scale2, shift2, weight1, bias1, weight2, bias2, mask, mask_type = arguments[7:]

    def attend(x: Node) -> Node:
        return _attend((x, x, x), heads, weights, mask, mask_type)[0]

    def feed_forward(x: Node) -> Node:
        return _linear((ops.gelu if gelu else ops.relu)(_linear(x, weight1, bias1)), weight2, bias2)

    for block, scale, shift in ((attend, scale1, shift1), (feed_forward, scale2, shift2)):
        if norm_first:
            x = x + block(ops.layer_norm(x, scale, shift, epsilon=epsilon))
        else:
            x = ops.layer_norm(x + block(x), scale, shift, epsilon=epsilon)
    return x
