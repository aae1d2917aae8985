"""The schedule to keep at each size. Each distinct one costs code, and perhaps packed weights."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

# How much slower a schedule may measure and still be preferred:
_INCUMBENT = 1.005  # it is the best already, and a tie should change nothing
_SHARED_CODE = 1.015  # another size runs it, so the kernel needs one variant fewer
_SHARED_WEIGHTS = 1.1  # another size packs the weights its way, so they are held only once


@dataclass(frozen=True, slots=True)
class Entry(Generic[T]):
    item: T
    cost: float
    packing: Hashable
    is_incumbent: bool = False
    standard_error: float = 0.0  # as a share of its cost


def select_variants(shortlists: Sequence[Sequence[Entry[T]]], weights: Sequence[float]) -> list[T]:
    """One item from each size's shortlist. `weights` say how much each size matters."""
    packings = dict.fromkeys(entry.packing for shortlist in shortlists for entry in shortlist)

    def regret(packing: Hashable) -> float:
        total = 0.0
        for shortlist, weight in zip(shortlists, weights, strict=True):
            best = min(entry.cost for entry in shortlist)
            costs = [_handicapped(entry) for entry in shortlist if entry.packing == packing]
            total += (weight + 1e-9) * min([_SHARED_WEIGHTS, *(cost / best for cost in costs)])
        return total

    held = [min(packings, key=regret)]
    chosen: dict[int, T] = {}

    def price(entry: Entry[T]) -> float:
        cost = _handicapped(entry)
        if entry.packing not in held:
            return cost * _SHARED_WEIGHTS
        return cost / _SHARED_CODE if entry.item in chosen.values() else cost

    for place in sorted(range(len(shortlists)), key=lambda place: (-weights[place], -place)):
        winner = min(shortlists[place], key=price)
        chosen[place] = winner.item
        held.append(winner.packing)
    return [chosen[place] for place in range(len(shortlists))]


def _handicapped(entry: Entry[T]) -> float:
    """The fastest challenger was probably lucky, so it must win by its standard error."""
    return (
        entry.cost / _INCUMBENT if entry.is_incumbent else entry.cost * (1 + entry.standard_error)
    )
