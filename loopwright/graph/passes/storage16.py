"""Stores float32 weights in 16 bits where that loses nothing, as in most language models."""

from __future__ import annotations

from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ir.traversal import functions_of, nodes_in
from loopwright.graph.ops.storage16 import in_16_bits, matmul_16, widen_16
from loopwright.graph.passes.matching import Matcher, reapply
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.graph.tracing.builder import array_of, constant

_LEAST = 1 << 16  # elements; a smaller matrix stays in the cache, where widening it only costs


def store_in_16_bits(module: ir.Module) -> ir.Module:
    nodes = (node for function in functions_of(module) for node in nodes_in(function.body))
    matrices = {
        node.args[is_apply(node, "matmul")] for node in nodes if is_apply(node, "matmul", "take")
    }
    narrowed = {old: new for old in matrices if (new := _narrowed(old)) is not None}
    return _ReadNarrowed(module, narrowed).run() if narrowed else module


def _narrowed(weights: Node) -> Node | None:
    array = array_of(weights)
    if array is None or array.ndim != 2 or array.size < _LEAST:
        return None
    if (stored := in_16_bits(array)) is array:
        return None
    stored.flags.writeable = False
    return constant(stored)


class _ReadNarrowed(Matcher):
    def __init__(self, module: ir.Module, narrowed: dict[Node, Node]) -> None:
        super().__init__(module)
        self.narrowed = narrowed

    def replace(self, old: ir.Apply) -> Node | None:
        result: Node | None = None
        if is_apply(old, "matmul") and old.args[1] in self.narrowed:
            result = matmul_16(self.new(old.args[0]), self.narrowed[old.args[1]], **old.attrs)
        elif is_apply(old, "take") and old.args[0] in self.narrowed:
            result = widen_16(reapply(old, [self.narrowed[old.args[0]], self.new(old.args[1])]))
        return result
