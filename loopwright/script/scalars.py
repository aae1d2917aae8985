"""Where a script's scalars are allocated.

Each allocation nests the statements that it covers, and the passes recurse over that nesting, so a
long script's hundreds of temporaries must cover no more than they need.
"""

from __future__ import annotations

from collections.abc import Sequence

from loopwright.errors import UnsupportedError
from loopwright.lowering import ir

_MOST_AT_ONCE = 180  # a pass takes four of Python's 1,000 frames for each


def allocated(block: ir.Block, scalars: Sequence[ir.Buffer], depth: int = 0) -> ir.Block:
    """The block with each scalar allocated around its uses. One whose value passes from one
    iteration to the next is first set before the loop, so it stays outside."""
    if not block or not scalars:
        return block
    half = len(block) // 2
    parts = (block[:half], block[half:]) if half else ir.blocks_of(block[0])
    own = set() if half else _used_by(block[0])
    used = [{b for stmt in ir.walk(part) for b in _used_by(stmt)} for part in parts]
    here = [s for s in scalars if s in own or sum(s in each for each in used) > 1]
    if (depth := depth + len(here)) > _MOST_AT_ONCE:
        raise UnsupportedError(
            f"the function holds over {_MOST_AT_ONCE} numbers at once, which is too many to "
            "compile; loop over a range instead of listing an array's items"
        )
    taken = set(here)
    inner = (
        allocated(part, [s for s in scalars if s in each and s not in taken], depth)
        for part, each in zip(parts, used, strict=True)
    )
    if half:
        block = tuple(stmt for part in inner for stmt in part)
    else:
        block = (ir.map_blocks(block[0], lambda _: next(inner)),)
    for scalar in reversed(here):
        block = (ir.Allocate(scalar, block),)
    return block


def _used_by(stmt: ir.Stmt) -> set[object]:
    used: set[object] = {load.source for e in ir.exprs_of(stmt) for load in e.loads()}
    return used | {stmt.buffer} if isinstance(stmt, ir.Store) else used
