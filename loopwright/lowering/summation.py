"""Blocked summation: a long float sum moves its running total into a float64 one now and then.

A single running total stops growing once it is 2^24 times its terms, and loses digits well before
that. Blocks keep the error that of a short sum, whatever the schedule and the length:

    for k < n: s += x[k]   ->   for block < ceil(n / b):
                                    for i < b: s += x[block * b + i]
                                    if n is long: total += s; s = 0
                                if n is long: s = total
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from loopwright.compute_dag import Axis, Const, Expr, Load
from loopwright.compute_dag.access import reuses_data
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.dtypes import FLOATS
from loopwright.loop_state.definition import Definition
from loopwright.loop_state.loops import LoopKind
from loopwright.lowering.ir import (
    Allocate,
    Block,
    Buffer,
    For,
    Let,
    Stmt,
    Store,
    guarded,
    map_blocks,
)


class BlockLimits(NamedTuple):
    longest: int  # a running total may take this many terms
    block: int  # a longer sum is cut into blocks of about this many


PLAIN = BlockLimits(256, 128)
# Matmuls and convolutions run at the limit of the arithmetic units, so each flush shows.
CONTRACTION = BlockLimits(1280, 512)


def limits_for(definition: Definition) -> BlockLimits:
    return CONTRACTION if len(definition.loads) > 1 and reuses_data(definition) else PLAIN


@dataclass(frozen=True)
class Blocking:
    """Where a nest of reduce loops is cut into blocks."""

    var: Axis  # the loop that is cut
    iterations: int  # of that loop, in one block
    is_long: Expr  # whether the sum needs blocks at the sizes of this call
    splits: bool = True  # if not, the loop stays whole and tests for the end of a block

    @staticmethod
    def of(definition: Definition, loops: Sequence[Axis], limits: BlockLimits) -> Blocking | None:
        """`loops` add into one running total, outermost first. None if that is never long."""
        if definition.reduction != "sum" or definition.dtype not in FLOATS:
            return None
        if math.prod(max(var.extent.hi, 1) for var in loops) <= limits.longest:
            return None
        is_long = index.as_index(index.product(var.extent for var in loops)) > limits.longest
        inside = 1
        for var in reversed(loops):
            if inside * var.extent.hi > limits.block:
                break
            inside *= max(int(var.extent.hi), 1)
        return Blocking(var, limits.block // inside, is_long)

    def apply(self, block: Block, flush: Block) -> Block:
        """The block, with `flush` run after each block of iterations."""
        return around_loop(block, self.var, lambda loop: self._cut(loop, flush))

    def _cut(self, loop: For, flush: Block) -> Block:
        flush, size = guarded(self.is_long, flush), self.iterations
        if size == 1 or loop.kind is not LoopKind.SERIAL:
            return (replace(loop, body=loop.body + flush),)
        if not self.splits:
            ends_block = (loop.var % size == size - 1) | (loop.var == loop.extent - 1)
            return (replace(loop, body=loop.body + guarded(ends_block, flush)),)
        name, serial = self.var.name, self.var.serial
        outer = Axis(f"{name}.block", index.ceildiv(self.var.extent, size), True, serial)
        inner = Axis(f"{name}.term", size, True, serial)
        body = Let(loop.var, outer * size + inner, loop.body)
        terms = For(inner, scalar.apply("min", loop.extent - outer * size, size), (body,))
        return (For(outer, index.ceildiv(loop.extent, size), (terms, *flush)),)


def around_loop(block: Block, var: Axis, rule: Callable[[For], Block]) -> Block:
    """The block, with `rule(loop)` in place of each loop over `var`."""

    def visit(stmt: Stmt) -> Block:
        if isinstance(stmt, For) and stmt.var is var:
            return rule(stmt)
        return (map_blocks(stmt, lambda inner: around_loop(inner, var, rule)),)

    return tuple(new for stmt in block for new in visit(stmt))


def add_to(total: Load, value: Expr) -> Store:
    return Store(total.source, total.args, total + value.astype(total.dtype))


def assign(element: Load, value: Expr | int) -> Store:
    return Store(element.source, element.args, scalar.cast(value, element.dtype))


def in_register_blocks(
    summing: Block,
    blocking: Blocking,
    element: Load,
    over_tile: Callable[[Store], Block],
    kind: LoopKind = LoopKind.VECTOR,
) -> Block:
    """`summing` adds into a register tile, and `over_tile` repeats a store for each `element`.

    The tile passes through memory, so that the float64 arithmetic is one small loop of that
    `kind` and takes no register from the sums.
    """
    tile = element.source
    spilled = Buffer(f"{tile.name}.spilled", tile.dtype, tile.shape)
    totals = Buffer(f"{tile.name}.totals", "float64", tile.shape)
    at = tuple(Axis(f"t{place}", n, serial=-1) for place, n in enumerate(tile.shape))

    def in_memory(store: Store) -> Block:
        block: Block = (store,)
        for var in reversed(at):
            block = (For(var, var.extent, block, kind if var is at[-1] else LoopKind.SERIAL),)
        return block

    zero = Const(0, tile.dtype)
    start = in_memory(assign(totals[at], 0)) + in_memory(assign(spilled[at], 0))
    flush = (
        *over_tile(assign(spilled[element.args], element)),
        *over_tile(assign(element, zero)),
        *in_memory(add_to(totals[at], spilled[at])),
    )
    finish = (
        *in_memory(assign(spilled[at], totals[at])),
        *over_tile(assign(element, spilled[element.args])),
    )
    body = (
        *guarded(blocking.is_long, start),
        *blocking.apply(summing, flush),
        *guarded(blocking.is_long, finish),
    )
    return (Allocate(spilled, (Allocate(totals, body),)),)
