"""Which stages share a launch: by inlining, as an epilogue, or as the reductions of one row."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from loopwright.compute_dag import Axis, Const, Expr
from loopwright.cuda.rules.common import points, processors, stride_along
from loopwright.cuda.rules.contractions import is_contraction
from loopwright.errors import ScheduleError
from loopwright.loop_state.definition import Definition
from loopwright.loop_state.steps.gpu_legality import epilogue_axes
from loopwright.scheduler.rules.context import RuleContext, long_axes

_MAX_NODES = 400  # of a body that is inlined further
_FREE = 4  # operations that hide behind any load
_AFFORDABLE = 48  # operations that cost less than a round trip through device memory
_SMALL = 1 << 16  # points of a stage so short that its launch is most of its time


def inline_stages(context: RuleContext) -> None:
    constants = context.constants()
    for name in context.schedule.stages:
        definition = context.definition(name)
        movable = not definition.reduction and not context.is_output(name) and context.is_free(name)
        if movable and _inlines(context, definition, constants):
            context.schedule = context.schedule.inline(name)


def _inlines(context: RuleContext, definition: Definition, constants: set[str]) -> bool:
    name, readers = definition.name, context.readers(definition.name)
    copies = sum(len(reader.reads[name]) for reader in readers)
    if sum(1 for _ in definition.term.walk()) * min(copies, 4) > _MAX_NODES:
        return False
    if any(not context.is_free(reader.name) for reader in readers):
        return False
    cost = context.cost(definition)
    if name in constants and cost and any(reader.name not in constants for reader in readers):
        return False  # stored, it is computed when the kernel is built
    if copies == 1 and readers[0].reduction is None and epilogue_axes(definition, readers[0]):
        return True
    sources = [source for source in definition.reads if context.is_stage(source)]
    ends_a_product = any(
        is_contraction(context, source)
        and len(context.readers(source)) == 1
        and epilogue_axes(context.definition(source), definition)
        for source in sources
    )
    default = cost <= _AFFORDABLE and not (ends_a_product and cost)
    return context.about(name).switch("inline", "location", default, promising=cost > _FREE)


def fuse_epilogues(context: RuleContext) -> None:
    """Where a reader follows several reductions, the one with the most work takes it."""
    constants = context.constants()
    sums = [context.definition(name) for name in context.schedule.stages if name not in constants]
    for definition in sorted(sums, key=lambda own: -context.points(own)):
        if definition.reduction is not None and context.is_free(definition.name):
            with contextlib.suppress(ScheduleError):
                context.schedule = context.schedule.fuse_epilogue(definition.name)


class RowGroup(NamedTuple):
    rows: list[Axis]  # the consumer's axes that select one result of each reduction
    reductions: list[str]  # readers first


def row_group(context: RuleContext, consumer: str) -> RowGroup | None:
    """The reductions that a stage reads one value of for each row, as softmax and norms do."""
    definition = context.definition(consumer)
    meanings: dict[str, dict[Expr, Expr]] = {consumer: {axis: axis for axis in definition.axes}}
    rows: set[Axis] | None = None
    for name in reversed(context.schedule.stages):
        meaning = _as_row_value(context, name, meanings)
        if meaning is None:
            continue
        selected = {value for value in meaning.values() if isinstance(value, Axis)}
        if rows is None or rows == selected:
            rows, meanings[name] = selected, meaning
    if rows is None:
        return None
    group = RowGroup([axis for axis in definition.axes if axis in rows], list(meanings)[1:])
    first = context.definition(group.reductions[0])
    along = all(
        stride_along(context, first, axis) <= 1 for axis in long_axes(first.reduce_axes)[-1:]
    )
    count = points(context, group.rows)
    busy = count >= processors(context) // 4 or context.points(definition) // count <= _SMALL
    default = (along and busy) or max(map(context.points, (definition, first))) <= _SMALL
    return (
        group if context.about(consumer).switch("rows", "sketch", default, promising=True) else None
    )


def _as_row_value(
    context: RuleContext, name: str, meanings: dict[str, dict[Expr, Expr]]
) -> dict[Expr, Expr] | None:
    """A reduction's axes in terms of the consumer's, if the group alone reads it, at one place."""
    stage, readers = context.stage(name), context.readers(name)
    if stage.definition.reduction is None or stage.epilogue or name in context.constants():
        return None
    if name in meanings or context.is_output(name) or not context.is_free(name):
        return None
    if any(reader.name not in meanings for reader in readers) or is_contraction(context, name):
        return None
    places = {
        tuple(i if isinstance(i, Const) else meanings[reader.name].get(i) for i in load.args)
        for reader in readers
        for load in reader.reads[name]
    }
    if len(places) != 1:
        return None
    pairs = zip(stage.definition.axes, places.pop(), strict=True)
    meaning: dict[Expr, Expr] = {axis: value for axis, value in pairs if value is not None}
    return meaning if len(meaning) == len(stage.definition.axes) else None
