"""Narrowing floats at run time: to bfloat16, or to integers whose products cannot overflow."""

from __future__ import annotations

from collections.abc import Sequence

from loopwright.compute_dag import Expr, Tensor, cast, compute, where
from loopwright.compute_dag import functions as fn
from loopwright.compute_dag.expr import scalar
from loopwright.graph.ops.normalization import Rows
from loopwright.graph.ops.numerics import check_floats, double
from loopwright.graph.tracing.operator import Pattern, operator

#: The length that a row is scaled to. No element of it can then pass int16's 32,767.
ROW_LENGTH = 32760.0
#: The names of the stages that only serve the scaling start with this.
STAGE_PREFIX = "narrow_"

_SHORTEST = 2.0**-110  # ROW_LENGTH over this is finite, and this over ROW_LENGTH is not subnormal
_SHIFT = 1.5 * 2**23  # adding it to a float32 leaves the nearest integer in the low bits


def rounded(value: Expr, dtype: str, zero: int = 0) -> Expr:
    """The nearest integer plus `zero`, for a float32 that is known to fit: it does not saturate."""
    return cast(scalar.bitcast(value + (_SHIFT + zero), "int32"), dtype)


@operator(Pattern.ELEMENTWISE)
def round_to_bfloat16(x: Tensor) -> Tensor:
    """The bits of the nearest bfloat16, in uint16. A tie goes away from zero."""

    def nearest(*at: Expr) -> Expr:
        upper = (scalar.bitcast(x[at], "uint32") + 0x8000) >> 16
        return cast(where(fn.isnan(x[at]), 0x7FC0, upper), "uint16")  # a NaN's sum may carry

    return compute(x.shape, nearest, f"{STAGE_PREFIX}bfloat16")


@operator(Pattern.REDUCTION)
def scale_by_length(
    x: Tensor, *, axis: int, shared: Sequence[int] = (), length: float = ROW_LENGTH
) -> tuple[Tensor, Tensor]:
    """int16 codes and float32 steps, whose product is x. Each row along `axis` gets this Euclidean
    length, so by Cauchy-Schwarz the lengths bound every sum of products, whole or partial.

    Past `ROW_LENGTH`, a row whose largest element would leave int16 stays shorter.
    Rows that differ only along the `shared` axes have one step, which is that of the longest.
    """
    check_floats("scale_by_length", x)
    squares = Rows(x, [axis]).reduce("sum", lambda i: fn.square(double(x[i])), f"{STAGE_PREFIX}sum")
    squares = _largest(squares, [a - (a > axis) for a in shared])
    size = compute(squares.shape, lambda *i: fn.sqrt(squares[i]), f"{STAGE_PREFIX}length")
    if length > ROW_LENGTH:
        by_length, peaks = size, _peaks(x, axis, shared)
        size = compute(
            size.shape,
            lambda *i: fn.maximum(by_length[i], double(peaks[i]) * (length / ROW_LENGTH)),
            f"{STAGE_PREFIX}size",
        )
    return _scaled(x, Rows(x, [axis, *shared]), size, length, "int16", 0)


@operator(Pattern.REDUCTION)
def scale_by_peak(
    x: Tensor, *, axis: int, shared: Sequence[int] = (), zero: int = 128
) -> tuple[Tensor, Tensor]:
    """uint8 codes and float32 steps, where x is (code - zero) * step. A `zero` of 0 is for an x
    with no negative element. The axes are those of `scale_by_length`."""
    check_floats("scale_by_peak", x)
    peaks = _peaks(x, axis, shared)
    return _scaled(x, Rows(x, [axis, *shared]), peaks, 255.0 - zero, "uint8", zero)


def _peaks(x: Tensor, axis: int, shared: Sequence[int]) -> Tensor:
    peaks = Rows(x, [axis]).reduce("max", lambda i: fn.abs(x[i]), f"{STAGE_PREFIX}peak")
    return _largest(peaks, [a - (a > axis) for a in shared])


def _largest(sizes: Tensor, axes: Sequence[int]) -> Tensor:
    if not axes:
        return sizes
    return Rows(sizes, axes).reduce("max", lambda i: sizes[i], f"{STAGE_PREFIX}largest")


def _scaled(
    x: Tensor, rows: Rows, size: Tensor, limit: float, dtype: str, zero: int
) -> tuple[Tensor, Tensor]:
    """A row of zeros stays zeros. A NaN or an infinity makes the step of its row NaN."""

    def inverse(*row: Expr) -> Expr:
        return cast(limit / fn.maximum(size[row], _SHORTEST), "float32")

    def code(*at: Expr) -> Expr:
        return rounded(x[at] * factor[rows.of(at)], dtype, zero)

    def step(*at: Expr) -> Expr:
        own = size[rows.of(at)]
        return cast(fn.maximum(own, _SHORTEST) / limit + (own - own), "float32")

    factor = compute(size.shape, inverse, f"{STAGE_PREFIX}factor")
    kept = [1 if place in rows.axes else extent for place, extent in enumerate(x.shape)]
    return compute(x.shape, code, f"{STAGE_PREFIX}codes"), compute(
        kept, step, f"{STAGE_PREFIX}step"
    )
