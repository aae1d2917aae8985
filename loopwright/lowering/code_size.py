"""Keeps a function's code small enough for LLVM to compile in seconds, whatever the schedule.

Unrolling, tails and loads that a vector makes lane by lane multiply, and only the emitter knows
by how much. So it counts the instructions that compute each buffer, and gives up past a limit.
The loops around that buffer's stores are then rolled up, which changes no result.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from loopwright.loop_state.loops import LoopKind
from loopwright.lowering.ir import Buffer, For, Function, Stmt, Store, rewrite_statements, walk

MAX_INSTRUCTIONS = 20_000  # for one buffer


class CodeTooLargeError(Exception):
    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer


def rolled(function: Function, buffer: Buffer) -> Function:
    """With serial loops in place of the unrolled ones around the buffer's stores, or if there are
    none, of the vector ones."""
    for kind in (LoopKind.UNROLLED, LoopKind.VECTOR):
        rule = partial(_serial, buffer, kind)
        if any(rule(stmt) is not stmt for stmt in walk(function.body)):
            return rewrite_statements(function, rule)
    raise AssertionError("only unrolled and vector loops are counted")


def _serial(buffer: Buffer, kind: LoopKind, stmt: Stmt) -> Stmt:
    if not isinstance(stmt, For) or stmt.kind is not kind:
        return stmt
    stores = any(isinstance(inner, Store) and inner.buffer is buffer for inner in walk(stmt.body))
    return replace(stmt, kind=LoopKind.SERIAL) if stores else stmt
