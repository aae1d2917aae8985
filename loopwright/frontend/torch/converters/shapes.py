"""Operators that make tensors, or rearrange their elements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from loopwright.compute_dag import Extent
from loopwright.compute_dag.expr.dtypes import FLOATS
from loopwright.errors import UnsupportedError
from loopwright.frontend.torch.registry import CONVERTERS, Call, as_dtype, converter
from loopwright.graph import ops
from loopwright.graph.ir import Node
from loopwright.graph.ops import slicing
from loopwright.graph.tracing.builder import shape_now, simplify
from loopwright.graph.tracing.values import view


@converter("alias detach clone lift_fresh lift_fresh_copy _to_copy")
def identity(call: Call, x: Node, *_: Any) -> Node:
    return x


CONVERTERS["prims.convert_element_type.default"] = identity


@converter("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims")
def reshape(call: Call, x: Node, *_: Any) -> Node:
    return view(x, call.shape)


@converter("expand")
def expand(call: Call, x: Node, *_: Any) -> Node:
    return ops.broadcast_to(x, call.shape)


@converter("copy")
def copy(call: Call, target: Node, source: Any, *_: Any) -> Node:
    return ops.broadcast_to(as_dtype(source, call.dtype), call.shape)


@converter("permute")
def permute(call: Call, x: Node, axes: Sequence[int]) -> Node:
    return ops.transpose(x, axes)


@converter("t transpose.int")
def transpose(call: Call, x: Node, first: int = 0, second: int = -1) -> Node:
    if x.ndim < 2:
        return x
    axes = list(range(x.ndim))
    axes[first], axes[second] = axes[second], axes[first]
    return ops.transpose(x, axes)


@converter("slice.Tensor")
def slice_(call: Call, x: Node, axis: int, start: Any, stop: Any, step: Any) -> Node:
    return ops.strided_slice(x, [start], [stop], [step], [axis])


@converter("select.int")
def select(call: Call, x: Node, axis: int, position: Extent) -> Node:
    return slicing.select(x, position, axis % x.ndim)


@converter("split_with_sizes unsafe_split_with_sizes")
def split_with_sizes(call: Call, x: Node, sizes: Sequence[Extent], axis: int) -> Sequence[Node]:
    return ops.split(x, list(sizes), axis)


@converter("split.Tensor unsafe_split.Tensor")
def split(call: Call, x: Node, size: Extent, axis: int) -> Sequence[Node]:
    return ops.split(x, [shape[axis] for shape in call.shapes], axis)


@converter("unbind.int")
def unbind(call: Call, x: Node, axis: int) -> Sequence[Node]:
    return [slicing.select(x, place, axis % x.ndim) for place in range(len(call.shapes))]


@converter("cat")
def cat(call: Call, parts: Sequence[Node], axis: int) -> Node:
    """PyTorch skips an empty vector, whatever the rank of the others."""
    kept = [part for part in parts if part.ndim == len(call.shape)]
    return ops.concatenate([as_dtype(part, call.dtype) for part in kept], axis)


@converter("stack")
def stack(call: Call, parts: Sequence[Node], axis: int) -> Node:
    return ops.stack([as_dtype(part, call.dtype) for part in parts], axis)


@converter("repeat")
def repeat(call: Call, x: Node, counts: Sequence[Extent]) -> Node:
    return ops.tile(x, list(counts))


@converter("flip")
def flip(call: Call, x: Node, axes: Sequence[int]) -> Node:
    return ops.flip(x, list(axes)) if axes and x.ndim else x


@converter("tril")
def tril(call: Call, x: Node, diagonal: Extent) -> Node:
    return ops.tril(x, diagonal)


@converter("triu")
def triu(call: Call, x: Node, diagonal: Extent) -> Node:
    return ops.triu(x, diagonal)


def _pad(mode: str, call: Call, x: Node, widths: Sequence[Extent], value: Any = 0) -> Node:
    """PyTorch lists the widths from the last axis backwards."""
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    return ops.pad(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs, as_dtype(value, x.dtype), mode)


converter("constant_pad_nd")(partial(_pad, "constant"))
converter("reflection_pad1d reflection_pad2d reflection_pad3d")(partial(_pad, "reflect"))
converter("replication_pad1d replication_pad2d replication_pad3d")(partial(_pad, "edge"))


@converter("slice_scatter")
def slice_scatter(
    call: Call, x: Node, part: Node, axis: int, start: Any, stop: Any, step: Any
) -> Node:
    size, count = shape_now(x)[axis], shape_now(part)[axis]
    before = ops.strided_slice(x, [None], [0 if start is None else start], axes=[axis])
    first, part = shape_now(before)[axis], as_dtype(part, x.dtype)
    if isinstance(step, int) and step == 1:
        after = ops.strided_slice(x, [first + count], [None], axes=[axis])
        return ops.concatenate([before, part, after], axis)
    if not isinstance(count, int) or not count:
        raise UnsupportedError("the slice has a step, and no fixed length")
    offsets = ops.arange(size) - first
    chosen = (offsets >= 0) & (offsets < count * step) & ops.equal(offsets % step, 0)
    spread = ops.take(part, ops.clip(offsets // step, 0, count - 1), axis)
    along = view(chosen, (size, *[1] * (x.ndim - 1 - axis % x.ndim)))
    result: Node = ops.where(along, spread, x)
    return result


@converter("select_scatter")
def select_scatter(call: Call, x: Node, part: Node, axis: int, position: Extent) -> Node:
    start = simplify(position % shape_now(x)[axis])
    return slice_scatter(call, x, ops.expand_dims(part, axis), axis, start, None, 1)


def _filled(value: Any, call: Call, *_: Any) -> Node:
    return ops.broadcast_to(as_dtype(value, call.dtype), call.shape)


converter("zeros zeros_like new_zeros zero empty.memory_format empty_like new_empty")(
    partial(_filled, 0)
)
converter("ones ones_like new_ones")(partial(_filled, 1))


@converter("scalar_tensor")
def scalar_tensor(call: Call, value: Any, *_: Any) -> Node:
    return _filled(value, call)


@converter("full full_like fill.Scalar fill.Tensor")
def full(call: Call, like: Any, value: Any, *_: Any) -> Node:
    return _filled(value, call)


@converter("new_full")
def new_full(call: Call, like: Node, shape: Any, value: Any, *_: Any) -> Node:
    return _filled(value, call)


@converter("arange")
def arange(call: Call, *_: Any) -> Node:
    return ops.arange(call.shape[0])


@converter("arange.start")
def arange_from(call: Call, start: Any, *_: Any) -> Node:
    return arange_by(call, start, None, 1)


@converter("arange.start_step")
def arange_by(call: Call, start: Any, stop: Any, step: Any, *_: Any) -> Node:
    fractional = any(isinstance(value, float | Node) for value in (start, step))
    wide = "float64" if fractional and call.dtype in FLOATS else "int64"
    return as_dtype(start, wide) + ops.cast(arange(call), wide) * as_dtype(step, wide)
