"""Runs the products of a quantise-dequantise model on integers."""

from __future__ import annotations

from loopwright.compute_dag.expr import index
from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ops.numerics import is_one
from loopwright.graph.ops.quantization import integer_conv, integer_matmul
from loopwright.graph.passes.matching import Matcher, applied, reapply
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.graph.tracing.values import view

_MAX_DEPTH = 2**31 // 255**2  # terms of a sum that is sure to fit in int32


class UseIntegerProducts(Matcher):
    def replace(self, old: ir.Apply) -> Node | None:
        if not is_apply(old, "matmul", "conv") or old.dtype != "float32":
            return None
        if old.attrs.get("fill") or old.attrs.get("rectify") is not None:
            return None
        x, weight = (_narrow_source(arg) for arg in old.args)
        if x is None or weight is None or min(x.ndim, weight.ndim) < 2:
            return None
        if not all(is_one(parameter.tensor_type.size) for parameter in x.args[1:]):
            return None
        by_rows = is_apply(old, "conv") or old.attrs["transpose_b"]
        outputs = 0 if is_apply(old, "conv") else weight.ndim - 1 - by_rows
        summed = weight.shape[1:] if is_apply(old, "conv") else old.args[0].shape[-1:]
        if not isinstance(depth := index.product(summed), int) or depth > _MAX_DEPTH:
            return None
        if all(_varies_only_along(p, outputs - weight.ndim) for p in weight.args[1:]):
            return self._on_integers(old, x, weight)
        return None

    def _on_integers(self, old: ir.Apply, x: ir.Apply, weight: ir.Apply) -> Node:
        a, a_scale, a_zero = map(self.new, x.args)
        b, b_scale, b_zero = map(self.new, weight.args)
        a_scale, a_zero = view(a_scale, ()), view(a_zero, ())
        trailing = 0 if old.attrs.get("channels_last", True) else old.ndim - 2

        def convolve(*operands: Node, fill: int = 0) -> Node:
            return reapply(old, operands, fill=fill)

        if is_apply(old, "conv"):
            sums = integer_conv(convolve, a, b, a_zero, b_zero, old.attrs["channels_last"])
        else:
            b_zero = view(b_zero, (b_zero.tensor_type.size,))
            sums = integer_matmul(a, b, a_zero, b_zero, transpose_b=old.attrs["transpose_b"])
        b_scale = view(b_scale, (b_scale.tensor_type.size, *[1] * trailing))
        return sums.astype(old.dtype) * (a_scale * b_scale)


def _narrow_source(node: Node) -> ir.Apply | None:
    found = applied(node, "dequantize")
    if found is None or found.args[0].dtype not in ("int8", "uint8"):
        return None
    alike = found.args[0].shape == found.shape and found.args[2].dtype == found.args[0].dtype
    return found if alike else None


def _varies_only_along(parameter: Node, axis: int) -> bool:
    places = range(-parameter.ndim, 0)
    return all(place == axis or is_one(parameter.shape[place]) for place in places)
