"""Rebuilding expressions. Every rebuilt node passes through the simplifier again."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.nodes import Axis, Expr, Extent, Load, Op, Reduce, Sum


def make_op(op: str, args: tuple[Expr, ...], dtype: str) -> Expr:
    match op:
        case "product":
            return index.as_index(index.product(args))
        case "where":
            return scalar.where(*args)
        case "cast":
            return scalar.cast(args[0], dtype)
        case "bitcast":
            return scalar.bitcast(args[0], dtype)
        case "checked":
            return scalar.checked(*args)
    if op in scalar.UNARY or op in scalar.BINARY:
        return scalar.apply(op, *args)
    return Op(op, args, dtype)  # an operation that a lower level of the IR added


def rebuild(node: Expr, args: tuple[Expr, ...]) -> Expr:
    """`node` with other operands."""
    if all(new is old for new, old in zip(args, node.args, strict=True)):
        return node
    if isinstance(node, Sum):
        return index.combine(zip(args, node.coefficients, strict=True), node.constant)
    if isinstance(node, Load):
        return Load(node.source, args)
    if isinstance(node, Reduce):
        return Reduce(node.op, args[0], node.axes)
    assert isinstance(node, Op)
    return make_op(node.op, args, node.dtype)


def transform(e: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply `rule` to every node, operands first."""
    done: dict[Expr, Expr] = {}
    for node in e.walk():
        done[node] = rule(rebuild(node, tuple([done[arg] for arg in node.args])))
    return done[e]


def replace_loads(e: Expr, rule: Callable[[Load], Expr]) -> Expr:
    return transform(e, lambda node: rule(node) if isinstance(node, Load) else node)


def substitute(e: Expr, values: Mapping[Any, Extent]) -> Expr:
    """Replace variables, all at once. An axis must be replaced by a value within its range."""
    done: dict[Expr, Expr] = {var: index.as_index(value) for var, value in values.items()}
    replaced = frozenset(values)
    stack = [e]
    while stack:
        node = stack[-1]
        if node in done:
            stack.pop()
        elif node.vars.isdisjoint(replaced):
            done[stack.pop()] = node
        elif isinstance(node, Reduce):
            axes = tuple(
                Axis(a.name, substitute(a.extent, values), True, a.serial) for a in node.axes
            )
            inner = {**values, **dict(zip(node.axes, axes, strict=True))}
            done[stack.pop()] = Reduce(node.op, substitute(node.args[0], inner), axes)
        elif waiting := [arg for arg in node.args if arg not in done]:
            stack += waiting
        else:
            done[stack.pop()] = rebuild(node, tuple([done[arg] for arg in node.args]))
    return done[e]


def substitute_extent(extent: Extent, values: Mapping[Any, Extent]) -> Extent:
    return index.as_extent(substitute(extent, values)) if isinstance(extent, Expr) else extent
