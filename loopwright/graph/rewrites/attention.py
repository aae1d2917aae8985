"""Finds matmul -> scale and mask -> softmax -> matmul, and makes it one operator."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.operator import is_apply
from loopwright.graph.ops.attention import attention
from loopwright.graph.ops.movement import transpose
from loopwright.graph.rewrites.matching import Matcher, applied, number, reapply, scaled

_MAX_STEPS = 8
_SINGLE_OR_HALF = ("float32", "float16")  # attention works in float32 on both


@dataclass(frozen=True, slots=True)
class _Step:
    node: ir.Apply
    name: str  # a key of attention's STEPS, or "" for a change of precision
    operands: tuple[Node, ...] = ()


class FuseAttention(Matcher):
    def replace(self, old: ir.Apply) -> Node | None:
        if not is_apply(old, "matmul") or min(arg.ndim for arg in old.args) < 2:
            return None
        if (found := self._softmax_behind(old.args[0])) is None:
            return None
        softmax, nan_to_zero = found
        if (path := self._path_to_scores(softmax.args[0], _MAX_STEPS)) is None:
            return None
        scores, steps = path
        if scores.dtype != old.dtype:
            return None
        query, query_scale = self._unscaled(scores.args[0])
        key, key_scale = self._unscaled(scores.args[1])
        scale = query_scale * key_scale
        while steps and (leading := scaled(steps[0].node)) is not None:
            scale, steps = scale * leading[1], steps[1:]
        if not 1e-30 < abs(scale) < 1e30:
            return None
        value = self.new(old.args[1])
        result: Node = attention(
            query,
            key if scores.attrs["transpose_b"] else _flipped(key),
            _flipped(value) if old.attrs["transpose_b"] else value,
            *[self.new(operand) for step in steps for operand in step.operands],
            scale=scale,
            steps=[step.name for step in steps if step.name],
            nan_to_zero=nan_to_zero,
        )
        return result

    def _softmax_behind(self, weights: Node) -> tuple[ir.Apply, bool] | None:
        """The softmax that gives the weights and nothing else, and whether its NaNs are zeroed."""
        if self.sole_user(weights) is None:
            return None
        if _changes_precision(weights):
            weights = weights.args[0]
            if self.sole_user(weights) is None:
                return None
        guarded = is_apply(weights, "where")
        if guarded:
            test, fill, weights = weights.args
            zeroes_nans = is_apply(test, "isnan") and test.args[0] is weights and number(fill) == 0
            if not zeroes_nans or len(self.users[weights]) != 2 or len(self.users[test]) != 1:
                return None
        softmax = applied(weights, "softmax")
        if softmax is None or softmax.attrs["axis"] not in (-1, softmax.ndim - 1):
            return None
        return softmax, guarded

    def _path_to_scores(self, node: Node, limit: int) -> tuple[ir.Apply, list[_Step]] | None:
        """The product that a node comes from, and the steps from there to it."""
        if not isinstance(node, ir.Apply) or self.sole_user(node) is None:
            return None
        if is_apply(node, "matmul"):
            return (node, []) if min(arg.ndim for arg in node.args) >= 2 else None
        for source, step in _steps_to(node) if limit else ():
            if source.shape == node.shape and (path := self._path_to_scores(source, limit - 1)):
                return path[0], [*path[1], step]
        return None

    def _unscaled(self, old: Node) -> tuple[Node, float]:
        """An operand without its constant factor, which would stop it being read in place."""
        moves: list[ir.Apply] = []
        node = old
        while (move := applied(node, "transpose", "view")) is not None:
            moves.append(move)
            node = move.args[0]
        if (found := scaled(node)) is None:
            return self.new(old), 1.0
        plain = self.new(found[0])
        for move in reversed(moves):
            plain = reapply(move, [plain])
        return plain, found[1]


def _steps_to(node: ir.Apply) -> Iterator[tuple[Node, _Step]]:
    """Each way to read a node as a step that was applied to earlier scores."""
    name, args = node.op.name, node.args
    if is_apply(node, "add", "multiply", "maximum", "subtract", "divide"):
        yield args[0], _Step(node, name, args[1:])
        if name not in ("subtract", "divide"):
            yield args[1], _Step(node, name, args[:1])
    elif is_apply(node, "where"):
        yield args[1], _Step(node, "keep", (args[0], args[2]))
        yield args[2], _Step(node, "drop", (args[0], args[1]))
    elif is_apply(node, "tanh"):
        yield args[0], _Step(node, name)
    elif _changes_precision(node):
        yield args[0], _Step(node, "")


def _changes_precision(node: Node) -> bool:
    return is_apply(node, "cast") and {node.dtype, node.args[0].dtype} == set(_SINGLE_OR_HALF)


def _flipped(x: Node) -> Node:
    return transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))
