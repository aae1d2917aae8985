"""Checks of the axes and sizes that operators are given."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from loopwright.compute_dag import Expr, Extent
from loopwright.errors import InputError, ShapeError
from loopwright.graph.tracing.builder import current, holds, prefix, require, simplify
from loopwright.graph.tracing.values import sizes_of

_T = TypeVar("_T")


def normalize_axis(axis: Any, rank: int) -> int:
    """The axis counted from the front."""
    try:
        place = operator.index(axis)
    except TypeError:
        raise InputError(f"{prefix()}an axis must be a Python integer, not {axis!r:.80}") from None
    if not -rank <= place < rank:
        raise ShapeError(f"{prefix()}axis {place} is out of range for {rank} axes")
    return place % rank


def normalize_axes(axes: Any, rank: int) -> tuple[int, ...]:
    """One axis, several, or None for all; in the order given."""
    if axes is None:
        return tuple(range(rank))
    listed = list(axes) if isinstance(axes, tuple | list | range) else [axes]
    places = tuple(normalize_axis(axis, rank) for axis in listed)
    if len(set(places)) < len(places):
        raise ShapeError(f"{prefix()}the axes {listed} name one axis twice")
    return places


def replaced(items: Sequence[_T], place: int, *new: _T) -> tuple[_T, ...]:
    """The items, with any number of new ones in place of one."""
    return (*items[:place], *new, *items[place + 1 :])


def integer_list(value: Any, what: str, signed: bool = True) -> tuple[Extent, ...]:
    """A size, a sequence of them, or the data of an integer vector, as a tuple."""
    found = sizes_of(tuple(value) if isinstance(value, range) else value, signed)
    items: Iterable[Any] = found if isinstance(found, tuple) else (found,)
    if not all(isinstance(i, int) or (isinstance(i, Expr) and i.dtype == "int64") for i in items):
        raise InputError(f"{prefix()}{what} must be a list of integers, not {value!r:.80}")
    sizes = tuple(map(simplify, items))
    for size in sizes:
        if isinstance(size, Expr) and not holds(size >= 0) and _factors_are_sizes(size):
            current().shape_env.learn(size >= 0)
    return sizes


def _factors_are_sizes(e: Expr) -> bool:
    """Whether e is a Dim times something that is not negative, as in 2*n*n - n = n * (2*n - 1)."""
    quotients = [(dim, e // dim) for dim in e.vars]
    return any(dim * rest is e and holds(rest >= 0) for dim, rest in quotients)


def size_list(value: Any, what: str) -> tuple[Extent, ...]:
    """`integer_list`, for numbers that must not be negative."""
    sizes = integer_list(value, what)
    if all(holds(size >= 0) for size in sizes):
        return sizes
    for size in sizes:
        require(size >= 0, "{} cannot be negative, but got {}", what, sizes)
    return integer_list(
        value, what, signed=False
    )  # sizes that are read from data are then plain Dims
