"""Stages that need only one row of each other, in one launch: attention is the usual case.

A team of threads takes each row through all the stages, and keeps what lies between them in shared
memory. No operand is reused between rows, so this pays where launches outweigh the arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from loopwright.compute_dag import Axis, Expr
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
from loopwright.scheduler.rules.context import Draft, long_axes
from loopwright.target.cuda import WARP

_ROW_BYTES = 16384  # of shared memory, for all the stages' shares of a row
_LITTLE = 1 << 23  # products in a stage that takes about as long as a few launches
_EACH = 32  # products of a row that one thread is given
_CROWD = 256  # the most threads for a row, by default

#: For each stage of a chain, the axes that select the row, as the last stage knows them.
_Members = Mapping[str, Mapping[Expr, Axis]]


def chain_rows(draft: Draft) -> None:
    constants = draft.constants()
    for host in reversed(draft.schedule.stages):
        if host in constants or draft.definition(host).reduction or not draft.is_free(host):
            continue
        members = _members(draft, host, rows := _row_axes(draft, host))
        # With one result for each row, as in a softmax, nothing needs shared memory.
        stages = [draft.definition(name) for name in members]
        wide = [d for d in stages if d.reduction and {*long_axes(d.axes)} - {*members[d.name]}]
        if wide:
            work = max(map(draft.points, wide))
            per_row = work // points(draft, rows)
            default = work <= _LITTLE and per_row <= _EACH * _CROWD * 4
            if draft.about(host).switch("chain", "sketch", default, promising=True):
                _chain(draft, host, members, per_row)


def _row_axes(draft: Draft, host: str) -> list[Axis]:
    """Those that select a value of a reduction which the whole row reads, such as its sum."""
    definition = draft.definition(host)
    axes = long_axes(definition.axes)
    for source, (load, *_) in definition.reads.items():
        rows = [axis for axis in axes if axis in load.vars]
        if draft.is_stage(source) and draft.definition(source).reduction and len(rows) < len(axes):
            return rows
    return []


def _members(draft: Draft, host: str, rows: list[Axis]) -> _Members:
    """The host first, and each reader before what it reads."""
    members: dict[str, Mapping[Expr, Axis]] = {host: {axis: axis for axis in rows}}
    room: float = _ROW_BYTES
    for name in reversed(draft.schedule.stages) if rows else ():
        if name == host or name in draft.constants() or draft.is_output(name):
            continue
        selecting = _selecting(draft, name, members) if draft.is_free(name) else {}
        definition = draft.definition(name)
        kept = [axis.extent for axis in definition.axes if axis not in selecting]
        nbytes = math.prod(extent.hi for extent in kept) * ITEM_BYTES[definition.dtype]
        fits = 0 < nbytes <= room and not any(extent.vars for extent in kept)
        if fits and len(selecting) == len(rows) and {*selecting.values()} == {*rows}:
            members[name], room = selecting, room - nbytes
    return members


def _selecting(draft: Draft, name: str, members: _Members) -> dict[Expr, Axis]:
    """The axes of a stage along which every read, and all are by members, stays in its row."""
    readers = draft.readers(name)
    if any(reader.name not in members for reader in readers):
        return {}
    found: dict[Expr, Axis] = {}
    for place, axis in enumerate(draft.definition(name).axes):
        reads = [(r.name, load.args[place]) for r in readers for load in r.reads[name]]
        meanings = {members[reader].get(position) for reader, position in reads}
        if len(meanings) == 1 and (row := meanings.pop()) is not None:
            found[axis] = row
    return found


def _chain(draft: Draft, host: str, members: _Members, per_row: int) -> None:
    decide, definition = draft.about(host), draft.definition(host)
    rows = list(members[host].values())
    team = min(max(round_up(per_row / _EACH), WARP), _CROWD)
    near = team * 2, team // 2
    team = decide("crew", "parallel", powers(WARP, 512), team, ordered=True, promising=near)
    columns = [axis for axis in definition.axes if axis not in members[host]]
    row, inner = grouped(draft, host, rows, columns)
    assert row is not None
    arrange(draft, host, [(row, "block"), *sweep(draft, host, inner, columns, team)])
    for name in list(members)[1:]:
        draft.schedule = draft.schedule.compute_at(name, host, row)
        _share_out(draft, name, members[name], team)


def _share_out(draft: Draft, name: str, selecting: Mapping[Expr, Axis], team: int) -> None:
    definition = draft.definition(name)
    terms = definition.reduce_axes
    kept = [axis for axis in long_axes(definition.axes) if axis not in selecting]
    fixed = [axis for axis in definition.axes if axis not in {*kept}]
    place, results, steps = grouped(draft, name, fixed, kept, terms)
    parts: list[Part]
    if results is None or steps is None:
        parts = sweep(draft, name, results or steps, kept or terms, team)
    elif stride_along(draft, definition, kept[-1]) == 1:
        # Neighbouring threads take neighbouring results, and the rest of the team other terms.
        width = widest_vector(definition, kept)
        across = min(round_up(points(draft, kept) / width), team)
        i = cut(draft, name, results, "serial", (across, "thread"), (width, "vectorize"))
        k = cut(draft, name, steps, "serial", (4, "unroll"), (team // across, "thread"))
        parts = [k[2], i[1], i[0], k[0], k[1], i[2]]
    else:
        along = min(round_up(points(draft, terms) / widest_vector(definition, terms)), WARP)
        i = cut(draft, name, results, "serial", (4, "unroll"), (team // along, "thread"))
        parts = [i[2], i[0], i[1], *sweep(draft, name, steps, terms, along)]
    arrange(draft, name, [(place, "serial"), *parts] if place else parts)
