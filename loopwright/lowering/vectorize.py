"""Cuts each vector loop into pieces that fit one register."""

from __future__ import annotations

from dataclasses import replace

from loopwright.compute_dag import Axis, Const, Expr
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.compute_dag.expr.rewrite import substitute
from loopwright.loop_state.loops import LoopKind
from loopwright.loop_state.steps.legality import MAX_TILE_WIDTH
from loopwright.lowering.ir import (
    Allocate,
    Block,
    For,
    Function,
    If,
    Store,
    map_blocks,
    map_exprs,
    walk,
)
from loopwright.target import Target

_STRAIGHT = 4  # up to this many pieces are written out, and more are looped over


def lanes_for(dtype: str, var: Axis, target: Target) -> int:
    """Narrow types get no more lanes than float32, to which they are usually converted."""
    lanes = target.lanes(max(ITEM_BYTES[dtype], 4))
    while lanes > 2 and var.extent.hi <= lanes // 2:
        lanes //= 2
    return lanes


def split_vectors(function: Function, target: Target) -> Function:
    registers = {
        s.buffer for s in walk(function.body) if isinstance(s, Allocate) and s.in_registers
    }

    def visit(block: Block) -> Block:
        result: Block = ()
        for stmt in block:
            if isinstance(stmt, For) and stmt.kind is LoopKind.VECTOR:
                store = next(s for s in walk(stmt.body) if isinstance(s, Store))
                touched = {store.buffer, *(load.source for load in store.value.loads())}
                result += _split(stmt, store.buffer.dtype, bool(touched & registers), target)
            else:
                result += (map_blocks(stmt, visit),)
        return result

    return replace(function, body=visit(function.body))


def _split(loop: For, dtype: str, straight: bool, target: Target) -> Block:
    assert isinstance(loop.var, Axis)
    lanes, name = lanes_for(dtype, loop.var, target), loop.var.name
    lane = Axis(f"{name}.lane", lanes, serial=-2)
    extent = loop.extent

    def piece(start: Expr, count: Expr) -> For:
        return For(lane, count, _substituted(loop.body, loop.var, start + lane), LoopKind.VECTOR)

    most = min(extent.hi, loop.var.extent.hi)
    if most <= (MAX_TILE_WIDTH if straight else _STRAIGHT * lanes):
        step = Axis(f"{name}.piece", max(-(-int(most) // lanes), 1), serial=-2)
        count = scalar.apply("min", extent - step * lanes, lanes)
        return (For(step, step.extent, (piece(step * lanes, count),), LoopKind.UNROLLED),)
    step = Axis(f"{name}.piece", index.ceildiv(loop.var.extent, lanes), serial=-2)
    whole, left = extent // lanes, scalar.apply("max", extent, 0) % lanes
    block: Block = (For(step, whole, (piece(step * lanes, Const(lanes)),)),)
    if left is index.ZERO:
        return block
    tail = piece(scalar.apply("max", whole, 0) * lanes, left)
    return (*block, tail if isinstance(left, Const) else If(left > 0, (tail,)))


def _substituted(block: Block, var: Expr, value: Expr) -> Block:
    return tuple(
        map_blocks(
            map_exprs(stmt, lambda e: substitute(e, {var: value})),
            lambda inner: _substituted(inner, var, value),
        )
        for stmt in block
    )
