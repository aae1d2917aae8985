"""ONNX's sequences as graph values.

A sequence whose length is known at compile time is a tuple of tensors, and costs nothing. Any other
is a *list*: the tuple (length, tree, marker). The tree is a Braun tree, in which element 0 is the
root, the odd places lie on the left and the other even ones on the right, so that reading or
replacing an element takes about log2(length) steps. Places from the length on are never read. The
marker holds no data; its type says which extents all the elements share.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.compute_dag import Extent
from loopwright.errors import InputError, UnsupportedError
from loopwright.frontend.onnx.tagged import tag_of
from loopwright.graph import ir, ops
from loopwright.graph.ir.types import ANY, DataType, TensorType, TupleType
from loopwright.graph.tracing.builder import (
    current,
    fields,
    make_tuple,
    require,
    shape_now,
    simplify,
)
from loopwright.graph.tracing.control import if_, match, while_loop
from loopwright.graph.tracing.functions import Traceable
from loopwright.graph.tracing.shape_environment import ShapeEnv
from loopwright.graph.tracing.type_check import check_type
from loopwright.graph.tracing.values import as_node, sizes_of

_INDEX = TensorType((), "int64")


class MixedRanks(UnsupportedError):
    """The elements of a list would differ in rank, which must be known at compile time."""


class _Marker(DataType):
    def __init__(self, element: TensorType) -> None:
        super().__init__(f"Elements<{element}>")
        self.element = element
        self.case("Marker")


class _Tree(DataType):
    """The trees of tensors of one dtype and rank, with the graph functions that work on them."""

    def __init__(self, dtype: str, rank: int) -> None:
        super().__init__(f"Tree<{dtype}, {rank}>")
        self.element = TensorType([ANY] * rank, dtype)
        self.empty, self.fork = self.case("Empty"), self.case("Fork", self.element, self, self)
        self.get = Traceable(self._get, (self, _INDEX), self.element, name="get")
        self.put = Traceable(self._put, (self, _INDEX, self.element), self, name="put")
        self.get.parent = self.put.parent = None  # they capture nothing, and serve every scope

    def of(self, items: Sequence[ir.Node]) -> Any:
        if not items:
            return self.empty()
        return self.fork(items[0], self.of(items[1::2]), self.of(items[2::2]))

    def _get(self, tree: ir.Node, position: ir.Node) -> ir.Node:
        at = sizes_of(position, signed=False)

        def descend(root: ir.Node, left: ir.Node, right: ir.Node) -> ir.Node:
            def below() -> ir.Node:
                return self.get(if_(at % 2 == 1, lambda: left, lambda: right), (at - 1) // 2)

            return if_(at < 1, lambda: root, below)

        unreachable = np.zeros([0] * self.element.ndim, self.element.dtype)
        return match(tree, {self.empty: lambda: unreachable, self.fork: descend})

    def _put(self, tree: ir.Node, position: ir.Node, item: ir.Node) -> ir.Node:
        """The tree with one place replaced, or with the first free place filled."""
        at = sizes_of(position, signed=False)

        def descend(root: ir.Node, left: ir.Node, right: ir.Node) -> ir.Node:
            def below() -> ir.Node:
                return if_(
                    at % 2 == 1,
                    lambda: self.fork(root, self.put(left, (at - 1) // 2, item), right),
                    lambda: self.fork(root, left, self.put(right, (at - 1) // 2, item)),
                )

            return if_(at < 1, lambda: self.fork(item, left, right), below)

        return match(tree, {self.empty: lambda: self.of([item]), self.fork: descend})

    def shifted(self, tree: ir.Node, start: Extent, stop: Extent, by: int) -> ir.Node:
        """The tree with the elements from `start` up to `stop` copied `by` places further."""

        def move(counter: ir.Node, made: ir.Node) -> tuple[Any, ...]:
            at = sizes_of(counter, signed=False)
            return at + 1, self.put(made, at + by, self.get(tree, at))

        if current().shape_env.holds(start >= stop):
            return tree
        return while_loop(lambda at, _: sizes_of(at, signed=False) < stop, move, (start, tree))[1]


def is_sequence(value: ir.Node) -> bool:
    return isinstance(value.type, TupleType) and tag_of(value) is None


def is_list(value: ir.Node) -> bool:
    parts = value.type.fields if isinstance(value.type, TupleType) else ()
    return bool(parts) and isinstance(parts[-1], _Marker)


def length_of(sequence: ir.Node) -> Extent:
    parts = fields(sequence)
    return simplify(sizes_of(parts[0], signed=False)) if is_list(sequence) else len(parts)


def element_types(sequence: ir.Node) -> list[TensorType]:
    """The type of each tensor of a tuple, or the one type that covers a list's."""
    parts = fields(sequence)
    if parts and isinstance(marker := parts[-1].type, _Marker):
        return [marker.element]
    return [TensorType(shape_now(part), part.dtype) for part in parts]


def covering(types: Sequence[TensorType], shape_env: ShapeEnv) -> TensorType:
    """The type of all these elements, which keeps only the extents that are equal and bound."""
    if len(dtypes := sorted({type_.dtype for type_ in types})) > 1:
        raise InputError(f"a sequence cannot hold both {dtypes[0]} and {dtypes[1]}")
    if len(ranks := sorted({type_.ndim for type_ in types})) > 1:
        raise MixedRanks(
            f"a sequence holds tensors of the ranks {ranks[0]} and {ranks[1]}, so its length and "
            "the positions in it must be known when the model is compiled"
        )
    columns = [set(map(shape_env.simplify, c)) for c in zip(*(t.shape for t in types), strict=True)]
    shared = [column.pop() if len(column) == 1 else ANY for column in columns]
    return TensorType([e if shape_env.knows(e) else ANY for e in shared], dtypes[0])


class Lists:
    """The operations on lists, and the data types that one import makes for them.

    They take tuples too. Positions count from the front, and the caller has checked them.
    """

    def __init__(self) -> None:
        self._tree_type = functools.cache(_Tree)
        self._marker_type = functools.cache(_Marker)

    def as_list(self, sequence: ir.Node, element: TensorType) -> ir.Node:
        """`element` must cover the sequence's own elements."""
        return self._list(length_of(sequence), self._tree(sequence, element)[1], element)

    def bare_type(self, element: TensorType) -> TupleType:
        """That of a list without its marker, which is how a model takes one."""
        return TupleType((_INDEX, self._tree_type(element.dtype, element.ndim)))

    def from_bare(self, bare: ir.Node, element: TensorType) -> ir.Node:
        length, tree = fields(bare)
        return self._list(sizes_of(length, signed=False), tree, element)

    def at(self, sequence: ir.Node, position: Extent) -> ir.Node:
        element = covering(element_types(sequence), current().shape_env)
        kind, tree = self._tree(sequence, element)
        return check_type(kind.get(tree, position), element, "an element of the sequence")

    def insert(self, sequence: ir.Node, position: Extent, item: ir.Node) -> ir.Node:
        element = covering([*element_types(sequence), item.tensor_type], current().shape_env)
        (kind, tree), length = self._tree(sequence, element), length_of(sequence)
        tree = kind.put(kind.shifted(tree, position, length, 1), position, item)
        return self._list(length + 1, tree, element)

    def erase(self, sequence: ir.Node, position: Extent) -> ir.Node:
        element = covering(element_types(sequence), current().shape_env)
        (kind, tree), length = self._tree(sequence, element), length_of(sequence)
        return self._list(length - 1, kind.shifted(tree, position + 1, length, -1), element)

    def join(self, sequence: ir.Node, axis: int, new_axis: bool) -> ir.Node:
        """Concatenates pairwise, so that each element is copied about log2(length) times."""
        (element,), length = element_types(sequence), length_of(sequence)
        require(length >= 1, "there must be at least one tensor to join")
        shape = list(element.shape)
        each = 1 if new_axis else shape.pop(axis)

        def joined(size: Extent) -> TensorType:
            return TensorType([*shape[:axis], size, *shape[axis:]], element.dtype)

        def part(first: ir.Node, number: ir.Node) -> ir.Node:
            start, count = sizes_of((first, number), signed=False)

            def one() -> ir.Node:
                item = self.at(sequence, start)
                return ops.expand_dims(item, axis) if new_axis else item

            def halves() -> ir.Node:
                half = count // 2
                return ops.concatenate([span(start, half), span(start + half, count - half)], axis)

            return if_(count <= 1, one, halves)

        span: Traceable = Traceable(part, (_INDEX, _INDEX), joined(ANY), name="join")
        total = ANY if each is ANY else length * each
        return check_type(span(0, length), joined(total), "the joined sequence")

    def _list(self, length: Extent, tree: ir.Node, element: TensorType) -> ir.Node:
        return make_tuple(map(as_node, (length, tree, self._marker_type(element)["Marker"]())))

    def _tree(self, sequence: ir.Node, element: TensorType) -> tuple[_Tree, ir.Node]:
        kind = self._tree_type(element.dtype, element.ndim)
        if is_list(sequence):
            return kind, fields(sequence)[1]
        # It is built where the tuple was made, and not at each turn of a loop that reads it.
        with current().owner_of(sequence) as scope:
            if (key := (kind, sequence)) not in scope.memo:
                scope.memo[key] = kind.of(fields(sequence))
            return kind, scope.memo[key]
