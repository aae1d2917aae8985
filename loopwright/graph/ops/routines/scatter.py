"""A tensor with some of its parts replaced. Where indices repeat, the last update wins."""

import math
from typing import Any

from loopwright.compute_dag import Tensor
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.dtypes import FLOATS, INTEGERS
from loopwright.errors import InputError, UnsupportedError, suggest
from loopwright.graph.ir import Node
from loopwright.graph.ops.axes import normalize_axis, replaced
from loopwright.graph.ops.elementwise import cast
from loopwright.graph.ops.routines.defining import each_index, update
from loopwright.graph.tracing.builder import prefix, require, same
from loopwright.graph.tracing.operator import Operator, Pattern, operator
from loopwright.graph.tracing.values import as_node, as_operands
from loopwright.lowering import ir
from loopwright.script import Array

_REDUCTIONS = ("none", "add", "mul", "max", "min")


def scatter_elements(
    x: Any, indices: Any, updates: Any, *, axis: int = 0, reduction: str = "none"
) -> Node:
    """The inverse of `take_along_axis`. A `reduction` (add, mul, max or min) combines instead."""
    return _scattered(_scatter_elements, x, indices, updates, reduction, axis=axis)


def scatter_nd(x: Any, indices: Any, updates: Any, *, reduction: str = "none") -> Node:
    """The inverse of `gather_nd`: the last axis of `indices` holds each part's coordinates."""
    return _scattered(_scatter_nd, x, indices, updates, reduction)


def _scattered(
    op: Operator, x: Any, indices: Any, updates: Any, reduction: str, **attrs: Any
) -> Node:
    """Any number of updates may meet in one place, so floats are combined in float64."""
    x, indices, updates = as_operands([x, indices, updates])
    dtype = as_node(x).dtype
    if reduction in ("add", "mul") and dtype in FLOATS and as_node(updates).dtype == dtype:
        x, updates = cast(x, "float64"), cast(updates, "float64")
    return cast(op(x, indices, updates, reduction=reduction, **attrs), dtype)


def _check_types(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> None:
    if reduction not in _REDUCTIONS:
        raise InputError(f"unknown reduction {reduction!r}; {suggest(reduction, _REDUCTIONS)}")
    if indices.dtype not in INTEGERS:
        raise InputError(f"indices must be integers, not {indices.dtype}")
    if updates.dtype != x.dtype:
        raise InputError(f"the updates must be {x.dtype}, as the data is, not {updates.dtype}")


def _same_shape(actual: tuple[Any, ...], wanted: tuple[Any, ...]) -> None:
    message = "the updates have the shape {}, but {} is needed"
    require(len(actual) == len(wanted), message, actual, wanted)
    for pair in zip(actual, wanted, strict=True):
        same(*pair, message, actual, wanted)


def _number(element: Any) -> Any:
    """An index as an int64; a huge unsigned one must not pass for a negative one."""
    return int(min(element, 2**62) if element.dtype == "uint64" else element)


def _check_index(element: Any, size: Any, axis: int, where: str) -> None:
    number = _number(element)
    assert -size <= number < size, (
        f"{where}index {number} is out of range for axis {axis}, of size {size}"
    )


def _position(element: Any, size: Any) -> Any:
    number = _number(element)
    # Clamping matters only if another thread has changed an input since it was checked.
    return max(min(number + size if number < 0 else number, size - 1), 0)


def _put(out: Array, at: Any, value: Any, reduction: str) -> None:
    out[at] = value if reduction == "none" else scalar.apply(reduction, out[at], value)


def _scatter_elements_script(
    _: Array, indices: Array, updates: Array, out: Array, *, axis: int, reduction: str, where: str
) -> None:
    size = out.shape[axis]
    for element in indices.flat:
        _check_index(element, size, axis, where)

    def visit(at: Any) -> None:
        target = (*at[:axis], _position(indices[at], size), *at[axis + 1 :])
        _put(out, target, updates[at], reduction)

    each_index(indices.shape, visit)


@operator(Pattern.OPAQUE, name="scatter_elements")
def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> ir.Function:
    _check_types(x, indices, updates, reduction)
    axis = normalize_axis(axis, x.ndim)
    message = "indices of shape {} do not fit the shape {} along axis {}"
    require(indices.ndim == x.ndim, message, indices.shape, x.shape, axis)
    for wanted, size in replaced(list(zip(indices.shape, x.shape, strict=True)), axis):
        require(wanted <= size, message, indices.shape, x.shape, axis)
    _same_shape(updates.shape, indices.shape)
    operands = [x, indices, updates]
    return update(
        _scatter_elements_script, operands, axis=axis, reduction=reduction, where=prefix()
    )


def _scatter_nd_script(
    _: Array, indices: Array, updates: Array, out: Array, *, reduction: str, where: str
) -> None:
    count, depth = math.prod(indices.shape[:-1]), indices.shape[-1]
    sizes, length = out.shape[:depth], math.prod(out.shape[depth:])
    indices, updates = indices.reshape(count, depth), updates.reshape(count, length)
    out = out.reshape(*sizes, length)
    for row in range(count):
        for axis, size in enumerate(sizes):
            _check_index(indices[row, axis], size, axis, where)
    for row in range(count):
        part = out[[_position(indices[row, axis], size) for axis, size in enumerate(sizes)]]
        for i in range(length):
            _put(part, i, updates[row, i], reduction)


@operator(Pattern.OPAQUE, name="scatter_nd")
def _scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> ir.Function:
    _check_types(x, indices, updates, reduction)
    message = "indices of shape {} do not fit the shape {}"
    require(indices.ndim > 0, message, indices.shape, x.shape)
    if not isinstance(depth := indices.shape[-1], int):
        raise UnsupportedError(f"the last axis of the indices needs a fixed size, not {depth}")
    require(depth <= x.ndim, message, indices.shape, x.shape)
    _same_shape(updates.shape, indices.shape[:-1] + x.shape[depth:])
    return update(_scatter_nd_script, [x, indices, updates], reduction=reduction, where=prefix())


def _update_slice_script(
    _: Array, updates: Array, starts: Array, out: Array, *, axis: int, wrap: bool, where: str
) -> None:
    size, count = out.shape[axis], updates.shape[axis]
    for element in starts.flat:
        start = _number(element)
        assert wrap or 0 <= start <= size - count, (
            f"{where}{count} updates at {start} do not fit axis {axis}, of size {size}"
        )
    lines = index.product(out.shape[1:axis]) if starts.ndim else out.around(axis).shape[0]
    out, updates = out.around(axis), updates.around(axis)
    for line in range(out.shape[0]):
        start = _number(starts.flat[line // lines]) % size
        for step in range(count):
            source, target = updates[line, step], out[line, (start + step) % size]
            for i in range(source.size):
                target[i] = source[i]


@operator(Pattern.OPAQUE)
def update_slice(
    x: Tensor, updates: Tensor, start: Tensor, *, axis: int = 0, wrap: bool = False
) -> ir.Function:
    """`x`, with `updates` written along an axis from `start`, as into a key-value cache.

    `start` is a scalar, or has an element for each index of axis 0. `wrap` makes the axis a ring.
    """
    _check_types(x, start, updates)
    axis = normalize_axis(axis, x.ndim)
    count = updates.shape[axis] if updates.ndim == x.ndim else x.shape[axis]
    _same_shape(updates.shape, replaced(x.shape, axis, count))
    require(count <= x.shape[axis], "updates of shape {} do not fit in {}", updates.shape, x.shape)
    if start.ndim:
        message = "start has the shape {}, which does not fit the shape {} along axis {}"
        require(start.ndim == 1 and axis > 0, message, start.shape, x.shape, axis)
        same(start.shape[0], x.shape[0], message, start.shape, x.shape, axis)
    return update(_update_slice_script, [x, updates, start], axis=axis, wrap=wrap, where=prefix())
