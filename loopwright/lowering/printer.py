"""The loop IR as text."""

from __future__ import annotations

from collections.abc import Iterator

from loopwright.compute_dag import Load
from loopwright.loop_state.loops import LoopKind
from loopwright.lowering import ir


def show_function(function: ir.Function) -> str:
    parameters = [*map(_declaration, function.buffers), *(d.name for d in function.dims)]
    return "\n".join(
        [f"def {function.name}({', '.join(parameters)}):", *_lines(function.body, "  ")]
    )


def _declaration(buffer: ir.Buffer) -> str:
    return f"{buffer.name}: {buffer.dtype}[{', '.join(map(str, buffer.shape))}]"


def _lines(block: ir.Block, indent: str) -> Iterator[str]:
    for stmt in block:
        yield indent + _header(stmt)
        if isinstance(stmt, ir.Let | ir.Allocate):
            yield from _lines(stmt.body, indent)
        elif isinstance(stmt, ir.For | ir.While | ir.If):
            yield from _lines(stmt.body, indent + "  ")
        if isinstance(stmt, ir.If) and stmt.otherwise:
            yield f"{indent}else:"
            yield from _lines(stmt.otherwise, indent + "  ")


def _header(stmt: ir.Stmt) -> str:
    match stmt:
        case ir.Store(buffer, indices, value):
            return f"{Load(buffer, indices)} = {value}"
        case ir.For(var, extent, _, kind):
            return (
                f"{'' if kind is LoopKind.SERIAL else f'{kind} '}for {var.name} in range({extent}):"
            )
        case ir.While(condition):
            return f"while {condition}:"
        case ir.If(condition):
            return f"if {condition}:"
        case ir.Let(var, value):
            return f"{var.name} = {value}"
        case ir.Barrier():
            return "barrier"
        case ir.Allocate(buffer, shared=True):
            return f"shared {_declaration(buffer)}"
        case ir.Allocate(buffer):
            return f"{'registers' if stmt.in_registers else 'allocate'} {_declaration(buffer)}"
        case ir.Prefetch(buffer, indices, ahead):
            return f"prefetch {Load(buffer, indices)} + {ahead} bytes"
        case ir.Fail(message, values):
            return f"fail({', '.join([repr(message), *map(str, values)])})"
        case ir.Jump(jump):
            return jump
