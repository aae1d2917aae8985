"""`value[...]`: a field of a tuple, or NumPy's basic indexing with one optional index tensor."""

from __future__ import annotations

from typing import Any

from loopwright.errors import InputError, ShapeError, UnsupportedError
from loopwright.graph.ir import Node
from loopwright.graph.ir.types import TupleType
from loopwright.graph.ops.gathering import take
from loopwright.graph.ops.shapes import expand_dims
from loopwright.graph.ops.slicing import strided_slice
from loopwright.graph.tracing import builder
from loopwright.graph.tracing.values import as_node


def subscript(node: Node, key: Any) -> Node:
    if isinstance(node.type, TupleType):
        if type(key) is not int:
            raise InputError(f"a tuple's field is chosen by a Python int, not {key!r}")
        return builder.field(node, key)
    items = _written_out(node, key if isinstance(key, tuple) else (key,))
    picks = {p: as_node(i) for p, i in enumerate(items) if not isinstance(i, slice | None)}
    if any(pick.dtype == "bool" for pick in picks.values()):
        raise UnsupportedError("a tensor cannot be indexed by a mask; use compress or where")
    tensors = sum(pick.ndim > 0 for pick in picks.values())
    if tensors > 1 or (tensors and max(picks) - min(picks) >= len(picks)):
        raise UnsupportedError("indexing takes one index tensor, beside any integers; use take")
    axis = node.ndim
    for place, item in reversed(list(enumerate(items))):
        axis -= item is not None
        if item is None:
            node = expand_dims(node, axis)
        elif place in picks:
            node = take(node, picks[place], axis=axis)
        elif any(bound is not None for bound in (item.start, item.stop, item.step)):
            node = strided_slice(node, [item.start], [item.stop], [item.step], [axis])
    return node


def _written_out(node: Node, items: tuple[Any, ...]) -> list[Any]:
    """An item for every axis, and a None for every new one."""
    spare = node.ndim - sum(item is not None and item is not ... for item in items)
    dots = [place for place, item in enumerate(items) if item is ...]
    if spare < 0 or len(dots) > 1:
        raise ShapeError(f"{builder.prefix()}too many indices for {node.type}")
    place = dots[0] if dots else len(items)
    return [*items[:place], *[slice(None)] * spare, *items[place + 1 :]]
