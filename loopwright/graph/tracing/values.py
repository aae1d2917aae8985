"""Conversions between Python values, sizes and tensors, and the `view` operator."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.compute_dag import Const, Expr, Extent, Tensor, compute
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.dtypes import FLOATS, INDEX, UNSIGNED
from loopwright.errors import InputError, UnsupportedError
from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ir.sugar import Sugar
from loopwright.graph.ir.types import Shape
from loopwright.graph.tracing import builder, folding
from loopwright.graph.tracing.base_operator import BaseOperator, Pattern, from_elements, is_apply
from loopwright.graph.tracing.builder import constant, require

_MAX_READ = 1024  # elements of one tensor that may become sizes


def _view(x: Tensor, *, shape: Shape) -> Tensor:
    if shape == x.shape:
        return x
    enough = index.product(shape) == index.product(x.shape)
    require(enough, "cannot reshape {} to {}", x.shape, shape)
    return compute(shape, lambda *at: x[reshaped_indices(at, shape, x.shape)], "view")


_VIEW = BaseOperator("view", _view, Pattern.VIEW, fold=lambda x, shape: x.reshape(shape))


def view(x: Any, shape: Sequence[Extent]) -> Node:
    """The same elements in the same order, under a shape with no special values. Never a copy."""
    x = as_node(x)
    if is_apply(x, "view"):
        x = x.args[0]
    result: Node = _VIEW.apply([x], {"shape": tuple(shape)})
    return result


def reshaped_indices(at: Sequence[Extent], shape: Shape, source: Shape) -> tuple[Expr, ...]:
    """Where the element at `at` of `shape` lies in `source`. Axes that both share stay apart."""
    at = [0 if extent == 1 else place for place, extent in zip(at, shape, strict=True)]
    found: list[Expr] = []
    start = source_start = 0
    for end in range(1, len(shape)):
        size = index.product(shape[start:end])
        for stop in range(source_start + 1, len(source)):
            if size != 0 and index.product(source[source_start:stop]) == size:
                offset = index.flat_offset(at[start:end], shape[start:end])
                found += index.unflatten(offset, source[source_start:stop])
                start, source_start = end, stop
                break
    offset = index.flat_offset(at[start:], shape[start:])
    return (*found, *index.unflatten(offset, source[source_start:]))


def from_sizes(sizes: Any) -> Node:
    """A tensor from a size or a sequence of sizes: `from_sizes(x.shape)` is the shape of x."""
    items = list(sizes) if isinstance(sizes, tuple | list) else [sizes]
    dtype = scalar.unify(*items)[0].dtype if items else INDEX
    shape = (len(items),) if isinstance(sizes, tuple | list) else ()
    return from_elements(folding.object_array(items, shape), dtype)


def sizes_of(value: Any, signed: bool = True) -> Any:
    """The data of a small integer or bool tensor, as nested tuples of ints or Exprs over Dims.

    What is not known now is read at run time; `signed=False` reads negative numbers as 0, and gives
    plain Dims. Python values pass through.
    """
    if isinstance(value, tuple | list):
        return tuple(sizes_of(item, signed) for item in value)
    if isinstance(value, np.ndarray | np.generic):
        value = constant(value)
    if not isinstance(value, Node):
        return index.as_extent(value) if isinstance(value, Expr) else value
    if value.dtype in FLOATS:
        raise InputError(f"{builder.prefix()}sizes must be integers, but got {value.type}")
    if isinstance(value, ir.Constant):
        return _nested([int(number) for number in value.array.flat], value.array.shape)
    shape = [extent for extent in builder.shape_now(value) if isinstance(extent, int)]
    if len(shape) < value.ndim or math.prod(shape) > _MAX_READ:
        raise UnsupportedError(
            f"{builder.prefix()}a tensor that gives sizes needs a small, fixed shape, "
            f"but this one is {value.type}"
        )
    return _nested([_size_at(value, i, signed) for i in range(math.prod(shape))], shape)


def _size_at(node: Node, position: int, signed: bool) -> Extent:
    if isinstance(node, ir.Apply) and node.elements is not None:
        element = node.elements.flat[position]
        if all(part.dtype in (INDEX, "bool") for part in element.walk()):
            size = scalar.where(element, 1, 0) if element.dtype == "bool" else element
            return builder.simplify(size if signed else scalar.apply("max", size, 0))
    if is_apply(node, "view"):
        node = node.args[0]
    size = builder.read(node, position, 1)
    if signed and node.dtype != "bool" and node.dtype not in UNSIGNED:
        size = size - builder.read(node, position, -1)
    return index.as_extent(size)


def _nested(flat: Sequence[Any], shape: Sequence[int]) -> Any:
    if not shape:
        return flat[0]
    step = math.prod(shape[1:])
    return tuple(_nested(flat[i * step : (i + 1) * step], shape[1:]) for i in range(shape[0]))


def as_condition(value: Any) -> Expr:
    """A one-element tensor, a size or a bool, as a condition on Dims."""
    if isinstance(value, Sugar):
        value = as_node(value)
        if value.dtype in FLOATS:
            raise InputError(f"{builder.prefix()}a condition must be bool, but got {value.type}")
        one = value.tensor_type.size == 1
        require(one, "a condition has one element, but got the shape {}", value.shape)
        if isinstance(value, ir.Apply) and value.elements is not None and value.dtype == "bool":
            element: Expr = value.elements.flat[0]
            if all(part.dtype in (INDEX, "bool") for part in element.walk()):
                return element
        value = sizes_of(view(value, ()))
    test = scalar.as_expr(value)
    return test if test.dtype == "bool" else scalar.apply("ne", test, 0)


def as_node(value: Any, like: str | None = None) -> Node:
    """A Python tuple becomes a tuple; a number takes the dtype `like` if that is of its kind."""
    if isinstance(value, Node):
        return value
    if hasattr(value, "as_node"):
        made: Node = value.as_node()
        return made
    if isinstance(value, tuple):
        return builder.make_tuple([as_node(item) for item in value])
    if isinstance(value, Expr):
        weak = like is not None and like != "bool" and value.dtype == INDEX
        return from_sizes(scalar.cast(value, like) if weak else value)
    if type(value) in (bool, int, float):
        number = scalar.as_expr(value, like)
        assert isinstance(number, Const)
        return constant(number.value, number.dtype)
    if isinstance(value, list) and any(isinstance(item, Expr) for item in value):
        return from_sizes(value)
    if not isinstance(value, np.ndarray | np.generic | list):
        raise InputError(f"{builder.prefix()}expected a graph value or an array, not {value!r:.80}")
    return constant(value)


def as_operands(operands: Sequence[Any]) -> list[Any]:
    """For each operand: a node, a list of nodes, or None. Numbers adopt the tensors' dtype."""

    def is_list(operand: Any) -> bool:
        tensors = Node | np.ndarray
        return isinstance(operand, tuple) or (
            isinstance(operand, list) and any(isinstance(item, tensors) for item in operand)
        )

    flat = itertools.chain.from_iterable(o if is_list(o) else [o] for o in operands)
    kinds = [str(item.dtype) for item in flat if isinstance(item, Node | np.ndarray)]
    like = next((kind for kind in kinds if kind != "bool"), None)
    return [
        o if o is None else [as_node(i, like) for i in o] if is_list(o) else as_node(o, like)
        for o in operands
    ]
