"""Which earlier stages can be computed block by block inside a later one."""

from __future__ import annotations

from typing import NamedTuple

from loopwright.compute_dag import Axis, Load
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.scheduler.rules.context import RuleContext, long_axes, table_axes


class Chain(NamedTuple):
    """Stages whose rows are independent, such as those of a softmax, a norm or attention."""

    rows: list[Axis]  # of the consumer
    members: dict[str, dict[Axis, Axis]]  # for each stage: the consumer's row axis -> its own


def sole_producers(context: RuleContext, consumer: str) -> list[Load]:
    """The consumer's reads of stages that nothing else reads, and that it reads at one index."""
    constants = context.constants()
    return [
        loads[0]
        for source, loads in context.definition(consumer).reads.items()
        if len(loads) == 1
        and _can_move(context, source, constants)
        and len(context.readers(source)) == 1
    ]


def _can_move(context: RuleContext, name: str, constants: set[str]) -> bool:
    return (
        context.is_stage(name)
        and not context.is_output(name)
        and name not in constants
        and context.is_free(name)
    )


def fused_reduction(context: RuleContext, consumer: str) -> tuple[str, dict[Axis, Axis]] | None:
    """A reduction whose element-wise epilogue the consumer is, and its axes as the consumer's."""
    wanted = set(long_axes(context.definition(consumer).axes))
    found = []
    for load in sole_producers(context, consumer):
        producer = context.definition(load.source.name)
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
    return max(found, key=lambda pair: context.points(context.definition(pair[0])), default=None)


def fused_transform(context: RuleContext, consumer: str) -> tuple[str, dict[Axis, int]] | None:
    """Stages that can be computed a few rows at a time, in the loops of their consumer."""
    for load in sole_producers(context, consumer):
        producer = context.definition(load.source.name)
        tables = set(table_axes(context, producer))
        periods = {}
        for own, at in zip(producer.axes, load.args, strict=True):
            axis = at.args[0] if is_op(at, "mod") else at
            if own in tables and isinstance(axis, Axis):
                periods[axis] = int(own.extent.hi)
        if periods:
            return producer.name, periods
    return None


def row_chain(context: RuleContext, consumer: str) -> Chain | None:
    """The stages that only the consumer needs, if some reduce across the consumer's own axes."""
    definition, constants = context.definition(consumer), context.constants()
    members = {consumer: {axis: axis for axis in long_axes(definition.axes)}}
    rows = list(members[consumer])
    for name in reversed(context.schedule.stages):
        readers = context.readers(name)
        if not readers or not _can_move(context, name, constants):
            continue
        own = context.definition(name)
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
            and any(context.reuses(r.name) for r in readers)
            and not _feeds(context, name)
        )
        if passed and not shared:
            members[name] = passed
            rows = [row for row in rows if row in passed]
    reductions = [name for name in members if context.definition(name).reduction]
    several = len(reductions) > 1
    across = len(rows) < len(members[consumer]) and reductions not in ([], [consumer])
    return Chain(rows, members) if several or across else None


def _feeds(context: RuleContext, name: str) -> bool:
    """Whether a reduction comes before it in the same kernel."""
    stack = [name]
    while stack:
        definition = context.definition(stack.pop())
        if definition.reduction:
            return True
        stack += [source for source in definition.reads if context.is_stage(source)]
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
