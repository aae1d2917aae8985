"""Products and convolutions, as a matrix product with tiles in shared memory and in registers."""

import contextlib
from typing import NamedTuple

from loopwright.compute_dag.access import MatrixAxes
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.cuda.rules.common import (
    Part,
    arrange,
    cut,
    grouped,
    points,
    powers,
    processors,
    round_up,
)
from loopwright.errors import ScheduleError
from loopwright.loop_state.definition import Definition
from loopwright.loop_state.steps.legality import MAX_COPIES
from loopwright.scheduler.rules.context import RuleContext, ceil_div
from loopwright.target.cuda import PROCESSOR_REGISTERS, WARP

_LEAST_REUSE = 4  # rows or columns; with fewer, tiles in shared memory save next to nothing
_VECTOR = 4
_LARGE_TILE = 64  # sums of one thread, which with their operands take about 128 registers
_FULL = PROCESSOR_REGISTERS // 128  # such threads on one multiprocessor
_WARP_SHAPE = 4, 8  # a warp then reads each operand's values in one pass over the banks


class _Tiling(NamedTuple):
    rows: int  # of one thread's register tile
    columns: int
    down: int  # threads
    across: int
    depth: int  # steps of the reduction that a thread takes between barriers
    slices: int  # groups of threads that share out the reduction


# Larger tiles load less for each product, but must leave enough blocks to fill the device.
_TILINGS = (
    _Tiling(8, 8, 16, 16, 8, 1),
    _Tiling(8, 4, 16, 16, 16, 1),
    _Tiling(4, 4, 16, 16, 16, 1),
    _Tiling(4, 4, 8, 16, 8, 2),
    _Tiling(4, 4, 8, 8, 8, 4),
    _Tiling(2, 4, 8, 8, 8, 4),
    _Tiling(2, 4, 8, 4, 8, 8),
)


def tiles_as_matmul(context: RuleContext, name: str) -> bool:
    """Decide whether a contraction gets tiles in shared memory."""
    sides = context.access.matrix_axes(name)
    if sides is None:
        return False
    reuse = min(points(context, sides.rows), points(context, sides.columns))
    default = reuse >= _LEAST_REUSE
    return context.about(name).switch("tiled", "sketch", default, promising=reuse < 16)


def tile_contraction(context: RuleContext, name: str) -> None:
    context.fired("multi-level tiling", name, "its rows and its columns each share an operand")
    _pack_constants(context, name)
    definition, decide = context.definition(name), context.about(name)
    sides = context.access.matrix_axes(name)
    assert sides is not None
    guess = _first_guess(context, definition, sides)

    def size(what: str, least: int, most: int) -> int:
        default: int = getattr(guess, what)
        near = (default * 2, default // 2)
        return decide(what, "tile", powers(least, most), default, ordered=True, promising=near)

    tiling = _Tiling(
        *(size("rows", 1, 16), size("columns", 1, 16), size("down", 4, 32), size("across", 4, 32)),
        *(size("depth", 4, 32), size("slices", 1, 8)),
    )
    batch, rows, columns, steps = grouped(context, name, *sides, definition.reduce_axes)
    i = _cut_side(context, name, rows, tiling.rows, tiling.down, _WARP_SHAPE[0])
    j = _cut_side(context, name, columns, tiling.columns, tiling.across, _WARP_SHAPE[1])
    unrolled = min(tiling.depth, MAX_COPIES // (tiling.rows * ceil_div(tiling.columns, _VECTOR)))
    inner = (tiling.slices, "thread"), (tiling.depth // unrolled, "serial"), (unrolled, "unroll")
    k = cut(context, name, steps, "serial", *inner)
    blocks = [*([(batch, "block")] if batch else []), i[0], j[0]]
    threads = [k[1], i[2], j[2], i[3], j[3]]
    arrange(context, name, [*blocks, *threads, k[0], k[2], k[3], i[1], j[1], i[4], j[4]])
    context.schedule = context.schedule.cache_shared(name, k[0][0])
    repeats = points(context, definition.reduce_axes) > tiling.depth * tiling.slices
    if decide.switch("double_buffer", "prefetch", repeats):
        context.schedule = context.schedule.double_buffer(name)
    # A register or two too many would leave a large tile alone on its multiprocessor.
    block_threads = tiling.down * tiling.across * tiling.slices
    large = tiling.rows * tiling.columns == _LARGE_TILE and WARP <= block_threads < _FULL
    if large and decide.switch("cap_registers", "other", True, promising=True):
        context.schedule = context.schedule.keep_resident(name, _FULL // block_threads)


def _cut_side(
    context: RuleContext, name: str, loop: str | None, each: int, threads: int, in_warp: int
) -> list[Part]:
    """A thread's elements come in separate vectors, so that neighbours read neighbouring ones."""
    width, near = min(each, _VECTOR), min(threads, in_warp)
    spread = (each // width, "unroll"), (threads // near, "thread"), (near, "thread")
    return cut(context, name, loop, "block", *spread, (width, "vectorize"))


def _first_guess(context: RuleContext, definition: Definition, sides: MatrixAxes) -> _Tiling:
    """The tiling with the least time on its busiest multiprocessor."""
    batch, rows, columns = (points(context, axes) for axes in sides)
    steps = points(context, definition.reduce_axes)

    def time(t: _Tiling) -> float:
        height, width, depth = t.rows * t.down, t.columns * t.across, t.depth * t.slices
        blocks = batch * ceil_div(rows, height) * ceil_div(columns, width)
        per_product = 1 + 3 * (t.rows + t.columns) / (t.rows * t.columns) + 16 / height + 16 / width
        work = height * width * (ceil_div(steps, depth) * depth + 8 * t.slices)
        return ceil_div(blocks, processors(context)) * work * per_product

    if ITEM_BYTES[definition.dtype] > 4:
        return min((t._replace(depth=4) for t in _TILINGS[2:]), key=time)
    best = min(_TILINGS, key=time)
    return best._replace(depth=max(min(best.depth, round_up(steps / best.slices)), 4))


def _pack_constants(context: RuleContext, name: str) -> None:
    """Weights are laid out once as [reduction, columns], the order in which tiles hold them."""
    for source, loads in context.definition(name).reads.items():
        definition = context.definition(name)
        axes = [a for a in definition.reduce_axes + definition.axes if a in loads[0].vars]
        if source not in context.constants() or len(loads) > 1 or not axes:
            continue
        strides = [context.stride(loads[0], axis) for axis in axes]
        if strides == sorted(strides, reverse=True) or any(a.extent.vars for a in axes):
            continue
        with contextlib.suppress(ScheduleError):
            packed = context.schedule.pack(name, source, [axis.name for axis in axes])
            if packed.access.matrix_axes(name) is not None:
                context.schedule = packed
