"""Arrays for generated code: aligned, and between guard bytes when a kernel is being checked."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopwright.errors import ResourceError
from loopwright.lowering.abi import ALIGNMENT

#: Where an array object keeps the address of its elements: NumPy's C ABI puts it first.
DATA_OFFSET = object.__basicsize__

_GUARD_BYTES = 4096
_GUARD_FILL = 0xFF  # NaN in every float type, so a stray read poisons the result too
_UNWRITTEN_FILL = 0xA5

_pointer_at = ctypes.c_int64.from_address


def address(array: np.ndarray) -> int:
    """`array.ctypes.data`, but many times faster."""
    return _pointer_at(id(array) + DATA_OFFSET).value


def empty(shape: Sequence[int], dtype: Any) -> np.ndarray:
    kind = np.dtype(dtype)
    nbytes = math.prod(shape) * kind.itemsize
    try:
        memory = np.empty(nbytes + ALIGNMENT, np.uint8)
        return np.ndarray(shape, kind, memory, -address(memory) % ALIGNMENT)
    except (MemoryError, ValueError, OverflowError):
        raise ResourceError(f"cannot allocate {nbytes} bytes for {kind}{list(shape)}") from None


def aligned_copy(array: np.ndarray) -> np.ndarray:
    result = empty(array.shape, array.dtype)
    result[...] = array
    return result


def gathered(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Aligned copies in one block. NumPy asks for huge pages only for a block that is large."""
    spans = [array.nbytes + -array.nbytes % ALIGNMENT for array in arrays]
    block = empty((sum(spans),), np.uint8)
    copies = []
    for array, offset in zip(arrays, itertools.accumulate(spans, initial=0), strict=False):
        copies.append(np.ndarray(array.shape, array.dtype, block, offset))
        copies[-1][...] = array
    return tuple(copies)


class Guarded:
    """An array between two bands of guard bytes. It starts as NaN, or for integers as a pattern."""

    def __init__(self, shape: Sequence[int], dtype: Any) -> None:
        kind = np.dtype(dtype)
        self._memory = empty((math.prod(shape) * kind.itemsize + 2 * _GUARD_BYTES,), np.uint8)
        self._memory.fill(_GUARD_FILL)
        if kind.kind != "f":
            self._memory[_GUARD_BYTES:-_GUARD_BYTES] = _UNWRITTEN_FILL
        self.array: np.ndarray = np.ndarray(shape, kind, self._memory, _GUARD_BYTES)

    @staticmethod
    def holding(array: np.ndarray) -> Guarded:
        guarded = Guarded(array.shape, array.dtype)
        guarded.array[...] = array
        return guarded

    def intact(self) -> bool:
        bands = self._memory[:_GUARD_BYTES], self._memory[-_GUARD_BYTES:]
        return all((band == _GUARD_FILL).all() for band in bands)
