"""The loops of stages that reduce nothing: element-wise work, copies and small fixed transforms."""

from loopwright.compute_dag import Axis
from loopwright.compute_dag.access import long_axes
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.loop_state.definition import Definition
from loopwright.loop_state.stage import AttachPoint
from loopwright.scheduler.rules.blocks import GRAIN, Blocks, Loops, fill_blocks, open_blocks
from loopwright.scheduler.rules.context import RuleContext, stored_axes, table_axes
from loopwright.scheduler.rules.inlining import make_innermost

_LINE = 16  # elements that a transposing copy takes from each source row at a time
_MAX_GATHERS = 12  # in an unrolled body; more gain nothing over scalar code, and compile slowly


def _vector_axis(context: RuleContext, name: str, axes: list[Axis]) -> Axis | None:
    """The innermost axis, unless vectors along it would leave most lanes empty."""
    tables = set(table_axes(context, context.definition(name)))
    free = [axis for axis in axes if axis not in tables]
    if len(free) > 1 and free[-1].extent.hi < 4 <= context.size(free[-2].extent) // 2:
        return free[-2]
    return free[-1] if free else None


def _transposed_axis(
    context: RuleContext, name: str, vector: Axis | None, axes: list[Axis]
) -> Axis | None:
    """The axis along which a source is contiguous, if the vectors cut across that source."""
    if vector is None or vector.extent.hi < 4:
        return None
    for load in context.definition(name).loads:
        if context.stride(load, vector) >= 4:
            return next((axis for axis in axes if context.stride(load, axis) == 1), None)
    return None


def map_blocks(context: RuleContext, name: str) -> Blocks:
    definition, axes = context.definition(name), stored_axes(context, name)
    tables, vector = table_axes(context, definition), _vector_axis(context, name, axes)
    free = [axis for axis in axes if axis not in set(tables)]
    units = {} if vector is None else {vector: 4 * context.lanes(definition)}
    if (across := _transposed_axis(context, name, vector, free)) is not None:
        units[across] = _LINE
    points = GRAIN // 32 if tables else GRAIN // min(context.cost(definition) + 2, 16)
    return fill_blocks(context, name, free, units, points) | dict.fromkeys(tables, 0)


def tile_map(context: RuleContext, name: str, inner: Loops) -> None:
    """Arrange the loops within one block."""
    definition = context.definition(name)
    axes = [axis for axis in stored_axes(context, name) if axis in inner]
    tables = [inner[axis] for axis in table_axes(context, definition) if axis in inner]
    vector, lanes = _vector_axis(context, name, axes), context.lanes(definition)
    outer = [inner[axis] for axis in inner if axis not in set(axes)]
    outer += [inner[axis] for axis in axes if axis is not vector and inner[axis] not in tables]
    last = [] if vector is None else [inner[vector]]
    if vector is not None and tables:
        for loads in definition.reads.values():
            constant = loads[0].source.name in context.constants()
            if context.stride(loads[0], vector) > 1 and not constant:
                make_innermost(context, loads[0], vector)
        gathers = sum(context.stride(load, vector) > 1 for load in definition.loads)
        if gathers > _MAX_GATHERS and name not in context.late:  # a late stage reads whole panels
            outer, last = outer + last, []
        else:
            context.schedule = context.schedule.split(name, last[0], lanes)
            outer, last = [*outer, f"{last[0]}.0"], [f"{last[0]}.1"]
    elif (across := _transposed_axis(context, name, vector, axes)) is not None:
        # Four unrolled neighbours let the code generator transpose in registers.
        context.schedule = context.schedule.split(name, last[0], lanes)
        context.schedule = context.schedule.split(name, inner[across], 4)
        outer.remove(inner[across])
        # Walk in long runs through the side that is in memory rather than fresh in the cache.
        writes = any(context.is_stage(source) for source in definition.reads)
        pair = [f"{last[0]}.0", f"{inner[across]}.0"]
        varies = name not in context.constants()
        writes = varies and context.about(name).switch("runs", "other", writes, promising=True)
        outer += pair[::-1] if writes else pair
        tables, last = [f"{inner[across]}.1"], [f"{last[0]}.1"]
    schedule, order = context.schedule, [*outer, *tables, *last]
    if order != [loop for loop in schedule.loops(name) if loop in order]:
        schedule = schedule.reorder(name, *order)
    for loop in tables:
        schedule = schedule.unroll(name, loop)
    context.schedule = schedule.vectorize(name, last[0]) if last else schedule


def whole(definition: Definition) -> Loops:
    return {axis: axis.name for axis in definition.all_axes.values()}


def schedule_pack(
    context: RuleContext, name: str, attach_point: AttachPoint | None, one_panel: bool = False
) -> None:
    """Copy a few source rows at a time into every panel, so that both sides move in long runs."""
    definition = context.definition(name)
    axes, inner = long_axes(definition.axes), whole(definition)
    if name in context.constants():
        tile_map(context, name, inner)
        return
    banded = len(axes) >= 3 and any(context.stride(x, axes[-1]) == 1 for x in definition.loads)
    if attach_point is not None:
        context.schedule = context.schedule.compute_at(name, *attach_point)
    else:
        bands = dict.fromkeys(axes[:-3], 1) | dict(zip(axes[-3:], (0, _LINE, 0), strict=False))
        blocks = bands if banded else map_blocks(context, name)
        inner = open_blocks(context, name, blocks, context.elements(name)).inner
    tile_map(context, name, inner)
    if attach_point is None or not banded:
        return
    panels, rows, within = axes[-3:]
    if not one_panel:
        if context.about(name).switch("by_rows", "pack", False):
            context.schedule = context.schedule.reorder(name, rows.name, panels.name)
    elif context.about(name).switch("prefetch", "prefetch", True):
        # No hardware prefetcher follows such short runs, so fetch the next panel's meanwhile.
        source = definition.loads[0]
        ahead = context.size(within.extent) * ITEM_BYTES[source.dtype] + 32
        context.schedule = context.schedule.prefetch(name, source.source.name, rows.name, ahead)
