"""Chooses layouts over the whole graph, by moving transposes until they cancel.

A convolution becomes transpose -> channels-last convolution -> transpose. Each operator that does
not care about the order of axes then takes its input untransposed, and transposes its result. So a
transpose travels forwards until it meets its inverse, or the first operator that needs it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

from loopwright.compute_dag import Extent
from loopwright.compute_dag.expr import index
from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ir.traversal import functions_of, nodes_in
from loopwright.graph.ops.movement import transpose
from loopwright.graph.ops.numerics import is_one
from loopwright.graph.passes.matching import Matcher, applied, is_pointwise, reapply
from loopwright.graph.tracing.base_operator import is_apply
from loopwright.graph.tracing.builder import shape_now
from loopwright.graph.tracing.values import view

_T = TypeVar("_T")
Order = tuple[int, ...]  # as `transpose` takes it

_CONVOLUTIONS = ("conv", "conv_transpose")
_POOLS = ("max_pool", "avg_pool", "lp_pool")
_REDUCTIONS = ("sum", "prod", "max", "min", "mean", "raw_moment", "reduce_l2")
#: Operators that keep their rank, and their attributes that have an entry for each axis.
_BY_AXIS = {
    "slice": ("starts", "steps", "shape"),
    "pad": ("before", "after"),
    "resize": ("shape", "scales", "regions"),
    **dict.fromkeys(("softmax", "log_softmax", "normalize", "lp_normalize"), ()),
    **dict.fromkeys(("local_response_norm", *_REDUCTIONS), ()),
}


class ChooseLayouts(Matcher):
    def replace(self, old: ir.Apply) -> Node | None:
        args = [self.new(arg) for arg in old.args]
        if is_apply(old, "transpose"):
            return transpose(args[0], old.attrs["axes"])
        if is_apply(old, *_CONVOLUTIONS, *_POOLS):
            return self._channels_last(old, args)
        if is_pointwise(old) or is_apply(old, "concatenate"):
            return _through_all(old, args)
        if is_apply(old, "view"):
            return view_then_transpose(args[0], shape_now(old))
        order = _order_of(args[0]) if args else None
        if order is not None and is_apply(old, *_BY_AXIS):
            return _through_first(old, args, order)
        return None

    @cached_property
    def _convolutions(self) -> int:
        nodes = (n for function in functions_of(self.module) for n in nodes_in(function.body))
        return sum(is_apply(node, *_CONVOLUTIONS) for node in nodes)

    def _channels_last(self, old: ir.Apply, args: list[Node]) -> Node | None:
        if old.attrs["channels_last"]:
            return None
        order = _order_of(args[0])
        arrives_so = order is not None and order[1] == len(order) - 1
        content = is_apply(old, *_POOLS) or (self._convolutions == 1 and _suits_any_layout(old))
        if content and not arrives_so:
            return None
        to_last = (0, *range(2, old.ndim), 1)
        result = reapply(old, [transpose(args[0], to_last), *args[1:]], channels_last=True)
        return transpose(result, _inverse(to_last))


def _suits_any_layout(conv: ir.Apply) -> bool:
    """Whether a convolution vectorises as well along rows of pixels as along channels."""
    _, depth, *taps = conv.args[1].shape
    step = max(conv.attrs["strides"], default=1)
    by_rows = step <= 2 if is_one(depth) else step == 1 and all(map(is_one, taps))
    return by_rows and is_apply(conv, "conv")


class TransposesToViews(Matcher):
    """A transpose that moves only axes of size 1 leaves every element where it is."""

    def replace(self, old: ir.Apply) -> Node | None:
        if is_apply(old, "transpose"):
            source = shape_now(old.args[0])
            moved = [axis for axis in old.attrs["axes"] if not is_one(source[axis])]
            if moved != sorted(moved):
                return None
        elif not is_apply(old, "view"):
            return None
        return view(self.new(old.args[0]), shape_now(old))


def _order_of(node: Node) -> Order | None:
    found = applied(node, "transpose")
    return None if found is None else found.attrs["axes"]


def _inverse(order: Sequence[int]) -> Order:
    return tuple(order.index(place) for place in range(len(order)))


def _untransposed(items: Sequence[_T], order: Order) -> tuple[_T, ...]:
    return tuple(items[place] for place in _inverse(order)) if items else ()


def _through_all(old: ir.Apply, args: Sequence[Node]) -> Node | None:
    """Moves a transpose past an operator of several operands, if most of the large ones have it."""
    joins, shape = is_apply(old, "concatenate"), shape_now(old)
    large = [
        arg
        for arg in args
        if (joins or shape_now(arg) == shape)
        and not (isinstance(arg, ir.Constant) or is_apply(arg, "broadcast_to"))
    ]
    votes = Counter(map(_order_of, large))
    plain = votes.pop(None, 0)
    if not votes:
        return None
    order, count = votes.most_common(1)[0]
    # On a tie, a concatenation keeps its layout: it may extend a cache that the caller owns.
    if order is None or count < plain + joins:
        return None

    def aligned(arg: Node) -> Node:
        if is_one(arg.tensor_type.size) and not joins:
            return arg
        full = view(arg, (1,) * (len(order) - arg.ndim) + shape_now(arg))
        return transpose(arg if arg.ndim == len(order) else full, _inverse(order))

    changes = {"axis": order[old.attrs["axis"]]} if joins else {}
    return transpose(reapply(old, [aligned(arg) for arg in args], **changes), order)


def _through_first(old: ir.Apply, args: Sequence[Node], order: Order) -> Node:
    """Moves the transpose of its first operand past an operator that names axes."""
    changes: dict[str, Any] = {n: _untransposed(old.attrs[n], order) for n in _BY_AXIS[old.op.name]}
    if "axis" in old.attrs:
        changes["axis"] = order[old.attrs["axis"]]
    if "axes" in old.attrs:
        changes["axes"] = tuple(sorted(order[axis] for axis in old.attrs["axes"]))
    result = reapply(old, [args[0].args[0], *args[1:]], **changes)
    if is_apply(old, *_REDUCTIONS) and not old.attrs["keepdims"]:
        kept = [axis for axis in order if axis not in changes["axes"]]
        order = tuple(map(sorted(kept).index, kept))
    return transpose(result, order)


def view_then_transpose(x: Node, shape: Sequence[Extent]) -> Node:
    """`view(x, shape)`; if x is a transpose, that comes last where it can."""
    order = _order_of(x)
    moved = None if order is None else _through_view(x, order, shape)
    return view(x, shape) if moved is None else moved


def _through_view(transposed: Node, order: Order, shape: Sequence[Extent]) -> Node | None:
    """view(transpose(x)) as transpose(view(x)), unless it merges axes that lie apart in x."""
    x = transposed.args[0]
    source = shape_now(x)
    real = [axis for axis in range(x.ndim) if not is_one(source[axis])]
    pending = [axis for axis in order if axis in real]
    leading = next((p for p, extent in enumerate(shape) if not is_one(extent)), len(shape))
    runs: dict[int, range] = {-1: range(leading)}  # the new axes, by where they start in x
    start = leading
    while pending:
        if (found := _equal_runs([source[axis] for axis in pending], shape[start:])) is None:
            return None
        merged, pending = pending[: found[0]], pending[found[0] :]
        if merged != real[real.index(merged[0]) :][: len(merged)]:
            return None
        runs[merged[0]] = range(start, start + found[1])
        start += found[1]
    places = [place for first in sorted(runs) for place in runs[first]]
    if len(places) != len(shape):
        return None
    return transpose(view(x, [shape[place] for place in places]), _inverse(places))


def _equal_runs(old: Sequence[Extent], new: Sequence[Extent]) -> tuple[int, int] | None:
    """How many leading axes of each shape have the same product, with any 1s that follow."""
    for taken in range(1, len(old) + 1):
        size = index.product(old[:taken])
        for made in range(len(new), 0, -1):
            if size != 0 and index.product(new[:made]) == size:
                return taken, made
    return None
