"""The fused operators of onnxruntime's transformer optimiser, taken apart again."""

from __future__ import annotations

import math

import numpy as np
import onnx

from loopwright.compute_dag import Extent
from loopwright.errors import InputError, ShapeError, UnsupportedError
from loopwright.frontend.onnx.converters.scores import Scores
from loopwright.frontend.onnx.extensions import MICROSOFT
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.registry import converter
from loopwright.graph import ir, ops
from loopwright.graph.ops.quantization import dequantize
from loopwright.graph.tracing.builder import holds, require, shape_now, simplify
from loopwright.graph.tracing.values import as_node, sizes_of, view

_HEADS_FIRST = (0, 2, 1, 3)


def refuse(node: OnnxNode, *names: str) -> None:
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


def ranked(node: OnnxNode, place: int, *ranks: int) -> ir.Node:
    if node.rank(place) not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise ShapeError(f"input {place} must have {wanted} axes, not shape {node.shape(place)}")
    return node[place]


def _plus(x: ir.Node, bias: ir.Node | None) -> ir.Node:
    return x if bias is None else x + bias


@converter("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def gelu(node: OnnxNode) -> ir.Node:
    y: ir.Node = ops.gelu(_plus(node[0], node.optional(1)), approximate=node.op_type == "FastGelu")
    return y


@converter("QuickGelu", domain=MICROSOFT)
def quick_gelu(node: OnnxNode) -> ir.Node:
    y: ir.Node = node[0] * ops.sigmoid(node[0] * node.attr("alpha"))
    return y


@converter("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(node: OnnxNode) -> list[ir.Node | None]:
    simplified, epsilon = "Simplified" in node.op_type, node.attr("epsilon")
    total = _plus(node[0], node.optional(3 if simplified else 4)) + node[1]
    if simplified:
        y = ops.rms_norm(total, node[2], epsilon=epsilon)
    else:
        y = ops.layer_norm(total, node[2], node.optional(3), epsilon=epsilon)
    if not (node.wants(1) or node.wants(2)):
        return [y, None, None, total]
    mean = ops.mean(total, -1, keepdims=True)
    mean = ops.zeros(mean.shape, mean.dtype) if simplified else mean
    inverse = 1 / ops.sqrt(ops.mean(ops.square(total - mean), -1, keepdims=True) + epsilon)
    return [y, mean.astype("float32"), inverse.astype("float32"), total]


@converter("EmbedLayerNormalization", "QEmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(node: OnnxNode) -> list[ir.Node]:
    quantized = node.op_type.startswith("Q")

    def real(stored: ir.Node, place: int) -> ir.Node:
        """The quantised operator has the five scales from input 8, and then the zero points."""
        if not quantized:
            return stored
        x: ir.Node = dequantize(stored, view(node[place + 6], ()), view(node[place + 11], ()))
        return x

    def rows(place: int, indices: ir.Node) -> ir.Node:
        return real(ops.take(ranked(node, place, 2), indices, 0), place)

    batch, length = shape_now(ranked(node, 0, 2))
    positions = ops.arange(length) if quantized or node.optional(8) is None else node[8]
    total = rows(2, node[0]) + rows(3, positions)
    if node.optional(1) is not None:
        total = total + rows(4, node[1])
    if node.optional(7) is None:
        lengths = ops.zeros((batch,), "int32")
    else:
        lengths = ops.sum(ops.equal(ranked(node, 7, 2), 1).astype("int32"), 1)
    y = ops.layer_norm(total, real(node[5], 5), real(node[6], 6), epsilon=node.attr("epsilon"))
    return [y, lengths, total]


@converter("Attention", domain=MICROSOFT)
def attention(node: OnnxNode) -> list[ir.Node | None]:
    refuse(node, "past_sequence_length")
    packed = _plus(ranked(node, 0, 3) @ ranked(node, 1, 2), node.optional(2))
    bias = None if node.optional(5) is None else ranked(node, 5, 4)
    return self_attention(node, packed, mask=3, past=4, bias=bias)


def self_attention(
    node: OnnxNode, packed: ir.Node, mask: int, past: int, bias: ir.Node | None = None
) -> list[ir.Node | None]:
    """Attention's outputs, from its projections. `mask` and `past` are the places of inputs."""
    refuse(node, "do_rotary", "past_present_share_buffer")
    if len(widths := node.attr("qkv_hidden_sizes") or []) not in (0, 3):
        raise InputError(f"qkv_hidden_sizes must be three sizes, not {widths}")
    heads = positive(node, "num_heads")
    query, key, value = (by_head(part, heads) for part in ops.split(packed, widths or 3, -1))
    is_cached = node.wants(1) or node.optional(past) is not None
    present = ops.stack([key, value]) if is_cached else None
    if node.optional(past) is not None:
        old = ranked(node, past, 5)
        require(old.shape[0] == 2, "the past must be keys and values, not shape {}", old.shape)
        present = ops.concatenate([old, present], 3)
        key, value = present[0], present[1]
    flags = None if node.optional(mask) is None else ranked(node, mask, 1, 2, 3)
    if flags is not None and flags.ndim == 2 and holds(flags.shape[1] == 1):
        flags = None  # one flag for all the keys does not change the softmax
    result = joined_heads(_scores(node, query, key, flags, bias).attend(value))
    return [result, present]


@converter("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(node: OnnxNode) -> list[ir.Node | None]:
    query, key, value = _projections(node)
    rows, fresh = query.shape[2], key.shape[2]
    if node.optional(8) is not None:
        presents, (key, value) = _over_shared_buffers(node, key, value)
    else:
        if node.optional(6) is not None or node.optional(7) is not None:
            key, value = ops.concatenate([node[6], key], 2), ops.concatenate([node[7], value], 2)
        presents = [key, value]
    mask = None if node.optional(4) is None else ranked(node, 4, 1, 2, 3)
    bias = None if node.optional(5) is None else ranked(node, 5, 4)
    scores = _scores(node, query, key, mask, bias, surplus=simplify(fresh - rows))
    whole = ops.maximum(scores.whole(), float(np.finfo("float32").min)) if node.wants(3) else None
    return [joined_heads(scores.attend(value)), *presents, whole]


def _projections(node: OnnxNode) -> list[ir.Node]:
    """The query, key and value with their biases, each as [batch, heads, length, depth]."""
    if node.optional(1) is None or node.optional(2) is None:
        raise UnsupportedError("a query or key that is packed with the value is not supported")
    parts = [ranked(node, 0, 3), ranked(node, 1, 3, 4), ranked(node, 2, node.rank(1))]
    if node.optional(3) is not None and node.rank(1) == 4:
        # Keys and values that are split into heads come from a cache, and have their biases.
        parts[0] = parts[0] + ranked(node, 3, 1)[: parts[0].shape[-1]]
    elif node.optional(3) is not None:
        biases = ops.split(ranked(node, 3, 1), [part.shape[-1] for part in parts])
        parts = [part + bias for part, bias in zip(parts, biases, strict=True)]
    heads = positive(node, "num_heads")
    return [by_head(part, heads) if part.ndim == 3 else part for part in parts]


def _over_shared_buffers(node: OnnxNode, *new: ir.Node) -> tuple[list[ir.Node], list[ir.Node]]:
    """The past buffers with the new rows at `past_sequence_length`, and the rows that count."""
    used, (batch, _, fresh, _) = sizes_of(view(node[8], ()).astype("int64")), shape_now(new[0])
    pasts = [ranked(node, 6, 4), ranked(node, 7, 4)]
    for past in pasts:
        message = "a buffer of {} rows cannot take {} more after {}"
        require((used >= 0) & (used + fresh <= past.shape[2]), message, past.shape[2], fresh, used)
    presents, live = [], []
    for past, rows in zip(pasts, new, strict=True):
        old = past[:, :, :used]
        presents.append(
            view(ops.concatenate([old, rows, past[:, :, used + fresh :]], 2), past.shape)
        )
        if node.optional(9) is not None:
            sources = _beam_sources(ranked(node, 9, 3), batch, old.shape[2], fresh)
            old = ops.take_along_axis(old, ops.broadcast_to(sources, old.shape), 0)
        live.append(ops.concatenate([old, rows], 2))
    return presents, live


def _beam_sources(indirection: ir.Node, batch: Extent, used: Extent, fresh: Extent) -> ir.Node:
    """The sequence that holds each past row. Beams are followed only in a step of one token."""
    _, beams, room = shape_now(indirection)
    own = view(ops.arange(batch), (batch, 1, 1, 1))
    chosen = view(view(indirection, (batch, room))[:, :used], (batch, 1, used, 1)).astype("int64")
    followed = as_node((fresh == 1) & (beams > 1))
    sources: ir.Node = ops.where(followed, own // beams * beams + chosen, own)
    return sources


def positive(node: OnnxNode, name: str) -> int:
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


def _scores(
    node: OnnxNode,
    query: ir.Node,
    key: ir.Node,
    mask: ir.Node | None,
    bias: ir.Node | None,
    surplus: Extent = 0,
) -> Scores:
    """`surplus` is by how many the new keys outnumber the queries."""
    rows, keys = shape_now(query)[2], shape_now(key)[2]
    scores = Scores(query, key, node.attr("scale") or None)
    if bias is not None:
        scores.then("add", bias)
    if mask is not None:
        penalty = ops.where(_unmasked(mask, key), 0.0, node.attr("mask_filter_value"))
        scores.then("add", penalty.astype(query.dtype))
    if node.attr("unidirectional"):
        latest = ops.arange(rows) + (keys - rows - surplus)
        if not holds(surplus == 0):  # the last query sees every key
            latest = ops.where(ops.arange(rows) < rows - 1, latest, keys)
        earlier = ops.arange(keys) <= ops.expand_dims(latest, 1)
        scores.then("keep", earlier, ops.full((), -math.inf, query.dtype))
    return scores


def _unmasked(mask: ir.Node, key: ir.Node) -> ir.Node:
    """Which scores count, from a flag for each key or score, or from each sequence's end.

    A vector of twice as many entries has the sequences' starts after their ends. One of three
    times as many, and two, has offsets there, which add nothing to the ends.
    """
    batch, _, keys, _ = shape_now(key)
    if mask.ndim > 1:
        return ops.expand_dims(mask > 0, range(1, 5 - mask.ndim))
    count, each = mask.shape[0], (batch, 1, 1, 1)
    if holds(count == batch):
        return ops.arange(keys) < view(mask, each)
    fits = (count == batch) | (count == 2 * batch) | (count == 3 * batch + 2)
    require(fits, "a mask vector of {} entries does not fit {} sequences", count, batch)
    starts = ops.where(as_node(count == 2 * batch), view(mask[count - batch :], each), 0)
    seen: ir.Node = (ops.arange(keys) >= starts) & (ops.arange(keys) < view(mask[:batch], each))
    return seen
