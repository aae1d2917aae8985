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
from loopwright.scheduler.rules.context import Draft, long_axes

_MAX_NODES = 400  # of a body that is inlined further
_FREE = 4  # operations that hide behind any load
_AFFORDABLE = 48  # operations that cost less than a round trip through device memory
_SMALL = 1 << 16  # points of a stage so short that its launch is most of its time


def inline_stages(draft: Draft) -> None:
    constants = draft.constants()
    for name in draft.schedule.stages:
        definition = draft.definition(name)
        movable = not definition.reduction and not draft.is_output(name) and draft.is_free(name)
        if movable and _inlines(draft, definition, constants):
            draft.schedule = draft.schedule.inline(name)


def _inlines(draft: Draft, definition: Definition, constants: set[str]) -> bool:
    name, readers = definition.name, draft.readers(definition.name)
    copies = sum(len(reader.reads[name]) for reader in readers)
    if sum(1 for _ in definition.term.walk()) * min(copies, 4) > _MAX_NODES:
        return False
    if any(not draft.is_free(reader.name) for reader in readers):
        return False
    cost = draft.cost(definition)
    if name in constants and cost and any(reader.name not in constants for reader in readers):
        return False  # stored, it is computed when the kernel is built
    if copies == 1 and readers[0].reduction is None and epilogue_axes(definition, readers[0]):
        return True
    sources = [source for source in definition.reads if draft.is_stage(source)]
    ends_a_product = any(
        is_contraction(draft, source)
        and len(draft.readers(source)) == 1
        and epilogue_axes(draft.definition(source), definition)
        for source in sources
    )
    default = cost <= _AFFORDABLE and not (ends_a_product and cost)
    return draft.about(name).switch("inline", "location", default, promising=cost > _FREE)


def fuse_epilogues(draft: Draft) -> None:
    """Where a reader follows several reductions, the one with the most work takes it."""
    constants = draft.constants()
    sums = [draft.definition(name) for name in draft.schedule.stages if name not in constants]
    for definition in sorted(sums, key=lambda own: -draft.points(own)):
        if definition.reduction is not None and draft.is_free(definition.name):
            with contextlib.suppress(ScheduleError):
                draft.schedule = draft.schedule.fuse_epilogue(definition.name)


class RowGroup(NamedTuple):
    rows: list[Axis]  # the host's axes that select one result of each reduction
    reductions: list[str]  # readers first


def row_group(draft: Draft, host: str) -> RowGroup | None:
    """The reductions that a stage reads one value of for each row, as softmax and norms do."""
    definition = draft.definition(host)
    meanings: dict[str, dict[Expr, Expr]] = {host: {axis: axis for axis in definition.axes}}
    rows: set[Axis] | None = None
    for name in reversed(draft.schedule.stages):
        meaning = _as_row_value(draft, name, meanings)
        if meaning is None:
            continue
        selected = {value for value in meaning.values() if isinstance(value, Axis)}
        if rows is None or rows == selected:
            rows, meanings[name] = selected, meaning
    if rows is None:
        return None
    group = RowGroup([axis for axis in definition.axes if axis in rows], list(meanings)[1:])
    first = draft.definition(group.reductions[0])
    along = all(stride_along(draft, first, axis) <= 1 for axis in long_axes(first.reduce_axes)[-1:])
    count = points(draft, group.rows)
    busy = count >= processors(draft) // 4 or draft.points(definition) // count <= _SMALL
    default = (along and busy) or max(map(draft.points, (definition, first))) <= _SMALL
    return group if draft.about(host).switch("rows", "sketch", default, promising=True) else None


def _as_row_value(
    draft: Draft, name: str, meanings: dict[str, dict[Expr, Expr]]
) -> dict[Expr, Expr] | None:
    """A reduction's axes in terms of the host's, if the group alone reads it, at one place."""
    stage, readers = draft.stage(name), draft.readers(name)
    if stage.definition.reduction is None or stage.epilogue or name in draft.constants():
        return None
    if name in meanings or draft.is_output(name) or not draft.is_free(name):
        return None
    if any(reader.name not in meanings for reader in readers) or is_contraction(draft, name):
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
