"""Helpers for matching patterns of nodes, and the base class of the passes that do so."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.passes.rewriter import Rewriter
from loopwright.graph.tracing.base_operator import is_apply, unflatten
from loopwright.graph.tracing.builder import array_of, shape_now
from loopwright.graph.tracing.operator import Pattern

_OWN_OPERATORS = ("loopwright.graph.ops.elementwise", "loopwright.graph.ops.quantization")


def applied(node: Node | None, *names: str) -> ir.Apply | None:
    """The node, if it applies one of these built-in operators."""
    return node if isinstance(node, ir.Apply) and is_apply(node, *names) else None


def is_pointwise(node: object) -> bool:
    """Whether a node applies a built-in element-wise operator, perhaps with broadcasting."""
    if not isinstance(node, ir.Apply) or node.op.priority:
        return False
    light = node.op.pattern in (Pattern.ELEMENTWISE, Pattern.BROADCAST)
    return light and node.op.function.__module__ in _OWN_OPERATORS


def number(node: Node) -> float | None:
    """The value of a constant with one element."""
    array = array_of(node)
    return float(array.item()) if array is not None and array.size == 1 else None


def either_way(node: Node | None, name: str) -> Iterator[tuple[Node, Node]]:
    """The operands of a commutative operator, in both orders; nothing for any other node."""
    if node is not None and is_apply(node, name):
        a, b = node.args
        yield from ((a, b), (b, a))


def scaled(node: Node) -> tuple[Node, float] | None:
    """(x, c) where the node is x * c or x / (1 / c), for a finite c other than 0."""
    options = [(x, number(c)) for x, c in either_way(node, "multiply")]
    if is_apply(node, "divide") and (divisor := number(node.args[1])):
        options.append((node.args[0], 1 / divisor))
    for x, factor in options:
        if factor and math.isfinite(factor) and (x.ndim, x.dtype) == (node.ndim, node.dtype):
            return x, factor
    return None


def reapply(old: ir.Apply, args: Sequence[Node], **changes: Any) -> Node:
    """The node's operator on other operands, perhaps with other attributes."""
    result: Node = old.op.apply(unflatten(old.computation.layout, args), {**old.attrs, **changes})
    return result


class Matcher(Rewriter):
    """A pass that replaces single operators. A replacement of another type is discarded."""

    def replace(self, old: ir.Apply) -> Node | None:
        raise NotImplementedError

    def visit(self, node: Node) -> Node | None:
        if not isinstance(node, ir.Apply) or node.computation.several:
            return None
        if (new := self.replace(node)) is None:
            return None
        return new if (shape_now(new), new.dtype) == (shape_now(node), node.dtype) else None

    def sole_user(self, old: Node) -> ir.Apply | None:
        """The operator that uses a value, if nothing else does and they share a block."""
        match self.users[old]:
            case [ir.Apply() as user] if user.home is old.home:
                return user
        return None
