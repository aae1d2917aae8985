"""Convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from loopwright.compute_dag import Extent
from loopwright.compute_dag import functions as fn
from loopwright.compute_dag.expr import index
from loopwright.errors import InputError, ShapeError
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.registry import converter
from loopwright.graph import ir, ops
from loopwright.graph.ops import pooling
from loopwright.graph.ops.layers import along
from loopwright.graph.ops.sampling import deform_columns
from loopwright.graph.ops.windows import Window, windows
from loopwright.graph.tracing.builder import require, shape_now
from loopwright.graph.tracing.values import view

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _space(node: OnnxNode) -> Sequence[Extent]:
    if node[0].ndim < 3:
        raise ShapeError(f"expected batch, channel and spatial axes, but got {node[0].shape}")
    return shape_now(node[0])[2:]


def _auto_pad(node: OnnxNode) -> str:
    return node.choice("auto_pad", _AUTO_PADS) if "auto_pad" in node.attributes else "NOTSET"


def _windows(node: OnnxNode, sizes: Sequence[Extent]) -> list[Window]:
    if len(sizes) != len(_space(node)):
        raise ShapeError(f"a window of shape {tuple(sizes)} does not fit shape {node[0].shape}")
    pads = node.attr("pads") if _auto_pad(node) == "NOTSET" else None
    return windows(sizes, node.attr("strides") or (), node.attr("dilations") or (), pads or ())


def _attributes(sliding: Sequence[Window], pads: Sequence[Extent] = ()) -> dict[str, Any]:
    return {
        "strides": [w.stride for w in sliding],
        "dilations": [w.dilation for w in sliding],
        "pads": pads or [w.before for w in sliding] + [w.after for w in sliding],
    }


def _halves(totals: Sequence[Extent], more_after: bool) -> list[Extent]:
    small = [total // 2 for total in totals]
    large = [total - half for total, half in zip(totals, small, strict=True)]
    return small + large if more_after else large + small


def geometry(node: OnnxNode, sizes: Sequence[Extent]) -> dict[str, Any]:
    """The strides, dilations and pads of a window of these sizes over input 0."""
    sliding, mode = _windows(node, sizes), _auto_pad(node)
    if not mode.startswith("SAME"):
        return _attributes(sliding)
    totals = [
        index.as_extent(fn.maximum(w.reach(index.ceildiv(length, w.stride)) - length, 0))
        for w, length in zip(sliding, _space(node), strict=True)
    ]
    return _attributes(sliding, _halves(totals, mode == "SAME_UPPER"))


def taps_of(node: OnnxNode, weight: ir.Node) -> Sequence[Extent]:
    taps, declared = weight.shape[2:], node.attr("kernel_shape")
    if declared:
        message = "kernel_shape is {}, but the weights have shape {}"
        require(len(declared) == len(taps), message, declared, weight.shape)
        for size, wanted in zip(taps, declared, strict=True):
            require(size == wanted, message, declared, weight.shape)
    return shape_now(weight)[2:]


def _biased(y: ir.Node, bias: ir.Node | None) -> ir.Node:
    return y if bias is None else y + along(bias, y)


@converter("Conv")
def conv(node: OnnxNode) -> ir.Node:
    attributes = geometry(node, taps_of(node, node[1]))
    y = ops.conv(node[0], node[1], groups=node.attr("group"), **attributes)
    return _biased(y, node.optional(2))


@converter("ConvTranspose")
def conv_transpose(node: OnnxNode) -> ir.Node:
    sliding, mode, space = _windows(node, taps_of(node, node[1])), _auto_pad(node), _space(node)
    rank = len(space)
    extra = node.attr("output_padding") or [0] * rank
    wanted = (node.attr("output_shape") or [])[-rank:]
    if len(extra) != rank or len(wanted) not in (0, rank):
        raise InputError(f"output_padding and output_shape must each have {rank} values")
    if not wanted and mode.startswith("SAME"):
        wanted = [length * w.stride for w, length in zip(sliding, space, strict=True)]
    pads = _attributes(sliding)["pads"]
    if wanted:
        totals = [sliding[i].reach(space[i]) + extra[i] - wanted[i] for i in range(rank)]
        cropped = [index.as_extent(fn.maximum(total, 0)) for total in totals]
        before = _halves(cropped, mode == "SAME_UPPER")[:rank]
        pads = before + [total - part for total, part in zip(totals, before, strict=True)]
    pads[rank:] = [pad - more for pad, more in zip(pads[rank:], extra, strict=True)]
    attributes = _attributes(sliding, pads)
    y = ops.conv_transpose(node[0], node[1], groups=node.attr("group"), **attributes)
    return _biased(y, node.optional(2))


@converter("DeformConv")
def deform_conv(node: OnnxNode) -> ir.Node:
    weight, mask, taps = node[1], node.optional(4), taps_of(node, node[1])
    sets = node.attr("offset_group")
    columns = deform_columns(
        node[0], node[2], window=taps, offset_groups=sets, **geometry(node, taps)
    )
    batch, channels, area, *space = columns.shape
    if mask is not None:
        columns = view(columns, (batch, sets, channels // sets, area, *space))
        columns = columns * view(mask, (batch, sets, 1, area, *space))
    filters = view(weight, (weight.shape[0], weight.shape[1] * area, *[1] * len(space)))
    pixels = view(columns, (batch, channels * area, *space))
    return _biased(ops.conv(pixels, filters, groups=node.attr("group")), node.optional(3))


def _pool_attributes(node: OnnxNode) -> dict[str, Any]:
    window = node.attr("kernel_shape") or ()
    ceil_mode = bool(node.attr("ceil_mode")) and _auto_pad(node) == "NOTSET"
    return {"window": window, "ceil_mode": ceil_mode, **geometry(node, window)}


@converter("MaxPool")
def max_pool(node: OnnxNode) -> list[ir.Node]:
    attributes = _pool_attributes(node)
    results = [ops.max_pool(node[0], **attributes)]
    if node.wants(1):
        order = bool(node.attr("storage_order"))
        results.append(pooling.max_pool_indices(node[0], column_major=order, **attributes))
    return results


@converter("AveragePool")
def average_pool(node: OnnxNode) -> ir.Node:
    attributes, count_pads = _pool_attributes(node), bool(node.attr("count_include_pad"))
    # ONNX's reference counts a last window's overhang as padding; PyTorch and onnxruntime do not.
    # Exported models must keep their meaning. PyTorch has no dilated pool, so there the
    # reference decides.
    overhang = max(attributes["dilations"]) > 1
    y: ir.Node = ops.avg_pool(node[0], count_pads=count_pads, count_overhang=overhang, **attributes)
    return y


@converter("LpPool", "GlobalLpPool")
def lp_pool(node: OnnxNode) -> ir.Node:
    attributes = _pool_attributes(node) if node.op_type == "LpPool" else {"window": _space(node)}
    y: ir.Node = pooling.lp_pool(node[0], p=node.attr("p"), **attributes)
    return y


@converter("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: OnnxNode) -> ir.Node:
    reduce = ops.mean if node.op_type == "GlobalAveragePool" else ops.max
    y: ir.Node = reduce(node[0], axis=tuple(range(2, 2 + len(_space(node)))), keepdims=True)
    return y


@converter("Col2Im")
def col2im(node: OnnxNode) -> ir.Node:
    attributes = {name: node.attr(name) or () for name in ("strides", "pads", "dilations")}
    y: ir.Node = pooling.col2im(
        node[0], image=node.extents(1), window=node.extents(2), **attributes
    )
    return y
