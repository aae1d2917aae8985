"""Reads at positions that are data. A negative one counts from the end; a stray one is an error."""

from __future__ import annotations

from typing import Any

import numpy as np

from loopwright.compute_dag import Expr, Extent, Tensor, compute
from loopwright.compute_dag.expr import scalar
from loopwright.compute_dag.expr.dtypes import INDEX, INTEGERS
from loopwright.compute_dag.functions import minimum
from loopwright.errors import InputError, ShapeError, UnsupportedError
from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ops.axes import normalize_axis, replaced
from loopwright.graph.ops.shapes import expand_dims, flatten
from loopwright.graph.ops.slicing import select
from loopwright.graph.tracing.builder import concerning, require, same
from loopwright.graph.tracing.operator import Pattern, operator
from loopwright.graph.tracing.values import as_node, sizes_of, view


def _position(element: Expr, size: Extent) -> Expr:
    if element.dtype not in INTEGERS:
        raise InputError(f"indices must be integers, not {element.dtype}")
    if element.dtype == "uint64":  # a huge unsigned index must not wrap to a negative one
        return scalar.cast(minimum(element, 2**62), INDEX)
    position = scalar.cast(element, INDEX)
    return scalar.where(position < 0, position + size, position)


@operator(Pattern.INJECTIVE, name="take", fold=np.take)
def _take(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    end = axis + indices.ndim

    def element(*at: Expr) -> Expr:
        return x[(*at[:axis], _position(indices[at[axis:end]], x.shape[axis]), *at[end:])]

    return compute(replaced(x.shape, axis, *indices.shape), element, "take")


def take(x: Any, indices: Any, axis: int | None = None) -> Node:
    """The parts at the indices along an axis; with no axis, elements of the flattened tensor."""
    x, indices = as_node(x), as_node(indices)
    if axis is None:
        x, axis = flatten(x), 0
    with concerning("take"):
        axis = normalize_axis(axis, x.ndim)
        known = isinstance(indices, ir.Constant) or getattr(indices, "elements", None) is not None
        if known and indices.dtype in INTEGERS and all(extent == 1 for extent in indices.shape):
            part = select(x, sizes_of(view(indices, ())), axis)  # a strided read, checked once
            return expand_dims(part, range(axis, axis + indices.ndim))
    return as_node(_take(x, indices, axis=axis))


@operator(Pattern.INJECTIVE, name="take_along_axis")
def _take_along_axis(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    message = "indices of shape {} do not fit the shape {} along axis {}"
    require(indices.ndim == x.ndim, message, indices.shape, x.shape, axis)
    for wanted, size in replaced(list(zip(indices.shape, x.shape, strict=True)), axis):
        require(wanted <= size, message, indices.shape, x.shape, axis)
    return compute(
        indices.shape,
        lambda *at: x[replaced(at, axis, _position(indices[at], x.shape[axis]))],
        "take_along_axis",
    )


def take_along_axis(x: Any, indices: Any, axis: int) -> Node:
    """For each index, the element that lies at its own place on every other axis."""
    x = as_node(x)
    return as_node(_take_along_axis(x, as_node(indices), axis=normalize_axis(axis, x.ndim)))


@operator(Pattern.INJECTIVE)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    """The parts of `x` at the coordinates that lie along the last axis of `indices`."""
    misfit = f"indices of shape {indices.shape} with {batch_dims} batch axes do not fit {x.shape}"
    if not 0 <= batch_dims < min(x.ndim, indices.ndim):
        raise ShapeError(misfit)
    if not isinstance(depth := indices.shape[-1], int):
        raise UnsupportedError(f"the last axis of the indices needs a fixed size, not {depth}")
    if batch_dims + depth > x.ndim:
        raise ShapeError(misfit)
    for a, b in zip(x.shape[:batch_dims], indices.shape, strict=False):
        same(a, b, "the batch axes of {} and of the indices {} differ", x.shape, indices.shape)
    lead = indices.ndim - 1

    def element(*at: Expr) -> Expr:
        chosen = [
            _position(indices[(*at[:lead], place)], x.shape[batch_dims + place])
            for place in range(depth)
        ]
        return x[(*at[:batch_dims], *chosen, *at[lead:])]

    return compute((*indices.shape[:-1], *x.shape[batch_dims + depth :]), element, "gather_nd")
