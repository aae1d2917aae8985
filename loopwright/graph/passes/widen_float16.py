"""Places the casts from float16 where they cost least."""

from __future__ import annotations

from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ops.elementwise import widened
from loopwright.graph.passes.matching import Matcher, reapply
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.graph.tracing.builder import array_of, constant

#: Operators that only move the elements of their first operand.
_MOVES = ("view", "transpose", "slice", "broadcast_to", "tile", "take", "gather_nd", "by_block")


class WidenFloat16Late(Matcher):
    """Widens float16 as late as it can, so that weights, tables and caches stay narrow."""

    def __init__(self, module: ir.Module) -> None:
        super().__init__(module)
        self.wide_constants: dict[Node, Node] = {}

    def replace(self, old: ir.Apply) -> Node | None:
        args = [self.new(arg) for arg in old.args]
        narrow = [_before_widening(arg) for arg in args]
        was_float16 = [new is not arg for new, arg in zip(narrow, args, strict=True)]
        if not any(was_float16):
            return None
        if is_apply(old, "cast"):
            return narrow[0].astype(old.dtype)
        if is_apply(old, *_MOVES) or (is_apply(old, "concatenate") and all(was_float16)):
            return widened(reapply(old, narrow))
        if is_apply(old, "extend_cache") and was_float16[0]:
            return widened(reapply(old, [narrow[0], args[1].astype("float16"), args[2]]))
        if is_apply(old, "matmul", "attention") and old.dtype == "float32":
            return reapply(old, [self._folded(args[0]), *narrow[1:]])
        if any(is_apply(arg, "widen_constant") for arg in args):
            return reapply(old, list(map(self._folded, args)))
        return None

    def _folded(self, node: Node) -> Node:
        """A widened constant as a float32 one."""
        if not is_apply(node, "widen_constant"):
            return node
        if (source := node.args[0]) not in self.wide_constants:
            self.wide_constants[source] = source.astype("float32")
        return self.wide_constants[source]


def _before_widening(node: Node) -> Node:
    widens = is_apply(node, "cast", "widen_constant") and node.dtype == "float32"
    return node.args[0] if widens and node.args[0].dtype == "float16" else node


class WidenFloat16Inputs(Matcher):
    """Widens the input of a float16 product once, and not at each of its many uses in the sum.

    The sums were in float32 already, so no value changes. The casts join their neighbours.
    """

    def replace(self, old: ir.Apply) -> Node | None:
        if not is_apply(old, "matmul", "conv", "conv_transpose") or old.dtype != "float16":
            return None
        x, weight = map(self.new, old.args)
        if (array := array_of(weight)) is None:
            return None
        # A matmul of few rows is bound by reading its weights, so those stay narrow.
        weight = weight if is_apply(old, "matmul") else constant(array, "float32")
        return reapply(old, [x.astype("float32"), weight]).astype("float16")
