"""Sorting, selection, scatter and scans."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.dtypes import FLOATS, INDEX
from loopwright.errors import InputError
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.registry import converter
from loopwright.graph import ops
from loopwright.graph.ops import routines
from loopwright.graph.ops.axes import size_list
from loopwright.graph.tracing.values import view


@converter("TopK")
def top_k(node: OnnxNode) -> Any:
    k = node.attr("k") if node.opset < 10 else node.extents(1)
    largest = node.opset < 11 or node.attr("largest")
    return routines.top_k(node[0], k, node.attr("axis"), bool(largest))


@converter("NonZero")
def nonzero(node: OnnxNode) -> Any:
    return routines.nonzero(node[0])


@converter("Compress")
def compress(node: OnnxNode) -> Any:
    return routines.compress(node[0], node[1], node.attr("axis"))


@converter("Unique")
def unique(node: OnnxNode) -> Any:
    return routines.unique(node[0], node.attr("axis"), bool(node.attr("sorted")))


@converter("NonMaxSuppression")
def non_max_suppression(node: OnnxNode) -> Any:
    most, overlap = node.optional(2), node.optional(3)
    return routines.non_max_suppression(
        node[0],
        node[1],
        0 if most is None else most,
        0.0 if overlap is None else overlap,
        node.optional(4),
        bool(node.attr("center_point_box")),
    )


@converter("Scatter", "ScatterElements", "ScatterND")
def scatter(node: OnnxNode) -> Any:
    def put(x: Any, updates: Any, reduction: str) -> Any:
        if node.op_type == "ScatterND":
            return routines.scatter_nd(x, node[1], updates, reduction=reduction)
        axis = node.attr("axis")
        return routines.scatter_elements(x, node[1], updates, axis=axis, reduction=reduction)

    reduction, dtype = node.attr("reduction", "none"), node.dtype(0)
    if reduction != "mean":
        return put(node[0], node[2], reduction)
    if dtype == "bool" or node.dtype(2) != dtype:
        raise InputError(f"a mean needs numbers of one type, not {dtype} and {node.dtype(2)}")
    wide = "float64" if dtype in FLOATS else dtype if dtype == "uint64" else INDEX

    def total(part: Callable[[Any], Any]) -> Any:
        return put(part(ops.cast(node[0], wide)), part(ops.cast(node[2], wide)), "add")

    count = total(lambda x: ops.ones(x.shape, wide))
    if dtype in FLOATS:
        return ops.cast(total(lambda x: x) / count, dtype)
    # The halves of integers are summed apart, so that no sum overflows.
    high, low = total(lambda x: x // 2**32), total(lambda x: x % 2**32)
    return ops.cast(high // count * 2**32 + (high % count * 2**32 + low) // count, dtype)


@converter("TensorScatter")
def tensor_scatter(node: OnnxNode) -> Any:
    if (mode := node.attr("mode")) not in ("linear", "circular"):
        raise InputError(f"mode must be 'linear' or 'circular', not {mode!r}")
    start = np.int64(0) if node.optional(2) is None else node[2]
    axis = node.attr("axis")
    return routines.update_slice(node[0], node[1], start, axis=axis, wrap=mode == "circular")


@converter("MaxUnpool")
def max_unpool(node: OnnxNode) -> Any:
    shape, kernel = node.shape(0), node.attr("kernel_shape")
    rank = len(kernel)
    strides, pads = node.attr("strides", [1] * rank), node.attr("pads", [0] * 2 * rank)
    if not len(shape) - 2 == rank == len(strides) == len(pads) / 2:
        raise InputError(f"kernel_shape, strides and pads do not fit an input of shape {shape}")
    sizes = [
        (size - 1) * strides[i] + kernel[i] - pads[i] - pads[i + rank]
        for i, size in enumerate(shape[2:])
    ]
    wanted = (
        (*shape[:2], *sizes) if node.optional(2) is None else size_list(node[2], "output_shape")
    )
    if len(wanted) != len(shape):
        raise InputError(f"output_shape must have {len(shape)} sizes, not {len(wanted)}")
    empty = ops.zeros((index.product(wanted),), node.dtype(0))
    return view(routines.scatter_elements(empty, *map(ops.flatten, (node[1], node[0]))), wanted)


@converter("CumSum", "CumProd")
def running(node: OnnxNode) -> Any:
    if len(axes := node.ints(1) or []) != 1:
        raise InputError(f"axis must be one number, not {axes}")
    scan = routines.cumsum if node.op_type == "CumSum" else routines.cumprod
    return scan(node[0], axes[0], bool(node.attr("exclusive")), bool(node.attr("reverse")))


@converter("Det")
def det(node: OnnxNode) -> Any:
    return routines.det(node[0])
