"""The fused operators of onnxruntime's transformer optimiser, taken apart again."""

from __future__ import annotations

import math

import onnx

from loopwright.errors import InputError, ShapeError, UnsupportedError
from loopwright.frontend.extensions import MICROSOFT
from loopwright.frontend.node import Node
from loopwright.frontend.registry import converter
from loopwright.graph import ir, ops
from loopwright.graph.builder import require, shape_now
from loopwright.graph.ops.movement import swapped
from loopwright.graph.values import view

_HEADS_FIRST = (0, 2, 1, 3)


def refuse(node: Node, *names: str) -> None:
    """Raises if one of these inputs is given, or one of these attributes is not its default."""
    assert node.schema is not None
    places = {formal.name: place for place, formal in enumerate(node.schema.inputs)}
    for name in names:
        if name in places:
            if node.optional(places[name]) is not None:
                raise UnsupportedError(f"the input {name!r} is not supported")
        elif node.attr(name) != _default(node.schema.defaults[name]):
            raise UnsupportedError(f"the attribute {name}={node.attr(name)!r} is not supported")


def _default(attribute: onnx.AttributeProto) -> object:
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value


def ranked(node: Node, place: int, *ranks: int) -> ir.Node:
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
    refuse(node, "transBatchA", "transBatchB")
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
    batch, length = shape_now(ranked(node, 0, 2))
    positions = ops.arange(length) if node.optional(8) is None else node[8]
    total = ops.take(ranked(node, 2, 2), node[0], 0) + ops.take(ranked(node, 3, 2), positions, 0)
    if node.optional(1) is not None:
        total = total + ops.take(ranked(node, 4, 2), node[1], 0)
    if node.optional(7) is None:
        lengths = ops.zeros((batch,), "int32")
    else:
        lengths = ops.sum(ops.equal(ranked(node, 7, 2), 1).astype("int32"), 1)
    return [ops.layer_norm(total, node[5], node[6], epsilon=node.attr("epsilon")), lengths, total]


@converter("Attention", domain=MICROSOFT)
def attention(node: Node) -> list[ir.Node | None]:
    refuse(node, "do_rotary", "past_present_share_buffer", "past_sequence_length")
    packed = _plus(ranked(node, 0, 3) @ ranked(node, 1, 2), node.optional(2))
    if len(widths := node.attr("qkv_hidden_sizes")) not in (0, 3):
        raise InputError(f"qkv_hidden_sizes must be three sizes, not {widths}")
    heads = positive(node, "num_heads")
    query, key, value = (by_head(part, heads) for part in ops.split(packed, widths or 3, -1))
    if node.optional(4) is not None:
        past = ranked(node, 4, 5)
        require(past.shape[0] == 2, "the past must be keys and values, not shape {}", past.shape)
        key, value = ops.concatenate([past[0], key], 2), ops.concatenate([past[1], value], 2)
    result = _attend(node, query, key, value, mask=3)
    return [result, ops.stack([key, value]) if node.wants(1) else None]


@converter("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(node: Node) -> list[ir.Node]:
    refuse(node, "past_sequence_length", "cache_indirection")
    if node.wants(3):
        raise UnsupportedError("the output 'qk' is not supported")
    if node.optional(1) is None or node.optional(2) is None:
        raise UnsupportedError("a query or key that is packed with the value is not supported")
    parts = [ranked(node, 0, 3), ranked(node, 1, 3, 4), ranked(node, 2, node.rank(1))]
    if node.optional(3) is not None:
        if node.rank(1) == 4:
            raise UnsupportedError("a bias for keys that are split into heads is not supported")
        biases = ops.split(ranked(node, 3, 1), [part.shape[-1] for part in parts])
        parts = [part + bias for part, bias in zip(parts, biases, strict=True)]
    heads = positive(node, "num_heads")
    query, key, value = (by_head(part, heads) if part.ndim == 3 else part for part in parts)
    if node.attr("unidirectional"):
        require(
            key.shape[2] == query.shape[2], "unidirectional attention needs a key for each query"
        )
    if node.optional(6) is not None or node.optional(7) is not None:
        key, value = ops.concatenate([node[6], key], 2), ops.concatenate([node[7], value], 2)
    return [_attend(node, query, key, value, mask=4), key, value]


def positive(node: Node, name: str) -> int:
    if (count := node.attr(name)) < 1:
        raise InputError(f"{name} must be positive, not {count}")
    return int(count)


def by_head(x: ir.Node, heads: int) -> ir.Node:
    """[batch, length, width] as [batch, heads, length, depth]."""
    batch, length, width = shape_now(x)
    require(width % heads == 0, "cannot divide a width of {} among {} heads", width, heads)
    return ops.transpose(view(x, (batch, length, heads, width // heads)), _HEADS_FIRST)


def joined_heads(x: ir.Node) -> ir.Node:
    """The inverse of `by_head`."""
    batch, heads, length, depth = shape_now(x)
    return view(ops.transpose(x, _HEADS_FIRST), (batch, length, heads * depth))


def _attend(node: Node, query: ir.Node, key: ir.Node, value: ir.Node, mask: int) -> ir.Node:
    """Both operators have their attention bias as input 5; `mask` is the place of their mask."""
    rows, keys = shape_now(query)[2], shape_now(key)[2]
    steps: list[str] = []
    operands: list[ir.Node] = []
    if node.optional(5) is not None:
        steps, operands = ["add"], [ranked(node, 5, 4)]
    if node.optional(mask) is not None:
        seen = _unmasked(ranked(node, mask, 1, 2, 3), key)
        steps.append("add")
        operands.append(ops.where(seen, 0.0, node.attr("mask_filter_value")).astype(query.dtype))
    if node.attr("unidirectional"):
        earlier = ops.arange(keys) <= ops.expand_dims(ops.arange(rows) + (keys - rows), 1)
        steps.append("keep")
        operands += [earlier, ops.full((), -math.inf, query.dtype)]
    scale = node.attr("scale") or None
    return joined_heads(ops.attention(query, key, value, *operands, scale=scale, steps=steps))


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
