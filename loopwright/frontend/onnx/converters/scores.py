"""What happens to attention's scores before the softmax, for operators that also return them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from loopwright.graph import ir, ops
from loopwright.graph.tracing.builder import shape_now
from loopwright.graph.tracing.values import as_node, view

#: The steps of `ops.attention`, on whole tensors.
_STEPS: dict[str, Callable[..., ir.Node]] = {
    "add": ops.add,
    "divide": ops.divide,
    "multiply": ops.multiply,
    "tanh": ops.tanh,
    "keep": lambda scores, mask, fill: ops.where(mask, scores, fill),
}


@dataclass
class Scores:
    """The scaled products of a query and a key, each [batch, heads, length, depth].

    `attend` never holds all the scores in memory; `whole` computes them again as one tensor.
    """

    query: ir.Node
    key: ir.Node
    scale: float | None
    group: int = 1  # the query's heads for each of the key's
    steps: list[tuple[str, tuple[ir.Node, ...]]] = field(default_factory=list)

    def then(self, step: str, *operands: ir.Node) -> None:
        self.steps.append((step, operands))

    def attend(self, value: ir.Node, blank: ir.Node | None = None) -> ir.Node:
        """The values, weighted by the softmax. A row for which `blank` is true gives zeros."""
        operands = [operand for _, given in self.steps for operand in given]
        options: dict[str, Any] = {"scale": self.scale, "group": self.group}
        if blank is not None:
            operands, options = [*operands, blank], options | {"blank_rows": True}
        steps = [step for step, _ in self.steps]
        y: ir.Node = ops.attention(self.query, self.key, value, *operands, steps=steps, **options)
        return y

    def whole(self) -> ir.Node:
        batch, heads, rows, depth = shape_now(self.query)
        grouped = view(self.query, (batch, heads // self.group, self.group * rows, depth))
        products = ops.matmul(grouped, self.key, transpose_b=True)
        scale = self.scale or 1 / ops.sqrt(as_node(depth).astype(products.dtype))
        scores: ir.Node = view(products, (batch, heads, rows, self.key.shape[2])) * scale
        for step, operands in self.steps:
            scores = _STEPS[step](scores, *operands)
        return scores
