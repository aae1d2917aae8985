"""Pytrees: Python tuples, to any depth, that mirror a value's tuple type."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from loopwright.graph.ir.types import TupleType, Type


def pytree_of(type_: Type, leaf: Callable[[Any], Any]) -> Any:
    """`leaf(t)` for each type t in it that is not a tuple."""
    if isinstance(type_, TupleType):
        return tuple([pytree_of(field, leaf) for field in type_.fields])
    return leaf(type_)


def leaves(pytree: Any) -> Iterator[Any]:
    if type(pytree) is tuple:
        for item in pytree:
            yield from leaves(item)
    else:
        yield pytree


def map_leaves(rule: Callable[..., Any], *pytrees: Any) -> Any:
    if type(pytrees[0]) is tuple:
        return tuple([map_leaves(rule, *items) for items in zip(*pytrees, strict=True)])
    return rule(*pytrees)
