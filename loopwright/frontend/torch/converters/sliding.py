"""Convolutions and pools."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from loopwright.compute_dag.expr.dtypes import FLOATS
from loopwright.errors import UnsupportedError
from loopwright.frontend.torch.registry import Call, converter
from loopwright.graph import ops
from loopwright.graph.ir import Node
from loopwright.graph.ops.elementwise import widened
from loopwright.graph.ops.layers import along
from loopwright.graph.tracing.builder import shape_now
from loopwright.graph.tracing.values import view

Ints = Sequence[int]


def _each(values: Sequence[Any], rank: int) -> list[int]:
    """One value stands for every axis."""
    if not all(isinstance(value, int) for value in values):
        raise UnsupportedError("the window is not fixed")
    return list(values) * rank if len(values) == 1 else list(values)


@converter("convolution")
def convolution(
    call: Call,
    x: Node,
    weight: Node,
    bias: Node | None,
    strides: Ints,
    padding: Ints,
    dilations: Ints,
    transposed: bool,
    extra: Ints,
    groups: int,
) -> Node:
    rank = weight.ndim - 2
    (groups,), before = _each([groups], 1), _each(padding, rank)
    after = [p - e * transposed for p, e in zip(before, _each(extra, rank), strict=True)]
    y: Node = (ops.conv_transpose if transposed else ops.conv)(
        widened(x),
        widened(weight),
        strides=_each(strides, rank),
        pads=before + after,
        dilations=_each(dilations, rank),
        groups=groups,
    )
    return y if bias is None else y + along(call.operand(bias), y)


def _pool(
    rule: Callable[..., Node], rank: int, x: Node, window: Ints, strides: Ints, padding: Ints
) -> Node:
    """PyTorch's pools also take a single image, with no batch axis."""
    if x.dtype not in FLOATS:
        raise UnsupportedError(f"the tensor is {x.dtype}")
    single = x.ndim == rank + 1
    y = rule(
        ops.expand_dims(x, 0) if single else x,
        window=_each(window, rank),
        strides=_each(strides or window, rank),
        pads=_each(padding, rank) * 2,
    )
    return view(y, shape_now(y)[1:]) if single else y


def _max_pool(rank: int, call: Call, x: Node, *arguments: Any) -> tuple[Node, None]:
    *window, dilations, ceil = arguments
    rule = partial(ops.max_pool, dilations=_each(dilations, rank), ceil_mode=ceil)
    return _pool(rule, rank, x, *window), None


def _avg_pool(rank: int, call: Call, x: Node, *arguments: Any) -> Node:
    *window, ceil, count_pads, divisor = arguments
    if divisor is not None:
        raise UnsupportedError("it has a divisor_override")
    return _pool(partial(ops.avg_pool, ceil_mode=ceil, count_pads=count_pads), rank, x, *window)


for _rank in (2, 3):
    converter(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    converter(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))


@converter("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_avg_pool(call: Call, x: Node, counts: Ints) -> Node:
    """Windows of one size are an ordinary pool. Others are averaged one axis at a time."""
    rank = len(counts)
    pairs = list(zip(_each(shape_now(x)[-rank:], rank), _each(counts, rank), strict=True))
    if not all(size and count for size, count in pairs):
        raise UnsupportedError("the image is empty")
    if all(size % count == 0 for size, count in pairs):
        return _pool(ops.avg_pool, rank, x, [size // count for size, count in pairs], [], [0])
    y = widened(x)
    for axis, (size, count) in enumerate(pairs, x.ndim - rank):
        spans = [(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
        windows = [ops.strided_slice(y, [start], [stop], axes=[axis]) for start, stop in spans]
        y = ops.concatenate([ops.mean(window, axis, keepdims=True) for window in windows], axis)
    return y
