"""The loops of stages that reduce nothing: element-wise work, copies and small fixed transforms."""

from __future__ import annotations

from loopwright.compute_dag import Axis
from loopwright.loop_state.definition import Definition
from loopwright.loop_state.stage import Site
from loopwright.scheduler.rules.blocks import GRAIN, Blocks, Loops, fill_blocks, open_blocks
from loopwright.scheduler.rules.draft import Draft, long_axes, table_axes
from loopwright.scheduler.rules.inlining import make_innermost

_LINE = 16  # elements that a transposing copy takes from each source row at a time
_MAX_GATHERS = 12  # in an unrolled body; more gain nothing over scalar code, and compile slowly


def stored_axes(draft: Draft, name: str) -> list[Axis]:
    """Its axes longer than 1, innermost in memory last."""
    stage = draft.stage(name)
    return long_axes(tuple(stage.definition.axes[place] for place in stage.storage_order))


def _vector_axis(draft: Draft, name: str, axes: list[Axis]) -> Axis | None:
    """The innermost one, unless it would leave most lanes empty."""
    tables = set(table_axes(draft, draft.definition(name)))
    free = [axis for axis in axes if axis not in tables]
    if len(free) > 1 and free[-1].extent.hi < 4 <= draft.size(free[-2].extent) // 2:
        return free[-2]
    return free[-1] if free else None


def _transposed_axis(draft: Draft, name: str, vector: Axis | None, axes: list[Axis]) -> Axis | None:
    """The axis along which a source is contiguous, if the vectors cut across that source."""
    if vector is None or vector.extent.hi < 4:
        return None
    for load in draft.definition(name).loads:
        if draft.stride(load, vector) >= 4:
            return next((axis for axis in axes if draft.stride(load, axis) == 1), None)
    return None


def map_blocks(draft: Draft, name: str) -> Blocks:
    definition, axes = draft.definition(name), stored_axes(draft, name)
    tables, vector = table_axes(draft, definition), _vector_axis(draft, name, axes)
    free = [axis for axis in axes if axis not in set(tables)]
    units = {} if vector is None else {vector: 4 * draft.lanes(definition)}
    if (across := _transposed_axis(draft, name, vector, free)) is not None:
        units[across] = _LINE
    points = GRAIN // 32 if tables else GRAIN // min(draft.cost(definition) + 2, 16)
    return fill_blocks(draft, name, free, units, points) | dict.fromkeys(tables, 0)


def tile_map(draft: Draft, name: str, inner: Loops) -> None:
    """Arrange the loops within one block."""
    definition = draft.definition(name)
    axes = [axis for axis in stored_axes(draft, name) if axis in inner]
    tables = [inner[axis] for axis in table_axes(draft, definition) if axis in inner]
    vector, lanes = _vector_axis(draft, name, axes), draft.lanes(definition)
    outer = [inner[axis] for axis in inner if axis not in set(axes)]
    outer += [inner[axis] for axis in axes if axis is not vector and inner[axis] not in tables]
    last = [] if vector is None else [inner[vector]]
    if vector is not None and tables:
        for loads in definition.reads.values():
            if draft.stride(loads[0], vector) > 1 and loads[0].source.name not in draft.constants():
                make_innermost(draft, loads[0], vector)
        if sum(draft.stride(load, vector) > 1 for load in definition.loads) > _MAX_GATHERS:
            outer, last = outer + last, []
        else:
            draft.schedule = draft.schedule.split(name, last[0], lanes)
            outer, last = [*outer, f"{last[0]}.0"], [f"{last[0]}.1"]
    elif (across := _transposed_axis(draft, name, vector, axes)) is not None:
        # Four unrolled neighbours let the code generator transpose in registers.
        draft.schedule = draft.schedule.split(name, last[0], lanes).split(name, inner[across], 4)
        outer.remove(inner[across])
        outer += [f"{last[0]}.0", f"{inner[across]}.0"]
        tables, last = [f"{inner[across]}.1"], [f"{last[0]}.1"]
    schedule, order = draft.schedule, [*outer, *tables, *last]
    if order != [loop for loop in schedule.loops(name) if loop in order]:
        schedule = schedule.reorder(name, *order)
    for loop in tables:
        schedule = schedule.unroll(name, loop)
    draft.schedule = schedule.vectorize(name, last[0]) if last else schedule


def whole(definition: Definition) -> Loops:
    return {axis: axis.name for axis in definition.all_axes.values()}


def schedule_pack(draft: Draft, name: str, site: Site | None) -> None:
    """Copy a few source rows at a time into every panel, so that both sides move in long runs."""
    definition = draft.definition(name)
    axes, inner = long_axes(definition.axes), whole(definition)
    if name in draft.constants():
        tile_map(draft, name, inner)
        return
    (load,) = definition.loads or [None]
    banded = load is not None and len(axes) >= 3 and draft.stride(load, axes[-1]) == 1
    if site is not None:
        draft.schedule = draft.schedule.compute_at(name, *site)
    elif banded:
        blocks = dict.fromkeys(axes[:-3], 1) | {axes[-2]: _LINE, axes[-3]: 0, axes[-1]: 0}
        inner = open_blocks(draft, name, blocks, draft.elements(name)).inner
    else:
        inner = open_blocks(draft, name, map_blocks(draft, name), draft.elements(name)).inner
    tile_map(draft, name, inner)
