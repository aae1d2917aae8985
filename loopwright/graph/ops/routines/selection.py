"""Operators that keep some of their input, so that the data decides the size of the result."""

from __future__ import annotations

from typing import Any

from loopwright.compute_dag import Extent, Tensor, cast, compute, functions, reduce_axis
from loopwright.compute_dag.expr import index
from loopwright.compute_dag.expr.dtypes import FLOATS, INDEX
from loopwright.errors import InputError
from loopwright.graph.ir import Node
from loopwright.graph.ops.axes import integer_list
from loopwright.graph.ops.gathering import take
from loopwright.graph.ops.routines.defining import each_index, routine, trimmed
from loopwright.graph.ops.routines.ordering import merge_sort
from loopwright.graph.ops.shapes import flatten
from loopwright.graph.tracing.builder import concerning, constant, require, same
from loopwright.graph.tracing.operator import Pattern, operator
from loopwright.graph.tracing.values import as_node, sizes_of, view
from loopwright.lowering import ir
from loopwright.script import Array, empty, zeros


@operator(Pattern.REDUCTION, name="count_nonzero")
def _count_nonzero(x: Tensor) -> Tensor:
    axes = [reduce_axis(extent) for extent in x.shape]
    return compute((), lambda: functions.sum(cast(cast(x[axes], "bool"), INDEX), axes), "count")


def _nonzero_script(x: Array, out: Array) -> None:
    found = zeros(())

    def visit(at: Any) -> None:
        # The second test matters only if another thread has changed an input since the count.
        if x[at] and found[()] < out.shape[1]:
            for axis, position in enumerate(at):
                out[axis, found[()]] = position
            found[()] += 1

    each_index(x.shape, visit)


@operator(Pattern.OPAQUE, name="nonzero")
def _nonzero(x: Tensor, *, count: Extent) -> ir.Function:
    return routine(_nonzero_script, [x], [(INDEX, (x.ndim, count))])


def nonzero(x: Any) -> Node:
    """The indices of the elements that are not 0, in row-major order: one row for each axis."""
    x = as_node(x)
    return as_node(_nonzero(x, count=sizes_of(_count_nonzero(x), signed=False)))


def compress(x: Any, condition: Any, axis: int | None = None) -> Node:
    """The slices along an axis, or else the elements, for which a vector of conditions holds."""
    condition = as_node(condition)
    with concerning("compress"):
        require(condition.ndim == 1, "the condition must be a vector, not {}", condition.shape)
    return take(x, flatten(nonzero(condition)), axis)


def _span(box: Array, axis: int, centered: bool) -> Any:
    a, b = box[axis], box[axis + 2]
    return (a - b / 2, a + b / 2) if centered else (min(a, b), max(a, b))


def _overlap(a: Array, b: Array, limit: Any, centered: bool) -> Any:
    """Whether the intersection of two boxes, over their union, is above the limit."""
    area_a, area_b, shared = 1, 1, 1
    for axis in (0, 1):
        (low_a, high_a), (low_b, high_b) = _span(a, axis, centered), _span(b, axis, centered)
        area_a, area_b = area_a * (high_a - low_a), area_b * (high_b - low_b)
        shared = shared * max(min(high_a, high_b) - max(low_a, low_b), 0)
    return shared > 0 and shared / (area_a + area_b - shared) > limit


def _suppress_script(
    boxes: Array,
    scores: Array,
    overlap: Array,
    lowest: Array,
    out: Array,
    total: Array,
    *,
    most: Any,
    filtered: bool,
    centered: bool,
) -> None:
    batches, classes, count = scores.shape
    order, kept = empty((2, count)), 0
    for line in range(batches * classes):
        batch, label = line // classes, line % classes
        score, box, candidates = scores[batch, label], boxes[batch], 0
        for i in range(count):
            if not filtered or score[i] > lowest[()]:
                order[0, candidates] = i
                candidates += 1
        row = merge_sort(order, candidates, lambda a, b: score[a] > score[b])  # noqa: B023
        first = kept
        for place in range(candidates):
            if kept - first == most:
                break
            i, earlier = order[row, place], first
            while earlier < kept and not _overlap(
                box[i], box[out[earlier, 2]], overlap[()], centered
            ):
                earlier += 1
            if earlier == kept:
                out[kept, 0], out[kept, 1], out[kept, 2] = batch, label, i
                kept += 1
    total[()] = kept


@operator(Pattern.OPAQUE, name="non_max_suppression")
def _suppress(
    boxes: Tensor,
    scores: Tensor,
    overlap: Tensor,
    lowest: Tensor,
    *,
    most: Extent,
    filtered: bool,
    centered: bool,
) -> ir.Function:
    if boxes.dtype not in FLOATS or scores.dtype not in FLOATS:
        raise InputError(f"boxes and scores must be floats, not {boxes.dtype} and {scores.dtype}")
    message = "boxes are (batch, n, 4) and scores (batch, classes, n), not {} and {}"
    require(boxes.ndim == scores.ndim == 3, message, boxes.shape, scores.shape)
    for actual, wanted in zip(boxes.shape, (*scores.shape[::2], 4), strict=True):
        same(actual, wanted, message, boxes.shape, scores.shape)
    most = index.as_extent(functions.minimum(most, scores.shape[2]))
    results = [(INDEX, (index.product((*scores.shape[:2], most)), 3)), (INDEX, ())]
    operands = [boxes, scores, overlap, lowest]
    return routine(
        _suppress_script, operands, results, most=most, filtered=filtered, centered=centered
    )


def non_max_suppression(
    boxes: Any,
    scores: Any,
    max_per_class: Any,
    iou_threshold: Any = 0.0,
    score_threshold: Any = None,
    centered: bool = False,
) -> Node:
    """Rows of (batch, class, box): best score first, each box that overlaps no earlier one of its
    class by more than `iou_threshold`. A box is two corners, or with `centered` (x, y, w, h)."""
    with concerning("non_max_suppression"):
        counts = integer_list(max_per_class, "max_per_class", signed=False)
        require(len(counts) == 1, "max_per_class must be one number, not {}", counts)
        lowest = constant(0.0) if score_threshold is None else score_threshold
        limits = view(iou_threshold, ()), view(lowest, ())
    most = index.as_extent(functions.maximum(counts[0], 0))
    filtered = score_threshold is not None
    chosen, total = _suppress(
        boxes, scores, *limits, most=most, filtered=filtered, centered=bool(centered)
    )
    return trimmed(chosen, total)
