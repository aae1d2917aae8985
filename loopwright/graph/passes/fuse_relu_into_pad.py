"""Moves a ReLU into the padding stage of the convolutions that read it.

In a pre-activation residual block, both x and relu(x) would be stored. A padded convolution
copies its input anyway, so it can apply the ReLU on the way, which saves a pass over memory.
"""

from __future__ import annotations

from typing import TypeGuard

from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.passes.matching import Matcher, number, reapply, scaled
from loopwright.graph.tracing.base_operator import is_apply


class FuseReluIntoPad(Matcher):
    def replace(self, old: ir.Apply) -> Node | None:
        if not _pads_input(old) or (found := _match_relu(old.args[0])) is None:
            return None
        relu, (x, slope, uses) = old.args[0], found
        readers = self.users[relu]
        only_padded = all(_pads_input(user) and user.args[1] is not relu for user in readers)
        if not only_padded or len(self.users[x]) == uses:
            return None
        return reapply(old, [self.new(x), self.new(old.args[1])], rectify=slope)


def _pads_input(node: object) -> TypeGuard[ir.Apply]:
    if not (isinstance(node, ir.Apply) and is_apply(node, "conv")):
        return False
    return node.attrs["rectify"] is None and any(pad != 0 for pad in node.attrs["pads"])


def _match_relu(node: Node) -> tuple[Node, float, int] | None:
    """(x, the slope below zero, the uses of x) where the node is a plain or leaky ReLU of x."""
    if node.dtype != "float32":
        return None
    if is_apply(node, "relu"):
        return node.args[0], 0.0, 1
    if not is_apply(node, "where"):
        return None
    test, below, x = node.args
    negative = is_apply(test, "less") and test.args[0] is x and number(test.args[1]) == 0
    leak = scaled(below) if is_apply(below, "multiply") else None
    if negative and leak is not None and leak[0] is x and x.type == node.type:
        return x, leak[1], 3
    return None
