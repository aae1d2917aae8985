"""A schedule under construction, and the questions that rules ask about it."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from loopwright.compute_dag import AccessAnalyzer, Axis, Expr, Extent, Load
from loopwright.compute_dag.access import long_axes
from loopwright.compute_dag.dag import count_operations
from loopwright.compute_dag.evaluate import size_of
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.compute_dag.expr.nodes import is_op
from loopwright.compute_dag.expr.scalar import COSTLY
from loopwright.loop_state import Schedule
from loopwright.loop_state.definition import Definition
from loopwright.loop_state.stage import Stage
from loopwright.loop_state.state import Firing
from loopwright.options import Options
from loopwright.scheduler.rules.decisions import Decide, Decider
from loopwright.target import Target

_T = TypeVar("_T")

SCATTERED = 1 << 20  # the stride of an access that has none
TYPICAL_SIZE = 128  # what a dimension may well be, whatever it was tuned for
LATE_TILES = 64  # of Winograd's, in a task that transforms its own filters
_MAX_TABLE = 64  # copies of a body
_COSTLY_CALL = 16  # in plain operations


@dataclass
class RuleContext:
    """What a sketch rule works on. A rule replaces `schedule` with one that has more steps."""

    schedule: Schedule
    target: Target
    threads: int
    sizes: Mapping[str, int]
    options: Options
    decider: Decider
    memo: dict[Any, Any]  # shared by all the contexts of a space
    chained: set[str] = field(default_factory=set)  # stages that run a few rows at a time
    late: set[str] = field(default_factory=set)  # constant stages that run in each task instead
    _subjects: dict[str, Decide] = field(default_factory=dict)
    _counts: Counter[str] = field(default_factory=Counter)

    @property
    def access(self) -> AccessAnalyzer[str]:
        return self.schedule.access

    def fired(self, rule: str, name: str, reason: str) -> None:
        """Record for `explain` that a rule applies to a stage. Call it before adding the steps."""
        self.schedule.firings += (Firing(name, rule, reason, self.access),)

    def remember(self, key: Hashable, compute: Callable[[], _T]) -> _T:
        if key not in self.memo:
            self.memo[key] = compute()
        result: _T = self.memo[key]
        return result

    def about(self, name: str) -> Decide:
        """A stage's decisions. Their names, such as "map0.inline", recur in similar DAGs."""
        if name not in self._subjects:
            definition = self.definition(name)
            what = definition.role
            if what == "compute":
                what = "reduction" if definition.reduction else "map"
                what = "contraction" if self.access.is_contraction(name) else what
            self._subjects[name] = self.decider.about(f"{what}{self._counts[what]}")
            self._counts[what] += 1
        return self._subjects[name]

    def rename(self, old: str, new: str) -> None:
        """Keep a stage's decisions when its work moves to a stage of another name."""
        self._subjects[new] = self.about(old)
        del self._subjects[old]

    def stage(self, name: str) -> Stage:
        return self.schedule._stages[name]

    def definition(self, name: str) -> Definition:
        return self.schedule._stages[name].definition

    def is_stage(self, name: str) -> bool:
        return name in self.schedule._stages

    def is_free(self, name: str) -> bool:
        """Whether no rule has arranged its loops yet."""
        stage = self.stage(name)
        own = stage.definition
        loops = self.remember(("plain", own), lambda: Stage.plain(own).loops)
        plain = stage.loops == loops and stage.attach_point is None
        return plain and not stage.prefetches and not self.schedule._attached_to(name)

    def consumers(self, name: str) -> list[Definition]:
        names = self.access.consumers(name)
        return [self.definition(other) for other in self.access.topo_order if other in names]

    def can_attach(self, name: str) -> bool:
        """Whether the stage may still be moved into another's loops."""
        movable = self.is_stage(name) and not self.access.is_output(name) and self.is_free(name)
        return movable and name not in self.constants()

    def can_join(self, name: str, members: Collection[str]) -> bool:
        """Whether the stage can be computed row by row with `members`, which alone read it."""
        consumers = self.access.consumers(name)
        return bool(consumers) and consumers.issubset(members) and self.can_attach(name)

    def constants(self) -> set[str]:
        """The inputs and stages whose values are known when the kernel is built."""
        inputs = self.schedule._inputs
        given = {
            n for n, t in inputs.items() if t.constant and all(isinstance(e, int) for e in t.shape)
        }
        return (given | self.schedule._precomputed()) - self.late

    def size(self, extent: Extent) -> int:
        """The extent at the sizes being tuned for, and at least 1."""
        if not isinstance(extent, Expr):
            return max(extent, 1)
        if extent not in self.memo:
            self.memo[extent] = max(size_of(extent, self.sizes), 1)
        size: int = self.memo[extent]
        return size

    def elements(self, name: str) -> int:
        return math.prod(map(self.size, self.schedule._shape_of(name)))

    def points(self, definition: Definition) -> int:
        return math.prod([self.size(axis.extent) for axis in definition.all_axes.values()])

    def cost(self, definition: Definition) -> int:
        """The work for one point, in plain operations."""

        def count() -> int:
            calls = sum(is_op(node, *COSTLY) for node in definition.term.walk())
            return count_operations(definition.term) + _COSTLY_CALL * calls

        return self.remember(("cost", definition), count)

    def inlining_cost(self, name: str) -> int:
        """The work that each read repeats. A strictly inlineable stage has only arithmetic."""
        own = self.definition(name)
        strict = self.access.is_strictly_inlineable(name)
        return count_operations(own.term) if strict else self.cost(own)

    def lanes(self, definition: Definition) -> int:
        return self.target.lanes(max(ITEM_BYTES[definition.dtype], 4))

    def stride(self, load: Load, axis: Axis) -> int:
        """How many elements of its source's memory lie between two steps along an axis."""
        if axis not in load.vars:
            return 0
        name = load.source.name
        shape = self.schedule._shape_of(name)
        order = self.stage(name).storage_order if self.is_stage(name) else range(len(shape))

        def measure() -> int:
            offset = index.flat_offset([load.args[i] for i in order], [shape[i] for i in order])
            parts = index.split_by(offset, axis)
            if parts is None or parts[0].reads or any(isinstance(v, Axis) for v in parts[0].vars):
                return SCATTERED
            if parts[0].lo == parts[0].hi:
                return abs(int(parts[0].lo)) + 2 * (parts[0].lo < 0)  # backwards is no unit stride
            return max(self.size(parts[0]), 3)  # a run-time stride is never known to be 1

        return self.remember((load, axis, shape, order), measure)


def stored_axes(context: RuleContext, name: str) -> list[Axis]:
    """A stage's axes longer than 1, innermost in memory last."""
    stage = context.stage(name)
    return long_axes(tuple(stage.definition.axes[place] for place in stage.storage_order))


def table_axes(context: RuleContext, definition: Definition) -> list[Axis]:
    """Short axes on which the body only selects. Unrolled, they turn it into straight-line code."""

    def find() -> list[Axis]:
        tested = {
            node.args[0]
            for node in definition.term.walk()
            if is_op(node, "eq") and node.args[1].lo == node.args[1].hi
        }
        found, copies = [], 1.0
        for axis in definition.axes:
            if axis in tested and axis.extent.hi <= 8 and copies * axis.extent.hi <= _MAX_TABLE:
                found.append(axis)
                copies *= axis.extent.hi
        return found

    return context.remember(("tables", definition), find)


def is_dynamic(axis: Axis) -> bool:
    return axis.extent.lo != axis.extent.hi


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
