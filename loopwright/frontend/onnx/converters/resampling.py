"""Resizing, and sampling at given points or boxes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from loopwright.compute_dag import Extent, where
from loopwright.compute_dag.expr import index
from loopwright.errors import InputError, ShapeError
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.registry import converter
from loopwright.graph import ir, ops
from loopwright.graph.ops import sampling
from loopwright.graph.ops.resize import Scale
from loopwright.graph.tracing.builder import name_size, require, shape_now
from loopwright.graph.tracing.values import sizes_of

_T = TypeVar("_T")
_OLD_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_POLICIES = ("stretch", "not_larger", "not_smaller")
#: A length times a scale such as 2 or 0.75 needs no rounding, so the size can stay an expression.
_EXACT_DENOMINATOR = 64


def _given(node: OnnxNode, place: int) -> bool:
    """Before opset 13, an input was left out by passing an empty tensor."""
    value = node.optional(place)
    return value is not None and bool(value.tensor_type.size != 0)


def _by_axis(node: OnnxNode, what: str, values: Sequence[_T], defaults: Sequence[_T]) -> list[_T]:
    rank = len(defaults)
    axes = [node.axis(axis, rank) for axis in node.attr("axes") or range(rank)]
    if len(values) != len(set(axes)):
        raise InputError(f"{what} must have one value for each of the axes {axes}")
    chosen = dict(zip(axes, values, strict=False))
    return [chosen.get(axis, default) for axis, default in enumerate(defaults)]


def _scaled(length: Extent, scale: float) -> Extent:
    """floor(length * scale), with the product rounded to float32 as onnxruntime rounds it."""
    if not 0 < scale < 2**31:
        raise InputError(f"a scale must be positive and finite, not {scale}")
    numerator, denominator = scale.as_integer_ratio()
    if denominator <= _EXACT_DENOMINATOR:
        return index.as_extent(length * numerator // denominator)
    product = ops.cast(length, "float32") * scale
    size: Extent = sizes_of(product.astype("int64"), signed=False)
    return size


def _from_scales(node: OnnxNode, given: Sequence[float]) -> tuple[list[Extent], list[Scale]]:
    scales = _by_axis(node, "scales", given, [1.0] * node[0].ndim)
    return list(map(_scaled, shape_now(node[0]), scales)), list(scales)


def _from_sizes(node: OnnxNode) -> tuple[list[Extent], list[Scale]]:
    old, policy = shape_now(node[0]), node.attr("keep_aspect_ratio_policy") or "stretch"
    if policy == "stretch":
        return _by_axis(node, "sizes", node.extents(3), old), [None] * len(old)
    larger = node.choice("keep_aspect_ratio_policy", _POLICIES) == "not_smaller"
    limits: list[Any] = _by_axis(node, "sizes", node.extents(3), [None] * len(old))
    ratios = [pair for pair in zip(limits, old, strict=True) if pair[0] is not None]
    for _, length in ratios:
        require(length > 0, "an image of shape {} has no aspect ratio to keep", old)
    above, below = ratios[0]
    for limit, length in ratios[1:]:
        wins = limit * below > above * length if larger else limit * below < above * length
        above, below = _size(where(wins, limit, above)), _size(where(wins, length, below))
    shape = [
        length if limit is None else _size((2 * above * length + below) // (2 * below))
        for limit, length in zip(limits, old, strict=True)
    ]
    return shape, [None if limit is None else (above, below) for limit in limits]


def _size(value: Extent) -> Extent:
    return name_size(index.as_extent(value))


@converter("Resize", "Upsample")
def resize(node: OnnxNode) -> ir.Node:
    if node.op_type == "Upsample" or node.opset < 11:
        return _upsample(node)
    if _given(node, 2) == _given(node, 3):
        raise InputError("exactly one of scales and sizes must be given")
    shape, scales = (
        _from_scales(node, node.constant(2).ravel().tolist())
        if _given(node, 2)
        else _from_sizes(node)
    )
    coordinates, regions = node.attr("coordinate_transformation_mode"), []
    if coordinates == "tf_crop_and_resize" and _given(node, 1):
        roi = node.constant(1).ravel().tolist()
        pairs = list(zip(roi, roi[len(roi) // 2 :], strict=False))
        regions = _by_axis(node, "roi", pairs, [(0.0, 1.0)] * len(shape))
    y: ir.Node = ops.resize(
        node[0],
        shape=shape,
        scales=scales,
        regions=regions,
        mode=node.attr("mode"),
        coordinates=coordinates,
        rounding=node.attr("nearest_mode"),
        cubic_a=node.attr("cubic_coeff_a"),
        antialias=bool(node.attr("antialias")),
        exclude_outside=bool(node.attr("exclude_outside")),
        fill=node.attr("extrapolation_value"),
    )
    return y


def _upsample(node: OnnxNode) -> ir.Node:
    given = node.attr("scales") if node.opset < 9 else node.constant(1).ravel().tolist()
    shape, scales = _from_scales(node, given)
    mode = _OLD_MODES.get(node.attr("mode"), node.attr("mode"))
    y: ir.Node = ops.resize(
        node[0], shape=shape, scales=scales, mode=mode, coordinates="asymmetric", rounding="simple"
    )
    return y


@converter("GridSample")
def grid_sample(node: OnnxNode) -> ir.Node:
    y: ir.Node = sampling.grid_sample(
        node[0],
        node[1],
        mode=_OLD_MODES.get(node.attr("mode"), node.attr("mode")),
        padding=node.attr("padding_mode"),
        align_corners=bool(node.attr("align_corners")),
    )
    return y


@converter("RoiAlign")
def roi_align(node: OnnxNode) -> ir.Node:
    boxes, scale, ratio = node[1], node.attr("spatial_scale"), node.attr("sampling_ratio")
    size = (node.attr("output_height"), node.attr("output_width"))
    if boxes.ndim != 2 or min(size) < 1:
        raise ShapeError(f"cannot pool boxes of shape {boxes.shape} into {size} bins")
    samples: list[Extent] = [ratio, ratio]
    if ratio <= 0:
        for axis in (0, 1):
            widths = (boxes[:, 3 - axis] - boxes[:, 1 - axis]).astype("float32")
            widest = ops.maximum(ops.max(widths * (scale / size[axis])), 0)
            # One to round up, and one for the last bit of a width worked out in another order.
            samples[axis] = sizes_of(widest.astype("int64"), signed=False) + 2
    y: ir.Node = sampling.roi_align(
        node[0],
        boxes,
        node[2],
        size=size,
        samples=samples,
        adaptive=ratio <= 0,
        scale=scale,
        half_pixel=node.attr("coordinate_transformation_mode") == "half_pixel",
        mode=node.attr("mode"),
    )
    return y


@converter("MaxRoiPool")
def max_roi_pool(node: OnnxNode) -> ir.Node:
    size, scale = node.attr("pooled_shape") or (), node.attr("spatial_scale")
    y: ir.Node = sampling.max_roi_pool(node[0], node[1], size=size, scale=scale)
    return y
