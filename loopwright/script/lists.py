"""A script's lists. They exist only while compiling, so nothing at run time may decide which one
is meant, or whether it changes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from loopwright.errors import InputError
from loopwright.script.builder import NeedsUnrolling
from loopwright.script.values import Array

MAX_UNROLL = 256

Snapshot: TypeAlias = list[tuple[list[Any], list[Any]]]  # each list, and a copy of its contents


class Walk(list[Any]):
    """What `zip` and `enumerate` give. A loop takes `again()`, to read each item in its turn."""

    again: Callable[[], Iterator[Any]]


class Slice(list[Any]):
    """Some of an array's items, as they were when it was sliced."""

    array: Array
    positions: range


class Aliases:
    """A list that is chosen at run time is a copy, which stands for any of its originals."""

    def __init__(self) -> None:
        self._groups: dict[int, list[list[Any]]] = {}

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._groups

    def copy(self, items: Iterable[Any], *originals: Any) -> Any:
        """The items, as the kind of sequence that the originals are."""
        if isinstance(originals[0], tuple):
            return tuple(items)
        self.join(made := list(items), *originals)
        return made

    def join(self, *lists: Any) -> None:
        members = {id(member): member for each in lists for member in self._group(each)}
        group = list(members.values())
        for key in members:
            self._groups[key] = group

    def require_changeable(self, changed: list[Any], named: Iterable[list[Any]]) -> None:
        group = self._group(changed)
        if any(isinstance(member, Slice) for member in group):
            raise InputError(
                "a slice of an array cannot be changed; index the array, or use list()"
            )
        if {id(member) for member in group if member is not changed} & set(map(id, named)):
            raise NeedsUnrolling(
                "two names may be the same list, depending on a run-time condition, so neither "
                "can be changed; copy it with list()"
            )

    def require_unsliced(self, written: Array, named: Iterable[list[Any]]) -> None:
        for member in (member for each in named for member in self._group(each)):
            copies = isinstance(member, Slice) and member.array.ndim == 1  # rows are views
            if copies and member.array.buffer is written.buffer:  # type: ignore[attr-defined]
                raise InputError(
                    f"{written!r} cannot be written while a slice of it has a name; copy the "
                    "slice with list()"
                )

    def _group(self, member: list[Any]) -> list[list[Any]]:
        return self._groups.get(id(member), [member])


def snapshot(lists: Iterable[list[Any]]) -> Snapshot:
    return [(kept, list(kept)) for kept in lists]


def contents_in(lists: Snapshot, value: Any) -> Any:
    """What the value held when the snapshot was taken, if it is one of its lists."""
    return next((contents for kept, contents in lists if kept is value), value)


def bounded(items: Iterable[Any], sequence: Any) -> Iterator[Any]:
    """Limits an unrolled loop, which would never end if it kept appending to its list."""
    most = len(sequence) + MAX_UNROLL if isinstance(sequence, list) else None
    for place, item in enumerate(items):
        if place == most:
            raise InputError("the list that this loop runs over keeps growing")
        yield item


def require_unchanged(lists: Snapshot) -> None:
    for kept, contents in lists:
        if list(map(id, kept)) != list(map(id, contents)):
            raise NeedsUnrolling(
                "a list cannot change in a loop that is counted or left at run time, nor between "
                "two returns; keep a number in a variable of its own"
            )
