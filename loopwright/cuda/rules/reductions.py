"""Reductions with no reuse: a thread, part of a warp, a warp or a block for each result."""

from __future__ import annotations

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
from loopwright.cuda.rules.contractions import is_contraction
from loopwright.cuda.rules.fusion import RowGroup
from loopwright.scheduler.rules.context import Draft, long_axes
from loopwright.target.cuda import WARP

_BLOCK = 128  # threads, where several rows share a block
_BUSY = 512  # threads that keep one multiprocessor's memory requests flowing
_LONG = 1 << 16  # terms of a sum that is worth a second launch


def divide_long_reductions(draft: Draft) -> None:
    """Blocks cannot combine their results, so a few long sums take two launches."""
    constants = draft.constants()
    for name in draft.schedule.stages:
        definition = draft.definition(name)
        results, terms = points(draft, definition.axes), points(draft, definition.reduce_axes)
        if terms < _LONG or results >= processors(draft) or definition.dtype == "float16":
            continue
        if name in constants or not draft.is_free(name) or is_contraction(draft, name):
            continue
        decide = draft.about(name)
        if decide.switch("divide", "sketch", True, promising=True):
            share = min(max(round_up(terms * results / (4 * processors(draft))), 4096), 1 << 20)
            share = decide("share", "tile", powers(1024, 1 << 20), share, ordered=True)
            _, loop = grouped(draft, name, definition.axes, definition.reduce_axes)
            (outer, _), _ = cut(draft, name, loop, "serial", (share, "serial"))
            draft.schedule = draft.schedule.rfactor(name, outer)


def spread_rows(draft: Draft, host: str, group: RowGroup) -> None:
    """One team of threads makes all the passes over a row, which stays in registers or in L1."""
    definition = draft.definition(host)
    columns = [axis for axis in definition.axes if axis not in {*group.rows}]
    swept = [draft.definition(name).reduce_axes for name in group.reductions]
    length = max(points(draft, axes) for axes in (columns, definition.reduce_axes, *swept))
    team, together = _team(draft, host, points(draft, group.rows), length)
    rows, inner, terms = grouped(draft, host, group.rows, columns, definition.reduce_axes)
    outer = cut(draft, host, rows, "block", (together, "thread"))
    if terms is not None and points(draft, columns) < team:
        parts = [
            *([(inner, "serial")] if inner else []),
            *sweep(draft, host, terms, definition.reduce_axes, team),
        ]
    else:
        parts = [
            *sweep(draft, host, inner, columns, team),
            *([(terms, "serial")] if terms else []),
        ]
    if not outer and parts:  # the one row still needs a loop to compute its reductions in
        first, kind = parts[0]
        outer, parts = _unit_loop(draft, host, first, kind, parts)
    arrange(draft, host, outer + parts)
    for name in group.reductions if outer else ():
        own = draft.definition(name)
        draft.schedule = draft.schedule.compute_at(name, host, outer[-1][0])
        place, loop = grouped(draft, name, own.axes, own.reduce_axes)
        passes = sweep(draft, name, loop, own.reduce_axes, team)
        arrange(draft, name, [*([(place, "serial")] if place else []), *passes])


def _unit_loop(
    draft: Draft, name: str, loop: str, kind: str, parts: list[Part]
) -> tuple[list[Part], list[Part]]:
    most = draft.stage(name).bounds()[loop]
    if kind == "serial":
        return parts[:1], parts[1:]
    once, same = cut(draft, name, loop, "serial", (max(int(most), 1), kind))
    return [once], [same, *parts[1:]]


def _team(draft: Draft, name: str, rows: int, length: int) -> tuple[int, int]:
    """The threads for one row, and the rows for one block."""
    decide = draft.about(name)
    team = min(round_up(length / 4), WARP)
    idle = rows * WARP < processors(draft) * _BUSY
    if length > 1024 or (idle and length > 512):
        team = min(round_up(length / (4 if idle else 16)), 512)
    near = (team * 2, team // 2, team * 4)
    team = decide("team", "parallel", powers(1, 1024), team, ordered=True, promising=near)
    most = max(min(_BLOCK // team, round_up(rows / processors(draft))), WARP // team, 1)
    options = powers(max(WARP // team, 1), max(256 // team, 1))
    return team, decide("together", "tile", options, most, ordered=True)


def spread_reduction(draft: Draft, name: str) -> None:
    definition, decide = draft.definition(name), draft.about(name)
    results, terms = points(draft, definition.axes), points(draft, definition.reduce_axes)
    along = [stride_along(draft, definition, a) for a in long_axes(definition.reduce_axes)[-1:]]
    by_rows = (along == [1] and terms >= 16) or (results < WARP and terms > results)
    spatial, loop = grouped(draft, name, definition.axes, definition.reduce_axes)
    if decide.switch("by_rows", "sketch", by_rows, promising=terms >= 16):
        team, together = _team(draft, name, results, terms)
        outer = cut(draft, name, spatial, "block", (together, "thread"))
        arrange(draft, name, outer + sweep(draft, name, loop, definition.reduce_axes, team))
        return
    # Neighbouring threads take neighbouring results; where those are few, warps share the terms.
    wanted = processors(draft) * _BUSY
    widest = widest_vector(definition, definition.axes)
    width = decide("lanes", "tile", powers(1, widest), widest if results >= wanted else 1)
    slices = min(round_up(wanted / results), round_up(terms / 16), 16)
    slices = decide("slices", "parallel", powers(1, 32), slices, ordered=True)
    threads = decide("threads", "tile", powers(8, 256), max(_BLOCK // slices, WARP), ordered=True)
    i = cut(draft, name, spatial, "block", (threads, "thread"), (width, "vectorize"))
    rounds = -(-terms // slices)
    unrolled = rounds if rounds <= 9 and draft.cost(definition) <= 16 else 4
    k = cut(draft, name, loop, "serial", (slices, "thread"), (unrolled, "unroll"))
    arrange(draft, name, [*i[:1], *k[1:2], *i[1:2], *k[:1], *k[2:], *i[2:]])
