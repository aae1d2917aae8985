"""Which earlier stages can be computed block by block inside a later one."""

from __future__ import annotations

from typing import NamedTuple

from loopwright.compute_dag import Axis, Load
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.scheduler.rules.context import Draft, long_axes, table_axes


class Chain(NamedTuple):
    """Stages whose rows are independent, such as those of a softmax, a norm or attention."""

    rows: list[Axis]  # of the host
    members: dict[str, dict[Axis, Axis]]  # for each stage: the host's row axis -> its own


def sole_producers(draft: Draft, host: str) -> list[Load]:
    """The host's reads of stages that nothing else reads, and that it reads at one index."""
    constants = draft.constants()
    return [
        loads[0]
        for source, loads in draft.definition(host).reads.items()
        if len(loads) == 1
        and _can_move(draft, source, constants)
        and len(draft.readers(source)) == 1
    ]


def _can_move(draft: Draft, name: str, constants: set[str]) -> bool:
    return (
        draft.is_stage(name)
        and not draft.is_output(name)
        and name not in constants
        and draft.is_free(name)
    )


def fused_reduction(draft: Draft, host: str) -> tuple[str, dict[Axis, Axis]] | None:
    """A reduction whose element-wise epilogue the host is, and its axes as the host's."""
    wanted = set(long_axes(draft.definition(host).axes))
    found = []
    for load in sole_producers(draft, host):
        producer = draft.definition(load.source.name)
        pairs = {
            own: at
            for own, at in zip(producer.axes, load.args, strict=True)
            if own.extent is not index.ONE
        }
        direct = {own: at for own, at in pairs.items() if isinstance(at, Axis)}
        same = len(direct) == len(pairs) == len(wanted) and set(direct.values()) == wanted
        if (
            producer.reduction
            and same
            and all(own.extent is at.extent for own, at in direct.items())
        ):
            found.append((producer.name, direct))
    return max(found, key=lambda pair: draft.points(draft.definition(pair[0])), default=None)


def fused_transform(draft: Draft, host: str) -> tuple[str, dict[Axis, int]] | None:
    """A stage that makes small tiles of the host, and the tile's size along the host's axes."""
    for load in sole_producers(draft, host):
        producer = draft.definition(load.source.name)
        tables = set(table_axes(draft, producer))
        periods = {}
        for own, at in zip(producer.axes, load.args, strict=True):
            axis = at.args[0] if is_op(at, "mod") else at
            if own in tables and isinstance(axis, Axis):
                periods[axis] = int(own.extent.hi)
        if periods:
            return producer.name, periods
    return None


def row_chain(draft: Draft, host: str) -> Chain | None:
    """The stages that only the host needs, if some reduce across the host's own axes."""
    definition, constants = draft.definition(host), draft.constants()
    members = {host: {axis: axis for axis in long_axes(definition.axes)}}
    rows = list(members[host])
    for name in reversed(draft.schedule.stages):
        readers = draft.readers(name)
        if not readers or not _can_move(draft, name, constants):
            continue
        own = draft.definition(name)
        if own.role.startswith("winograd") or any(reader.name not in members for reader in readers):
            continue
        passed = {}
        for row in rows:
            places = {
                _place_of(load, members[reader.name].get(row))
                for reader in readers
                for load in reader.reads[name]
            }
            if len(places) == 1 and (place := places.pop()) is not None:
                passed[row] = own.axes[place]
        # An operand that some rows share is not part of the chain: it would be made again for each.
        shared = (
            len(passed) < len(rows)
            and any(draft.reuses(r.name) for r in readers)
            and not _feeds(draft, name)
        )
        if passed and not shared:
            members[name] = passed
            rows = [row for row in rows if row in passed]
    reductions = [name for name in members if draft.definition(name).reduction]
    several = len(reductions) > 1
    across = len(rows) < len(members[host]) and reductions not in ([], [host])
    return Chain(rows, members) if several or across else None


def _feeds(draft: Draft, name: str) -> bool:
    """Whether a reduction comes before it in the same kernel."""
    stack = [name]
    while stack:
        definition = draft.definition(stack.pop())
        if definition.reduction:
            return True
        stack += [source for source in definition.reads if draft.is_stage(source)]
    return False


def _place_of(load: Load, axis: Axis | None) -> int | None:
    """The one index that is this axis, if no other mentions it."""
    places = [place for place, at in enumerate(load.args) if axis in at.vars]
    exact = (
        len(places) == 1
        and axis is not None
        and index.split_by(load.args[places[0]], axis) == (index.ONE, index.ZERO)
    )
    return places[0] if exact else None
