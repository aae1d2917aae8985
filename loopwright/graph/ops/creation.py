"""Tensors that are made from sizes and numbers."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from loopwright.compute_dag import Expr, Extent, Tensor, compute
from loopwright.compute_dag.expr import dtypes, scalar
from loopwright.compute_dag.expr.dtypes import FLOATS, INDEX
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ops.elementwise import cast, ceil, minimum, not_equal, where
from loopwright.graph.ops.movement import broadcast_to
from loopwright.graph.ops.slicing import count_steps
from loopwright.graph.tracing.builder import concerning, holds, name_size, require
from loopwright.graph.tracing.operator import Pattern, operator
from loopwright.graph.tracing.values import as_condition, as_node, as_operands, sizes_of, view


def full(shape: Any, value: Any, dtype: Any = None) -> Node:
    """A tensor whose every element is `value`. The shape is a list or an integer vector."""
    filler = as_node(value, dtype and dtypes.as_dtype(dtype))
    return broadcast_to(filler if dtype is None else cast(filler, dtype), shape)


def zeros(shape: Any, dtype: Any = "float32") -> Node:
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any = "float32") -> Node:
    return full(shape, 1, dtype)


@operator(Pattern.INJECTIVE, name="arange")
def _arange(*, start: Extent, step: Extent, count: Extent) -> Tensor:
    return compute((count,), lambda i: start + step * i, "arange")


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Node:
    """The numbers from `start` up to `stop`, or from 0 up to `start`; each may be a scalar."""
    given = (0, start, step) if stop is None else (start, stop, step)
    with concerning("arange"):
        like = dtype and dtypes.as_dtype(dtype)
        floats = [as_node(v, like) if isinstance(v, float) else v for v in given]
        bounds = [view(node, ()) for node in as_operands(floats)]
        common = functools.reduce(dtypes.promote, [node.dtype for node in bounds])
        whole = [_as_integer(node) for node in bounds]
        if any(node.dtype in FLOATS for node in whole):
            return cast(_fractional_range(bounds, common), dtype or common)
        first, stride = sizes_of(whole[0]), sizes_of(whole[2])
        require(stride != 0, "the step cannot be 0")
        if isinstance(first, Expr) and getattr(whole[0], "elements", None) is None:
            # The lowest int64 would be read as its neighbour.
            require(first > 1 - 2**63, "cannot count from the lowest two values of int64")
        if first == 0 and stride == 1:
            count = sizes_of(whole[1], signed=False)
        else:
            gap = sizes_of(whole[1]) - first
            count = count_steps(scalar.where(stride > 0, gap, -gap), stride)
            count = count if holds(stride > 0) or holds(stride < 0) else name_size(count)
    return cast(_arange(start=first, step=stride, count=count), dtype or common)


def _as_integer(node: Node) -> Node:
    """A float scalar as an integer, if it is sure to be one: exporters cast sizes to count in."""
    if node.dtype not in FLOATS:
        return node
    exact = 2 ** (int(np.finfo(node.dtype).nmant) + 1)
    if isinstance(node, ir.Constant):
        number = float(node.array)
        return as_node(int(number)) if number.is_integer() and abs(number) <= exact else node
    elements = node.elements if isinstance(node, ir.Apply) else None
    element: Expr | None = None if elements is None else elements.flat[0]
    if element is None or not is_op(element, "cast") or element.args[0].dtype != INDEX:
        return node
    size = element.args[0]
    require((size <= exact) & (size >= -exact), "{} cannot count up to {}", node.dtype, size)
    return as_node(size)


def _fractional_range(bounds: list[Node], dtype: str) -> Node:
    start, stop, step = bounds
    require(as_condition(not_equal(step, 0)), "the step cannot be 0")
    steps = ceil((cast(stop, "float64") - cast(start, "float64")) / cast(step, "float64"))
    count = cast(where(steps > 0, minimum(steps, 2.0**61), 0), INDEX)
    wide = dtypes.promote(dtype, "float32")
    return cast(start, wide) + cast(arange(count), wide) * cast(step, wide)
