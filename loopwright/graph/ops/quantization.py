"""Linear quantisation, and products of quantised tensors."""

from __future__ import annotations

from collections.abc import Callable

from loopwright.compute_dag import Expr, Extent, Tensor, cast, compute, where
from loopwright.compute_dag import functions as fn
from loopwright.compute_dag.expr.dtypes import FLOATS, INTEGER_RANGE
from loopwright.errors import InputError
from loopwright.graph.ir import Node
from loopwright.graph.ops.axes import replaced
from loopwright.graph.ops.linear import matmul
from loopwright.graph.ops.normalization import Rows
from loopwright.graph.ops.numerics import check_floats, widen
from loopwright.graph.ops.shapes import expand_dims
from loopwright.graph.tracing.broadcasting import elementwise
from loopwright.graph.tracing.builder import array_of, constant
from loopwright.graph.tracing.operator import Pattern, operator


def _saturate(value: Expr, dtype: str) -> Expr:
    return cast(fn.clip(value, *INTEGER_RANGE[dtype]), dtype)


@operator(Pattern.BROADCAST)
def quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """round(x / scale) + zero, saturated to the dtype of `zero`. Ties go to the even number."""
    check_floats("quantize", x, scale)
    if zero.dtype not in INTEGER_RANGE:
        raise InputError(f"quantize needs an integer zero point, not {zero.dtype}")

    def element(value: Expr, step: Expr, offset: Expr) -> Expr:
        steps = fn.rint(widen(cast(widen(value) / widen(step), x.dtype)))
        return _saturate(steps + cast(offset, steps.dtype), zero.dtype)

    return elementwise(element, x, scale, zero, name="quantize")


# Not folded: that would store the weights at four times their size.
@operator(Pattern.BROADCAST, fold=False)
def dequantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """(x - zero) * scale, in the dtype of `scale`."""
    check_floats("dequantize", scale)
    if x.dtype in FLOATS or zero.dtype in FLOATS:
        raise InputError(f"dequantize needs integers, not {x.dtype} and {zero.dtype}")

    def element(value: Expr, step: Expr, offset: Expr) -> Expr:
        steps = cast(value, "int32") - cast(offset, "int32")
        return cast(cast(steps, widen(step).dtype) * widen(step), scale.dtype)

    return elementwise(element, x, scale, zero, name="dequantize")


@operator(Pattern.INJECTIVE)
def by_block(x: Tensor, *, axis: int, block: int, length: Extent) -> Tensor:
    """Each element repeated `block` times along an axis, up to `length`."""
    shape = replaced(x.shape, axis, length)
    return compute(shape, lambda *at: x[replaced(at, axis, at[axis] // block)], "by_block")


@operator(Pattern.OPAQUE)
def quantization_range(x: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and uint8 zero point that cover the values of `x`, and zero."""
    check_floats("quantization_range", x)

    def extreme(op: str) -> Expr:
        # By columns first: those are independent, so that they fill a vector.
        columns = Rows(x, range(x.ndim - 1)).reduce(op, lambda i: x[i], f"column_{op}")
        return Rows(columns, range(columns.ndim)).reduce(op, lambda i: columns[i], op)[()]

    low, high = fn.minimum(extreme("min"), 0), fn.maximum(extreme("max"), 0)
    step = where(high == low, 1, (high - low) / 255)
    zero = compute((), lambda: _saturate(fn.rint(-low / step), "uint8"), "zero")
    return compute((), lambda: step, "scale"), zero


@operator(Pattern.REDUCTION)
def integer_sum(x: Tensor, *, axis: int) -> Tensor:
    """The int32 sums of narrow integers along an axis."""
    return Rows(x, [axis]).reduce("sum", lambda i: cast(x[i], "int32"), "sums")


def _unless_zero(zero: Node | None) -> Node | None:
    return None if (known := array_of(zero)) is not None and not known.any() else zero


def integer_matmul(
    a: Node, b: Node, a_zero: Node | None, b_zero: Node | None, transpose_b: bool = False
) -> Node:
    """(a - a_zero) @ (b - b_zero) in int32, for matrices; zero points are by row and by column.

    The product takes the narrow operands as they are, which integer dot instructions need.
    The zero points are corrected for afterwards, from row and column sums.
    """
    corrections = []
    a_zero, b_zero = _unless_zero(a_zero), _unless_zero(b_zero)
    if a_zero is not None:
        sums = expand_dims(integer_sum(b, axis=-1 if transpose_b else -2), -2)
        sums = sums if b_zero is None else sums - b_zero.astype("int32") * a.shape[-1]
        corrections.append(a_zero.astype("int32") * sums)
    if b_zero is not None:
        corrections.append(expand_dims(integer_sum(a, axis=-1), -1) * b_zero.astype("int32"))
    result: Node = matmul(a, b, transpose_b=transpose_b)
    for correction in corrections:
        result = result - correction
    return result


def integer_conv(
    convolve: Callable[..., Node],
    x: Node,
    weight: Node,
    zero: Node | None,
    weight_zero: Node | None,
    channels_last: bool = False,
) -> Node:
    """convolve(x - zero, weight - weight_zero) in int32; `convolve` takes `fill=` as `conv` does.

    Where the weights and the zero points are constant, both operands keep their 8 bits, which
    integer dot instructions and Winograd need. The zero point is then corrected for afterwards.
    """
    weight = centered(weight, weight_zero)
    if (filters := array_of(weight)) is None:
        return convolve(centered(x, zero), weight)
    if weight.dtype == "int16" and (filters == filters.astype("int8")).all():
        weight = weight.astype("int8")
    if (offset := array_of(_unless_zero(zero))) is None:
        return convolve(centered(x, zero), weight)
    totals = filters.sum(tuple(range(1, filters.ndim)), "int32") * offset.astype("int32")
    trailing = 0 if channels_last else x.ndim - 2
    sums: Node = convolve(x, weight, fill=offset.item())
    return sums - constant(totals.reshape(-1, *[1] * trailing))


def centered(x: Node, zero: Node | None) -> Node:
    """x - zero, in the narrowest dtype that holds it."""
    return x if (zero := _unless_zero(zero)) is None else x.astype("int16") - zero.astype("int16")
