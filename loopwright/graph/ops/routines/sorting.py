"""Sorting, the largest elements, and distinct elements. NaN sorts after every number."""

from __future__ import annotations

from typing import Any

from loopwright.compute_dag import Extent, Tensor
from loopwright.compute_dag.expr.dtypes import INDEX
from loopwright.graph.ir import Node
from loopwright.graph.ops.axes import normalize_axis, replaced, size_list
from loopwright.graph.ops.gathering import take
from loopwright.graph.ops.routines.defining import routine, trimmed
from loopwright.graph.ops.routines.ordering import less, merge_sort, select_first
from loopwright.graph.ops.shapes import flatten
from loopwright.graph.tracing.builder import concerning, require
from loopwright.graph.tracing.operator import Pattern, operator
from loopwright.graph.tracing.values import as_node
from loopwright.lowering import ir
from loopwright.script import Array, empty, parallel


def _sort_script(x: Array, values: Array, indices: Array, *, axis: int, descending: bool) -> None:
    """Keeps as many of each row as the results have room for."""
    x, values, indices = x.around(axis), values.around(axis), indices.around(axis)
    outer, count, inner = x.shape
    for line in parallel(outer * inner):
        o, i = line // inner, line % inner

        def before(a: Any, b: Any) -> Any:
            first, second = (b, a) if descending else (a, b)
            return less(x[o, first, i], x[o, second, i])  # noqa: B023

        if values.shape[1] is count:
            order = empty((2, count))
            for place in range(count):
                order[0, place] = place
            chosen = order[merge_sort(order, count, before)]
        else:
            chosen = empty(values.shape[1])
            select_first(chosen, count, before)
        for place in range(chosen.size):
            indices[o, place, i] = chosen[place]
            values[o, place, i] = x[o, chosen[place], i]


@operator(Pattern.OPAQUE, name="top_k")
def _top_k(x: Tensor, *, k: Extent, axis: int, descending: bool) -> ir.Function:
    require(k <= x.shape[axis], "cannot take {} elements along axis {} of {}", k, axis, x.shape)
    shape = replaced(x.shape, axis, x.shape[axis] if k == x.shape[axis] else k)
    results = [(x.dtype, shape), (INDEX, shape)]
    return routine(_sort_script, [x], results, axis=axis, descending=descending)


def top_k(x: Any, k: Any, axis: int = -1, largest: bool = True) -> tuple[Node, Node]:
    """The k largest (or smallest) values along an axis, in order, and their indices.

    Of equal values, the one at the lower index comes first. `k` may be a tensor.
    """
    x = as_node(x)
    with concerning("top_k"):
        axis, counts = normalize_axis(axis, x.ndim), size_list(k, "k")
        require(len(counts) == 1, "k must be one number, not {}", counts)
    values, indices = _top_k(x, k=counts[0], axis=axis, descending=bool(largest))
    return values, indices


def _sorted(x: Node, axis: int, descending: bool) -> tuple[Node, Node]:
    with concerning("sort"):
        axis = normalize_axis(axis, x.ndim)
    return top_k(x, x.shape[axis], axis, descending)


def sort(x: Any, axis: int = -1, descending: bool = False) -> Node:
    return _sorted(as_node(x), axis, descending)[0]


def argsort(x: Any, axis: int = -1, descending: bool = False) -> Node:
    """The indices that sort a tensor along an axis. Equal values keep their order."""
    return _sorted(as_node(x), axis, descending)[1]


def _slice_before(x: Array, a: Any, b: Any) -> Any:
    for o in range(x.shape[0]):
        for i in range(x.shape[2]):
            if less(x[o, a, i], x[o, b, i]):
                return True
            if less(x[o, b, i], x[o, a, i]):
                return False
    return False


def _unique_script(
    x: Array, first: Array, inverse: Array, counts: Array, total: Array, *, axis: int, sort: bool
) -> None:
    x = x.around(axis)
    count = x.shape[1]
    order = empty((2, count))
    for place in range(count):
        order[0, place] = place
    row = merge_sort(order, count, lambda a, b: _slice_before(x, a, b))
    groups = 0
    for place in range(count):
        if place == 0 or _slice_before(x, order[row, place - 1], order[row, place]):
            groups += 1
        inverse[order[row, place]] = groups - 1
    total[()] = groups
    renamed, seen = order[0], 0
    for group in range(groups):
        renamed[group], counts[group] = -1, 0
    for place in range(count):
        group = inverse[place]
        if renamed[group] < 0:
            renamed[group] = group if sort else seen
            first[renamed[group]] = place
            seen += 1
        inverse[place] = renamed[group]
        counts[renamed[group]] += 1


@operator(Pattern.OPAQUE, name="unique")
def _unique(x: Tensor, *, axis: int, sort: bool) -> ir.Function:
    results = [(INDEX, x.shape[axis : axis + 1])] * 3 + [(INDEX, ())]
    return routine(_unique_script, [x], results, axis=axis, sort=sort)


def unique(x: Any, axis: int | None = None, sort: bool = True) -> tuple[Node, Node, Node, Node]:
    """The distinct elements, or slices along an axis; where each first occurs; for every element,
    which of them it is; and how often each occurs. Unsorted, they come in order of occurrence."""
    x = flatten(x) if axis is None else as_node(x)
    with concerning("unique"):
        axis = normalize_axis(axis or 0, x.ndim)
    first, inverse, counts, total = _unique(x, axis=axis, sort=bool(sort))
    first = trimmed(first, total)
    return take(x, first, axis), first, inverse, trimmed(counts, total)
