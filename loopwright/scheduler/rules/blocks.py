"""Cutting a top-level stage into blocks, which are the tasks that threads share."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from loopwright.compute_dag import Axis
from loopwright.compute_dag.access import long_axes
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.loop_state.stage import AttachPoint
from loopwright.scheduler.rules.context import RuleContext, ceil_div, is_dynamic, stored_axes
from loopwright.scheduler.rules.decisions import Decide
from loopwright.scheduler.rules.fusion import Chain
from loopwright.scheduler.rules.register_tiles import RegisterTile, sweeps

GRAIN = 1 << 14  # operations that make a task worth handing out
_TASKS_PER_THREAD = 6  # enough for stealing to even out a thread that runs late
_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256)

Blocks = dict[Axis, int]  # the size of a block along each axis; slowest-changing axis first
Loops = dict[Axis, str]  # the loop that walks each axis within a block


class BlockLoops(NamedTuple):
    attach_point: AttachPoint | None  # None where one block covers everything
    inner: Loops


def open_blocks(
    context: RuleContext, name: str, blocks: Blocks, operations: float, members: Sequence[str] = ()
) -> BlockLoops:
    """Give a stage one outer loop over its blocks, parallel if the work is worth sharing.

    `members` are the stages that will be computed in those blocks.
    """
    schedule, definition = context.schedule, context.definition(name)
    outer, inner, counts = [], {}, []
    for axis in (*blocks, *(a for a in definition.axes if a not in blocks)):
        block = blocks.get(axis, 1)
        if block >= axis.extent.hi or block == 0:
            inner[axis] = axis.name
            continue
        counts.append(ceil_div(context.size(axis.extent), block))
        if block == 1:
            outer.append(axis.name)
        else:
            schedule = schedule.split(name, axis.name, block)
            outer.append(f"{axis.name}.0")
            inner[axis] = f"{axis.name}.1"
    inner |= {axis: axis.name for axis in definition.reduce_axes}
    if band := _band(context, name, counts, members):
        last = outer.pop()
        schedule, outer = schedule.split(name, last, band), [f"{last}.0", *outer, f"{last}.1"]
    if [*outer, *inner.values()] != schedule.loops(name):
        schedule = schedule.reorder(name, *outer, *inner.values())
    if len(outer) > 1:
        schedule = schedule.fuse(name, *outer)
    context.schedule = schedule
    if not outer:
        return BlockLoops(None, inner)
    loop = "@".join(outer)
    if context.threads > 1:
        worthwhile = operations >= 2 * GRAIN or not definition.is_static
        doubtful = GRAIN // 4 <= operations <= 16 * GRAIN
        if context.about(name).switch("parallel", "parallel", worthwhile, promising=doubtful):
            loop = _share_out(context, name, loop, math.prod(counts))
    return BlockLoops(AttachPoint(name, loop), inner)


def _band(context: RuleContext, name: str, counts: list[int], members: Sequence[str]) -> int:
    """Blocking for L3: how many steps of the last block loop to take for each of the others.

    Every step of the others reads the same parts of an operand again, so they go through one band
    of it before the next. 0 stands for a single band.
    """
    contractions = [n for n in (name, *members) if context.access.is_contraction(n)]
    if len(counts) < 2 or counts[-1] < 4 or len(contractions) != 1:
        return 0
    loads = context.definition(contractions[0]).loads
    smallest = min(context.elements(x.source.name) * ITEM_BYTES[x.dtype] for x in loads)
    if smallest <= context.target.l2_bytes:
        return 0
    # Bands of one size leave no idle tasks at the end.
    sizes = [n for n in range(2, counts[-1]) if -counts[-1] % n <= counts[-1] // 8]
    return context.about(name)("band", "tile", sizes, 0, ordered=True)


def _share_out(context: RuleContext, name: str, loop: str, blocks: int) -> str:
    """Make the loop over the blocks parallel, and return the loop whose body is one block.

    With as few tasks as threads or fewer, each keeps its data in one core and the others stay idle.
    """
    limits = {1 << n for n in range(1, context.threads.bit_length())} | {context.threads}
    options = [0, *(limit for limit in limits if limit < blocks)]
    if not (tasks := context.about(name)("tasks", "parallel", options, 0, ordered=True)):
        context.schedule = context.schedule.parallel(name, loop)
        return loop
    divided = context.schedule.split(name, loop, ceil_div(blocks, tasks))
    context.schedule = divided.parallel(name, f"{loop}.0")
    return f"{loop}.1"


def block_size(
    context: RuleContext, decide: Decide, what: str, axis: Axis, unit: int, wanted: int
) -> int:
    """A whole number of units along an axis: about `wanted` of them, and blocks of equal size."""
    units = ceil_div(context.size(axis.extent), unit)
    options = {ceil_div(units, count) for count in _COUNTS} | {1}
    options |= {count for count in _COUNTS if count < units or is_dynamic(axis)}
    wanted = max(wanted, 1)
    even = ceil_div(units, ceil_div(units, wanted))
    default = wanted if is_dynamic(axis) and wanted >= units else even
    nearby = [min(options, key=lambda n: abs(n - goal)) for goal in (default / 2.5, default * 2.5)]
    return unit * decide(what, "tile", options, default, ordered=True, promising=nearby)


def fill_blocks(
    context: RuleContext, name: str, axes: Sequence[Axis], units: Mapping[Axis, int], points: int
) -> Blocks:
    """Blocks of about so many points, made from the last of these axes backwards."""
    blocks: Blocks = {}
    left = max(points, 1)
    for place, axis in enumerate(reversed(axes)):
        unit, size = units.get(axis, 1), context.size(axis.extent)
        if left >= 2 * size and not is_dynamic(axis):
            blocks[axis] = size
        elif left > 1 or unit > 1:
            decide = context.about(name)
            blocks[axis] = block_size(context, decide, f"block{place}", axis, unit, left // unit)
        else:
            blocks[axis] = 1
        left = 1 if blocks[axis] < size else left // size
    return {axis: blocks[axis] for axis in axes}


def uncut_axes(context: RuleContext, consumer: str, chain: Chain) -> Blocks:
    """The axes along a chain's rows, which every block covers whole."""
    rows = set(chain.rows)
    return {axis: 0 for axis in long_axes(context.definition(consumer).axes) if axis not in rows}


def chain_blocks(context: RuleContext, consumer: str, chain: Chain) -> Blocks:
    """As many rows as make a task worth handing out, while they stay in L1."""
    count = math.prod(context.size(row.extent) for row in chain.rows)
    members = map(context.definition, chain.members)
    row_work = sum(context.points(d) * (context.cost(d) + 1) for d in members) // count
    row_bytes = 4 * max(map(context.elements, chain.members)) // count
    rows = max(min(GRAIN // row_work, context.target.l1_bytes // 4 // row_bytes), 1)
    rows = max(rows, min(4, count // (4 * context.threads)))
    across, last = uncut_axes(context, consumer, chain), chain.rows[-1]
    contiguous = bool(across) and last is stored_axes(context, consumer)[-1]
    units = {last: 4 * context.lanes(context.definition(consumer))} if contiguous else {}
    return fill_blocks(context, consumer, chain.rows, units, rows) | across


def reduction_blocks(context: RuleContext, name: str, tile: RegisterTile) -> Blocks:
    definition = context.definition(name)
    axes = long_axes(definition.axes)
    vector, loads = tile.vector, definition.loads
    # Rows are the axes that share the operand which the vectors load; they reuse its panels.
    panels = [load for load in loads if vector in load.vars]
    rows = [a for a in axes if a is not vector and not any(a in load.vars for load in panels)]
    if sweeps(context, name, tile):
        results = context.elements(name) // (tile.rows * context.threads)
        points = min(results, context.target.l1_bytes // (16 * tile.rows))
    elif vector is None or vector.reduces or not rows or not context.access.is_contraction(name):
        terms = context.points(definition) // context.elements(name)
        points = min(GRAIN // terms, context.target.l1_bytes // 8)
    else:
        return _contraction_blocks(context, name, tile, vector, rows)
    order = [a for a in axes if a is not vector] + [a for a in axes if a is vector]
    return fill_blocks(context, name, order, {axis: tile.extent(axis) for axis in axes}, points)


def _contraction_blocks(
    context: RuleContext, name: str, tile: RegisterTile, vector: Axis, rows: list[Axis]
) -> Blocks:
    """A block of rows stays in L2 while the panels of the other operand stream past it."""
    definition, decide = context.definition(name), context.about(name)
    cache = context.target.l2_bytes
    batch = [a for a in long_axes(definition.axes) if a is not vector and a not in set(rows)]
    rows.sort(key=lambda axis: axis is tile.row)
    item = ITEM_BYTES[definition.dtype]
    height, batches = (math.prod(context.size(a.extent) for a in part) for part in (rows, batch))
    depth = context.points(definition) // context.elements(name)
    columns = context.size(vector.extent)
    others = [load for load in definition.loads if vector not in load.vars]
    stored = sum(context.elements(load.source.name) for load in others) // (height * batches)
    row_bytes = item * max(min(depth, 2 * stored, 1024), 1)
    tasks = _TASKS_PER_THREAD * context.threads if context.threads > 1 else 1
    panels = ceil_div(columns, tile.width)
    # Where all the panels fit in L2 as well, threads take different rows and keep them apart.
    by_rows = depth * columns * item <= cache // 2 and height * batches >= 2 * columns
    by_rows = not decide.switch("columns_first", "other", not by_rows, promising=True)
    most = min(cache * 3 // 4 // row_bytes, (24 if by_rows else 32) * tile.rows)
    if most < height <= min(cache // row_bytes, 1.4 * most):
        most = height + tile.rows - 1  # a second block would read every panel again
    share = ceil_div(tasks, batches * (1 if by_rows else panels))
    if share > 1:
        most = min(most, max(height // share, 2 * tile.rows))
    blocks = fill_blocks(context, name, rows, {axis: tile.extent(axis) for axis in rows}, most)
    covered = math.prod(min(blocks[axis], context.size(axis.extent)) for axis in rows)
    made = batches * ceil_div(height, covered)
    in_cache = max(cache // 8 // (covered * tile.width * item), 1)
    wanted = min(panels // ceil_div(tasks, made), in_cache)
    across = {vector: block_size(context, decide, "panels", vector, tile.width, wanted)}
    outer = {axis: tile.extent(axis) for axis in batch}
    return outer | (blocks | across if by_rows else across | blocks)
