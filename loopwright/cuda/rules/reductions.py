"""Reductions with no reuse: a thread, part of a warp, a warp or a block for each result."""

from loopwright.compute_dag.access import long_axes
from loopwright.cuda.rules.common import (
    Part,
    arrange,
    cut,
    grouped,
    points,
    powers,
    processors,
    round_up,
    stride_along,
    sweep,
    widest_vector,
)
from loopwright.cuda.rules.contractions import tiles_as_matmul
from loopwright.cuda.rules.fusion import RowGroup
from loopwright.scheduler.rules.context import RuleContext
from loopwright.target.cuda import WARP

_BLOCK = 128  # threads, where several rows share a block
_BUSY = 512  # threads that keep one multiprocessor's memory requests flowing
_LONG = 1 << 16  # terms of a sum that is worth a second launch


def divide_long_reductions(context: RuleContext) -> None:
    """Blocks cannot combine their results, so a few long sums take two launches."""
    constants = context.constants()
    for name in context.schedule.stages:
        definition = context.definition(name)
        results, terms = points(context, definition.axes), points(context, definition.reduce_axes)
        if terms < _LONG or results >= processors(context) or definition.dtype == "float16":
            continue
        if name in constants or not context.is_free(name) or tiles_as_matmul(context, name):
            continue
        decide = context.about(name)
        if decide.switch("divide", "sketch", True, promising=True):
            context.fired("rfactor", name, f"it has {terms} terms for each of {results} results")
            share = min(max(round_up(terms * results / (4 * processors(context))), 4096), 1 << 20)
            share = decide("share", "tile", powers(1024, 1 << 20), share, ordered=True)
            _, loop = grouped(context, name, definition.axes, definition.reduce_axes)
            (outer, _), _ = cut(context, name, loop, "serial", (share, "serial"))
            context.schedule = context.schedule.rfactor(name, outer)


def spread_rows(context: RuleContext, consumer: str, group: RowGroup) -> None:
    """One team of threads makes all the passes over a row, which stays in registers or in L1."""
    definition = context.definition(consumer)
    context.fired("row group", consumer, f"each row reads one {', '.join(group.reductions)}")
    columns = [axis for axis in definition.axes if axis not in {*group.rows}]
    swept = [context.definition(name).reduce_axes for name in group.reductions]
    length = max(points(context, axes) for axes in (columns, definition.reduce_axes, *swept))
    team, together = _team(context, consumer, points(context, group.rows), length)
    rows, inner, terms = grouped(context, consumer, group.rows, columns, definition.reduce_axes)
    outer = cut(context, consumer, rows, "block", (together, "thread"))
    if terms is not None and points(context, columns) < team:
        parts = [(inner, "serial")] if inner else []
        parts += sweep(context, consumer, terms, definition.reduce_axes, team)
    else:
        parts = sweep(context, consumer, inner, columns, team)
        parts += [(terms, "serial")] if terms else []
    if not outer and parts:  # the one row still needs a loop to compute its reductions in
        first, kind = parts[0]
        outer, parts = _unit_loop(context, consumer, first, kind, parts)
    arrange(context, consumer, outer + parts)
    for name in group.reductions if outer else ():
        own = context.definition(name)
        context.fired("compute at", name, f"all its iterators are common with {consumer}")
        context.schedule = context.schedule.compute_at(name, consumer, outer[-1][0])
        place, loop = grouped(context, name, own.axes, own.reduce_axes)
        passes = sweep(context, name, loop, own.reduce_axes, team)
        arrange(context, name, [*([(place, "serial")] if place else []), *passes])


def _unit_loop(
    context: RuleContext, name: str, loop: str, kind: str, parts: list[Part]
) -> tuple[list[Part], list[Part]]:
    most = context.stage(name).bounds()[loop]
    if kind == "serial":
        return parts[:1], parts[1:]
    once, same = cut(context, name, loop, "serial", (max(int(most), 1), kind))
    return [once], [same, *parts[1:]]


def _team(context: RuleContext, name: str, rows: int, length: int) -> tuple[int, int]:
    """The threads for one row, and the rows for one block."""
    decide = context.about(name)
    team = min(round_up(length / 4), WARP)
    idle = rows * WARP < processors(context) * _BUSY
    if length > 1024 or (idle and length > 512):
        team = min(round_up(length / (4 if idle else 16)), 512)
    near = (team * 2, team // 2, team * 4)
    team = decide("team", "parallel", powers(1, 1024), team, ordered=True, promising=near)
    most = max(min(_BLOCK // team, round_up(rows / processors(context))), WARP // team, 1)
    options = powers(max(WARP // team, 1), max(256 // team, 1))
    return team, decide("together", "tile", options, most, ordered=True)


def spread_reduction(context: RuleContext, name: str) -> None:
    definition, decide = context.definition(name), context.about(name)
    results, terms = points(context, definition.axes), points(context, definition.reduce_axes)
    context.fired("bind reduction", name, "it is not tiled as a matrix product")
    along = [stride_along(context, definition, a) for a in long_axes(definition.reduce_axes)[-1:]]
    by_rows = (along == [1] and terms >= 16) or (results < WARP and terms > results)
    spatial, loop = grouped(context, name, definition.axes, definition.reduce_axes)
    if decide.switch("by_rows", "sketch", by_rows, promising=terms >= 16):
        team, together = _team(context, name, results, terms)
        outer = cut(context, name, spatial, "block", (together, "thread"))
        arrange(context, name, outer + sweep(context, name, loop, definition.reduce_axes, team))
        return
    # Neighbouring threads take neighbouring results; where those are few, warps share the terms.
    wanted = processors(context) * _BUSY
    widest = widest_vector(definition, definition.axes)
    width = decide("lanes", "tile", powers(1, widest), widest if results >= wanted else 1)
    slices = min(round_up(wanted / results), round_up(terms / 16), 16)
    slices = decide("slices", "parallel", powers(1, 32), slices, ordered=True)
    threads = decide("threads", "tile", powers(8, 256), max(_BLOCK // slices, WARP), ordered=True)
    i = cut(context, name, spatial, "block", (threads, "thread"), (width, "vectorize"))
    rounds = -(-terms // slices)
    unrolled = rounds if rounds <= 9 and context.cost(definition) <= 16 else 4
    k = cut(context, name, loop, "serial", (slices, "thread"), (unrolled, "unroll"))
    arrange(context, name, [*i[:1], *k[1:2], *i[1:2], *k[:1], *k[2:], *i[2:]])
