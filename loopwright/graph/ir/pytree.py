"""Nests: Python tuples, to any depth, that mirror a value's tuple type."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from loopwright.graph.ir.types import TupleType, Type


def nest_of(type_: Type, leaf: Callable[[Any], Any]) -> Any:
    """`leaf(t)` for each type t in it that is not a tuple."""
    if isinstance(type_, TupleType):
        return tuple([nest_of(field, leaf) for field in type_.fields])
    return leaf(type_)


def leaves(nest: Any) -> Iterator[Any]:
    if type(nest) is tuple:
        for item in nest:
            yield from leaves(item)
    else:
        yield nest


def map_leaves(rule: Callable[..., Any], *nests: Any) -> Any:
    if type(nests[0]) is tuple:
        return tuple([map_leaves(rule, *items) for items in zip(*nests, strict=True)])
    return rule(*nests)
