"""Stages that need only one row of each other, in one launch: attention is the usual case.

A team of threads takes each row through all the stages, and keeps what lies between them in shared
memory. No operand is reused between rows, so this pays where launches outweigh the arithmetic.
"""

import math
from collections.abc import Mapping

from loopwright.compute_dag import Axis, Expr
from loopwright.compute_dag.access import long_axes
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.cuda.rules.common import (
    Part,
    arrange,
    cut,
    grouped,
    points,
    powers,
    round_up,
    stride_along,
    sweep,
    widest_vector,
)
from loopwright.scheduler.rules.context import RuleContext
from loopwright.target.cuda import WARP

_ROW_BYTES = 16384  # of shared memory, for all the stages' shares of a row
_LITTLE = 1 << 23  # products in a stage that takes about as long as a few launches
_EACH = 32  # products of a row that one thread is given
_MAX_TEAM = 256  # the most threads for a row, by default

#: For each stage of a chain, the axes that select the row, as the last stage knows them.
_Members = Mapping[str, Mapping[Axis, Expr]]


def chain_rows(context: RuleContext) -> None:
    constants = context.constants()
    for consumer in reversed(context.schedule.stages):
        reduces = context.definition(consumer).reduction
        if consumer in constants or reduces or not context.is_free(consumer):
            continue
        members = _members(context, consumer, rows := _row_axes(context, consumer))
        # With one result for each row, as in a softmax, nothing needs shared memory.
        stages = [context.definition(name) for name in members]
        wide = [d for d in stages if d.reduction and {*long_axes(d.axes)} - {*members[d.name]}]
        if wide:
            work = max(map(context.points, wide))
            per_row = work // points(context, rows)
            default = work <= _LITTLE and per_row <= _EACH * _MAX_TEAM * 4
            if context.about(consumer).switch("chain", "sketch", default, promising=True):
                _chain(context, consumer, members, per_row)


def _row_axes(context: RuleContext, consumer: str) -> list[Axis]:
    """The axes that select a value of a reduction which the whole row reads, such as its sum."""
    definition = context.definition(consumer)
    axes = long_axes(definition.axes)
    for source, (load, *_) in definition.reads.items():
        rows = [axis for axis in axes if axis in load.vars]
        reduces = context.is_stage(source) and context.definition(source).reduction
        if reduces and len(rows) < len(axes):
            return rows
    return []


def _members(context: RuleContext, consumer: str, rows: list[Axis]) -> _Members:
    """The consumer first, and each reader before what it reads."""
    members: dict[str, Mapping[Axis, Expr]] = {consumer: {axis: axis for axis in rows}}
    room: float = _ROW_BYTES
    for name in reversed(context.schedule.stages) if rows else ():
        if not context.can_join(name, members):
            continue
        if context.access.num_common_outer_iterators(name, consumer, any_order=True) < len(rows):
            continue
        common = context.access.common_iterators(name, consumer)
        selecting = {axis: row for axis, row in common.items() if row in {*rows}}
        definition = context.definition(name)
        kept = [axis.extent for axis in definition.axes if axis not in selecting]
        nbytes = math.prod(extent.hi for extent in kept) * ITEM_BYTES[definition.dtype]
        fits = 0 < nbytes <= room and not any(extent.vars for extent in kept)
        if fits and len(selecting) == len(rows) and {*selecting.values()} == {*rows}:
            members[name], room = selecting, room - nbytes
    return members


def _chain(context: RuleContext, consumer: str, members: _Members, per_row: int) -> None:
    decide, definition = context.about(consumer), context.definition(consumer)
    rows = list(members[consumer])
    context.fired("row chain", consumer, f"{', '.join(members)} have their rows in common")
    team = min(max(round_up(per_row / _EACH), WARP), _MAX_TEAM)
    near = team * 2, team // 2
    team = decide("crew", "parallel", powers(WARP, 512), team, ordered=True, promising=near)
    columns = [axis for axis in definition.axes if axis not in members[consumer]]
    row, inner = grouped(context, consumer, rows, columns)
    assert row is not None
    arrange(context, consumer, [(row, "block"), *sweep(context, consumer, inner, columns, team)])
    for name in list(members)[1:]:
        context.fired("compute at", name, f"it has {len(rows)} iterators in common with {consumer}")
        context.schedule = context.schedule.compute_at(name, consumer, row)
        _share_out(context, name, members[name], team)


def _share_out(context: RuleContext, name: str, selecting: Mapping[Axis, Expr], team: int) -> None:
    definition = context.definition(name)
    terms = definition.reduce_axes
    kept = [axis for axis in long_axes(definition.axes) if axis not in selecting]
    fixed = [axis for axis in definition.axes if axis not in {*kept}]
    place, results, steps = grouped(context, name, fixed, kept, terms)
    parts: list[Part]
    if results is None or steps is None:
        parts = sweep(context, name, results or steps, kept or terms, team)
    elif stride_along(context, definition, kept[-1]) == 1:
        # Neighbouring threads take neighbouring results, and the rest of the team other terms.
        width = widest_vector(definition, kept)
        across = min(round_up(points(context, kept) / width), team)
        i = cut(context, name, results, "serial", (across, "thread"), (width, "vectorize"))
        k = cut(context, name, steps, "serial", (4, "unroll"), (team // across, "thread"))
        parts = [k[2], i[1], i[0], k[0], k[1], i[2]]
    else:
        along = min(round_up(points(context, terms) / widest_vector(definition, terms)), WARP)
        i = cut(context, name, results, "serial", (4, "unroll"), (team // along, "thread"))
        parts = [i[2], i[0], i[1], *sweep(context, name, steps, terms, along)]
    arrange(context, name, [(place, "serial"), *parts] if place else parts)
