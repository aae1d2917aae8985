"""Reductions along axes. `axis` is one axis, several, or None for all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from loopwright.compute_dag import Expr, Tensor, compute, reduce_axis
from loopwright.compute_dag.expr import index, scalar
from loopwright.compute_dag.expr.dtypes import FLOATS
from loopwright.compute_dag.functions import isnan, sqrt
from loopwright.compute_dag.tensor import reduce
from loopwright.graph.ir import Node
from loopwright.graph.ops.axes import normalize_axes, normalize_axis, replaced
from loopwright.graph.ops.elementwise import cast
from loopwright.graph.ops.numerics import double
from loopwright.graph.ops.shapes import flatten
from loopwright.graph.tracing.builder import concerning, require
from loopwright.graph.tracing.operator import Operator, Pattern, operator
from loopwright.graph.tracing.values import as_node

Term = Callable[[Sequence[Expr], Sequence[Expr]], Expr]  # of the places in the operand and result


def _reduced(op: str, x: Tensor, axes: Sequence[int], keepdims: bool, term: Term) -> Tensor:
    kept = [place for place in range(x.ndim) if keepdims or place not in axes]
    over = {place: reduce_axis(x.shape[place], f"k{place}") for place in axes}

    def element(*at: Expr) -> Expr:
        places = dict(zip(kept, at, strict=True)) | over
        return reduce(op, term([places[p] for p in range(x.ndim)], at), list(over.values()))

    return compute([1 if place in axes else x.shape[place] for place in kept], element, op)


def _accumulated(op: str, x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    """float16 would lose most of a long sum, so it accumulates as float32."""
    wide = "float32" if x.dtype == "float16" and op in ("sum", "prod") else x.dtype
    return _reduced(op, x, axes, keepdims, lambda at, _: scalar.cast(x[at], wide))


def _plain(op: str) -> Operator:
    def function(x: Tensor, *, axes: tuple[int, ...], keepdims: bool) -> Tensor:
        total = _accumulated(op, x, axes, keepdims)
        if total.dtype == x.dtype or x.dtype == "bool":
            return total
        return compute(total.shape, lambda *at: scalar.cast(total[at], x.dtype), "narrow")

    return operator(Pattern.REDUCTION, name=op)(function)


_sum, _prod, _max, _min = map(_plain, ("sum", "prod", "max", "min"))


@operator(Pattern.REDUCTION, name="mean")
def _mean(x: Tensor, *, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    total = _accumulated("sum", x, axes, keepdims)
    count = scalar.cast(index.product(x.shape[place] for place in axes), total.dtype)
    return compute(total.shape, lambda *at: scalar.cast(total[at] / count, x.dtype), "mean")


@operator(Pattern.REDUCTION)
def raw_moment(x: Tensor, *, order: int, axes: tuple[int, ...], keepdims: bool = False) -> Tensor:
    """The mean of x ** order, in float64. A cast before `mean` would be stored by x's producer."""
    total = _reduced("sum", x, axes, keepdims, lambda at, _: double(x[at]) ** order)
    count = double(index.product(x.shape[place] for place in axes))
    return compute(total.shape, lambda *at: total[at] / count, "raw_moment")


@operator(Pattern.REDUCTION)
def reduce_l2(x: Tensor, *, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    """The root of the sum of squares, which stay in range in float64."""
    total = _reduced("sum", x, axes, keepdims, lambda at, _: double(x[at]) ** 2)
    return compute(total.shape, lambda *at: scalar.cast(sqrt(total[at]), x.dtype), "reduce_l2")


def _along(op: Operator, x: Any, axis: Any, keepdims: bool) -> Node:
    x = as_node(x)
    with concerning(op.name):
        axes = tuple(sorted(normalize_axes(axis, x.ndim)))
    return as_node(op(x, axes=axes, keepdims=bool(keepdims)))


def sum(x: Any, axis: Any = None, keepdims: bool = False) -> Node:
    """The sum, in the dtype of `x`; bools are counted in int64."""
    return _along(_sum, x, axis, keepdims)


def prod(x: Any, axis: Any = None, keepdims: bool = False) -> Node:
    return _along(_prod, x, axis, keepdims)


def max(x: Any, axis: Any = None, keepdims: bool = False) -> Node:
    """The largest element; NaN if there is one, and the dtype's lowest value if there are none."""
    return _along(_max, x, axis, keepdims)


def min(x: Any, axis: Any = None, keepdims: bool = False) -> Node:
    return _along(_min, x, axis, keepdims)


def mean(x: Any, axis: Any = None, keepdims: bool = False) -> Node:
    """The mean; of integers, in float32."""
    x = as_node(x)
    return _along(_mean, x if x.dtype in FLOATS else cast(x, "float32"), axis, keepdims)


def any(x: Any, axis: Any = None, keepdims: bool = False) -> Node:
    return max(cast(x, "bool"), axis, keepdims)


def all(x: Any, axis: Any = None, keepdims: bool = False) -> Node:
    return min(cast(x, "bool"), axis, keepdims)


@operator(Pattern.REDUCTION, name="arg_extremum")
def _arg_extremum(x: Tensor, *, op: str, axis: int, keepdims: bool, last: bool) -> Tensor:
    size = x.shape[axis]
    empty = index.as_index(index.product(replaced(x.shape, axis))) == 0
    require((size >= 1) | empty, "axis {} of the shape {} has no elements", axis, x.shape)
    best = _accumulated(op, x, (axis,), keepdims)

    def candidate(at: Sequence[Expr], result: Sequence[Expr]) -> Expr:
        wins = (x[at] == best[result]) | isnan(x[at])
        return scalar.where(wins, at[axis], 0 if last else size)

    return _reduced("max" if last else "min", x, (axis,), keepdims, candidate)


def _arg(op: str, x: Any, axis: int | None, keepdims: bool, last: bool) -> Node:
    x = flatten(x) if axis is None else as_node(x)
    with concerning(f"arg{op}"):
        place = normalize_axis(axis or 0, x.ndim)
    return as_node(_arg_extremum(x, op=op, axis=place, keepdims=bool(keepdims), last=bool(last)))


def argmax(x: Any, axis: int | None = None, keepdims: bool = False, *, last: bool = False) -> Node:
    """The position of the first, or the `last`, largest element. A NaN beats every number."""
    return _arg("max", x, axis, keepdims, last)


def argmin(x: Any, axis: int | None = None, keepdims: bool = False, *, last: bool = False) -> Node:
    return _arg("min", x, axis, keepdims, last)
