"""The Reduce family, ArgMax and ArgMin."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.dtypes import FLOATS
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.registry import converter
from loopwright.graph import ir, ops
from loopwright.graph.ops.axes import normalize_axes
from loopwright.graph.ops.reductions import reduce_l2

Axes = Sequence[int]


def _as_float(x: ir.Node) -> ir.Node:
    return ops.cast(x, "float32" if x.dtype in ("float16", "float32") else "float64")


def _mean(x: ir.Node, axes: Axes, keep: bool) -> ir.Node:
    if x.dtype in FLOATS:
        return ops.mean(x, axes, keep)
    count = index.product(x.shape[axis] for axis in axes)
    total = ops.sum(x if x.dtype == "uint64" else ops.cast(x, "int64"), axes, keep)
    result: ir.Node = ops.trunc_divide(total, count)
    return result


def _log_sum_exp(x: ir.Node, axes: Axes, keep: bool) -> ir.Node:
    x = _as_float(x)
    peak = ops.max(x, axes, keepdims=True)
    shift = ops.where(ops.isfinite(peak), peak, 0)
    result: ir.Node = ops.log(ops.sum(ops.exp(x - shift), axes, keepdims=True)) + shift
    return result if keep else ops.squeeze(result, axes)


# Several have functions in the standard, but only since their axes became an input.
_REDUCTIONS: dict[str, Callable[[ir.Node, Axes, bool], ir.Node]] = {
    "ReduceSum": ops.sum,
    "ReduceProd": ops.prod,
    "ReduceMax": ops.max,
    "ReduceMin": ops.min,
    "ReduceMean": _mean,
    "ReduceL1": lambda x, *how: ops.sum(abs(x), *how),
    "ReduceL2": lambda x, axes, keep: reduce_l2(x, axes=sorted(axes), keepdims=keep),
    "ReduceSumSquare": lambda x, *how: ops.sum(ops.square(x), *how),
    "ReduceLogSum": lambda x, *how: ops.log(ops.sum(_as_float(x), *how)),
    "ReduceLogSumExp": _log_sum_exp,
}


@converter(*_REDUCTIONS)
def reduce(node: OnnxNode) -> ir.Node:
    listed = node.attr("axes") or node.ints(1)
    unlisted = () if node.attr("noop_with_empty_axes") else None
    axes = normalize_axes(listed or unlisted, node.rank(0))
    result = _REDUCTIONS[node.op_type](node[0], axes, bool(node.attr("keepdims")))
    return ops.cast(result, node.dtype(0))


@converter("ArgMax", "ArgMin")
def arg_extremum(node: OnnxNode) -> ir.Node:
    find = ops.argmax if node.op_type == "ArgMax" else ops.argmin
    last = bool(node.attr("select_last_index"))
    return find(node[0], node.attr("axis"), node.attr("keepdims"), last=last)
