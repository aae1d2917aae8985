"""Reads and writes at positions that are data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from loopwright.compute_dag import Extent
from loopwright.errors import UnsupportedError
from loopwright.frontend.torch.registry import Call, as_dtype, converter
from loopwright.graph import ops
from loopwright.graph.ir import Node
from loopwright.graph.tracing.broadcasting import broadcast_shapes
from loopwright.graph.tracing.builder import shape_now
from loopwright.graph.tracing.values import view

_MASKS = ("bool", "uint8")


def _from_start(indices: Node, size: Extent) -> Node:
    """For the operators that refuse a negative index: it moves past the end, where we do too."""
    wide = ops.cast(indices, "int64")
    moved: Node = ops.where(wide < 0, as_dtype(size, "int64"), wide)
    return moved


@converter("embedding")
def embedding(call: Call, table: Node, indices: Node, *_: Any) -> Node:
    return ops.take(table, _from_start(indices, table.shape[0]), 0)


@converter("index_select")
def index_select(call: Call, x: Node, axis: int, indices: Node) -> Node:
    x = x if x.ndim else ops.flatten(x)
    return view(ops.take(x, _from_start(ops.flatten(indices), x.shape[axis]), axis), call.shape)


@converter("gather")
def gather(call: Call, x: Node, axis: int, indices: Node, *_: Any) -> Node:
    x, indices = (t if t.ndim else ops.flatten(t) for t in (x, indices))
    return view(ops.take_along_axis(x, _from_start(indices, x.shape[axis]), axis), call.shape)


class _Selection:
    """`x[indices]` in terms of `gather_nd`: the indexed axes come first, and then the others."""

    def __init__(self, x: Node, indices: Sequence[Node | None]) -> None:
        self.axes = [axis for axis, index in enumerate(indices) if index is not None]
        self.given = [index for index in indices if index is not None]
        if any(index.dtype in _MASKS for index in self.given):
            raise UnsupportedError("an index is a mask")
        self.order = [*self.axes, *(axis for axis in range(x.ndim) if axis not in self.axes)]
        shape = broadcast_shapes(*map(shape_now, self.given))
        self.parts = [ops.broadcast_to(ops.cast(index, "int64"), shape) for index in self.given]
        # As in NumPy, the indices' own axes stand in place of neighbouring axes, or else first.
        rank, adjacent = len(shape), self.axes[-1] - self.axes[0] < len(self.axes)
        ahead = self.axes[0] if adjacent else 0
        total = x.ndim - len(self.axes) + rank
        self.result_order = [*range(rank, rank + ahead), *range(rank), *range(rank + ahead, total)]
        self.shape = (*shape, *(shape_now(x)[axis] for axis in self.order[len(self.axes) :]))

    @property
    def coordinates(self) -> Node:
        return ops.stack(self.parts, -1)


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


@converter("index.Tensor _unsafe_index.Tensor")
def index(call: Call, x: Node, indices: Sequence[Node | None]) -> Node:
    chosen = _Selection(x, indices)
    if len(chosen.axes) == 1:
        return ops.take(x, chosen.given[0], chosen.axes[0])
    gathered = ops.gather_nd(ops.transpose(x, chosen.order), chosen.coordinates)
    return ops.transpose(gathered, chosen.result_order)


@converter("index_put _unsafe_index_put")
def index_put(call: Call, x: Node, indices: Sequence[Node | None], values: Node, add: bool) -> Any:
    values = as_dtype(values, x.dtype)
    *whole, mask = indices
    only_mask = mask is not None and mask.dtype in _MASKS and all(i is None for i in whole)
    if mask is not None and only_mask and values.ndim == 0:
        after = range(mask.ndim, x.ndim - len(whole))
        where = ops.expand_dims(ops.cast(mask, "bool"), after)
        return ops.where(where, x + values if add else values, x)
    chosen = _Selection(x, indices)
    shape = [chosen.shape[axis] for axis in chosen.result_order]
    values = view(values, values.shape[max(values.ndim - len(shape), 0) :])
    updates = ops.transpose(ops.broadcast_to(values, shape), _inverse(chosen.result_order))
    moved, reduction = ops.transpose(x, chosen.order), "add" if add else "none"
    written = ops.scatter_nd(moved, chosen.coordinates, updates, reduction=reduction)
    return ops.transpose(written, _inverse(chosen.order))


@converter("index_copy")
def index_copy(call: Call, x: Node, axis: int, indices: Node, values: Node) -> Any:
    if not x.ndim:
        raise UnsupportedError("the tensor is a scalar")
    places = _from_start(ops.flatten(indices), x.shape[axis])
    return index_put(call, x, [*[None] * (axis % x.ndim), places], values, False)


@converter("scatter.src scatter.value")
def scatter(call: Call, x: Node, axis: int, indices: Node, values: Any, how: str = "none") -> Any:
    if not x.ndim or not indices.ndim:
        raise UnsupportedError("a tensor is a scalar")
    values, shape = as_dtype(values, x.dtype), shape_now(indices)
    if values.ndim:  # it may be larger than the indices
        values = ops.strided_slice(values, [0] * x.ndim, list(shape))
    places, updates = _from_start(indices, x.shape[axis]), ops.broadcast_to(values, shape)
    return ops.scatter_elements(x, places, updates, axis=axis, reduction=how)


@converter("scatter_add")
def scatter_add(call: Call, x: Node, axis: int, indices: Node, values: Node) -> Any:
    return scatter(call, x, axis, indices, values, "add")
