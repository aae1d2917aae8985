"""The hints that a prefetch step puts at the start of a loop's body."""

from collections.abc import Sequence

from loopwright.compute_dag import Axis, Const, Expr, Load
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.compute_dag.expr.rewrite import substitute
from loopwright.loop_state.bounds import BoundLoop
from loopwright.loop_state.loops import LoopKind
from loopwright.lowering.ir import Block, Prefetch

_LINE = 64
_MAX_LINES = 24  # what one iteration of the widest unrolled tile reads


def prefetches(read: Load, loops: Sequence[BoundLoop], ahead: int) -> Block:
    """The hints for the innermost of `loops`; none unless `read` has a constant stride there."""
    var = loops[-1].var
    if var is None or loops[-1].loop.kind is LoopKind.VECTOR or any(i.reads for i in read.args):
        return ()
    running = [(bound.var, bound.extent) for bound in loops if bound.var is not None]
    offset = index.flat_offset(read.args, read.source.shape)
    inner = [v for v in offset.vars - {v for v, _ in running} if isinstance(v, Axis)]
    offset = substitute(offset, dict.fromkeys(inner, 0))
    stride = _stride(offset, var)
    if stride <= 0:
        return ()
    lines = -(-stride * ITEM_BYTES[read.dtype] // _LINE)
    if not ahead:
        offset, passes = _in_next_panel(offset, stride, running)
        lines = -(-lines // passes)
    indices = (*[index.ZERO] * (len(read.args) - 1), offset)
    count = lines if lines <= _MAX_LINES else 1
    return tuple(Prefetch(read.source, indices, ahead + line * _LINE) for line in range(count))


def _stride(offset: Expr, var: Axis) -> int:
    parts = index.split_by(offset, var)
    return int(parts[0].value) if parts is not None and isinstance(parts[0], Const) else 0


def _in_next_panel(offset: Expr, stride: int, running: list[tuple[Axis, Expr]]) -> tuple[Expr, int]:
    """An offset that crosses the next panel once during all the passes over this one.

    The panel is what the innermost loops walk; the loops around them that stay within it are the
    passes. Fetching at their pace keeps the demand on memory even. The second result is the least
    number of passes.
    """
    walking = []
    while running and (step := _stride(offset, running[-1][0])) > 0 and running[-1][0].reduces:
        walking.append((running.pop()[0], step))
    if not walking:
        return offset + stride, 1
    position: Expr = index.ZERO
    passes: Expr = index.ONE
    least = 1
    while running and _stays_in_panel(offset, running[-1][0], stride):
        var, extent = running.pop()
        position, passes = position + var * passes, passes * extent
        offset, least = substitute(offset, {var: 0}), least * int(max(extent.lo, 1))
    start = substitute(offset, {var: 0 for var, _ in walking})
    panel = walking[-1][0].extent * walking[-1][1]
    pace = index.ceildiv(stride, scalar.apply("max", passes, 1))
    steps = position * (panel // stride) + (offset - start) // stride
    return start + panel + steps * pace, least


def _stays_in_panel(offset: Expr, var: Axis, stride: int) -> bool:
    return var not in offset.vars or 0 < _stride(offset, var) * var.hi < stride
