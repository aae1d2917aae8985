"""Widens the input of a float16 product once, and not at each of its many uses in the sum."""

from __future__ import annotations

from loopwright.graph import ir
from loopwright.graph.builder import array_of, constant
from loopwright.graph.ir import Node
from loopwright.graph.operator import is_apply
from loopwright.graph.rewrites.matching import Matcher, reapply


class WidenHalves(Matcher):
    """The sums were in float32 already, so no value changes. The casts join their neighbours."""

    def replace(self, old: ir.Apply) -> Node | None:
        if not is_apply(old, "matmul", "conv", "conv_transpose") or old.dtype != "float16":
            return None
        x, weight = map(self.new, old.args)
        if (array := array_of(weight)) is None:
            return None
        # A matmul of few rows is bound by reading its weights, so those stay narrow.
        weight = weight if is_apply(old, "matmul") else constant(array, "float32")
        return reapply(old, [x.astype("float32"), weight]).astype("float16")
