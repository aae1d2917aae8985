"""Sequences whose length is known when the model is compiled, held as tuples.

Exporters emit them for `unbind`, `chunk` and lists of tensors. They cost nothing at run time.
"""

from __future__ import annotations

from loopwright.errors import InputError, ShapeError
from loopwright.frontend.node import Node
from loopwright.frontend.registry import converter
from loopwright.graph import ir, ops
from loopwright.graph.builder import fields, make_tuple, require
from loopwright.graph.types import TensorType, dims_in
from loopwright.graph.values import as_node


def _position(node: Node, place: int, count: int, highest: int) -> int:
    """The position that an input gives, which is `highest` if the input is absent."""
    given = node.ints(place)
    if given is not None and len(given) != 1:
        raise InputError(f"a position is one integer, not {given}")
    position = highest if given is None else given[0]
    if not -count <= position <= highest:
        raise ShapeError(f"position {position} is out of range for a sequence of {count}")
    return position + count if position < 0 else position


def _sequence(items: list[ir.Node]) -> ir.Node:
    if len(dtypes := sorted({item.dtype for item in items})) > 1:
        raise InputError(f"a sequence cannot hold both {dtypes[0]} and {dtypes[1]}")
    return make_tuple(items)


@converter("SequenceConstruct", "SequenceEmpty")
def construct(node: Node) -> ir.Node:
    return _sequence(node.operands())


@converter("SequenceLength")
def length(node: Node) -> ir.Node:
    return as_node(len(fields(node[0])))


@converter("SequenceAt")
def at(node: Node) -> ir.Node:
    items = fields(node[0])
    return items[_position(node, 1, len(items), len(items) - 1)]


@converter("SequenceInsert")
def insert(node: Node) -> ir.Node:
    items = list(fields(node[0]))
    items.insert(_position(node, 2, len(items), len(items)), node[1])
    return _sequence(items)


@converter("SequenceErase")
def erase(node: Node) -> ir.Node:
    items = list(fields(node[0]))
    del items[_position(node, 1, len(items), len(items) - 1)]
    return _sequence(items)


@converter("ConcatFromSequence")
def join(node: Node) -> ir.Node:
    combine = ops.stack if node.attr("new_axis") else ops.concatenate
    return combine(fields(node[0]), node.attr("axis"))


@converter("SplitToSequence")
def split(node: Node) -> ir.Node:
    axis = node.axis(node.attr("axis"), node.rank(0))
    if node.optional(1) is not None and node.rank(1) > 0:
        return make_tuple(ops.split(node[0], node.vector(1), axis))
    if not isinstance(total := node.shape(0)[axis], int):
        raise node.frame.model.demand("the number of parts", dims_in([total]))
    (size,) = node.ints(1) or [1]
    require(size >= 1, "a part cannot have the size {}", size)
    parts = ops.split(node[0], [min(size, total - start) for start in range(0, total, size)], axis)
    squeezed = node.optional(1) is None and not node.attr("keepdims")
    return make_tuple([ops.squeeze(part, axis) for part in parts] if squeezed else parts)


@converter("SequenceMap")
def map_(node: Node) -> list[ir.Node]:
    count = len(fields(node[0]))
    columns = [
        [x] * count if isinstance(x.type, TensorType) else fields(x) for x in node.operands()
    ]
    if any(len(column) != count for column in columns):
        raise ShapeError(f"the sequences have the lengths {[len(c) for c in columns]}")
    rows = [node.subgraph("body", *items) for items in zip(*columns, strict=True)]
    results = zip(*rows, strict=True) if rows else [()] * len(node.outputs)
    return [make_tuple(items) for items in results]
