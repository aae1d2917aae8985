"""Finds matmul -> scale and mask -> softmax -> matmul, and makes it one operator."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from loopwright.compute_dag import Extent
from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ops.attention import attention
from loopwright.graph.ops.movement import broadcast_to, swapped
from loopwright.graph.ops.online_softmax import BLOCK, attend_in_blocks, merge_blocks
from loopwright.graph.passes.layout import view_then_transpose
from loopwright.graph.passes.matching import Matcher, applied, number, reapply, scaled
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.graph.tracing.builder import holds, shape_now
from loopwright.graph.tracing.values import view

_MAX_STEPS = 8
_MAX_SCALE = 2.0**16  # a scale further from 1 could overflow the unscaled product
_SINGLE_OR_HALF = ("float32", "float16")  # attention computes in float32 for both of these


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
        softmax, nan_to_zero, blanks = found
        if (path := self._path_to_scores(softmax.args[0], _MAX_STEPS)) is None:
            return None
        scores, steps = path
        if len({arg.dtype for arg in (*scores.args, *old.args)}) > 1:
            return None
        query, query_scale = self._unscaled(scores.args[0])
        key, key_scale = self._unscaled(scores.args[1])
        scale = query_scale * key_scale
        while steps and (leading := scaled(steps[0].node)) is not None:
            scale, steps = scale * leading[1], steps[1:]
        if not all(1 / _MAX_SCALE < abs(s) < _MAX_SCALE for s in (scale, query_scale, key_scale)):
            return None
        if is_apply(key, "view"):  # one exporter merges the batch axes to transpose the keys
            key = view_then_transpose(key.args[0], shape_now(key))
        key = key if scores.attrs["transpose_b"] else swapped(key)
        value = self.new(old.args[1])
        value = swapped(value) if old.attrs["transpose_b"] else value
        key, value, group = shared_heads(key, value)
        if shape_now(scores)[-1] != shape_now(softmax)[-1]:  # a mask may broadcast a single key
            key = _stretched(key, shape_now(softmax)[-1])
        result: Node = attention(
            query,
            key,
            value,
            *[self.new(operand) for step in steps for operand in step.operands],
            *map(self.new, blanks),
            scale=scale,
            steps=[step.name for step in steps if step.name],
            nan_to_zero=nan_to_zero,
            blank_rows=bool(blanks),
            group=group,
        )
        return result

    def _softmax_behind(self, weights: Node) -> tuple[ir.Apply, bool, list[Node]] | None:
        """The softmax that gives the weights, whether its NaNs are zeroed, and any row mask."""
        nan_to_zero = False
        blanks: list[Node] = []
        while self.sole_user(weights) is not None:
            if _changes_precision(weights):
                weights = weights.args[0]
            elif is_apply(weights, "where") and number(weights.args[1]) == 0:
                test, _, inner = weights.args
                if inner.shape != weights.shape:
                    return None
                if is_apply(test, "isnan") and test.args[0] is inner:
                    nan_to_zero = len(self.users[inner]) == 2 and len(self.users[test]) == 1
                    if not nan_to_zero:
                        return None
                elif blanks or test.shape[-1:] not in ((), (1,)):
                    return None
                else:
                    blanks.append(test)
                weights = inner
            else:
                break
        softmax = applied(weights, "softmax")
        if softmax is None or softmax.attrs["axis"] not in (-1, softmax.ndim - 1):
            return None
        return (
            (softmax, nan_to_zero, blanks) if len(self.users[softmax]) == 1 + nan_to_zero else None
        )

    def _path_to_scores(self, node: Node, limit: int) -> tuple[ir.Apply, list[_Step]] | None:
        """The product that a node comes from, and the steps from there to it."""
        if not isinstance(node, ir.Apply) or self.sole_user(node) is None:
            return None
        if is_apply(node, "matmul"):
            return (node, []) if min(arg.ndim for arg in node.args) >= 2 else None
        for source, step in _steps_to(node) if limit else ():
            if _keeps_shape(source, node) and (path := self._path_to_scores(source, limit - 1)):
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


class UseOnlineSoftmax(Matcher):
    """It pays only for thousands of keys, so it runs where a plan asks for it."""

    def replace(self, old: ir.Apply) -> Node | None:
        if not is_apply(old, "attention") or old.dtype != "float32" or old.attrs["arithmetic"]:
            return None
        args, attrs, keys = list(map(self.new, old.args)), old.attrs, shape_now(old.args[1])[-2]
        if holds(keys <= BLOCK):
            return None
        blank = args.pop() if attrs["blank_rows"] else None
        blocks = attend_in_blocks(*args, **{n: attrs[n] for n in ("scale", "steps", "group")})
        result: Node = merge_blocks(blocks, blank, keys=keys, nan_to_zero=attrs["nan_to_zero"])
        return result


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


def _keeps_shape(scores: Node, after: Node) -> bool:
    """Whether a step leaves the scores as large as they were, by the guards up to the last matmul.

    A mask may still broadcast the scores of a single key, since the key can be repeated instead.
    """
    before, now = shape_now(scores), shape_now(after)
    return before == now or (before[:-1] == now[:-1] and not isinstance(before[-1], int))


def _changes_precision(node: Node) -> bool:
    return is_apply(node, "cast") and {node.dtype, node.args[0].dtype} == set(_SINGLE_OR_HALF)


def shared_heads(key: Node, value: Node) -> tuple[Node, Node, int]:
    """The key and value before their heads were repeated, and how often they were."""
    if (group := _repeats(key)) > 1 and group == _repeats(value):
        return _unrepeated(key), _unrepeated(value), group
    return key, value, 1


def _repeats(x: Node) -> int:
    """How often x repeats each head of another tensor, as grouped-query attention is exported."""
    wide = applied(x.args[0], "broadcast_to") if is_apply(x, "view") else None
    if wide is None or not wide.args[0].ndim == wide.ndim == x.ndim + 1 >= 4:
        return 1
    *batch, heads, group, length, depth = shape_now(wide)
    *outer, own, inner = shape_now(wide.args[0])
    merged = shape_now(x)
    repeats = (*outer, inner) == (*batch, heads, 1, depth)
    merges = (*merged[:-2], merged[-1]) == (*batch, heads * group, depth)
    as_long = own == length or not isinstance(own, int)
    return group if repeats and merges and as_long and isinstance(group, int) else 1


def _unrepeated(x: Node) -> Node:
    source = x.args[0].args[0]
    *outer, _, length, depth = shape_now(source)
    return _stretched(view(source, (*outer, length, depth)), shape_now(x)[-2])


def _stretched(x: Node, length: Extent) -> Node:
    """Keys or values, repeated to this length if there is only one."""
    *outer, own, depth = shape_now(x)
    return x if holds(own == length) else broadcast_to(x, (*outer, length, depth))
