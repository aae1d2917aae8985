"""Attention as one computation, so that its scores need never be whole in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from loopwright.compute_dag import Expr, Extent, Tensor, cast, compute, reduce_axis, where
from loopwright.compute_dag import functions as fn
from loopwright.compute_dag.expr.scalar import from_bfloat16
from loopwright.errors import InputError, ShapeError, suggest
from loopwright.graph.ops.narrow import ROW_LENGTH, round_to_bfloat16, rounded, scale_by_length
from loopwright.graph.ops.numerics import check_floats, widen
from loopwright.graph.tracing.broadcasting import (
    broadcast_indices,
    broadcast_read,
    broadcast_shapes,
)
from loopwright.graph.tracing.builder import require
from loopwright.graph.tracing.operator import Pattern, operator

#: What can happen to a score before the softmax: (operands taken, the new score).
STEPS: dict[str, tuple[int, Callable[..., Expr]]] = {
    "add": (1, lambda score, bias: score + widen(bias)),
    "subtract": (1, lambda score, bias: score - widen(bias)),
    "multiply": (1, lambda score, factor: score * widen(factor)),
    "divide": (1, lambda score, divisor: score / widen(divisor)),
    "maximum": (1, lambda score, floor: fn.maximum(score, widen(floor))),
    "tanh": (0, fn.tanh),
    "keep": (2, lambda score, mask, fill: where(mask, score, widen(fill))),
    "drop": (2, lambda score, mask, fill: where(mask, widen(fill), score)),
}
ARITHMETICS = ("int16", "bfloat16")
# The sums over the keys are the long ones, so the values take the room that int32 leaves.
_COLUMN_LENGTH = 60000.0


@operator(Pattern.HEAVY)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *operands: Tensor,
    scale: float | None = None,
    steps: Sequence[str] = (),
    nan_to_zero: bool = False,
    blank_rows: bool = False,
    group: int = 1,
    arithmetic: str = "",
) -> Tensor:
    """softmax(scale * query @ key^T) @ value, each operand being [*batch, length, depth].

    `steps` name entries of `STEPS`. They change the scaled scores in order, and take the
    `operands` in order; ("add",) applies an additive mask. `scale` defaults to depth ** -0.5.
    With `nan_to_zero`, a row whose softmax is NaN (all of it masked, say) attends to nothing.
    With `blank_rows`, neither does one for which a last operand, a mask of rows, is true.
    Each head of `key` and `value`, on the last batch axis, serves `group` heads of `query`.
    An `arithmetic` of "int16" or "bfloat16" rounds the operands of both products to that.
    """
    _check(query, key, value, group)
    if arithmetic and (arithmetic not in ARITHMETICS or query.dtype != "float32"):
        raise InputError(f"attention on {query.dtype} has no arithmetic {arithmetic!r}")
    _check_steps(steps, len(operands) - blank_rows)
    rows, depth, keys = query.shape[-2], query.shape[-1], key.shape[-2]
    batch = batch_of(query, key, value, group)
    square = (*batch, rows, keys)
    for operand in operands:
        _check_mask(operand, square)

    def reader(tensor: Tensor, shared: int, axis: int) -> _Operand:
        def through(source: Tensor) -> Callable[..., Expr]:
            return lambda at, *inner: _factor(source[*place_in(tensor, at, batch, shared), *inner])

        codes, unit = _narrowed(tensor, axis, arithmetic)
        return _Operand(through(codes), None if unit is None else through(unit))

    q, k, v = reader(query, 1, -1), reader(key, group, -1), reader(value, group, -2)

    def dot(*at: Expr) -> Expr:
        d = reduce_axis(depth, "d")
        return fn.sum(q.read(at[:-2], at[-2], d) * k.read(at[:-2], at[-1], d), d)

    def adjusted(*at: Expr) -> Expr:
        score = cast(scores[at], "float32") if q.step else scores[at]
        factor = 1 / fn.sqrt(cast(depth, score.dtype)) if scale is None else scale
        if q.step and k.step:
            score, factor = score * k.step(at[:-2], at[-1], 0), q.step(at[:-2], at[-2], 0) * factor
        given = (broadcast_read(t, at, square) for t in operands)
        return apply_steps(steps, score * factor, given)

    def power(*at: Expr) -> Expr:
        # A NaN or an infinite peak leaves only NaNs and zeros, so the whole row becomes zero.
        result = fn.exp(logits[at] - peak[at[:-1]])
        result = where(fn.isnan(result), 0, result) if nan_to_zero else result
        return where(broadcast_read(operands[-1], at, square), 0, result) if blank_rows else result

    def weigh(*at: Expr) -> Expr:
        j = reduce_axis(keys, "j")
        return fn.sum(_factor(weights[*at[:-1], j]) * v.read(at[:-2], j, at[-1]), j)

    def mean(*at: Expr) -> Expr:
        result = weighted[at] * share[at[:-1]]
        return cast(result * v.step(at[:-2], 0, at[-1]) if v.step else result, query.dtype)

    m, n = reduce_axis(keys, "j"), reduce_axis(keys, "j")
    scores = compute(square, dot, "scores")
    logits = compute(square, adjusted, "logits") if steps or scale != 1 or q.step else scores
    peak = compute(square[:-1], lambda *i: fn.max(logits[*i, m], m), "peak")
    powers = compute(square, power, "exp")
    total = compute(square[:-1], lambda *i: fn.sum(powers[*i, n], n), "total")
    if arithmetic == "int16":
        weights, share = _as_int16(powers, total)
    else:
        weights, _ = _narrowed(powers, -1, arithmetic)
        share = compute(square[:-1], lambda *i: where(total[i] == 0, 0, 1 / total[i]), "share")
    weighted = compute((*batch, rows, value.shape[-1]), weigh, "weighted")
    return compute(weighted.shape, mean, "attention")


def batch_of(query: Tensor, key: Tensor, value: Tensor, group: int) -> tuple[Extent, ...]:
    return broadcast_shapes(query.shape[:-2], _repeated(key, group), _repeated(value, group))


def place_in(
    operand: Tensor, at: Sequence[Expr], batch: Sequence[Extent], group: int = 1
) -> tuple[Extent, ...]:
    """An operand's own batch indices for a place in the result's batch."""
    own = broadcast_indices(_repeated(operand, group), at, batch)
    return _with_heads(own, lambda head: head // group)


def _repeated(operand: Tensor, group: int) -> tuple[Extent, ...]:
    return _with_heads(operand.shape[:-2], lambda heads: heads * group)


class _Operand(NamedTuple):
    """Each function takes a place in the batch, and then the last two indices."""

    read: Callable[..., Expr]
    step: Callable[..., Expr] | None  # what a 1 stands for, if the elements are integers


def _narrowed(x: Tensor, axis: int, arithmetic: str) -> tuple[Tensor, Tensor | None]:
    """The operand of a product that sums along `axis`, and for integers their steps."""
    if arithmetic == "int16":
        length = _COLUMN_LENGTH if axis == -2 else ROW_LENGTH
        codes, steps = scale_by_length.function(x, axis=x.ndim + axis, length=length)
        return codes, steps
    return round_to_bfloat16.function(x) if arithmetic else x, None


def _factor(element: Expr) -> Expr:
    return from_bfloat16(element) if element.dtype == "uint16" else widen(element)


@operator(Pattern.INJECTIVE)
def extend_cache(past: Tensor, new: Tensor, starts: Tensor, *, length: Extent) -> Tensor:
    """For each sequence b: the first starts[b] rows of `past`, then those of `new`, then zeros.

    The caches are [batch, heads, length, depth]. A negative start drops as many rows of `new`.
    """
    (batch, heads, count, depth), stored = new.shape, past.shape[2]
    message = "a cache of shape {} cannot take rows of shape {}"
    for axis in (0, 1, 3):
        require(past.shape[axis] == new.shape[axis], message, past.shape, new.shape)
    require(starts.shape[0] == batch, "each of {} sequences needs one length", batch)

    def element(b: Expr, h: Expr, j: Expr, d: Expr) -> Expr:
        row = j - cast(starts[b], "int64")
        fresh = where((row >= 0) & (row < count), new[b, h, row, d], cast(0, new.dtype))
        return where((row < 0) & (j < stored), past[b, h, j, d], fresh)

    return compute((batch, heads, length, depth), element, "cache")


def _as_int16(powers: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
    """Codes for the powers, and what turns a sum with them into a weighted mean.

    A row's largest power is 1, so its length is no less, unless it attends to nothing.
    """

    def share(*row: Expr) -> Expr:
        return where(total[row] == 0, 0, 1 / (total[row] * factor[row]))

    j = reduce_axis(powers.shape[-1], "j")
    squares = compute(total.shape, lambda *i: fn.sum(fn.square(powers[*i, j]), j), "squares")
    factor = compute(
        total.shape, lambda *i: ROW_LENGTH / fn.sqrt(fn.maximum(squares[i], 1)), "factor"
    )
    codes = compute(powers.shape, lambda *i: rounded(powers[i] * factor[i[:-1]], "int16"), "codes")
    return codes, compute(total.shape, share, "share")


def _with_heads(batch: Sequence[Extent], change: Callable[[Extent], Extent]) -> tuple[Extent, ...]:
    return (*batch[:-1], *map(change, batch[-1:]))


def apply_steps(steps: Sequence[str], score: Expr, operands: Iterator[Expr]) -> Expr:
    for step in steps:
        count, change = STEPS[step]
        score = cast(change(score, *[next(operands) for _ in range(count)]), score.dtype)
    return score


def _check(query: Tensor, key: Tensor, value: Tensor, group: int) -> None:
    narrow = query.dtype == "float32"  # then the key and the value may be float16
    others = (t for t in (key, value) if not narrow or t.dtype != "float16")
    check_floats("attention", query, *others)
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise ShapeError("attention's query, key and value each need a length and a depth axis")
    require(query.shape[-1] == key.shape[-1], "the query and key must have one depth")
    require(key.shape[-2] == value.shape[-2], "the key and value must have one length")
    if group != 1 and (group < 1 or min(key.ndim, value.ndim) < 3):
        raise InputError(f"heads cannot be shared by groups of {group} in shape {key.shape}")


def _check_mask(mask: Tensor, square: Sequence[Extent]) -> None:
    message = "a mask of shape {} does not fit scores of shape {}"
    joined = broadcast_shapes(square, mask.shape)
    require(len(joined) == len(square), message, mask.shape, square)
    for extent, wanted in zip(joined, square, strict=True):
        require(extent == wanted, message, mask.shape, square)


def _check_steps(steps: Sequence[str], operands: int) -> None:
    for step in steps:
        if step not in STEPS:
            raise InputError(f"attention has no step {step!r}; {suggest(step, STEPS)}")
    if (wanted := sum(STEPS[step][0] for step in steps)) != operands:
        raise InputError(f"the steps {list(steps)} take {wanted} operands, not {operands}")
