"""Operators that rearrange, repeat, join or surround elements."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.compute_dag import Expr, Extent, Tensor, compute
from loopwright.compute_dag.expr import dtypes, index, scalar
from loopwright.compute_dag.functions import clip, maximum, minimum
from loopwright.errors import InputError, ShapeError, suggest
from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ir.types import Shape
from loopwright.graph.ops.axes import normalize_axes, normalize_axis, replaced, size_list
from loopwright.graph.ops.elementwise import cast
from loopwright.graph.ops.shapes import expand_dims
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.graph.tracing.broadcasting import broadcast_read, broadcast_shapes
from loopwright.graph.tracing.builder import (
    concerning,
    holds,
    prefix,
    require,
    same,
    shape_now,
    simplify,
)
from loopwright.graph.tracing.operator import Pattern, operator
from loopwright.graph.tracing.values import as_node, as_operands, sizes_of, view

PAD_MODES = ("constant", "edge", "reflect", "wrap")

# The time to compile a join grows faster than its parts. So very many are joined in runs, which
# costs one more copy; equal runs share a kernel.
_MOST_PARTS, _RUN = 64, 32


@operator(Pattern.INJECTIVE, name="transpose")
def _transpose(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    if axes == tuple(range(x.ndim)):
        return x
    origin = [axes.index(place) for place in range(x.ndim)]
    return compute([x.shape[a] for a in axes], lambda *at: x[[at[o] for o in origin]], "transpose")


def transpose(x: Any, axes: Sequence[int] | None = None) -> Node:
    """With axis `axes[i]` in place i; by default, with the axes in reverse order."""
    x = as_node(x)
    with concerning("transpose"):
        order = normalize_axes(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
        if len(order) != x.ndim:
            raise ShapeError(f"{prefix()}{list(order)} is not an order of the axes of {x.type}")
    if isinstance(x, ir.Apply) and is_apply(x, "transpose"):
        x, order = x.args[0], tuple(x.attrs["axes"][place] for place in order)
    return as_node(_transpose(x, axes=order))


def swapped(x: Node) -> Node:
    """Each matrix in the last two axes, transposed. A vector stays as it is."""
    return x if x.ndim < 2 else transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


@operator(Pattern.BROADCAST, name="broadcast_to")
def _broadcast_to(x: Tensor, *, shape: Shape) -> Tensor:
    require(x.ndim <= len(shape), "cannot stretch {} to {}", x.shape, shape)
    for extent, wanted in zip(x.shape[::-1], shape[::-1], strict=False):
        if extent != wanted and extent != 1:
            fits = (index.as_index(extent) == wanted) | (index.as_index(extent) == 1)
            require(fits, "cannot stretch {} to {}", x.shape, shape)
    broadcast_shapes(x.shape, shape)  # for the guards that prove the reads safe
    shape = tuple(map(simplify, shape))
    if shape == tuple(map(simplify, x.shape)):
        return x
    return compute(shape, lambda *at: broadcast_read(x, at, shape), "broadcast")


def broadcast_to(x: Any, shape: Any) -> Node:
    """Stretched to a shape, which is a list of sizes or an integer vector."""
    with concerning("broadcast_to"):
        sizes = size_list(shape, "the shape")
    return as_node(_broadcast_to(as_node(x), shape=sizes))


@operator(Pattern.INJECTIVE, name="tile", fold=lambda x, repeats: np.tile(x, repeats))
def _tile(x: Tensor, *, repeats: Shape) -> Tensor:
    if all(count == 1 for count in repeats):
        return x
    shape = [index.product(pair) for pair in zip(x.shape, repeats, strict=True)]
    return compute(shape, lambda *at: x[[i % n for i, n in zip(at, x.shape, strict=True)]], "tile")


def tile(x: Any, repeats: Any) -> Node:
    """Repeated whole along each axis, as often as a list or an integer vector says."""
    x = as_node(x)
    with concerning("tile"):
        counts = size_list(repeats, "the repeats")
    rank = max(x.ndim, len(counts))
    x = expand_dims(x, range(rank - x.ndim))
    return as_node(_tile(x, repeats=(1,) * (rank - len(counts)) + counts))


@operator(Pattern.INJECTIVE, name="concatenate", fold=np.concatenate)
def _concatenate(parts: list[Tensor], *, axis: int) -> Tensor:
    shape = list(parts[0].shape)
    for part in parts[1:]:
        shown = (parts[0].shape, part.shape, axis)
        require(part.ndim == len(shape), "cannot join shapes {} and {} on axis {}", *shown)
        for place in set(range(part.ndim)) - {axis}:
            a, b = shape[place], part.shape[place]
            message = "cannot join shapes {} and {} on axis {}: dimension {} is {} against {}"
            shape[place] = same(a, b, message, *shown, place, a, b)
    filled = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(filled) == 1:
        return filled[0]
    *starts, shape[axis] = [0, *itertools.accumulate(part.shape[axis] for part in filled)]

    def element(at: Sequence[Expr], low: int, high: int) -> Expr:
        """A binary search, so that the choices do not nest as deep as there are parts."""
        if high - low == 1:
            offset = 0 if filled[low].shape[axis] == 1 else at[axis] - starts[low]
            return filled[low][replaced(at, axis, offset)]
        middle = (low + high) // 2
        halves = element(at, low, middle), element(at, middle, high)
        return scalar.where(at[axis] < starts[middle], *halves)

    return compute(shape, lambda *at: element(at, 0, len(filled)), "concatenate")


def concatenate(tensors: Sequence[Any], axis: int = 0) -> Node:
    """Joined along an axis. They must agree on every other."""
    with concerning("concatenate"):
        parts = _alike(tensors)
        axis = normalize_axis(axis, parts[0].ndim)
    while len(parts) > _MOST_PARTS:
        starts = range(0, len(parts), _RUN)
        parts = [_concatenate(parts[start : start + _RUN], axis=axis) for start in starts]
    return as_node(_concatenate(parts, axis=axis))


def stack(tensors: Sequence[Any], axis: int = 0) -> Node:
    """Joined along a new axis."""
    return concatenate([expand_dims(part, axis) for part in _alike(tensors)], axis)


def _alike(tensors: Sequence[Any]) -> list[Node]:
    if not (items := tuple(tensors)):
        raise InputError(f"{prefix()}there must be at least one tensor to join")
    (parts,) = as_operands([items])
    dtype = functools.reduce(dtypes.promote, [part.dtype for part in parts])
    return [cast(part, dtype) for part in parts]


@operator(Pattern.INJECTIVE, name="pad")
def _pad(x: Tensor, value: Tensor | None, *, before: Shape, after: Shape, mode: str) -> Tensor:
    if all(width == 0 for width in before + after):
        return x
    margins = list(zip(before, x.shape, after, strict=True))

    def filled(*at: Expr) -> Expr:
        assert value is not None
        inside = []
        for i, (ahead, size, behind) in zip(at, margins, strict=True):
            inside += [] if holds(ahead <= 0) else [i >= ahead]
            inside += [] if holds(behind <= 0) else [i < ahead + size]
        element = x[[i - ahead for i, ahead in zip(at, before, strict=True)]]
        return scalar.where(scalar.all_of(inside), element, value[()])

    def repeated(*at: Expr) -> Expr:
        return x[[_source(mode, i, *margin) for i, margin in zip(at, margins, strict=True)]]

    shape = [sum(margin) for margin in margins]
    return compute(shape, filled if mode == "constant" else repeated, "pad")


def _source(mode: str, at: Expr, before: Extent, size: Extent, after: Extent) -> Expr:
    """The position that padding repeats. Negative widths cut first."""
    if holds(before <= 0) and holds(after <= 0):
        return at - before
    cut = simplify(maximum(-before, 0))
    kept = simplify(size - cut - maximum(-after, 0))
    nothing_added = (index.as_index(before) <= 0) & (after <= 0)
    require((kept >= 1) | nothing_added, "{} padding has no elements to repeat", mode)
    position = at - simplify(maximum(before, 0))
    if mode == "edge":
        return cut + clip(position, 0, kept - 1)
    if mode == "wrap":
        return cut + position % kept
    period = 2 * (kept - 1)
    once = holds(before < kept) and holds(after < kept)
    phase = maximum(position, -position) if once else position % period
    return cut + minimum(phase, period - phase)


def pad(x: Any, widths: Any, value: Any = 0, mode: str = "constant") -> Node:
    """With a (before, after) pair of margins on each axis. A negative width cuts.

    The margins hold `value`, or by `mode` repeat the "edge", "reflect" or "wrap" around.
    """
    x = as_node(x)
    with concerning("pad"):
        if mode not in PAD_MODES:
            raise InputError(f"{prefix()}unknown mode {mode!r}; {suggest(mode, PAD_MODES)}")
        pairs = sizes_of(widths)
        pairs = pairs if isinstance(pairs, tuple) else ((pairs, pairs),) * x.ndim
        if [len(p) if isinstance(p, tuple) else 0 for p in pairs] != [2] * x.ndim:
            raise ShapeError(f"{prefix()}{x.type} takes {x.ndim} pairs of widths, not {pairs}")
        for pair, size in zip(pairs, shape_now(x), strict=True):
            require(size + sum(pair) >= 0, "cannot pad {} by {}", x.shape, pairs)
        filler = view(cast(as_node(value, x.dtype), x.dtype), ()) if mode == "constant" else None
    before, after = (tuple(pair[side] for pair in pairs) for side in (0, 1))
    return as_node(_pad(x, filler, before=before, after=after, mode=mode))


@operator(Pattern.INJECTIVE, name="triangle", values=("diagonal",))
def _triangle(x: Tensor, diagonal: Extent, *, upper: bool) -> Tensor:
    require(x.ndim >= 2, "a triangle needs a matrix, but got the shape {}", x.shape)
    if isinstance(diagonal, tuple):
        raise InputError(f"the diagonal must be one integer, not {diagonal}")

    def element(*at: Expr) -> Expr:
        distance = at[-1] - at[-2]
        kept = distance >= diagonal if upper else distance <= diagonal
        return scalar.where(kept, x[at], scalar.cast(0, x.dtype))

    return compute(x.shape, element, "triangle")


def triu(x: Any, k: Any = 0) -> Node:
    """With zeros below the k-th diagonal of the last two axes."""
    return as_node(_triangle(as_node(x), k, upper=True))


def tril(x: Any, k: Any = 0) -> Node:
    """With zeros above the k-th diagonal of the last two axes."""
    return as_node(_triangle(as_node(x), k, upper=False))
