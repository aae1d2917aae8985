"""Evenly spaced parts of a tensor."""

from __future__ import annotations

from typing import Any

from loopwright.compute_dag import Expr, Extent, Tensor, compute
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.functions import maximum, minimum
from loopwright.errors import InputError
from loopwright.graph.ir import Node
from loopwright.graph.ir.types import Shape
from loopwright.graph.ops.axes import (
    integer_list,
    normalize_axes,
    normalize_axis,
    replaced,
    size_list,
)
from loopwright.graph.tracing.builder import (
    concerning,
    holds,
    name_size,
    prefix,
    require,
    shape_now,
    simplify,
)
from loopwright.graph.tracing.operator import Pattern, operator
from loopwright.graph.tracing.values import as_node, view

_FAR = 2**62  # beyond the end of every tensor
_SHORT = 12  # nodes; a longer expression for a size gets a name

Window = tuple[Extent, Extent, Extent]  # the first position, the step and the length


@operator(Pattern.INJECTIVE, name="slice")
def _slice(x: Tensor, *, starts: Shape, steps: Shape, shape: Shape) -> Tensor:
    if shape == x.shape and all(start == 0 for start in starts) and all(s == 1 for s in steps):
        return x

    def element(*at: Expr) -> Expr:
        return x[[start + step * i for start, step, i in zip(starts, steps, at, strict=True)]]

    return compute(shape, element, "slice")


def _windowed(x: Node, windows: dict[int, Window]) -> Node:
    full = [windows.get(place, (0, 1, extent)) for place, extent in enumerate(shape_now(x))]
    starts, steps, shape = zip(*full, strict=True) if full else ((), (), ())
    return as_node(_slice(x, starts=starts, steps=steps, shape=shape))


def leading_part(x: Node, axis: int, length: Extent) -> Node:
    """The first positions of an axis, which the caller knows to have at least `length`."""
    return _windowed(x, {axis: (0, 1, length)})


def strided_slice(x: Any, starts: Any, stops: Any, steps: Any = None, axes: Any = None) -> Node:
    """`x[start:stop:step]` on each of the axes, which are the first ones by default.

    The bounds are lists or integer vectors, and mean what they do in Python, None included.
    """
    x = as_node(x)
    with concerning("strided_slice"):
        firsts, lasts = _bounds(starts, "the starts"), _bounds(stops, "the stops")
        strides = [1] * len(firsts) if steps is None else _bounds(steps, "the steps")
        places = normalize_axes(range(len(firsts)) if axes is None else axes, x.ndim)
        counts = [len(firsts), len(lasts), len(strides), len(places)]
        if len(set(counts)) > 1:
            raise InputError(f"{prefix()}starts, stops, steps and axes have the lengths {counts}")
        windows = {
            place: _window(start, stop, 1 if step is None else step, shape_now(x)[place])
            for place, start, stop, step in zip(places, firsts, lasts, strides, strict=True)
        }
    return _windowed(x, windows)


def _bounds(value: Any, what: str) -> list[Extent | None]:
    if not isinstance(value, tuple | list):
        return list(integer_list(value, what))
    return [None if item is None else integer_list([item], what)[0] for item in value]


def _window(start: Extent | None, stop: Extent | None, step: Extent, size: Extent) -> Window:
    require(step != 0, "a step cannot be 0")
    step = max(min(step, _FAR), -_FAR) if isinstance(step, int) else step
    if holds(step > 0):
        first, gap = _forwards(start, stop, size)
    elif holds(step < 0):
        first, gap = _backwards(start, stop, size)
    else:
        cases = zip(_forwards(start, stop, size), _backwards(start, stop, size), strict=True)
        first, gap = (scalar.where(step > 0, *pair) for pair in cases)
    length = count_steps(gap, step)
    if isinstance(length, Expr) and sum(1 for _ in length.walk()) > _SHORT:
        first, length = name_size(maximum(first, 0)), name_size(length)
        if isinstance(step, int) and step > 0:  # always true, and it proves the reads safe
            require(first + (length - 1) * step < size, "the slice leaves its tensor")
    return first, step, length


def count_steps(gap: Extent, step: Extent) -> Extent:
    """How many steps, of either sign, start less than `gap` away."""
    stride = step if holds(step > 0) else -step if holds(step < 0) else maximum(step, -step)
    count = index.as_index(gap - 1) // stride + 1
    return simplify(count if holds(count >= 0) else maximum(count, 0))


def _forwards(start: Extent | None, stop: Extent | None, size: Extent) -> tuple[Extent, Extent]:
    first = 0 if start is None else _position(start, size, 0, size)
    last = size if stop is None else _position(stop, size, 0, size)
    if isinstance(start, int) and 0 <= start < _FAR and isinstance(first, Expr):
        first = start  # past the end it leaves no elements anyway, and the reads stay affine
    return first, last - first


def _backwards(start: Extent | None, stop: Extent | None, size: Extent) -> tuple[Extent, Extent]:
    first = size - 1 if start is None else _position(start, size, -1, size - 1)
    last = -1 if stop is None else _position(stop, size, -1, size - 1)
    return first, first - last


def _position(bound: Extent, size: Extent, low: int, high: Extent) -> Extent:
    """A bound as Python reads it: from the end if it is negative, and held within a range."""
    if isinstance(bound, int) and abs(bound) >= _FAR:
        return high if bound > 0 else low
    ahead = bound if holds(bound <= high) else minimum(bound, high)
    behind = bound + size if holds(bound + size >= low) else maximum(bound + size, low)
    if holds(bound >= 0) or holds(bound < 0):
        return simplify(ahead if holds(bound >= 0) else behind)
    return scalar.where(bound < 0, behind, ahead)


def select(x: Node, position: Extent, axis: int) -> Node:
    """The part at one position of an axis, without that axis."""
    shape = shape_now(x)
    size = shape[axis]
    message = "index {} is out of range for axis {} of the shape {}"
    require(position < size, message, position, axis, shape)
    require(position + size >= 0, message, position, axis, shape)
    start = simplify(scalar.where(position < 0, position + size, position))
    return view(_windowed(x, {axis: (start, 1, 1)}), replaced(shape_now(x), axis))


def flip(x: Any, axis: Any = None) -> Node:
    """With the elements along these axes, or along all, in reverse order."""
    x = as_node(x)
    shape, places = shape_now(x), normalize_axes(axis, x.ndim)
    return _windowed(x, {place: (shape[place] - 1, -1, shape[place]) for place in places})


def split(x: Any, sizes: Any, axis: int = 0) -> tuple[Node, ...]:
    """Consecutive parts along an axis: a number of equal ones, or a list of their sizes."""
    x = as_node(x)
    with concerning("split"):
        axis = normalize_axis(axis, x.ndim)
        total = shape_now(x)[axis]
        if isinstance(sizes, int):
            require(sizes > 0, "cannot make {} parts", sizes)
            require(total % sizes == 0, "cannot split {} into {} equal parts", total, sizes)
            sizes = [total // sizes] * sizes
        lengths = size_list(sizes, "the sizes")
        for length in lengths:  # one at a time too, since a sum of data could overflow
            require(length <= total, "the sizes {} do not add up to {}", lengths, total)
        require(sum(lengths) == total, "the sizes {} do not add up to {}", lengths, total)
    return tuple(
        _windowed(x, {axis: (sum(lengths[:place]), 1, length)})
        for place, length in enumerate(lengths)
    )
