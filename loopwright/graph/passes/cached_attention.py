"""Makes attention over a stream's caches read them where they lie."""

from __future__ import annotations

from collections.abc import Sequence

from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ops.attention import STEPS
from loopwright.graph.ops.cached_attention import cached_attention, visible_keys
from loopwright.graph.ops.caches import APPEND
from loopwright.graph.ops.movement import transpose
from loopwright.graph.passes.matching import Matcher, applied, number
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.graph.tracing.builder import shape_now

#: The steps that move a score by no more than the score itself moves.
_SHIFTS = ("add", "subtract", "maximum", "keep", "drop")
_LARGEST_FACTOR = 2.0**16


class AttendInPlace(Matcher):
    def replace(self, old: ir.Apply) -> Node | None:
        if not is_apply(old, "attention") or old.ndim != 4 or old.dtype == "float64":
            return None
        query, key, value, *operands = map(self.new, old.args)
        if sink := _has_row_of_zeros(key) and _has_row_of_zeros(value):
            key, value = key.args[0], value.args[0]
        key_cache, value_cache = _cache_behind(key), _cache_behind(value)
        if key_cache is None or value_cache is None or not _fits(query, key, value, old):
            return None
        keys, attrs = shape_now(key)[2], old.attrs
        steps, masks = _masking(attrs["steps"], operands[: len(operands) - attrs["blank_rows"]])
        result = cached_attention(
            query,
            key_cache,
            value_cache,
            list(visible_keys(*masks, steps=steps, keys=keys)) if masks else [],
            operands,
            keys=keys,
            scale=shape_now(query)[3] ** -0.5 if attrs["scale"] is None else attrs["scale"],
            steps=attrs["steps"],
            nan_to_zero=attrs["nan_to_zero"],
            blank_rows=attrs["blank_rows"],
            sink=sink,
        )
        return transpose(result, (0, 2, 1, 3))


def _has_row_of_zeros(x: Node) -> bool:
    """Whether it is a tensor with one more position, which is how an attention sink is written."""
    if (pad := applied(x, "pad")) is None or pad.attrs["mode"] != "constant":
        return False
    margins = pad.attrs["before"], pad.attrs["after"]
    return margins == ((0, 0, 0, 0), (0, 0, 1, 0)) and number(pad.args[1]) == 0


def _cache_behind(x: Node) -> Node | None:
    """The cache of which this is the first positions, perhaps widened to float32."""
    if (step := applied(x, "slice", "view", "cast")) is None or not x.ndim == step.args[
        0
    ].ndim == 4:
        cache = applied(x, APPEND)
        return cache if cache is not None and cache.ndim == 4 else None
    before, after = shape_now(step.args[0]), shape_now(x)
    if is_apply(step, "cast"):
        same = (step.args[0].dtype, x.dtype) == ("float16", "float32")
    elif is_apply(step, "view"):
        same = before == after
    else:
        leading = step.attrs["starts"] == (0,) * 4 and step.attrs["steps"] == (1,) * 4
        same = leading and (before[:2], before[3]) == (after[:2], after[3])
    return _cache_behind(step.args[0]) if same else None


def _fits(query: Node, key: Node, value: Node, attention: ir.Apply) -> bool:
    """Whether the heads and depths are fixed, and no batch axis is broadcast."""
    q, k, v = map(shape_now, (query, key, value))
    if len(q) != 4 or not all(isinstance(e, int) and e > 0 for e in (q[1], k[1], q[3], v[3])):
        return False
    by_groups = q[1] == k[1] * attention.attrs["group"] or k[1] == 1
    return bool(q[0] == k[0] and k[:2] == v[:2] and q[3] == k[3] and by_groups)


def _masking(steps: Sequence[str], operands: Sequence[Node]) -> tuple[list[str], list[Node]]:
    """The last steps, with their operands, if only they can push a score towards minus infinity."""
    split = max((place + 1 for place, step in enumerate(steps) if step not in _SHIFTS), default=0)
    count = sum(STEPS[step][0] for step in steps[:split])
    factors = [number(operand) for operand in operands[:count]]
    if not all(f and 1 / _LARGEST_FACTOR < abs(f) < _LARGEST_FACTOR for f in factors):
        return [], []
    return list(steps[split:]), list(operands[count:])
