"""Checks values against their declared types, and binds the Dims in those types."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from loopwright.compute_dag import Const, Dim, Expr, Extent
from loopwright.compute_dag.expr import index
from loopwright.errors import InputError, ShapeError
from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ir.types import ANY, FunctionType, TensorType, TupleType, Type, map_extents
from loopwright.graph.tracing import builder
from loopwright.graph.tracing.values import as_node, view

MISMATCH = "{} has type {}, but {} is expected: dimension {} is {} against {}"


def erased(type_: Type) -> Type:
    """The type with only its fixed extents."""
    return map_extents(type_, lambda _: ANY)


def instantiate(type_: Type) -> Type:
    """The type of a value: each unknown extent becomes a new Dim."""
    if isinstance(type_, TensorType):
        shape = [builder.fresh_dim() if e is ANY else e for e in type_.shape]
        return TensorType(shape, type_.dtype)
    if isinstance(type_, TupleType):
        return TupleType(tuple(map(instantiate, type_.fields)))
    return erased(type_)


def _extents(node: Node, what: str) -> Iterator[tuple[Node, str, int, Expr]]:
    """Each symbolic extent in nested tuples, with its tensor."""
    if isinstance(node.type, TensorType):
        yield from ((node, what, i, e) for i, e in enumerate(node.shape) if isinstance(e, Expr))
    elif isinstance(node.type, TupleType):
        for place, item in enumerate(builder.fields(node)):
            yield from _extents(item, f"{what}[{place}]")


def _measure(node: Node, axis: int, dim: Dim) -> Dim:
    return builder.current().emit(ir.Measure(args=(node,), dim=dim, axis=axis)).dim


def bind_new(node: Node) -> Node:
    """Binds the Dims that first appear in the type of a value, which is known to be right."""
    shape_env = builder.current().shape_env
    for tensor, _, axis, extent in _extents(node, ""):
        if isinstance(extent, Dim) and not shape_env.knows(extent):
            _measure(tensor, axis, extent)
    return node


def bind_and_check(values: dict[str, Node]) -> None:
    """Binds the Dims that first appear in the types of values, and checks every other extent."""
    shape_env = builder.current().shape_env
    origins: dict[Expr, str] = {}
    pending = []
    for what, node in values.items():
        for tensor, path, axis, extent in _extents(node, what):
            if isinstance(extent, Dim) and not shape_env.knows(extent):
                _measure(tensor, axis, extent)
                origins[extent] = f", as {path} set it"
            else:
                pending.append((path, axis, extent, _measure(tensor, axis, builder.fresh_dim())))
    while any(_solve(extent, actual, path) for path, _, extent, actual in pending):
        pass
    for path, axis, extent, actual in pending:
        if not shape_env.knows(extent):
            raise InputError(f"the shapes of the inputs do not determine `{extent}` in {path}")
        message = "dimension {} of {} is {}, but {} is {}{}"
        shown = (axis, path, actual, str(extent), extent, origins.get(extent, ""))
        builder.require(actual == extent, message, *shown)


def _solve(extent: Expr, actual: Dim, path: str) -> bool:
    """Binds the one unknown Dim of a linear extent; whether that was possible."""
    scope = builder.current()
    unknown = [var for var in extent.vars if not scope.shape_env.knows(var)]
    parts = index.split_by(extent, unknown[0]) if len(unknown) == 1 else None
    if parts is None or not isinstance(parts[0], Const) or not isinstance(unknown[0], Dim):
        return False
    value = (actual - parts[1]) // parts[0]
    builder.require(value >= 0, "{} has a size of {}, too small for {}", path, actual, str(extent))
    scope.emit(ir.Define(dim=unknown[0], value=value))
    return True


def check_type(value: Any, declared: Type, what: str) -> Node:
    """The value as a node, after checking it against a type whose Dims are all bound."""
    if isinstance(declared, TupleType) and isinstance(value, tuple | list):
        if len(value) == len(declared.fields):
            pairs = enumerate(zip(value, declared.fields, strict=True))
            return builder.make_tuple([check_type(v, t, f"{what}[{i}]") for i, (v, t) in pairs])
        value = tuple(value)
    node = as_node(value, declared.dtype if isinstance(declared, TensorType) else None)
    if not alike(node.type, declared):
        raise ShapeError(
            f"{builder.prefix()}{what} has type {node.type}, but {declared} is expected"
        )
    if isinstance(declared, TupleType):
        return check_type(builder.fields(node), declared, what)
    if not isinstance(declared, TensorType):
        return node
    shape: list[Extent] = []
    for axis, (actual, wanted) in enumerate(zip(node.shape, declared.shape, strict=True)):
        if wanted is not ANY:
            shown = (what, node.type, declared, axis, actual, wanted)
            builder.require(actual == wanted, MISMATCH, *shown)
        shape.append(wanted if isinstance(wanted, int) else actual)
    return node if tuple(shape) == builder.shape_now(node) else view(node, shape)


def alike(actual: Type, declared: Type) -> bool:
    """Whether two types agree in all but the extents of their tensors."""
    if isinstance(actual, TensorType) and isinstance(declared, TensorType):
        return actual.dtype == declared.dtype and actual.ndim == declared.ndim
    if isinstance(actual, TupleType) and isinstance(declared, TupleType):
        count = len(actual.fields) == len(declared.fields)
        return count and all(map(alike, actual.fields, declared.fields))
    if isinstance(actual, FunctionType) and isinstance(declared, FunctionType):
        return _surely_fits(actual, declared)  # no check can be put between a call and its callee
    return actual is declared


def _surely_fits(actual: Type, declared: Type) -> bool:
    if isinstance(actual, FunctionType) and isinstance(declared, FunctionType):
        taken = _surely_fits(TupleType(declared.parameters), TupleType(actual.parameters))
        return taken and _surely_fits(actual.result, declared.result)
    if not alike(actual, declared):
        return False
    if isinstance(actual, TupleType) and isinstance(declared, TupleType):
        return all(map(_surely_fits, actual.fields, declared.fields))
    if isinstance(actual, TensorType) and isinstance(declared, TensorType):
        pairs = zip(actual.shape, declared.shape, strict=True)
        return all(a == d for a, d in pairs if isinstance(d, int))
    return True
