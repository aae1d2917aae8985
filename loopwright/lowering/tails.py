"""The tail of a tall register tile, as a loop over pieces of a few rows.

A version for each height that the tail can have would make the code, and the time to compile it,
grow with the square of the tile's height.
"""

from __future__ import annotations

from collections.abc import Callable

from loopwright.compute_dag import Axis, Expr, Load
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.rewrite import substitute, transform
from loopwright.lowering.ir import Allocate, Block, For, Store, guarded, map_blocks, map_exprs, walk

MAX_EXACT_ROWS = 8  # a tile of up to this many rows has a version for each height
PIECE_ROWS = 4


def in_pieces(row: Axis, count: Expr, version: Callable[[int], Block]) -> Block:
    """`version(n)` is the tile's code for the first n values of `row`; this covers `count`."""
    piece = Axis(f"{row.name}.piece", -(-int(row.extent.hi) // PIECE_ROWS), serial=row.serial)
    left = scalar.apply("min", count - piece * PIECE_ROWS, PIECE_ROWS)
    block = _shifted(version(1), row, piece)
    for rows in range(2, PIECE_ROWS + 1):
        block = guarded(left == rows, _shifted(version(rows), row, piece), block)
    return (For(piece, index.ceildiv(count, PIECE_ROWS), block),)


def _shifted(block: Block, row: Axis, piece: Axis) -> Block:
    """The block for the rows of this piece. Its own buffers still begin at row 0."""
    own = {stmt.buffer for stmt in walk(block) if isinstance(stmt, Allocate)}

    def unshifted(node: Expr) -> Expr:
        is_own = isinstance(node, Load) and node.source in own
        return substitute(node, {piece: index.ZERO}) if is_own else node

    def shift(e: Expr) -> Expr:
        return transform(substitute(e, {row: piece * PIECE_ROWS + row}), unshifted)

    def visit(inner: Block) -> Block:
        return tuple(
            Store(stmt.buffer, stmt.indices, shift(stmt.value))
            if isinstance(stmt, Store) and stmt.buffer in own
            else map_blocks(map_exprs(stmt, shift), visit)
            for stmt in inner
        )

    return visit(block)
