"""Merges matmuls of one input by several weights, such as the query, key and value projections.

One wide product reads its input once and is one kernel. Whatever all the products go on to do
alike (a bias, dequantisation) is merged too, and their users then read slices of the result.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

import numpy as np

from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ops.linear import matmul
from loopwright.graph.ops.panels import PANEL
from loopwright.graph.ops.slicing import strided_slice
from loopwright.graph.passes.matching import Matcher, either_way, is_pointwise, reapply
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.graph.tracing.builder import array_of, constant

_MAX_DEPTH = 4  # of the expression that computes an operand of an epilogue
_MAX_ELEMENTS = 1 << 26  # of the merged weights, which are a copy


class MergeSiblings(Matcher):
    def __init__(self, module: ir.Module) -> None:
        super().__init__(module)
        self.slices: dict[Node, Node] = {}
        self.seen: set[Node] = set()

    def replace(self, old: ir.Apply) -> Node | None:
        if old not in self.seen and self._is_projection(old):
            products = [
                user
                for user in self.users[old.args[0]]
                if isinstance(user, ir.Apply)
                and self._is_projection(user)
                and (user.home, _kind(user)) == (old.home, _kind(old))
                and user not in self.seen
            ]
            self.seen.update(products)
            if len(products) > 1:
                self._merge(products)
        return self.slices.get(old)

    def _is_projection(self, node: ir.Apply) -> bool:
        if is_apply(node, "block_matmul"):
            owned = all(array_of(a) is not None and len(self.users[a]) == 1 for a in node.args[1:])
            return owned and node.attrs["columns"] % PANEL == 0
        if not is_apply(node, "matmul") or (weight := array_of(node.args[1])) is None:
            return False
        return weight.ndim == 2 and weight.size > 0 and len(self.users[node.args[1]]) == 1

    def _merge(self, products: Sequence[ir.Apply]) -> None:
        biased, biases = zip(*map(self._with_bias, products), strict=True)
        # Whisper's key, for one, lacks the bias that its siblings have.
        uneven = len({bias is None for bias in biases}) > 1
        levels: list[Sequence[ir.Apply]] = [biased if uneven else products]
        while epilogues := self._epilogues(levels[-1]):
            levels.append(epilogues)
        # An epilogue that only some of the products have could no longer fuse with its product.
        if any(is_pointwise(user) for end in levels[-1] for user in self.users[end]):
            return
        if sum(_array(product.args[1]).size for product in products) > _MAX_ELEMENTS:
            return
        merged, widths = _one_product(self.new(products[0].args[0]), products)
        if uneven:
            nothing = np.array(-0.0).astype(merged.dtype)  # x + -0.0 is x, even for x = -0.0
            merged = merged + _joined([nothing if b is None else b for b in biases], widths)
        for before, level in itertools.pairwise(levels):
            columns = zip(*(node.args for node in level), strict=True)
            args = [merged if c[0] is before[0] else self._join(c, widths) for c in columns]
            merged = reapply(level[0], args)
        stops = itertools.accumulate(widths)
        for end, width, stop in zip(levels[-1], widths, stops, strict=True):
            self.slices[end] = strided_slice(merged, [stop - width], [stop], axes=[-1])

    def _with_bias(self, product: ir.Apply) -> tuple[ir.Apply, np.ndarray | None]:
        """The sum of a product and a constant vector, and that vector; or the product alone."""
        user = self.sole_user(product)
        for x, other in either_way(user, "add"):
            bias = array_of(other)
            if user is not None and x is product and bias is not None and bias.ndim <= 1:
                return (user, bias) if user.type == product.type else (product, None)
        return product, None

    def _epilogues(self, ends: Sequence[ir.Apply]) -> list[ir.Apply]:
        """The next element-wise operator after each product, if those can be merged into one."""
        users = [user for end in ends if (user := self.sole_user(end)) is not None]
        if len(set(users)) < len(ends) or not _same_operator(users):
            return []
        if any(user.shape != end.shape for user, end in zip(users, ends, strict=True)):
            return []
        for column in zip(*(user.args for user in users), strict=True):
            if list(column) != list(ends) and not self._can_join(column, _MAX_DEPTH):
                return []
        return users

    def _can_join(self, operands: Sequence[Node], depth: int) -> bool:
        """Whether these operands, one from each branch, can be concatenated at this point."""
        first = operands[0]
        if all(isinstance(operand, ir.Constant) for operand in operands):
            return len({(operand.shape[:-1], operand.dtype) for operand in operands}) == 1
        if len(set(operands)) == 1:
            return first in self.made and first.shape[-1:] in ((), (1,))
        columns = zip(*(operand.args for operand in operands), strict=True)
        alike = depth > 0 and _same_operator(operands)
        return alike and all(self._can_join(column, depth - 1) for column in columns)

    def _join(self, operands: Sequence[Node], widths: Sequence[int]) -> Node:
        first = operands[0]
        if len(set(operands)) == 1 and first.shape[-1:] in ((), (1,)):
            return self.new(first)
        if not isinstance(first, ir.Apply):
            return _joined([c.array for c in operands if isinstance(c, ir.Constant)], widths)
        columns = zip(*(operand.args for operand in operands), strict=True)
        return reapply(first, [self._join(column, widths) for column in columns])


def _same_operator(nodes: Sequence[Node]) -> bool:
    applies = [node for node in nodes if isinstance(node, ir.Apply) and is_pointwise(node)]
    kinds = {(node.op, node.dtype, tuple(node.attrs.items())) for node in applies}
    return len(applies) == len(nodes) and len(kinds) == 1


def _kind(product: ir.Apply) -> Hashable:
    """What products must have in common to be merged."""
    dtypes = tuple(weight.dtype for weight in product.args[1:])
    return product.op, dtypes, product.attrs.get("coding"), product.attrs.get("int8")


def _one_product(x: Node, products: Sequence[ir.Apply]) -> tuple[Node, list[int]]:
    """The product of `x` by all their weights side by side, and the width of each."""
    if is_apply(products[0], "matmul"):
        matrices = [_matrix(product) for product in products]
        widths = [matrix.shape[1] for matrix in matrices]
        return matmul(x, _joined(matrices, widths)), widths
    widths = [product.attrs["columns"] for product in products]
    args = [x]
    for parts in zip(*(product.args[1:] for product in products), strict=True):
        panels = np.concatenate([_array(part) for part in parts])
        panels.flags.writeable = False
        args.append(constant(panels))
    return reapply(products[0], args, columns=sum(widths)), widths


def _array(weight: Node) -> np.ndarray:
    assert isinstance(weight, ir.Constant)
    return weight.array


def _matrix(product: ir.Apply) -> np.ndarray:
    weight = _array(product.args[1])
    return weight.T if product.attrs["transpose_b"] else weight


def _joined(arrays: Sequence[np.ndarray], widths: Sequence[int]) -> Node:
    parts = [np.broadcast_to(a, (*a.shape[:-1], w)) for a, w in zip(arrays, widths, strict=True)]
    joined = np.concatenate(parts, axis=-1)
    joined.flags.writeable = False
    return constant(joined)
