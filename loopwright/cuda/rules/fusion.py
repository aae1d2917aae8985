"""Which stages share a launch: by inlining, as an epilogue, or as the reductions of one row."""

import contextlib
from typing import NamedTuple

from loopwright.compute_dag import Axis
from loopwright.compute_dag.access import long_axes
from loopwright.cuda.rules.common import points, processors, stride_along
from loopwright.cuda.rules.contractions import tiles_as_matmul
from loopwright.errors import ScheduleError
from loopwright.loop_state.definition import Definition
from loopwright.loop_state.steps.gpu_legality import epilogue_axes
from loopwright.scheduler.rules.context import RuleContext
from loopwright.scheduler.rules.inlining import can_substitute

_MAX_NODES = 400  # of a body that is inlined further
_FREE = 4  # operations that hide behind any load
_AFFORDABLE = 48  # operations that cost less than a round trip through device memory
_SMALL = 1 << 16  # points of a stage so short that its launch is most of its time


def inline_stages(context: RuleContext) -> None:
    constants = context.constants()
    for name in context.schedule.stages:
        definition = context.definition(name)
        if definition.reduction or context.access.is_output(name) or not context.is_free(name):
            continue
        if reason := _why_inline(context, definition, constants):
            context.fired("inline", name, reason)
            context.schedule = context.schedule.inline(name)


def _why_inline(context: RuleContext, definition: Definition, constants: set[str]) -> str | None:
    """The reason to inline a stage, or None if it is to be stored."""
    if not can_substitute(context, definition, _MAX_NODES):
        return None
    name, readers = definition.name, context.consumers(definition.name)
    cost = context.inlining_cost(name)
    if name in constants and cost and any(reader.name not in constants for reader in readers):
        return None  # stored, it is computed when the kernel is built
    if any(_is_epilogue(context, name, reader) for reader in readers):
        return "its one consumer matches it element by element"
    ends_a_product = any(
        tiles_as_matmul(context, source) and _is_epilogue(context, source, definition)
        for source in definition.reads
    )
    default = cost <= _AFFORDABLE and not (ends_a_product and cost)
    chosen = context.about(name).switch("inline", "location", default, promising=cost > _FREE)
    return f"each read repeats only {cost} operations" if chosen else None


def _is_epilogue(context: RuleContext, name: str, reader: Definition) -> bool:
    matches = context.access.elementwise_match(name, reader.name, any_order=True)
    return matches and bool(epilogue_axes(context.definition(name), reader))


def fuse_epilogues(context: RuleContext) -> None:
    """Where a reader follows several reductions, the one with the most work takes it."""
    constants = context.constants()
    sums = [context.definition(name) for name in context.schedule.stages if name not in constants]
    for definition in sorted(sums, key=lambda own: -context.points(own)):
        name, access = definition.name, context.access
        if definition.reduction is None or not context.is_free(name):
            continue
        for reader in access.consumers(name):
            if access.elementwise_match(name, reader, any_order=True):
                with contextlib.suppress(ScheduleError):
                    context.schedule = context.schedule.fuse_epilogue(name)
                    context.fired("fuse epilogue", reader, f"it matches {name} element by element")


class RowGroup(NamedTuple):
    rows: list[Axis]  # the consumer's axes that select one result of each reduction
    reductions: list[str]  # readers first


def row_group(context: RuleContext, consumer: str) -> RowGroup | None:
    """The reductions that a stage reads one value of for each row, as softmax and norms do."""
    definition = context.definition(consumer)
    members = [consumer]
    rows: set[Axis] | None = None
    for name in reversed(context.schedule.stages):
        stage = context.stage(name)
        if not stage.definition.reduction or stage.epilogue or not context.can_join(name, members):
            continue
        common = context.access.common_iterators(name, consumer)
        if tiles_as_matmul(context, name) or len(common) < len(stage.definition.axes):
            continue
        selected = {value for value in common.values() if isinstance(value, Axis)}
        if rows is None or rows == selected:
            rows, members = selected, [*members, name]
    if rows is None:
        return None
    group = RowGroup([axis for axis in definition.axes if axis in rows], members[1:])
    first = context.definition(group.reductions[0])
    along = all(stride_along(context, first, a) <= 1 for a in long_axes(first.reduce_axes)[-1:])
    count = points(context, group.rows)
    busy = count >= processors(context) // 4 or context.points(definition) // count <= _SMALL
    default = (along and busy) or max(map(context.points, (definition, first))) <= _SMALL
    chosen = context.about(consumer).switch("rows", "sketch", default, promising=True)
    return group if chosen else None
