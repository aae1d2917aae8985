"""Which earlier stages can be computed block by block inside a later one."""

from typing import NamedTuple

from loopwright.compute_dag import Axis
from loopwright.compute_dag.access import long_axes, paired_axes
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.scheduler.rules.context import RuleContext, table_axes


class Chain(NamedTuple):
    """Stages whose rows are independent, such as those of a softmax, a norm or attention."""

    rows: list[Axis]  # of the consumer
    members: dict[str, dict[Axis, Axis]]  # for each stage: the consumer's row axis -> its own


def fused_reduction(context: RuleContext, consumer: str) -> tuple[str, dict[Axis, Axis]] | None:
    """A reduction whose element-wise epilogue the consumer is, and its axes as the consumer's."""
    reader, found = context.definition(consumer), []
    for name, (load, *_) in reader.reads.items():
        matches = context.access.elementwise_match(name, consumer, any_order=True)
        if matches and context.can_attach(name) and context.definition(name).reduction:
            found.append((name, paired_axes(context.definition(name), reader, load.args) or {}))
    return max(found, key=lambda pair: context.points(context.definition(pair[0])), default=None)


def fused_transform(context: RuleContext, consumer: str) -> tuple[str, dict[Axis, int]] | None:
    """An unrolled transform that only the consumer reads, and its tile size along each axis."""
    for name, (load, *others) in context.definition(consumer).reads.items():
        if others or not context.can_join(name, [consumer]):
            continue
        producer = context.definition(name)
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
    access, rows = context.access, long_axes(context.definition(consumer).axes)
    members = {consumer: {axis: axis for axis in rows}}
    contractions = set(filter(access.is_contraction, context.schedule.stages))
    for name in reversed(context.schedule.stages):
        if not context.can_join(name, members):
            continue
        transform = context.definition(name).role.startswith("winograd")
        if transform or not access.num_common_outer_iterators(name, consumer, any_order=True):
            continue
        common = access.common_iterators(name, consumer, exclusive=True)
        passed = {row: own for row in rows for own, at in common.items() if at is row}
        # An operand that some rows share is not part of the chain: it would be made again for each.
        is_operand = len(contractions) > 1 or not contractions.isdisjoint(access.consumers(name))
        shared = len(passed) < len(rows) and is_operand
        if passed and (not shared or _is_on_main_path(context, name, contractions)):
            members[name], rows = passed, list(passed)
    reductions = [name for name in members if context.definition(name).reduction]
    several = len(reductions) > 1
    across = len(rows) < len(members[consumer]) and reductions not in ([], [consumer])
    return Chain(rows, members) if several or across else None


def _is_on_main_path(context: RuleContext, name: str, contractions: set[str]) -> bool:
    """Whether the stage is a reduction, or depends on one in the same kernel.

    Among several contractions only they count: a lighter reduction there prepares an operand.
    """
    stack = [name]
    while stack:
        definition = context.definition(stack.pop())
        if definition.name in contractions if len(contractions) > 1 else definition.reduction:
            return True
        stack += [source for source in definition.reads if context.is_stage(source)]
    return False
