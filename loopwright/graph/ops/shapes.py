"""Asking for a tensor's shape, and giving it another. None of this moves an element."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from loopwright.compute_dag import Expr, Extent
from loopwright.compute_dag.expr import index, scalar
from loopwright.errors import ShapeError
from loopwright.graph.ir import Node
from loopwright.graph.ir.types import Shape
from loopwright.graph.ops.axes import integer_list, normalize_axes, replaced
from loopwright.graph.tracing.builder import (
    concerning,
    holds,
    name_size,
    prefix,
    require,
    shape_now,
    simplify,
)
from loopwright.graph.tracing.values import as_node, from_sizes, view

COPY, INFER, COPY_REST, MERGE, SPLIT = 0, -1, -2, -3, -4

_MISFIT = "cannot reshape {} to {}"


def shape_of(x: Any) -> Node:
    """The shape, as an int64 vector. It does not need the data of `x`."""
    return from_sizes(shape_now(as_node(x)))


def size_of(x: Any) -> Node:
    """The number of elements, as an int64 scalar."""
    return from_sizes(index.product(shape_now(as_node(x))))


def reshape(x: Any, shape: Any, *, allow_zero: bool = False) -> Node:
    """The same elements under a shape that is a list of sizes or an integer vector.

    0 copies a dimension (unless `allow_zero`), -1 infers one, -2 copies all that remain, -3 merges
    two, and -4 splits one into the next two values. Of these, a number that is known only at run
    time may be 0 or -1, since the others change the rank.
    """
    x = as_node(x)
    with concerning("reshape"):
        source, target = shape_now(x), integer_list(shape, "the shape")
        sizes = list(_written_out(source, target, allow_zero))
        sizes = _inferred(index.product(source), source, sizes, (source, target))
        require(index.product(sizes) == index.product(source), _MISFIT, source, target)
    return view(x, sizes)


def _written_out(source: Shape, target: Shape, allow_zero: bool) -> Iterator[Extent]:
    """The target, with no special value left but -1."""
    unread, entries = list(source), list(target)

    def consume(items: list[Extent]) -> Extent:
        require(bool(items), _MISFIT + ": it uses more dimensions than there are", source, target)
        return items.pop(0)

    while entries:
        entry = entries.pop(0)
        special = entry if isinstance(entry, int) else None
        if special == COPY and not allow_zero:
            yield consume(unread)
        elif special == COPY_REST:
            yield from unread
            unread.clear()
        elif special == MERGE:
            yield index.product((consume(unread), consume(unread)))
        elif special == SPLIT:
            whole, parts = consume(unread), [consume(entries), consume(entries)]
            parts = _inferred(whole, (whole,), parts, (source, target))
            require(index.product(parts) == whole, _MISFIT, source, target)
            yield from parts
        else:
            facing = unread.pop(0) if unread else None
            from_data = isinstance(entry, Expr) and not holds(entry >= 0)
            copies = from_data and not allow_zero and facing is not None
            yield scalar.where(entry == COPY, facing, entry) if copies else entry  # type: ignore[arg-type]


def _inferred(
    total: Extent, source: Shape, sizes: Sequence[Extent], shown: tuple[Shape, Shape]
) -> list[Extent]:
    """The sizes, with the one that is -1 replaced by what is left of the total."""
    open_places = [place for place, size in enumerate(sizes) if not holds(size >= 0)]
    certain = [place for place in open_places if sizes[place] == INFER]
    for place in open_places:
        require(sizes[place] >= (0 if certain and place != certain[0] else INFER), _MISFIT, *shown)
    if certain:
        others = replaced(sizes, certain[0])
        if 0 in others:
            raise ShapeError(f"{prefix()}{_MISFIT.format(*shown)}: -1 could stand for any size")
        return list(replaced(sizes, certain[0], _quotient(source, others)))
    if not open_places:
        return list(sizes)
    wanted = [scalar.where(sizes[place] < 0, 1, 0) for place in open_places]
    require(sum(wanted) <= 1, _MISFIT + ": only one size can be -1", *shown)
    known = [name_size(scalar.where(size < 0, 1, size)) for size in sizes]
    rest = index.as_index(total) // index.product(known)
    for size in known:  # divided first, since a product of sizes that are data could overflow
        require((total == 0) | (size <= total), _MISFIT, *shown)
    require((sum(wanted) == 0) | (index.product(known) >= 1), _MISFIT, *shown)
    return [name_size(scalar.where(size < 0, rest, size)) for size in sizes]


def _quotient(dividend: Shape, divisor: Shape) -> Extent:
    """One product of extents over another. Equal ones cancel, which a polynomial would hide."""
    above, below = list(dividend), []
    for extent in divisor:
        if isinstance(extent, Expr) and extent in above:
            above.remove(extent)
        else:
            below.append(extent)
    return simplify(index.as_index(index.product(above)) // index.product(below))


def flatten(x: Any, axis: int | None = None) -> Node:
    """A vector; or, given an axis, the matrix whose rows are the axes before it."""
    x = as_node(x)
    shape = shape_now(x)
    if axis is None:
        return view(x, (index.product(shape),))
    if not -x.ndim <= axis <= x.ndim:
        raise ShapeError(f"{prefix()}cannot flatten {x.type} at axis {axis}")
    return view(x, (index.product(shape[:axis]), index.product(shape[axis:])))


def squeeze(x: Any, axis: Any = None) -> Node:
    """Without the given axes, which have size 1; by default, without all that are known to."""
    x = as_node(x)
    shape = shape_now(x)
    with concerning("squeeze"):
        ones = [place for place, extent in enumerate(shape) if extent == 1]
        dropped = normalize_axes(ones if axis is None else axis, x.ndim)
        for place in dropped:
            require(shape[place] == 1, "axis {} of the shape {} is not 1", place, shape)
    return view(x, [extent for place, extent in enumerate(shape) if place not in dropped])


def expand_dims(x: Any, axis: Any) -> Node:
    """With new axes of size 1, at these places of the result."""
    x = as_node(x)
    added = list(axis) if isinstance(axis, tuple | list | range) else [axis]
    shape = list(shape_now(x))
    with concerning("expand_dims"):
        for place in sorted(normalize_axes(added, x.ndim + len(added))):
            shape.insert(place, 1)
    return view(x, shape)
