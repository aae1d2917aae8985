"""Decides which operators of a block run as one kernel.

Operators that only move data (views, transposes, slices) cost nothing to repeat, so each consumer
reads through them. All others join groups of at most one anchor: a heavy operator or a reduction.
A group runs where its last member stood, so it never passes a guard that protects it; and it stops
growing at the first use from outside, so groups never form a cycle.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from loopwright.compute_dag import Axis, Expr, Extent, Load, Tensor
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.rewrite import substitute
from loopwright.graph import ir
from loopwright.graph.fusion.offsets import Place, varying_offsets
from loopwright.graph.ir import Block, Node
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.graph.tracing.operator import Pattern

MAX_GROUP = 32  # operators; larger bodies spill registers and compile slowly
_MAX_OPERANDS = 160  # of a whole group; only long concatenations come near it
_MAX_CHAIN = 8  # views, transposes and slices in a row that one consumer inlines


@dataclass(eq=False)
class Unit:
    """One tensor that an operator computes."""

    node: Node  # the Apply, or one of its Fields
    apply: ir.Apply
    tensor: Tensor
    lazy: bool = False  # computed inside each consumer, and never stored
    group: Group | None = None

    @property
    def pattern(self) -> Pattern:
        return self.apply.op.pattern

    @property
    def size(self) -> Extent:
        return self.node.tensor_type.size

    @cached_property
    def operands(self) -> list[Node]:
        """The operands whose data this tensor needs."""
        computation = self.apply.computation
        read = {self.tensor}
        for stage in reversed(computation.stages):
            if stage in read:
                read.update(stage.inputs)
        return [a for t, a in zip(computation.inputs, self.apply.args, strict=True) if t in read]

    @cached_property
    def is_move(self) -> bool:
        """Whether each element is one element of the one operand, at a place that sizes fix."""
        body = self.tensor.body
        if self.pattern > Pattern.INJECTIVE or not isinstance(body, Load):
            return False
        return body.source.body is None and not any(position.reads for position in body.args)

    @property
    def is_generator(self) -> bool:
        """Whether it reads no memory: a fill, a range, or sizes."""
        alone = all(tensor.body is None for tensor in self.tensor.inputs)
        simple = self.pattern <= Pattern.INJECTIVE and not self.tensor.reduce_axes
        return simple and alone and all(map(is_literal, self.operands))


@dataclass(eq=False)
class Group:
    """The units that will be one kernel. Consumers may join it while it is `open`."""

    members: list[Unit]
    pattern: Pattern
    open: bool = True
    #: For each member, its uses by anything that is not in the group.
    outside: Counter[Unit] = field(default_factory=Counter)

    @property
    def outputs(self) -> list[Unit]:
        return [unit for unit in self.members if self.outside[unit] > 0]


def is_literal(node: Node) -> bool:
    return isinstance(node, ir.Constant) and node.array.size == 1


class FusionPlan:
    """The fusion groups of one block. A view that is not lazy is an alias, and in no group."""

    def __init__(
        self, block: Block, users: Mapping[Node, Sequence[Node | Block]], fuse: bool
    ) -> None:
        self.block, self.fuse = block, fuse
        self.units = {unit.node: unit for unit in _units(block)}
        self.places = {node: place for place, node in enumerate(block.nodes)}
        self.escaping = {
            node
            for node in self.units
            if any(user.home is not block.home for user in users[node]) or node is block.result
        }
        self._choose_lazy()
        self._form_groups()

    @cached_property
    def offsets(self) -> dict[Group, list[Place]]:
        """The offsets of slices that each group's kernel takes as sizes."""
        groups = list(dict.fromkeys(u.group for u in self.units.values() if u.group is not None))
        return dict(zip(groups, varying_offsets(map(self._with_moves, groups)), strict=True))

    def _with_moves(self, group: Group) -> list[Unit]:
        """The members in order, each after the lazy units that it reads through."""
        found = []
        for member in sorted(group.members, key=lambda unit: self.places[unit.node]):
            found += [unit for operand in member.operands for unit in self.chain(operand)[0]]
            found.append(member)
        return found

    def _needs(self) -> Iterator[tuple[Unit | None, Sequence[Node]]]:
        """For each node in order: its unit, if it has one, and the values that it reads."""
        for node in self.block.nodes:
            if unit := self.units.get(node):
                yield unit, unit.operands
            elif not (isinstance(node, ir.Apply) and node.computation.routine is None):
                yield None, node.args

    def _choose_lazy(self) -> None:
        depths: Counter[Node] = Counter()
        for node, unit in self.units.items():
            depths[node] = 1 + max((depths[operand] for operand in unit.operands), default=0)
            repeatable = unit.is_move or unit.is_generator or unit.pattern is Pattern.VIEW
            unit.lazy = self.fuse and repeatable and depths[node] <= _MAX_CHAIN
            unit.lazy &= node not in self.escaping
            if unit.pattern is Pattern.VIEW and unit.size != unit.apply.args[0].tensor_type.size:
                unit.lazy = (
                    False  # the sizes agree only by a guard, so the reads cannot be proved safe
                )
            if not unit.lazy:
                depths[node] = 0
        for user, operands in reversed(list(self._needs())):
            for operand in operands:
                source = self.units.get(operand)
                if source and source.lazy and not self._reads_through(user, source):
                    source.lazy = False

    def _reads_through(self, user: Unit | None, source: Unit) -> bool:
        if user is None or user.pattern is Pattern.OPAQUE:
            return False
        if user.pattern is Pattern.VIEW:
            return user.lazy
        return (
            user.pattern is not Pattern.HEAVY or bool(source.size == 1) or self._is_strided(source)
        )

    def chain(self, node: Node) -> tuple[list[Unit], Node | None]:
        """The lazy units that a read of `node` goes through, and the stored value behind them."""
        passed = []
        while (unit := self.units.get(node)) and unit.lazy:
            passed.append(unit)
            if not (unit.is_move or unit.pattern is Pattern.VIEW) or not unit.operands:
                return passed, None
            node = unit.operands[0]
        return passed, node

    def _is_strided(self, unit: Unit) -> bool:
        passed, root = self.chain(unit.node)
        while passed and passed[-1].pattern is Pattern.VIEW:
            passed.pop()  # the kernel takes its input in this shape
        at: tuple[Expr, ...] = unit.tensor.axes
        for step in passed:
            if root is None or not isinstance(body := step.tensor.body, Load):
                return False
            place = dict(zip(step.tensor.axes, at, strict=True))
            at = tuple(substitute(position, place) for position in body.args)
        atoms = (a for e in at for term in index.terms_of(e)[0] for a in index.factors_of(term))
        return all(isinstance(a, Axis) or a.vars.isdisjoint(unit.tensor.axes) for a in atoms)

    def _sources(self, operands: Sequence[Node]) -> list[tuple[Unit, bool]]:
        """The stored units behind operands, each with whether all its elements are read once."""
        found = []
        for operand in operands:
            passed, root = self.chain(operand)
            if root is not None and (unit := self.units.get(root)) and not _is_alias(unit):
                found.append((unit, all(step.size == unit.size for step in passed)))
        return found

    def _form_groups(self) -> None:
        steps = [
            (None if unit is None or _is_alias(unit) else unit, self._sources(operands))
            for unit, operands in self._needs()
            if unit is None or not unit.lazy
        ]
        uses = Counter(source for _, sources in steps for source, _ in sources)
        siblings: dict[Node, Group] = {}
        for unit, sources in steps:
            group = None
            if unit is not None:
                group = unit.group = Group([unit], unit.pattern)
                group.outside[unit] = uses[unit] + (unit.node in self.escaping)
                if unit.pattern > Pattern.INJECTIVE and (sibling := siblings.get(unit.apply)):
                    group = _merge(sibling, group)
                elif self.fuse:
                    for other in self._fusable_groups(unit, sources):
                        group = _merge(other, group)
                siblings[unit.apply] = group
                group.open &= unit.node not in self.escaping
            for source, _ in sources:
                assert source.group is not None
                if source.group is group:
                    source.group.outside[source] -= 1
                else:
                    source.group.open = False

    def _fusable_groups(self, unit: Unit, sources: list[tuple[Unit, bool]]) -> list[Group]:
        """The groups of its producers that a unit joins."""
        if unit.pattern > Pattern.REDUCTION:
            return []
        reads: dict[Group, list[bool]] = {}
        for source, whole in sources:
            if source.group is not None and source.group.open:
                matches = unit.pattern is Pattern.REDUCTION or bool(source.size == unit.size)
                reads.setdefault(source.group, []).append(whole and matches)
        chosen: list[Group] = []
        pattern, members = unit.pattern, [unit]
        for group in sorted(reads, key=lambda g: (-g.pattern, -self.places[g.members[-1].node])):
            private = group.outside.total() == len(reads[group])
            if group.pattern > Pattern.INJECTIVE:
                follows = unit.pattern <= Pattern.BROADCAST or unit.is_move
                follows |= _scales_rows_of(unit, group)
                fits = follows and all(reads[group]) and not chosen
                fits &= group.pattern is not Pattern.OPAQUE
            elif pattern is Pattern.HEAVY:
                fits = all(reads[group]) and private and group.pattern <= Pattern.BROADCAST
            elif pattern is Pattern.REDUCTION:
                fits = all(reads[group]) and (private or unit.pattern is Pattern.REDUCTION)
            else:
                fits = private or all(reads[group])
            if fits and _is_small(members + group.members):
                chosen.append(group)
                pattern, members = max(pattern, group.pattern), members + group.members
        return chosen


def _units(block: Block) -> Iterator[Unit]:
    for node in block.nodes:
        apply = node.args[0] if isinstance(node, ir.Field) else node
        if isinstance(apply, ir.Apply) and apply.computation.routine is None:
            if isinstance(node, ir.Field):
                yield Unit(node, apply, apply.computation.outputs[node.position])
            elif not apply.computation.several:
                yield Unit(node, apply, apply.computation.outputs[0])


def _scales_rows_of(unit: Unit, group: Group) -> bool:
    """Whether a unit turns into integers the very rows that a group has just normalised."""
    scaling, norm = unit.apply, max(group.members, key=lambda member: member.pattern).apply
    if not is_apply(scaling, "scale_by_length", "scale_by_peak") or not is_apply(norm, "normalize"):
        return False
    x = scaling.args[0]
    axes = {axis % norm.ndim for axis in norm.attrs["axes"]} | {scaling.attrs["axis"]}
    in_order = all(member.pattern is not Pattern.INJECTIVE for member in group.members)
    is_direct = any(member.node is x for member in group.members) and x.shape == norm.shape
    return axes == {x.ndim - 1} and not scaling.attrs["shared"] and in_order and is_direct


def _is_small(members: Sequence[Unit]) -> bool:
    return len(members) <= MAX_GROUP and sum(len(u.operands) for u in members) <= _MAX_OPERANDS


def _is_alias(unit: Unit) -> bool:
    return unit.pattern is Pattern.VIEW and not unit.lazy


def _merge(earlier: Group, later: Group) -> Group:
    """One group of both. Neither uses the other, except through the last member of `later`."""
    for unit in later.members:
        unit.group = earlier
    earlier.members += later.members
    earlier.outside.update(later.outside)
    earlier.pattern = max(earlier.pattern, later.pattern)
    return earlier
