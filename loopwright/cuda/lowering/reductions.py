"""Combining the partial results of the threads that share a reduce loop."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from loopwright.compute_dag import Axis, Const, Expr, Load, Op
from loopwright.compute_dag.expr import scalar
from loopwright.cuda.launch_plan import span
from loopwright.cuda.lowering.loops import Level, field_of, fields_in, nest
from loopwright.lowering.ir import Allocate, Barrier, Block, Buffer, Store
from loopwright.target.cuda import WARP


def across_threads(
    partial: Load, tile: Sequence[Level], reduction: str, thread: Axis, mask: int
) -> Block:
    """Threads whose numbers differ only within `mask` all end with the result of them all."""

    def combine(a: Expr, b: Expr) -> Expr:
        return scalar.apply(scalar.COMBINERS[reduction], a, b)

    def update(value: Expr) -> Block:
        return nest(tile, [], (Store(partial.source, partial.args, value),))

    block: Block = ()
    for distance in (16, 8, 4, 2, 1):
        if mask & distance:
            block += update(
                combine(partial, Op("shuffle", (partial, Const(distance)), partial.dtype))
            )
    if mask < WARP:
        return block
    sums = partial.source
    meeting = Buffer(f"{sums.name}.warps", sums.dtype, (*sums.shape, span(thread)))
    first: Expr = thread - sum(field_of(thread, f) * (1 << f.shift) for f in fields_in(mask))
    warps = [at for at in range(0, span(thread), WARP) if at & mask == at]
    others: list[Expr] = [meeting[(*partial.args, first + at)] for at in warps]
    exchange = (
        *nest(tile, [], (Store(meeting, (*partial.args, thread), partial),)),
        Barrier(),
        *update(reduce(combine, others)),
        Barrier(),
    )
    return (*block, Allocate(meeting, exchange, shared=True))
