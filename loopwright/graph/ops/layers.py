"""Layers that are several operators. Fusion makes each of them one kernel again."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from loopwright.compute_dag.expr import dtypes, index
from loopwright.errors import InputError, ShapeError
from loopwright.graph.ir import Node
from loopwright.graph.ops.elementwise import widened
from loopwright.graph.ops.linear import contract, matmul
from loopwright.graph.ops.normalization import group_statistics, normalize
from loopwright.graph.ops.numerics import accumulator
from loopwright.graph.ops.reductions import raw_moment
from loopwright.graph.ops.shapes import expand_dims
from loopwright.graph.tracing.builder import prefix, require, shape_now
from loopwright.graph.tracing.values import as_node, view

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


def _affine(layer: Callable[[Node], Node], x: Any, scale: Any, bias: Any) -> Node:
    """layer(x) * scale + bias. float16 is rounded once, at the end."""
    x = as_node(x)
    y = layer(widened(x))
    y = y if scale is None else y * scale
    y = y if bias is None else y + bias
    given = [as_node(value, x.dtype).dtype for value in (scale, bias) if value is not None]
    is_half = x.dtype == functools.reduce(dtypes.promote, given, x.dtype) == "float16"
    return y.astype("float16") if is_half else y


def dense(x: Any, weight: Any, bias: Any = None) -> Node:
    """`x @ weight + bias`."""
    return _affine(lambda wide: matmul(wide, weight), x, None, bias)


def layer_norm(
    x: Any, scale: Any = None, bias: Any = None, axes: Sequence[int] = (-1,), epsilon: float = 1e-5
) -> Node:
    """`x` with mean 0 and variance 1 over `axes`, times `scale`, plus `bias`."""
    return _affine(partial(normalize, axes=axes, epsilon=epsilon), x, scale, bias)


def rms_norm(x: Any, scale: Any = None, axes: Sequence[int] = (-1,), epsilon: float = 1e-5) -> Node:
    """`x` with mean square 1 over `axes`, times `scale`."""
    return _affine(partial(normalize, axes=axes, epsilon=epsilon, center=False), x, scale, None)


def group_norm(x: Node, groups: int, epsilon: float) -> Node:
    """`x[batch, channels, *space]` with mean 0 and variance 1 over each group of channels.

    The passes over the image work by channel, so they fill vectors in either layout, however few
    channels a group has.
    """
    if x.ndim < 2 or groups < 1:
        raise ShapeError(f"cannot divide the channels of shape {x.shape} into {groups} groups")
    batch, channels, *space = shape = shape_now(x)
    require(channels % groups == 0, "cannot divide {} channels into {} groups", channels, groups)
    rows = view(x, (batch, channels, index.product(space)))
    if channels == groups:
        return view(normalize(rows, axes=(2,), epsilon=epsilon), shape)
    rows = rows.astype(accumulator(x.dtype))
    means = raw_moment(rows, order=1, axes=(2,))
    variances = raw_moment(_minus(rows, means), order=2, axes=(2,))
    center, scale = group_statistics(means, variances, groups=groups, epsilon=epsilon)
    y = _minus(rows, center) * expand_dims(scale.astype(rows.dtype), 2)
    return view(y, shape).astype(x.dtype)


def _minus(rows: Node, means: Node) -> Node:
    """Each row less its float64 mean, in two parts, so that a nearly flat row keeps its digits."""
    rounded = means.astype(rows.dtype)
    rest = (means - rounded).astype(rows.dtype)
    return rows - expand_dims(rounded, 2) - expand_dims(rest, 2)


def along(vector: Any, x: Node, axis: int = 1) -> Node:
    """A value for each position of one axis of `x`, shaped to broadcast against it."""
    vector = as_node(vector)
    if not -x.ndim <= axis < x.ndim:
        raise ShapeError(f"{prefix()}shape {x.shape} has no axis {axis}")
    size = vector.tensor_type.size
    require(size == x.shape[axis], "expected {} values, one a channel, not {}", x.shape[axis], size)
    return view(vector, (x.shape[axis], *[1] * (x.ndim - 1 - axis % x.ndim)))


def batch_norm(
    x: Any, scale: Any, bias: Any, mean: Any, variance: Any, epsilon: float = 1e-5, axis: int = 1
) -> Node:
    """Batch normalisation for inference. The mean goes first, so that no digits cancel later."""
    x = as_node(x)
    wide = "float64" if x.dtype == "float64" else "float32"
    scale, bias, mean, variance = (
        along(vector, x, axis).astype(wide) for vector in (scale, bias, mean, variance)
    )
    factor = scale / (variance + epsilon) ** 0.5
    y: Node = (x.astype(wide) - mean) * factor + bias
    return y.astype(x.dtype)


def einsum(equation: str, *operands: Any) -> Node:
    """NumPy's `einsum`. Operands are contracted two at a time, from the left."""
    nodes = [as_node(operand) for operand in operands]
    labels, result = _parse(equation, [node.ndim for node in nodes])
    if len(nodes) == 1:
        alone: Node = contract(*nodes, labels=labels, result=result)
        return alone
    if len(nodes) > 2 and all(node.dtype == "float16" for node in nodes):
        return einsum(equation, *map(widened, nodes)).astype("float16")
    total, held = nodes[0], labels[0]
    for place in range(1, len(nodes)):
        wanted = set(result).union(*labels[place + 1 :])
        kept = [label for label in dict.fromkeys(held + labels[place]) if label in wanted]
        kept = result if place == len(nodes) - 1 else kept
        total, held = contract(total, nodes[place], labels=(held, labels[place]), result=kept), kept
    return total


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[int]], list[int]]:
    """The labels of each operand and of the result. Those under an ellipsis are negative."""
    problem = f"{prefix()}the equation {equation!r} does not fit operands of ranks {list(ranks)}"
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks):
        raise InputError(problem)

    def expand(term: str, hidden: int) -> list[int]:
        if not (match := _TERM.fullmatch(term)):
            raise InputError(problem)
        return [*map(ord, match[1]), *range(-hidden if match[2] else 0, 0), *map(ord, match[3])]

    pairs = zip(terms, ranks, strict=True)
    labels = [expand(term, rank - len(term.replace(".", ""))) for term, rank in pairs]
    counts = Counter(label for own in labels for label in own)
    if arrow:
        result = expand(right, sum(label < 0 for label in counts))
    else:
        result = sorted(label for label, count in counts.items() if label < 0 or count == 1)
    fits = list(map(len, labels)) == list(ranks) and len(set(result)) == len(result)
    if not fits or not set(result) <= set(counts):
        raise InputError(problem)
    return labels, result
