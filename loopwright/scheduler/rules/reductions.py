"""The loops of a reduction within one block: cache tiles, the register tile, and its operands."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

from loopwright.compute_dag import Axis, Load
from loopwright.compute_dag.access import long_axes
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.loop_state.stage import AttachPoint
from loopwright.scheduler.rules.blocks import Loops
from loopwright.scheduler.rules.context import RuleContext, ceil_div, is_dynamic
from loopwright.scheduler.rules.inlining import make_innermost
from loopwright.scheduler.rules.maps import schedule_pack
from loopwright.scheduler.rules.register_tiles import (
    SHORT,
    RegisterTile,
    packable,
    sweeps,
    window_tap,
)

_MAX_PERMUTED = 3  # reduce loops
_MAX_UNROLL = 8
_UNROLLED_SUMS = 120  # multiply-adds in a loop body


class _ReduceLoops(NamedTuple):
    order: list[Axis]  # the reduce axes, outermost first
    depth: int  # the block of the first of them; 0 if it is not cut
    attach_points: dict[str, AttachPoint | None]  # where an operand can be packed
    streaming: str | None  # the innermost reduce loop that is not unrolled
    passes: int  # how often a panel is reused at once


class _TileLoops(NamedTuple):
    batch: list[str]  # the loops along which the tiles share nothing
    tiles: list[str]  # those from one register tile to the next, outermost first
    panel: str | None  # the one of them in whose body a single panel is read
    passes: int


def tile_reduction(
    context: RuleContext,
    name: str,
    tile: RegisterTile,
    inner: Loops,
    extents: Mapping[Axis, int],
    task: AttachPoint | None,
) -> None:
    """Tile the loops `inner`, which cover one block of `extents` inside the loop `task`."""
    definition = context.definition(name)
    if tile.vector is None:
        return
    if context.access.is_contraction(name):
        context.fired("multi-level tiling", name, "its results share the elements that they read")
    else:
        context.fired("register tiling", name, "it is a reduction, but not a contraction")
    constants = context.constants()
    loads = definition.loads
    for load in loads:
        if context.stride(load, tile.vector) > 1 and load.source.name not in constants:
            make_innermost(context, load, tile.vector)
    varying = [load for load in loads if load.source.name not in constants] or loads
    order = _reduce_order(context, name, tile, varying)
    reducing = _arrange(context, name, tile, inner, extents, order)
    reducing.attach_points.update({"root": None} | ({} if task is None else {"task": task}))
    if not context.access.is_contraction(name) or tile.vector.reduces:
        return
    for place, load in enumerate(loads):
        if load.source.name in context.late or not any(isinstance(v, Axis) for v in load.vars):
            continue
        if packable(context, definition, load) and load.source.name in constants:
            _pack_constant(context, name, load, tile, reducing)
        elif packable(context, definition, load):
            _pack_input(context, name, place, load, tile, reducing, extents)


def _reduce_order(
    context: RuleContext, name: str, tile: RegisterTile, varying: list[Load]
) -> list[Axis]:
    """Order the reduce axes by falling stride in the operands whose layout is fixed."""

    def distance(axis: Axis) -> int:
        strides = [stride for load in varying if (stride := context.stride(load, axis))]
        return -1 if axis is tile.vector else min(strides, default=0)

    order = sorted(long_axes(context.definition(name).reduce_axes), key=distance, reverse=True)
    short = len(order) > 1 and order[-2].extent.hi <= SHORT
    if short and _overlaps_rows(order[-1], tile, varying):
        order[-2:] = order[-1], order[-2]
    free = [axis for axis in order if axis is not tile.vector]
    if not context.access.is_contraction(name) or len(free) > _MAX_PERMUTED:
        return order
    if tile.rows > 1:  # innermost, this tap finds most of its vectors in the rows' registers
        tap = window_tap(context.definition(name), tile.vector, tile.row)
        free.sort(key=lambda axis: axis is tap)
    orders = list(itertools.permutations(free))
    chosen = context.about(name)("sum_order", "other", range(len(orders)), 0)
    return [*orders[chosen], *order[len(free) :]]


def _overlaps_rows(axis: Axis, tile: RegisterTile, loads: list[Load]) -> bool:
    """Whether the rows broadcast the same elements again at the next steps of a reduce axis.

    Unrolled, LLVM would keep those in registers that the sums need, and spill.
    """
    broadcast = [load for load in loads if tile.vector not in load.vars]
    return any({axis, tile.row} <= at.vars for load in broadcast for at in load.args)


def _arrange(
    context: RuleContext,
    name: str,
    tile: RegisterTile,
    inner: Loops,
    extents: Mapping[Axis, int],
    order: list[Axis],
) -> _ReduceLoops:
    """[depth blocks] tiles along the vector axis and the rows, reduce loops, the register tile."""
    assert tile.vector is not None
    loops, registers = dict(inner), []
    if tile.row is not None and tile.rows > 1 and tile.row in loops:
        registers.append(_cut(context, name, loops, tile.row, tile.rows))
    registers.append(_cut(context, name, loops, tile.vector, tile.width))
    outermost = []
    if depth := _depth(context, name, tile, order, extents):
        within = _cut(context, name, loops, order[0], depth)
        outermost, loops[order[0]] = [loops[order[0]]], within
    sums = [loops[axis] for axis in order if axis in loops]
    unrolled = _unroll(context, name, tile, sums)
    walk = _tile_loops(context, name, tile, loops, extents)
    units = [loop for axis, loop in loops.items() if axis.reduces and axis not in set(order)]
    outer = [*walk.batch, *units, *outermost, *walk.tiles]
    # A panel may take all its depth blocks in turn, so that its partial sums stay in L1.
    if outermost and walk.panel and context.about(name).switch("depth_inside", "other", False):
        outer = [*walk.batch, *units, walk.panel, *outermost, *walk.tiles[1:]]
    schedule = context.schedule.reorder(name, *outer, *sums, *unrolled, *registers)
    for loop in unrolled + registers[:-1]:
        schedule = schedule.unroll(name, loop)
    context.schedule = schedule.vectorize(name, registers[-1])
    attach_points: dict[str, AttachPoint | None] = {}
    if outermost:
        attach_points["depth"] = AttachPoint(name, outermost[0])
    if walk.panel is not None:
        attach_points["panel"] = AttachPoint(name, walk.panel)
    return _ReduceLoops(order, depth, attach_points, sums[-1] if sums else None, walk.passes)


def _cut(context: RuleContext, name: str, loops: Loops, axis: Axis, factor: int) -> str:
    """A loop of at most `factor` steps along an axis; `loops` keeps what is left outside it."""
    whole = loops.pop(axis)
    if context.stage(name).bounds()[whole] <= factor:
        return whole
    context.schedule = context.schedule.split(name, whole, factor)
    loops[axis] = f"{whole}.0"
    return f"{whole}.1"


def _tile_loops(
    context: RuleContext, name: str, tile: RegisterTile, loops: Loops, extents: Mapping[Axis, int]
) -> _TileLoops:
    """Either each panel meets all the rows in turn, or each tile of rows meets all the panels."""
    definition, vector = context.definition(name), tile.vector
    assert vector is not None
    panels = [load for load in definition.loads if vector in load.vars]
    spatial = [axis for axis in definition.axes if axis in loops and axis is not vector]
    rows = [a for a in spatial if not any(a in load.vars for load in panels)]
    rows.sort(key=lambda axis: axis is tile.row)
    passes = math.prod(ceil_div(extents[axis], tile.extent(axis)) for axis in rows)
    across = [loops[vector]] if vector in loops and not vector.reduces else []
    down = [loops[axis] for axis in rows]
    batch = [loops[axis] for axis in spatial if axis not in set(rows)]
    keeps_panel = context.access.is_contraction(name)
    if passes > 1 and across and extents[vector] > tile.width:
        keeps_panel = context.about(name).switch("keep_panel", "other", keeps_panel, promising=True)
    if keeps_panel:
        return _TileLoops(batch, across + down, across[0] if across else None, passes)
    return _TileLoops(batch, down + across, None, 1)


def _depth(
    context: RuleContext,
    name: str,
    tile: RegisterTile,
    order: list[Axis],
    extents: Mapping[Axis, int],
) -> int:
    """Cut the reduction where a panel and its rows would otherwise crowd each other out of L2."""
    if sweeps(context, name, tile):
        return context.about(name)("swept", "tile", (4, 8, 16, 32), 8, ordered=True, promising=[16])
    if not order or not context.access.is_contraction(name) or order[0] is tile.vector:
        return 0
    extent, terms = extents[order[0]], math.prod(extents[axis] for axis in order)
    if terms < 256:
        return 0
    # A block of whole unrolled steps needs no division to find its place in a packed operand.
    unit = _MAX_UNROLL if len(order) == 1 else 1

    def part(count: int) -> int:
        return min(ceil_div(extent, count * unit) * unit, extent)

    options = {part(count) for count in (2, 3, 4, 6, 8, 12, 16) if terms >= 64 * count}
    options = {size for size in options if size < extent} | {extent}
    parts = ceil_div(terms, 1024) if terms > 1200 and tile.rows > 1 and len(order) == 1 else 1
    default = part(parts)
    near_l1 = min(options, key=lambda size: abs(size * terms // extent - 256))
    decide = context.about(name)
    depth = decide("depth", "tile", options, default, ordered=True, promising=[near_l1, extent])
    return 0 if depth >= extent else depth


def _unroll(context: RuleContext, name: str, tile: RegisterTile, sums: list[str]) -> list[str]:
    """Move the reduce loops that are to be unrolled out of `sums`: short ones, or part of one."""
    definition, decide = context.definition(name), context.about(name)
    bounds = context.stage(name).bounds()
    vectors = tile.rows * ceil_div(tile.width, context.lanes(definition))
    body = vectors * max(context.cost(definition), 1)
    copies, short = 1.0, 0
    for loop in reversed(sums):
        axis = definition.all_axes[loop.partition(".")[0]]
        if bounds[loop] > SHORT or copies * bounds[loop] * body > _UNROLLED_SUMS:
            break
        if _overlaps_rows(axis, tile, definition.loads):
            return [sums.pop() for _ in range(short)][::-1]
        copies, short = copies * bounds[loop], short + 1
    if short:
        count = decide("short_loops", "unroll", range(short + 1), short, promising=[short - 1])
        return [sums.pop() for _ in range(count)][::-1]
    if not sums or (tile.vector is not None and tile.vector.reduces):
        return []
    steps = bounds[sums[-1]]
    fitting = [n for n in (2, 4, _MAX_UNROLL) if n * body <= _UNROLLED_SUMS]
    options = [1, *(n for n in fitting if steps >= 64 or steps % n == 0)]
    pays = context.access.is_contraction(name) and 16 <= steps < math.inf
    default = max(n for n in options if n <= 4) if pays else 1
    factor = decide("unroll", "unroll", options, default, ordered=True, promising=[1, 4])
    if factor == 1:
        return []
    loop = sums.pop()
    context.schedule = context.schedule.split(name, loop, factor)
    sums.append(f"{loop}.0")
    return [f"{loop}.1"]


def _pack(
    context: RuleContext,
    name: str,
    load: Load,
    axis: Axis | None,
    block: int,
    reducing: _ReduceLoops,
) -> str:
    """Pack in the order in which the tiles read, in panels `block` wide along `axis`."""
    definition = context.definition(name)
    layout: list[str | tuple[str, int]]
    layout = [a.name for a in definition.axes if a in load.vars and a is not axis]
    sums: list[str | tuple[str, int]] = [a.name for a in reducing.order if a in load.vars]
    if reducing.depth and reducing.order[0] in load.vars:
        layout.append(reducing.order[0].name)
        sums[0] = (reducing.order[0].name, reducing.depth)
    layout += sums if axis is None else [axis.name, *sums, (axis.name, block)]
    before = set(context.schedule.stages)
    context.schedule = context.schedule.pack(name, load.source.name, layout)
    (added,) = set(context.schedule.stages) - before
    context.fired("pack", added, f"{name} reads {load.source.name} one panel at a time")
    return added


def _panel_of(load: Load, tile: RegisterTile) -> tuple[Axis | None, int]:
    axis = next((a for a in (tile.vector, tile.row) if a in load.vars), None)
    return axis, 1 if axis is None else tile.extent(axis)


def _pack_constant(
    context: RuleContext, name: str, load: Load, tile: RegisterTile, reducing: _ReduceLoops
) -> None:
    decide, lanes = context.about(name), context.lanes(context.definition(name))
    axis, block = _panel_of(load, tile)
    if axis is tile.vector and block % (2 * lanes) == 0 and block > 2 * lanes:
        # One row reads each weight once, and memory serves several distant streams faster than one.
        narrow = decide.switch("narrow_panels", "pack", tile.rows == 1, promising=True)
        block = 2 * lanes if narrow else block
    size = context.elements(load.source.name) * ITEM_BYTES[load.dtype]
    packed = _pack(context, name, load, axis, block, reducing)
    schedule_pack(context, packed, None)
    if reducing.streaming is not None and size > context.target.l1_bytes:
        more_rows = tile.row is not None and is_dynamic(tile.row) and tile.rows > 1
        reused = axis is tile.vector and (reducing.passes > 1 or more_rows)
        default = "panel" if reused and size > context.target.l2_bytes // 2 else "none"
        options = ("none", "panel", "1024", "4096")
        how = decide("prefetch", "prefetch", options, default, promising=options[:3])
        if how != "none":
            ahead = 0 if how == "panel" else int(how)
            context.schedule = context.schedule.prefetch(name, packed, reducing.streaming, ahead)


def _pack_input(
    context: RuleContext,
    name: str,
    place: int,
    load: Load,
    tile: RegisterTile,
    reducing: _ReduceLoops,
    extents: Mapping[Axis, int],
) -> None:
    axis, block = _panel_of(load, tile)
    definition = context.definition(name)
    if axis is None or block == 1:
        return
    sharing = [a for a in long_axes(definition.axes) if a not in load.vars]
    passes = math.prod(ceil_div(context.size(a.extent), tile.extent(a)) for a in sharing)
    default, places = "none", reducing.attach_points
    if axis is tile.vector:
        span = max((context.stride(load, a) * extents[a] for a in reducing.order), default=0)
        crowded = span * ITEM_BYTES[load.dtype] > context.target.l1_bytes and passes >= 4
        ragged = is_dynamic(axis) or context.size(axis.extent) % context.lanes(definition) != 0
        worthwhile = ragged and passes >= (4 if is_dynamic(axis) else 8)
        if context.stride(load, axis) > 1 or crowded or worthwhile:
            # In a task, it is packed again for each block of the rows that share it.
            once = all(extents[a] >= context.size(a.extent) for a in sharing)
            attached = name in context.chained or context.stage(name).attach_point is not None
            if once and crowded and context.stride(load, axis) == 1 and "panel" in places:
                default = "panel"
            else:
                default = "task" if (once or attached) and "task" in places else "root"
    options = ["none", *places]
    likely = ["panel", "task", "none", "root"] if axis is tile.vector else []
    where = context.about(name)(f"pack{place}", "pack", options, default, promising=likely)
    if where != "none":
        packed = _pack(context, name, load, axis, block, reducing)
        schedule_pack(context, packed, places[where], one_panel=where == "panel")
