"""Operators that combine or order the elements along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from loopwright.compute_dag.expr import index
from loopwright.errors import UnsupportedError
from loopwright.frontend.torch.registry import Call, as_dtype, converter
from loopwright.graph import ops
from loopwright.graph.ir import Node
from loopwright.graph.ops.reductions import raw_moment, reduce_l2
from loopwright.graph.tracing.values import view

Axes = int | Sequence[int] | None


def _axes(x: Node, axes: Axes) -> tuple[int, ...]:
    """No axes mean all. A scalar has none, though PyTorch lets it name one."""
    listed = [axes] if isinstance(axes, int) else axes
    return tuple(sorted(a % x.ndim for a in listed) if listed and x.ndim else range(x.ndim))


def _reduce(
    rule: Callable[..., Node], call: Call, x: Node, axes: Axes = None, keep: bool = False, *_: Any
) -> Node:
    return rule(call.operand(as_dtype(x, call.dtype)), _axes(x, axes), keep)


def _reduce_all(rule: Callable[..., Node], call: Call, x: Node, *_: Any) -> Node:
    return _reduce(rule, call, x)


for _whole, _along, _rule in (
    ("sum", "sum.dim_IntList", ops.sum),
    ("mean", "mean.dim", ops.mean),
    ("prod", "prod.dim_int", ops.prod),
    ("max", "amax", ops.max),
    ("min", "amin", ops.min),
):
    converter(_whole)(partial(_reduce_all, _rule))
    converter(_along)(partial(_reduce, _rule))


def _test(
    rule: Callable[..., Node], call: Call, x: Node, axes: Axes = None, keep: bool = False
) -> Node:
    return rule(x, () if axes == [] else _axes(x, axes), keep)


converter("any any.dim any.dims")(partial(_test, ops.any))
converter("all all.dim all.dims")(partial(_test, ops.all))


def _vector(x: Node) -> Node:
    return x if x.ndim else ops.flatten(x)


def _position(rule: Callable[..., Node], call: Call, x: Node, axis: int | None, _: bool) -> Node:
    return view(rule(_vector(x), axis), call.shape)


converter("argmax")(partial(_position, ops.argmax))
converter("argmin")(partial(_position, ops.argmin))


@converter("max.dim")
def max_along(call: Call, x: Node, axis: int, keep: bool) -> tuple[Node, Node]:
    return ops.max(x, _axes(x, axis), keep), _position(ops.argmax, call, x, axis, keep)


@converter("min.dim")
def min_along(call: Call, x: Node, axis: int, keep: bool) -> tuple[Node, Node]:
    return ops.min(x, _axes(x, axis), keep), _position(ops.argmin, call, x, axis, keep)


@converter("var_mean.correction")
def var_mean(call: Call, x: Node, axes: Axes, correction: Any, keep: bool) -> tuple[Node, Node]:
    """In float64, as PyTorch accumulates them."""
    over = _axes(x, axes)
    mean = raw_moment(x, order=1, axes=over, keepdims=True)
    squares = ops.sum(ops.square(ops.cast(x, "float64") - mean), over, keep)
    count = as_dtype(index.product(x.shape[axis] for axis in over), "float64")
    freedom = count - as_dtype(1 if correction is None else correction, "float64")
    return squares / ops.maximum(freedom, 0), view(mean, call.shape)


@converter("var.correction")
def var(call: Call, *arguments: Any) -> Node:
    return var_mean(call, *arguments)[0]


@converter("std.correction")
def std(call: Call, *arguments: Any) -> Any:
    return ops.sqrt(var(call, *arguments))


@converter("linalg_vector_norm")
def vector_norm(call: Call, x: Node, order: Any, axes: Axes, keep: bool, _: Any) -> Any:
    x, over = call.operand(x), _axes(x, axes)
    if not isinstance(order, int | float) or order not in (1, 2, math.inf, -math.inf):
        raise UnsupportedError(f"the norm's order is {order}")
    if order == 2:
        return reduce_l2(x, axes=over, keepdims=keep)
    return {1: ops.sum, math.inf: ops.max, -math.inf: ops.min}[order](ops.abs(x), over, keep)


def _scan(rule: Callable[..., Node], call: Call, x: Node, axis: int, _: Any) -> Node:
    """PyTorch accumulates float32 in float64."""
    wide = as_dtype(
        _vector(as_dtype(x, call.dtype)), "float64" if "float" in call.dtype else "int64"
    )
    return view(rule(wide, axis), call.shape)


converter("cumsum")(partial(_scan, ops.cumsum))
converter("cumprod")(partial(_scan, ops.cumprod))


@converter("_softmax")
def softmax(call: Call, x: Node, axis: int, _: bool) -> Node:
    return view(ops.softmax(_vector(x), axis=axis), call.shape)


@converter("_safe_softmax")
def safe_softmax(call: Call, x: Node, axis: int, _: Any) -> Any:
    """A row that is masked throughout becomes zeros."""
    x = as_dtype(x, call.dtype)
    blank = ops.all(ops.equal(x, -math.inf), _axes(x, axis), keepdims=True)
    return ops.where(blank, as_dtype(0, call.dtype), softmax(call, x, axis, False))


@converter("_log_softmax")
def log_softmax(call: Call, x: Node, axis: int, _: bool) -> Node:
    return view(ops.log_softmax(_vector(x), axis=axis), call.shape)


@converter("topk")
def topk(call: Call, x: Node, k: Any, axis: int, largest: bool, _: bool) -> Sequence[Node]:
    return [view(part, call.shape) for part in ops.top_k(_vector(x), k, axis, largest)]


@converter("sort")
def sort(call: Call, x: Node, axis: int, descending: bool) -> Sequence[Node]:
    return topk(call, x, _vector(x).shape[axis], axis, descending, True)


@converter("sort.stable")
def stable_sort(call: Call, x: Node, _: bool, axis: int, descending: bool) -> Sequence[Node]:
    return sort(call, x, axis, descending)
