"""Helpers that turn a script, which is a loop in plain Python, into an operator's routine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from loopwright import script
from loopwright.compute_dag import Extent, Tensor, Var, compute
from loopwright.compute_dag.expr import index
from loopwright.graph.ir import Node
from loopwright.graph.tracing.builder import require
from loopwright.graph.tracing.operator import Pattern, operator
from loopwright.graph.tracing.values import as_node, sizes_of
from loopwright.lowering import ir


def routine(
    fn: Callable[..., Any],
    operands: Sequence[Tensor],
    results: Sequence[tuple[str, Sequence[Extent]]],
    **attributes: Any,
) -> ir.Function:
    """`fn(*operands, *results, **attributes)`. `fn` must keep its own indices in range."""
    buffers = [ir.Buffer(tensor.name, tensor.dtype, tensor.shape) for tensor in operands]
    for place, (dtype, shape) in enumerate(results):
        buffers.append(ir.Buffer(f"result{place}", dtype, tuple(shape)))
    name = fn.__name__.strip("_").removesuffix("_script")
    return script.function(fn, buffers, *buffers, keywords=attributes, checked=False, name=name)


def update(fn: Callable[..., Any], operands: Sequence[Tensor], **attributes: Any) -> ir.Function:
    """A routine whose result starts as its first operand, which `fn` must not read.

    It may run in place, even on a state, so `fn` must make every check before its first write.
    """
    made = routine(fn, operands, [(operands[0].dtype, operands[0].shape)], **attributes)
    return replace(made, body=(copying(made.buffers[0], made.buffers[-1]), *made.body))


def each_index(shape: tuple[Any, ...], visit: Callable[[Any], Any], outer: Any = ()) -> None:
    """In a script: a nest of loops that calls `visit` with every index, in row-major order."""
    if shape:
        for i in range(shape[0]):
            each_index(shape[1:], visit, (*outer, i))
    else:
        visit(outer)


@operator(Pattern.INJECTIVE, name="leading")
def _leading(x: Tensor, *, count: Extent) -> Tensor:
    require(count <= x.shape[0], "cannot keep {} rows of {}", count, x.shape)
    return compute((count, *x.shape[1:]), lambda *at: x[at], "leading")


def trimmed(x: Node, count: Node) -> Node:
    """The rows that a routine filled, of a result that had room for the most there could be."""
    return as_node(_leading(x, count=sizes_of(count, signed=False)))


def copying(source: ir.Buffer, target: ir.Buffer) -> ir.For:
    """The first statement of a routine whose result is its first operand with some changes."""
    at, whole = Var("copied"), script.Array(source, source.shape)
    store = ir.Store(target, whole.element(at).args, whole.element(at))
    return ir.For(at, index.as_index(whole.size), (store,))
