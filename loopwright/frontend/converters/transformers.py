"""The fused operators of onnxruntime's transformer optimiser, taken apart again."""

from __future__ import annotations

import math

from loopwright.errors import InputError, ShapeError, UnsupportedError
from loopwright.frontend.extensions import MICROSOFT
from loopwright.frontend.node import Node
from loopwright.frontend.registry import converter
from loopwright.graph import ir, ops
from loopwright.graph.builder import require, shape_now
from loopwright.graph.ops.movement import swapped
from loopwright.graph.values import view

_HEADS_FIRST = (0, 2, 1, 3)


def _refuse(node: Node, *attributes: str) -> None:
    for name in attributes:
        if node.attr(name):
            raise UnsupportedError(f"the attribute {name!r} is not supported")


def _ranked(node: Node, place: int, *ranks: int) -> ir.Node:
    if node.rank(place) not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise ShapeError(f"input {place} must have {wanted} axes, not shape {node.shape(place)}")
    return node[place]


def _plus(x: ir.Node, bias: ir.Node | None) -> ir.Node:
    return x if bias is None else x + bias


@converter("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def gelu(node: Node) -> ir.Node:
    y: ir.Node = ops.gelu(_plus(node[0], node.optional(1)), approximate=node.op_type == "FastGelu")
    return y


@converter("QuickGelu", domain=MICROSOFT)
def quick_gelu(node: Node) -> ir.Node:
    y: ir.Node = node[0] * ops.sigmoid(node[0] * node.attr("alpha"))
    return y


@converter("FusedMatMul", domain=MICROSOFT)
def fused_matmul(node: Node) -> ir.Node:
    _refuse(node, "transBatchA", "transBatchB")
    a = swapped(node[0]) if node.attr("transA") else node[0]
    product: ir.Node = ops.matmul(a, node[1], transpose_b=bool(node.attr("transB")))
    return product if node.attr("alpha") == 1 else product * node.attr("alpha")


@converter("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(node: Node) -> list[ir.Node | None]:
    if node.wants(1) or node.wants(2):
        raise UnsupportedError("the outputs mean and inv_std_var, for training, are not supported")
    simplified, epsilon = "Simplified" in node.op_type, node.attr("epsilon")
    total = _plus(node[0], node.optional(3 if simplified else 4)) + node[1]
    if simplified:
        return [ops.rms_norm(total, node[2], epsilon=epsilon), None, None, total]
    return [ops.layer_norm(total, node[2], node.optional(3), epsilon=epsilon), None, None, total]


@converter("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(node: Node) -> list[ir.Node]:
    batch, length = shape_now(_ranked(node, 0, 2))
    positions = ops.arange(length) if node.optional(8) is None else node[8]
    total = ops.take(_ranked(node, 2, 2), node[0], 0) + ops.take(_ranked(node, 3, 2), positions, 0)
    if node.optional(1) is not None:
        total = total + ops.take(_ranked(node, 4, 2), node[1], 0)
    if node.optional(7) is None:
        lengths = ops.zeros((batch,), "int32")
    else:
        lengths = ops.sum(ops.equal(_ranked(node, 7, 2), 1).astype("int32"), 1)
    return [ops.layer_norm(total, node[5], node[6], epsilon=node.attr("epsilon")), lengths, total]


@converter("Attention", domain=MICROSOFT)
def attention(node: Node) -> list[ir.Node | None]:
    _refuse(node, "do_rotary", "past_present_share_buffer")
    packed = _plus(_ranked(node, 0, 3) @ _ranked(node, 1, 2), node.optional(2))
    if len(widths := node.attr("qkv_hidden_sizes")) not in (0, 3):
        raise InputError(f"qkv_hidden_sizes must be three sizes, not {widths}")
    query, key, value = (_by_head(node, part) for part in ops.split(packed, widths or 3, -1))
    if node.optional(4) is not None:
        past = _ranked(node, 4, 5)
        require(past.shape[0] == 2, "the past must be keys and values, not shape {}", past.shape)
        key, value = ops.concatenate([past[0], key], 2), ops.concatenate([past[1], value], 2)
    result = _attend(node, query, key, value, mask=3)
    return [result, ops.stack([key, value]) if node.wants(1) else None]


@converter("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(node: Node) -> list[ir.Node]:
    if node.optional(1) is None or node.optional(2) is None:
        raise UnsupportedError("a query or key that is packed with the value is not supported")
    parts = [_ranked(node, 0, 3), _ranked(node, 1, 3, 4), _ranked(node, 2, node.rank(1))]
    if node.optional(3) is not None:
        if node.rank(1) == 4:
            raise UnsupportedError("a bias for keys that are split into heads is not supported")
        biases = ops.split(_ranked(node, 3, 1), [part.shape[-1] for part in parts])
        parts = [part + bias for part, bias in zip(parts, biases, strict=True)]
    query, key, value = (_by_head(node, part) if part.ndim == 3 else part for part in parts)
    if node.attr("unidirectional"):
        require(
            key.shape[2] == query.shape[2], "unidirectional attention needs a key for each query"
        )
    if node.optional(6) is not None or node.optional(7) is not None:
        key, value = ops.concatenate([node[6], key], 2), ops.concatenate([node[7], value], 2)
    return [_attend(node, query, key, value, mask=4), key, value]


def _by_head(node: Node, x: ir.Node) -> ir.Node:
    """[batch, length, width] as [batch, heads, length, depth]."""
    (batch, length, width), heads = shape_now(x), node.attr("num_heads")
    if heads < 1:
        raise InputError(f"num_heads must be positive, not {heads}")
    require(width % heads == 0, "cannot divide a width of {} among {} heads", width, heads)
    return ops.transpose(view(x, (batch, length, heads, width // heads)), _HEADS_FIRST)


def _attend(node: Node, query: ir.Node, key: ir.Node, value: ir.Node, mask: int) -> ir.Node:
    """Both operators have their attention bias as input 5; `mask` is the place of their mask."""
    (batch, heads, rows, _), keys = shape_now(query), shape_now(key)[2]
    steps: list[str] = []
    operands: list[ir.Node] = []
    if node.optional(5) is not None:
        steps, operands = ["add"], [_ranked(node, 5, 4)]
    if node.optional(mask) is not None:
        seen = _unmasked(_ranked(node, mask, 1, 2, 3), key)
        steps.append("add")
        operands.append(ops.where(seen, 0.0, node.attr("mask_filter_value")).astype(query.dtype))
    if node.attr("unidirectional"):
        earlier = ops.arange(keys) <= ops.expand_dims(ops.arange(rows) + (keys - rows), 1)
        steps.append("keep")
        operands += [earlier, ops.full((), -math.inf, query.dtype)]
    scale = node.attr("scale") or None
    result = ops.attention(query, key, value, *operands, scale=scale, steps=steps)
    return view(ops.transpose(result, _HEADS_FIRST), (batch, rows, heads * value.shape[-1]))


def _unmasked(mask: ir.Node, key: ir.Node) -> ir.Node:
    """Which scores count, from a length for each sequence, or a flag for each key or score."""
    batch, _, keys, _ = shape_now(key)
    if mask.ndim > 1:
        return ops.expand_dims(mask > 0, range(1, 5 - mask.ndim))
    message = (
        "a mask vector must have one length for each of {} sequences; starts are not supported"
    )
    require(mask.shape[0] == batch, message, batch)
    return ops.arange(keys) < view(mask, (batch, 1, 1, 1))
