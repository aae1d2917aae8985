"""Checks a module between passes, so that a fault is reported with the pass that made it."""

from __future__ import annotations

from collections.abc import Iterator

from loopwright.compute_dag import Dim
from loopwright.errors import InternalError
from loopwright.graph import ir
from loopwright.graph.ir.traversal import captures, dims_used
from loopwright.graph.ir.types import FunctionType, TensorType, TupleType
from loopwright.graph.tracing.type_check import alike


def verify(module: ir.Module, after: str) -> None:
    """Every value and size must be defined before it is used, and types must agree.

    Extents are not compared: guards may have proved two different spellings equal.
    """
    for function, captured in captures(module).items():
        outside = set() if function is module.main else set(captured)
        fault = next(_faults(function.body, outside), None)
        if function.returns and not alike(function.body.result.type, function.returns):
            fault = f"it returns {function.body.result.type}, but declares {function.returns}"
        if fault:
            raise InternalError(
                f"the graph is broken after {after}, in function {function.name}: {fault}. "
                "LOOPWRIGHT_DUMP=graph prints the graph after each pass"
            )


def _faults(block: ir.Block, outside: set[ir.Node | Dim]) -> Iterator[str]:
    defined = outside | set(block.parameters)
    for node in block.nodes:
        for used in [*(arg for arg in node.args if not _is_global(arg)), *dims_used(node)]:
            if used not in defined:
                yield f"{node!r} uses {used!r}, which is not defined at that point"
        if node in defined:
            yield f"{node!r} is defined twice"
        for inner in node.blocks:
            yield from _faults(inner, defined)
        if not _is_well_typed(node):
            yield f"{node!r} does not fit its operands {[arg.type for arg in node.args]}"
        defined.update((node, *node.binds))
    if not _is_global(block.result) and block.result not in defined:
        yield f"the result {block.result!r} is not defined in its block"


def _is_global(node: ir.Node) -> bool:
    return isinstance(node, ir.Constant | ir.Function)


def _is_well_typed(node: ir.Node) -> bool:
    given = TupleType(tuple(arg.type for arg in node.args))
    match node, given.fields:
        case ir.Apply(computation=computation), _:
            wanted = [(tensor.dtype, tensor.ndim) for tensor in computation.inputs]
            found = [isinstance(t, TensorType) and (t.dtype, t.ndim) for t in given.fields]
            return found == wanted and alike(node.type, computation.type)
        case ir.KernelCall(kernel=kernel, sizes=sizes), _:
            dtypes = [isinstance(t, TensorType) and t.dtype for t in given.fields]
            fits = dtypes == [tensor.dtype for tensor in kernel.dag.inputs]
            return fits and len(sizes) == len(kernel.dag.dims)
        case ir.Tuple(), _:
            return alike(given, node.type)
        case ir.Field(position=position), [TupleType(fields=fields)]:
            return position < len(fields) and alike(fields[position], node.type)
        case ir.Call(), [FunctionType() as callee, *args]:
            fits = alike(TupleType(tuple(args)), TupleType(callee.parameters))
            return fits and alike(callee.result, node.type)
        case ir.Field() | ir.Call(), _:
            return False
    return all(alike(block.result.type, node.type) for block in node.blocks)
