"""Rounds the activations of block-quantised products to 8 bits, where the model permits that."""

from __future__ import annotations

from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ops.block_quantized import block_matmul_int8, quantize_groups
from loopwright.graph.passes.matching import Matcher
from loopwright.graph.tracing.base_operator import is_apply, operands_of


class UseInt8Activations(Matcher):
    """Products of one input share its rounded form, since equal nodes are shared."""

    def replace(self, old: ir.Apply) -> Node | None:
        if not is_apply(old, "block_matmul") or not old.attrs["int8"]:
            return None
        x, *weights = (None if arg is None else self.new(arg) for arg in operands_of(old))
        coding, columns = old.attrs["coding"], old.attrs["columns"]
        rounded = quantize_groups(x, group=coding.group)
        y: Node = block_matmul_int8(*rounded, *weights, coding=coding, columns=columns)
        return y
