"""Keeps a quantised constant matrix narrow, where only products and lookups read it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ops import block_quantized as blocked
from loopwright.graph.ops.block_quantized import BlockWeights
from loopwright.graph.passes.matching import Matcher, applied
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.graph.tracing.builder import array_of, constant


class _Panels(NamedTuple):
    weights: BlockWeights
    shift: int  # was added to the codes and the zero points, to make them unsigned


class KeepWeightsNarrow(Matcher):
    """Any other constant, such as a bias, is dequantised now."""

    def __init__(self, module: ir.Module) -> None:
        super().__init__(module)
        self.panels: dict[tuple[Node, bool], _Panels | None] = {}

    def replace(self, old: ir.Apply) -> Node | None:
        if is_apply(old, "matmul") and (found := self._of_product(old)):
            x = self.new(old.args[0]).astype("float32")
            return blocked.block_product(x, found.weights).astype(old.dtype)
        if is_apply(old, "take") and old.attrs["axis"] == 0:
            return self._rows(old.args[0], self.new(old.args[1]))
        if is_apply(old, "dequantize") and not self._stays_narrow(old):
            return self._folded(old)
        return None

    def _of_product(self, product: ir.Apply) -> _Panels | None:
        weight, by_rows = product.args[1], product.attrs["transpose_b"]
        if weight.ndim != 2 or product.dtype not in ("float16", "float32"):
            return None
        while is_apply(weight, "transpose") or _widens(weight):
            weight, by_rows = weight.args[0], by_rows != is_apply(weight, "transpose")
        source = applied(weight, "dequantize")
        return None if source is None else self._panels_of(source, by_rows)

    def _panels_of(self, source: ir.Apply, by_rows: bool) -> _Panels | None:
        if (source, by_rows) not in self.panels:
            self.panels[source, by_rows] = _in_panels(source, by_rows)
        return self.panels[source, by_rows]

    def _rows(self, table: Node, indices: Node) -> Node | None:
        """Rows come from the panels, so a table that is tied to a product is held once."""
        if found := self._of_table(table):
            return blocked.take_weights(found.weights, indices).astype(table.dtype)
        for user in self.users[table] if isinstance(table, ir.Constant) else ():
            if (
                isinstance(user, ir.Apply)
                and user.args[0] is table
                and (found := self._of_table(user))
            ):
                return (blocked.take_codes(found.weights, indices) - found.shift).astype(
                    table.dtype
                )
        return None

    def _of_table(self, table: Node) -> _Panels | None:
        source = applied(table, "dequantize")
        return (
            self._panels_of(source, True)
            if source is not None and self._stays_narrow(source)
            else None
        )

    def _stays_narrow(self, node: Node) -> bool:
        """Whether every use of a dequantised constant can read its codes."""
        for user in self.users[node]:
            if not isinstance(user, ir.Apply):
                return False
            if is_apply(user, "matmul"):
                narrow = user.args[0] is not node and self._of_product(user) is not None
            elif is_apply(user, "transpose") or _widens(user):
                narrow = self._stays_narrow(user)
            else:
                narrow = is_apply(user, "take")
            if not narrow:
                return False
        return True

    def _folded(self, old: ir.Apply) -> Node | None:
        x, scale, zero = (_spread_array(self.new(arg)) for arg in old.args)
        if x is None or scale is None or zero is None:
            return None
        wide = np.promote_types(scale.dtype, "float32")
        with np.errstate(all="ignore"):
            steps = (x.astype("int32") - zero.astype("int32")).astype(wide)
            return constant((steps * scale).astype(scale.dtype))


def _widens(node: Node) -> bool:
    return is_apply(node, "cast") and (node.args[0].dtype, node.dtype) == ("float16", "float32")


def _spread_array(node: Node) -> np.ndarray | None:
    """A constant's value, also where it is repeated over blocks, which is too large to fold."""
    if (blocks := applied(node, "by_block")) is None or (each := array_of(blocks.args[0])) is None:
        return array_of(node)
    axis, block, length = (blocks.attrs[name] for name in ("axis", "block", "length"))
    return each.take(np.arange(length) // block, axis) if isinstance(length, int) else None


def _in_panels(source: ir.Apply, by_rows: bool) -> _Panels | None:
    """`by_rows`: whether each row of the matrix belongs to one column of the product."""
    codes = array_of(source.args[0])
    if codes is None or codes.ndim != 2 or codes.shape != source.shape or not codes.size:
        return None
    if codes.itemsize > 1 or source.dtype == "float64":
        return None
    codes = codes if by_rows else codes.T
    columns, depth = codes.shape
    scales, zeros = (_by_block(parameter, by_rows) for parameter in source.args[1:])
    if scales is None or zeros is None or zeros[0].dtype != codes.dtype:
        return None
    sizes = [block for _, block in (scales, zeros) if block < depth]
    block = math.gcd(*sizes) or -(-depth // blocked.MAX_GROUP) * blocked.MAX_GROUP
    low = min(int(codes.min()), int(zeros[0].min()))
    span = max(int(codes.max()), int(zeros[0].max())) - low
    bits = next((n for n in (4, 8) if span < 2**n and blocked.group_size(n, block)), None)
    if bits is None:
        return None
    shift = -low if low < 0 or low + span >= 2**bits else 0
    starts, modular = np.arange(0, depth, block), np.uint8(shift % 256)
    each_scale, each_zero = (
        np.broadcast_to(values[:, starts // size], (columns, len(starts)))
        for values, size in (scales, zeros)
    )
    weights = blocked.block_weights(
        blocked.pack_codes(codes.view("uint8") + modular, bits),
        each_scale.astype("float32"),
        each_zero.view("uint8") + modular,
        bits=bits,
        block=block,
        depth=depth,
    )
    return _Panels(weights, shift)


def _by_block(parameter: Node, by_rows: bool) -> tuple[np.ndarray, int] | None:
    """A scale or zero point as [column, block], to be broadcast, and the terms in one block."""
    repeated = applied(parameter, "by_block")
    if (values := array_of(repeated.args[0] if repeated is not None else parameter)) is None:
        return None
    values = np.atleast_2d(values) if by_rows else np.atleast_2d(values).T
    if repeated is not None:
        along_the_sum = repeated.ndim == 2 and repeated.attrs["axis"] == int(by_rows)
        return (values, repeated.attrs["block"]) if along_the_sum else None
    # Constant folding has already repeated a small parameter over its blocks.
    changes = np.flatnonzero((values[:, 1:] != values[:, :-1]).any(0)) + 1
    block = int(np.gcd.reduce(changes)) or 2**62
    return values[:, ::block], block
