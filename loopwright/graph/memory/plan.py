"""The memory plan: tensors whose lifetimes do not overlap share the slots of an arena.

A slot is as large as its largest tensor, and offsets are computed from the sizes at run time, so
one plan is right for every size. Which tensors share a slot is decided at typical sizes.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from loopwright.compute_dag import Dim, Expr, Extent
from loopwright.compute_dag.expr import index
from loopwright.graph.ir import Block
from loopwright.graph.ir.types import TensorType
from loopwright.graph.memory.storage import Lifetimes, Storage
from loopwright.lowering.abi import ALIGNMENT

#: A tensor does not take a slot that is many times its size, which a large one may soon need.
_MAX_WASTE = 8
#: Sizes in one maximum. Simplifying it compares every pair, so a longer one is taken in parts.
_MAX_TERMS = 8


@dataclass(eq=False)
class _Slot:
    sizes: dict[Extent, None] = field(default_factory=dict)
    typical: int = 0
    tenants: list[Storage] = field(default_factory=list)


@dataclass(eq=False)
class Arena:
    """Allocated before the node at `born`, once `offsets` are computed; released after `dies`."""

    device: int
    born: int
    dies: int = 0
    offsets: list[tuple[Dim, Expr]] = field(default_factory=list)
    nbytes: Extent = 0


def plan_block(
    found: Lifetimes, block: Block, typical: Callable[[Extent], int], names: Iterator[Dim]
) -> list[Arena]:
    """Gives an offset to each tensor that the block makes and that does not escape it.

    A size that comes from data is not known when the block starts, so it begins a new arena.
    """
    bound: dict[Expr, int] = {d: at for at, n in enumerate(found.order[block]) for d in n.binds}
    members: dict[Arena, list[Storage]] = {}
    latest: dict[int, Arena] = {}
    for storage in found.storages[block]:
        if storage.made and not storage.escapes:
            needed = index.as_index(_nbytes(storage)).vars
            arena = latest.get(storage.device)
            if arena is None or any(bound.get(dim, -1) >= arena.born for dim in needed):
                arena = latest[storage.device] = Arena(storage.device, storage.born)
            members.setdefault(arena, []).append(storage)
    for arena, storages in members.items():
        arena.dies = max(storage.dies for storage in storages)
        _lay_out(arena, _share_slots(storages, typical), names)
    return list(members)


def _nbytes(storage: Storage) -> Extent:
    assert isinstance(storage.type, TensorType)
    return storage.type.nbytes


def _share_slots(storages: list[Storage], typical: Callable[[Extent], int]) -> list[_Slot]:
    slots: list[_Slot] = []
    busy: list[tuple[int, int, _Slot]] = []
    free: dict[int, list[_Slot]] = {}  # by typical size; the last is the warmest in the cache
    for serial, storage in enumerate(storages):
        while busy and busy[0][0] < storage.born:
            slot = heapq.heappop(busy)[2]
            free.setdefault(slot.typical, []).append(slot)
        size = _nbytes(storage)
        wanted = max(typical(size), ALIGNMENT)
        fitting = [have for have in free if have <= wanted * _MAX_WASTE]
        if fitting:
            best = min(fitting, key=lambda have: (have < wanted, abs(have - wanted)))
            slot = free[best].pop()
            if not free[best]:
                del free[best]
        else:
            slots.append(slot := _Slot())
        slot.sizes[size], slot.typical = None, max(slot.typical, wanted)
        slot.tenants.append(storage)
        heapq.heappush(busy, (storage.dies, serial, slot))
    return slots


def _lay_out(arena: Arena, slots: list[_Slot], names: Iterator[Dim]) -> None:
    """Slots of fixed size come first, so that their offsets are constants."""
    end: Extent = 0
    for slot in sorted(slots, key=lambda s: any(isinstance(size, Expr) for size in s.sizes)):
        for storage in slot.tenants:
            storage.offset = arena, end
        largest = index.as_index(0)
        for count, size in enumerate(slot.sizes, start=1):
            largest = index.extremum("max", largest, index.as_index(size))
            if count % _MAX_TERMS == 0 and largest.args:
                arena.offsets.append((next(names), largest))
                largest = arena.offsets[-1][0]
        end = index.as_extent(index.ceildiv(largest, ALIGNMENT) * ALIGNMENT + end)
        if isinstance(end, Expr):
            arena.offsets.append((next(names), end))
            end = arena.offsets[-1][0]
    arena.nbytes = end
