"""Sorting algorithms, as scripts. They order positions, by a function `before(i, j)`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from loopwright.script import Array

Before: TypeAlias = Callable[[Any, Any], Any]


def less(a: Any, b: Any) -> Any:
    """The order of NumPy's sort: NaN comes after every number."""
    return (a < b) | ((b != b) & (a == a))


def merge_sort(order: Array, count: Any, before: Before) -> Any:
    """Sorts order[0, :count], stably, in O(n log n). Returns the row that ends up holding it."""
    row, width = 0, 1
    while width < count:
        for start in range(0, count, 2 * width):
            left, middle, end = start, min(start + width, count), min(start + 2 * width, count)
            right = middle
            for place in range(start, end):
                if right < end and (left == middle or before(order[row, right], order[row, left])):
                    order[1 - row, place] = order[row, right]
                    right += 1
                else:
                    order[1 - row, place] = order[row, left]
                    left += 1
        row, width = 1 - row, 2 * width
    return row


def select_first(heap: Array, count: Any, before: Before) -> None:
    """Fills `heap` with the first of range(count), in order, in O(n log k).

    Of equal items, the one at the lower position comes first.
    """
    k = heap.size

    def later(i: Any, j: Any) -> Any:
        return before(j, i) or (i > j and not before(i, j))

    for i in range(k):
        heap[i] = i
    for i in reversed(range(k // 2)):
        _sink(heap, i, heap[i], k, later)
    if k > 0:
        for i in range(k, count):
            if before(i, heap[0]):
                _sink(heap, 0, i, k, later)
    for size in reversed(range(1, k)):
        item, heap[size] = heap[size], heap[0]
        _sink(heap, 0, item, size, later)


def _sink(heap: Array, hole: Any, item: Any, size: Any, later: Before) -> None:
    """Places an item at or below the hole, in a heap whose root comes last in the order."""
    while 2 * hole + 1 < size:
        child = 2 * hole + 1
        if child + 1 < size and later(heap[child + 1], heap[child]):
            child += 1
        if not later(heap[child], item):
            break
        heap[hole] = heap[child]
        hole = child
    heap[hole] = item
