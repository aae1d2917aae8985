"""Operators whose inputs are positions."""

from __future__ import annotations

from loopwright.compute_dag.expr.dtypes import INDEX
from loopwright.errors import InputError
from loopwright.frontend.onnx.node import OnnxNode
from loopwright.frontend.onnx.registry import converter
from loopwright.graph import ir, ops
from loopwright.graph.ops.axes import size_list
from loopwright.graph.tracing.builder import require, same
from loopwright.graph.tracing.values import as_condition, view


@converter("Gather")
def gather(node: OnnxNode) -> ir.Node:
    return ops.take(node[0], node[1], node.attr("axis"))


@converter("GatherElements")
def gather_elements(node: OnnxNode) -> ir.Node:
    return ops.take_along_axis(node[0], node[1], node.attr("axis"))


@converter("GatherND")
def gather_nd(node: OnnxNode) -> ir.Node:
    result: ir.Node = ops.gather_nd(node[0], node[1], batch_dims=node.attr("batch_dims", 0))
    return result


def _along(vector: ir.Node, axis: int, rank: int) -> ir.Node:
    return ops.expand_dims(vector, [place for place in range(rank) if place != axis])


@converter("OneHot")
def one_hot(node: OnnxNode) -> ir.Node:
    rank = node.rank(0) + 1
    axis = node.axis(node.attr("axis"), rank)
    (depth,) = size_list(view(ops.cast(node[1], INDEX), ()), "the depth")
    indices = ops.expand_dims(ops.cast(node[0], INDEX), axis)
    if node.opset >= 11:
        indices = ops.where(indices < 0, indices + depth, indices)
    off, on = (ops.take(view(node[2], (2,)), place) for place in (0, 1))
    result: ir.Node = ops.where(ops.equal(indices, _along(ops.arange(depth), axis, rank)), on, off)
    return result


@converter("ReverseSequence")
def reverse_sequence(node: OnnxNode) -> ir.Node:
    batch, time, shape = node.attr("batch_axis"), node.attr("time_axis"), node.shape(0)
    if {batch, time} != {0, 1} or len(shape) < 2 or node.rank(1) != 1:
        raise InputError("batch and time must be the first two axes, and the lengths a vector")
    count = node.shape(1)[0]
    same(count, shape[batch], "there are {} lengths for a batch of {}", count, shape[batch])
    fitting = ops.all((node[1] >= 0) & (node[1] <= shape[time]))
    require(as_condition(fitting), "a length is not between 0 and {}", shape[time])
    lengths = _along(node[1], batch, len(shape))
    steps = _along(ops.arange(shape[time]), time, len(shape))
    sources = ops.where(steps < lengths, lengths - 1 - steps, steps)
    return ops.take_along_axis(node[0], ops.broadcast_to(sources, node.shape(0)), time)
