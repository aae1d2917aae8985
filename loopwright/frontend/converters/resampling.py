"""Resizing, and sampling at given points or boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np

from loopwright.compute_dag import Extent, index
from loopwright.errors import InputError, ShapeError, UnsupportedError
from loopwright.frontend.node import Node
from loopwright.frontend.registry import converter
from loopwright.graph import ir, ops
from loopwright.graph.builder import shape_now
from loopwright.graph.ops import sampling
from loopwright.graph.values import sizes_of

_T = TypeVar("_T")
_OLD_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_POLICIES = {"not_larger": min, "not_smaller": max}


def _given(node: Node, place: int) -> bool:
    """Before opset 13, an input was left out by passing an empty tensor."""
    value = node.optional(place)
    return value is not None and bool(value.tensor_type.size != 0)


def _by_axis(node: Node, what: str, values: Sequence[_T], defaults: Sequence[_T]) -> list[_T]:
    rank = len(defaults)
    axes = [node.axis(axis, rank) for axis in node.attr("axes") or range(rank)]
    if len(values) != len(set(axes)):
        raise InputError(f"{what} must have one value for each of the axes {axes}")
    chosen = dict(zip(axes, values, strict=False))
    return [chosen.get(axis, default) for axis, default in enumerate(defaults)]


def _scaled(length: Extent, scale: float) -> Extent:
    """floor(length * scale). A scale stands for the simplest ratio that rounds to it: 7/10."""
    if not 0 < scale < 2**31:
        raise InputError(f"a scale must be positive and finite, not {scale}")
    ratio = Fraction(scale).limit_denominator(1000)
    if np.float32(float(ratio)) != np.float32(scale):
        ratio = Fraction(scale)
    return index.as_extent(length * ratio.numerator // ratio.denominator)


def _from_scales(node: Node, given: Sequence[float]) -> tuple[list[Extent], list[float | None]]:
    scales = _by_axis(node, "scales", given, [1.0] * node[0].ndim)
    return list(map(_scaled, shape_now(node[0]), scales)), list(scales)


def _from_sizes(node: Node) -> tuple[list[Extent], list[float | None]]:
    old, policy = shape_now(node[0]), node.attr("keep_aspect_ratio_policy") or "stretch"
    if policy == "stretch":
        return _by_axis(node, "sizes", node.extents(3), old), [None] * len(old)
    policy = node.choice("keep_aspect_ratio_policy", ["stretch", *_POLICIES])
    limits: list[Any] = _by_axis(
        node, "sizes", node.constant(3).ravel().tolist(), [None] * len(old)
    )
    known = {a: n for a, n in enumerate(old) if limits[a] is not None and isinstance(n, int) and n}
    if len(known) < sum(limit is not None for limit in limits):
        raise UnsupportedError(f"keeping the aspect ratio needs fixed sizes, not {old}")
    scale = _POLICIES[policy](limits[axis] / length for axis, length in known.items())
    shape = [math.floor(scale * known[a] + 0.5) if a in known else n for a, n in enumerate(old)]
    return shape, [scale if axis in known else None for axis in range(len(old))]


@converter("Resize", "Upsample")
def resize(node: Node) -> ir.Node:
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
    if coordinates == "tf_crop_and_resize":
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


def _upsample(node: Node) -> ir.Node:
    given = node.attr("scales") if node.opset < 9 else node.constant(1).ravel().tolist()
    shape, scales = _from_scales(node, given)
    mode = _OLD_MODES.get(node.attr("mode"), node.attr("mode"))
    rounding = "ceil" if max(given, default=1) <= 1 else "floor"
    y: ir.Node = ops.resize(
        node[0], shape=shape, scales=scales, mode=mode, coordinates="asymmetric", rounding=rounding
    )
    return y


@converter("GridSample")
def grid_sample(node: Node) -> ir.Node:
    y: ir.Node = sampling.grid_sample(
        node[0],
        node[1],
        mode=_OLD_MODES.get(node.attr("mode"), node.attr("mode")),
        padding=node.attr("padding_mode"),
        align_corners=bool(node.attr("align_corners")),
    )
    return y


@converter("RoiAlign")
def roi_align(node: Node) -> ir.Node:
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
def max_roi_pool(node: Node) -> ir.Node:
    size, scale = node.attr("pooled_shape") or (), node.attr("spatial_scale")
    y: ir.Node = sampling.max_roi_pool(node[0], node[1], size=size, scale=scale)
    return y
