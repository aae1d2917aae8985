"""Interleaves the chains of dot products that the rows of a register tile compute.

Each link waits for the one before it. A core looks too few instructions ahead to overlap whole
chains that follow each other, so they are written a link at a time:

    for row: sums[row] += f(dot(b, x[row, 1], dot(a, x[row, 0], c)))
    ->  for row: t[row] = dot(a, x[row, 0], c)
        for row: t[row] = dot(b, x[row, 1], t[row])
        for row: sums[row] += f(t[row])
"""

from dataclasses import replace

from loopwright.compute_dag import Expr, Op
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.compute_dag.expr.rewrite import transform
from loopwright.loop_state.loops import LoopKind
from loopwright.lowering.ir import Allocate, Block, Buffer, For, Function, Stmt, Store, map_blocks
from loopwright.lowering.math import has_dot_product
from loopwright.target import Target

_SHORTEST = 4  # links
_SPARE = 6  # registers for masks, scales and the like


def interleave_dot_chains(function: Function, target: Target) -> Function:
    """Other targets add their products in a separate, quick instruction."""
    if not has_dot_product("dot_u8_i8", target):
        return function

    def visit(block: Block) -> Block:
        return tuple(_interleaved(stmt, target) or map_blocks(stmt, visit) for stmt in block)

    return replace(function, body=visit(function.body))


def _interleaved(rows: Stmt, target: Target) -> Stmt | None:
    if not (isinstance(rows, For) and rows.kind is LoopKind.UNROLLED and len(rows.body) == 1):
        return None
    row, (lanes,) = rows.var, rows.body
    if not (isinstance(lanes, For) and lanes.kind is LoopKind.VECTOR and len(lanes.body) == 1):
        return None
    lane, (store,) = lanes.var, lanes.body
    if not (isinstance(store, Store) and {row, lane} <= {*store.indices}):
        return None
    chain = max((_chain_to(e) for e in store.value.walk() if row in e.vars), key=len, default=[])
    if len(chain) < _SHORTEST or any(load.source is store.buffer for load in chain[-1].loads()):
        return None
    count, vectors = int(row.hi + 1), -(-int(lane.hi + 1) // target.lanes(4))
    if (2 * count + len(chain)) * vectors + _SPARE > target.vector_registers:
        return None
    partial = Buffer(f"{store.buffer.name}.chain", "int32", (count, vectors * target.lanes(4)))
    so_far = partial[row, lane]
    links = [chain[0], *(Op("dot_u8_i8", (*link.args[:2], so_far), "int32") for link in chain[1:])]
    rest = transform(store.value, lambda node: so_far if node is chain[-1] else node)
    stores = [*(Store(partial, so_far.args, link) for link in links), replace(store, value=rest)]
    body = tuple(replace(rows, body=(replace(lanes, body=(each,)),)) for each in stores)
    return Allocate(partial, body, in_registers=True, spare_lanes=True)


def _chain_to(last: Expr) -> list[Expr]:
    links: list[Expr] = []
    while is_op(last, "dot_u8_i8") and len(last.args) == 3:
        links.insert(0, last)
        last = last.args[2]
    return links
