"""The operators on sequences: on tuples where all is known now, and otherwise on lists."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from loopwright.compute_dag import Expr, Extent
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.functions import minimum
from loopwright.errors import InputError, ShapeError
from loopwright.frontend.onnx.lists import (
    MixedRanks,
    element_types,
    is_list,
    is_sequence,
    length_of,
)
from loopwright.frontend.onnx.loops import Values, repeat
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.registry import converter
from loopwright.frontend.onnx.specializing import NeedsValues
from loopwright.graph import ir, ops
from loopwright.graph.ops.slicing import select
from loopwright.graph.tracing.builder import fields, make_tuple, require, same, simplify
from loopwright.graph.tracing.values import as_node, sizes_of, view


def _length(node: OnnxNode) -> Extent:
    if not is_sequence(node[0]):
        raise InputError(f"input 0 must be a sequence, not {node[0].type}")
    return length_of(node[0])


def _position(node: OnnxNode, place: int, spare: int = 0) -> Extent:
    """The position that an input gives, from the front; the last one if the input is absent.

    `spare` is the number of positions that there are after the last element.
    """
    count = _length(node)
    position: Extent = count + spare - 1
    if node.optional(place) is not None:
        size = node[place].tensor_type.size
        require(size == 1, "a position is one integer, but has the shape {}", node.shape(place))
        position = sizes_of(view(node[place], ()))
    message = "position {} is out of range for a sequence of {}"
    require(position < count + spare, message, position, count)
    require(position + count >= 0, message, position, count)
    if node.optional(place) is None:
        return position
    return simplify(scalar.where(position < 0, position + count, position))


@contextmanager
def _or_specialized(node: OnnxNode, place: int) -> Iterator[None]:
    """A tuple whose tensors differ in rank cannot become a list, so its position must be known."""
    try:
        yield
    except MixedRanks:
        if not is_list(node[0]):
            demand = node.namespace.model.demand(f"input {place}", [node[place]])
            if isinstance(demand, NeedsValues):
                raise demand from None
        raise


def _tuple(items: list[ir.Node]) -> ir.Node:
    if len(dtypes := sorted({item.dtype for item in items})) > 1:
        raise InputError(f"a sequence cannot hold both {dtypes[0]} and {dtypes[1]}")
    return make_tuple(items)


@converter("SequenceConstruct", "SequenceEmpty")
def construct(node: OnnxNode) -> ir.Node:
    return _tuple(node.operands())


@converter("SequenceLength")
def length(node: OnnxNode) -> ir.Node:
    return as_node(_length(node))


def _at(node: OnnxNode, sequence: ir.Node, position: Extent) -> ir.Node:
    if isinstance(position, int) and not is_list(sequence):
        return fields(sequence)[position]
    return node.namespace.model.lists.at(sequence, position)


def _require_elements(node: OnnxNode) -> None:
    if not element_types(node[0]):
        raise ShapeError("every position is out of range for a sequence of 0")


@converter("SequenceAt")
def at(node: OnnxNode) -> ir.Node:
    position = _position(node, 1)
    _require_elements(node)
    with _or_specialized(node, 1):
        return _at(node, node[0], position)


@converter("SequenceInsert")
def insert(node: OnnxNode) -> ir.Node:
    position = _position(node, 2, spare=1)
    if isinstance(position, int) and not is_list(node[0]):
        items = fields(node[0])
        return _tuple([*items[:position], node[1], *items[position:]])
    with _or_specialized(node, 2):
        return node.namespace.model.lists.insert(node[0], position, node[1])


@converter("SequenceErase")
def erase(node: OnnxNode) -> ir.Node:
    position = _position(node, 1)
    _require_elements(node)
    if isinstance(position, int) and not is_list(node[0]):
        items = fields(node[0])
        return _tuple([*items[:position], *items[position + 1 :]])
    with _or_specialized(node, 1):
        return node.namespace.model.lists.erase(node[0], position)


@converter("ConcatFromSequence")
def join(node: OnnxNode) -> ir.Node:
    require(_length(node) >= 1, "there must be at least one tensor to join")
    new_axis = bool(node.attr("new_axis"))
    if not is_list(node[0]):
        return (ops.stack if new_axis else ops.concatenate)(fields(node[0]), node.attr("axis"))
    axis = node.axis(node.attr("axis"), element_types(node[0])[0].ndim + new_axis)
    return node.namespace.model.lists.join(node[0], axis, new_axis)


def _appended(node: OnnxNode, sequence: ir.Node, item: ir.Node) -> ir.Node:
    return node.namespace.model.lists.insert(sequence, length_of(sequence), item)


@converter("SplitToSequence")
def split(node: OnnxNode) -> ir.Node:
    axis = node.axis(node.attr("axis"), node.rank(0))
    if node.optional(1) is not None and node.rank(1) > 0:
        if all(isinstance(extent, int) for extent in node.shape(1)):
            return make_tuple(ops.split(node[0], node.vector(1), axis))
        return _split_by_sizes(node, axis)
    total = node.shape(0)[axis]
    size = 1 if node.optional(1) is None else sizes_of(view(node[1], ()))
    require(size >= 1, "a part cannot have the size {}", size)
    squeezed = node.optional(1) is None and not node.attr("keepdims")
    if isinstance(total, int) and isinstance(size, int):
        sizes = [min(size, total - start) for start in range(0, total, size)]
        parts = ops.split(node[0], sizes, axis)
        return make_tuple([ops.squeeze(part, axis) for part in parts] if squeezed else parts)

    def step(turn: Expr, state: Values) -> Values:
        if isinstance(size, int) and size == 1:
            part = select(node[0], turn, axis)
            return [_appended(node, state[0], part if squeezed else ops.expand_dims(part, axis))]
        start = turn * size
        stop = start + minimum(size, total - start)
        return [_appended(node, state[0], ops.strided_slice(node[0], [start], [stop], axes=[axis]))]

    count = index.as_index(total - 1) // size + 1
    lists = node.namespace.model.lists
    return repeat(lambda turn, _: turn < count, step, [make_tuple(())], lists)[0][0]


def _split_by_sizes(node: OnnxNode, axis: int) -> ir.Node:
    """Splits into a number of parts that is known only at run time."""
    require(node.rank(1) == 1, "the sizes must be a vector, but have the shape {}", node.shape(1))
    total, (count,) = node.shape(0)[axis], node.shape(1)

    def step(turn: Expr, state: Values) -> Values:
        start, size = sizes_of(state[0], signed=False), sizes_of(select(node[1], turn, 0))
        require(size >= 0, "a part cannot have the size {}", size)
        require(size <= total - start, "the sizes add up to more than {}", total)
        part = ops.strided_slice(node[0], [start], [start + size], axes=[axis])
        return [as_node(start + size), _appended(node, state[1], part)]

    initial, lists = [as_node(0), make_tuple(())], node.namespace.model.lists
    (end, parts), _ = repeat(lambda turn, _: turn < count, step, initial, lists)
    same(sizes_of(end), total, "the sizes add up to {}, not to {}", sizes_of(end), total)
    return parts


@converter("SequenceMap")
def map_(node: OnnxNode) -> Values:
    count, sequences = _length(node), list(filter(is_sequence, node.operands()))
    for other in map(length_of, sequences):
        count = same(count, other, "the sequences have the lengths {} and {}", count, other)

    def results(position: Extent) -> Values:
        items = [_at(node, x, position) if is_sequence(x) else x for x in node.operands()]
        made = node.subgraph("body", *items)
        if len(made) != len(node.outputs):
            raise InputError(f"it has {len(node.outputs)} outputs, but its body has {len(made)}")
        return made

    if isinstance(count, int):
        rows = [results(position) for position in range(count)]
        return [make_tuple(row[place] for row in rows) for place in range(len(node.outputs))]

    def step(turn: Expr, state: Values) -> Values:
        return [_appended(node, *pair) for pair in zip(state, results(turn), strict=True)]

    empty = [make_tuple(())] * len(node.outputs)
    return repeat(lambda turn, _: turn < count, step, empty, node.namespace.model.lists)[0]
