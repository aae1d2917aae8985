"""Flat addresses for elements, and a place for each allocation."""

from __future__ import annotations

from dataclasses import replace

from loopwright.compute_dag import Expr, Load
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.rewrite import replace_loads
from loopwright.loop_state.loops import LoopKind
from loopwright.lowering.abi import ALIGNMENT
from loopwright.lowering.ir import (
    Allocate,
    Block,
    Buffer,
    For,
    Function,
    Prefetch,
    Stmt,
    Store,
    map_blocks,
    map_exprs,
    rewrite_statements,
)
from loopwright.target import Target

_STACK_BYTES = 2048  # a larger buffer goes into the workspace


def flatten_buffers(function: Function, target: Target) -> Function:
    """Every access gets one index: the element's row-major position."""

    def flat(buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Expr]:
        return (index.flat_offset(indices, buffer.shape),)

    def on_expr(e: Expr) -> Expr:
        return replace_loads(e, lambda x: Load(x.source, flat(x.source, x.args))) if e.reads else e

    def on_stmt(stmt: Stmt) -> Stmt:
        stmt = map_exprs(stmt, on_expr)
        if isinstance(stmt, Store | Prefetch):
            return replace(stmt, indices=flat(stmt.buffer, stmt.indices))
        return stmt

    return rewrite_statements(function, on_stmt)


def assign_storage(function: Function, target: Target) -> Function:
    """Nested allocations are stacked in the workspace; those that follow each other share it."""
    peaks: dict[bool, Expr] = {False: index.ZERO, True: index.ZERO}

    def visit(block: Block, used: Expr, per_thread: bool) -> Block:
        return tuple(place(stmt, used, per_thread) for stmt in block)

    def place(stmt: Stmt, used: Expr, per_thread: bool) -> Stmt:
        if isinstance(stmt, For) and stmt.kind is LoopKind.PARALLEL:
            used, per_thread = index.ZERO, True
        elif isinstance(stmt, Allocate) and not (stmt.in_registers or stmt.view_of):
            size = scalar.apply("max", index.as_index(stmt.buffer.nbytes), 0)
            if size.hi > _STACK_BYTES or not isinstance(stmt.buffer.nbytes, int):
                stmt = replace(stmt, offset=index.as_extent(used))
                used = used + index.ceildiv(size, ALIGNMENT) * ALIGNMENT
                peaks[per_thread] = scalar.apply("max", peaks[per_thread], used)
        return map_blocks(stmt, lambda block: visit(block, used, per_thread))

    body = visit(function.body, index.ZERO, False)
    shared, per_thread = index.as_extent(peaks[False]), index.as_extent(peaks[True])
    return replace(function, body=body, shared_workspace=shared, thread_workspace=per_thread)
