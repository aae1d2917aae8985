"""The values that a loop gives at each step, kept in a linked list and stacked when it ends.

Appending to a tensor would copy it at every step. The list is joined pairwise instead, so each
element is copied about log2(steps) times.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from loopwright.compute_dag import Expr
from loopwright.graph import ir, ops
from loopwright.graph.ir.types import ANY, DataType, TensorType
from loopwright.graph.tracing.builder import current, fields, shape_now
from loopwright.graph.tracing.control import if_, match
from loopwright.graph.tracing.functions import Traceable
from loopwright.graph.tracing.values import as_node, sizes_of


class History:
    """Made outside the loop. The types of the values are learned as its body is traced."""

    def __init__(self) -> None:
        self._outside = current().shape_env
        self._list = DataType("Steps")
        self._list.case("Start")
        self._types: list[TensorType] = []  # of the stacked results

    @property
    def has_types(self) -> bool:
        return bool(self._types)

    def start(self) -> ir.Node:
        return as_node(self._list["Start"]())

    def append(self, past: ir.Node, values: Sequence[ir.Node]) -> ir.Node:
        if not values:
            return past
        rows = [ops.expand_dims(value, 0) for value in values]
        if not self._types:
            self._list.case(
                "Step", self._list, *(TensorType([ANY] * x.ndim, x.dtype) for x in rows)
            )
        # The last trace of the body counts: an earlier one may have taken a size to be fixed.
        self._types = [self._stacked_type(value) for value in values]
        return as_node(self._list["Step"](past, *rows))

    def _stacked_type(self, value: ir.Node) -> TensorType:
        shape = [extent if self._outside.knows(extent) else ANY for extent in shape_now(value)]
        return TensorType([ANY, *shape], value.dtype)

    def stacked(self, past: ir.Node, count: ir.Node) -> Sequence[ir.Node]:
        """Each value over all `count` steps, along a new first axis."""
        if not self._types:
            return ()

        def nothing(rest: ir.Node) -> tuple[ir.Node, ...]:
            shapes = [[0 if e is ANY else e for e in type_.shape] for type_ in self._types]
            return rest, *map(ops.zeros, shapes, [type_.dtype for type_ in self._types])

        def halves(steps: ir.Node, wanted: Expr) -> tuple[ir.Node, ...]:
            middle, *later = fields(latest(steps, wanted // 2))
            rest, *earlier = fields(latest(middle, wanted - wanted // 2))
            return rest, *map(ops.concatenate, zip(earlier, later, strict=True))

        def take(steps: ir.Node, number: ir.Node) -> ir.Node:
            """What is left of the list, and its newest `number` steps."""
            wanted = sizes_of(number, signed=False)
            cases: dict[Any, Any] = {"Start": lambda: nothing(steps), "Step": lambda *all_: all_}
            return if_(wanted <= 1, lambda: match(steps, cases), lambda: halves(steps, wanted))

        parameters = (self._list, TensorType((), "int64"))
        latest: Traceable = Traceable(take, parameters, (self._list, *self._types), name="stack")
        return fields(latest(past, count))[1:]
