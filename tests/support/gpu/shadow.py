"""The emulator's memory, which remembers who has touched each element."""

from __future__ import annotations

import math
from collections.abc import Sequence, Set
from typing import Any, TypeAlias

import numpy as np

from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.errors import InternalError
from loopwright.lowering.ir import Buffer

Mask: TypeAlias = Any  # a bool for each thread, or None when all are active

_NOBODY, _SEVERAL = -1, -2


class Memory:
    def __init__(self, buffer: Buffer, shape: Sequence[int]) -> None:
        self.buffer, self.shape, self.size = buffer, shape, math.prod(shape)

    def read(self, at: Sequence[Any], ids: np.ndarray, mask: Mask) -> Any:
        raise NotImplementedError

    def write(self, at: Sequence[Any], value: Any, ids: np.ndarray, mask: Mask) -> None:
        raise NotImplementedError

    def _offset(self, at: Sequence[Any], mask: Mask) -> Any:
        """For the active threads only; a scalar where they agree."""
        offset = 0
        for axis, (position, extent) in enumerate(zip(at, self.shape, strict=True)):
            if position.ndim:
                position = position if mask is None else position[mask]
                low, high = position.min(), position.max()
            else:
                low = high = position = int(position)
            if low < 0 or high >= extent:
                stray = low if low < 0 else high
                self._fail(f"is out of range: index {axis} is {stray}, in {tuple(self.shape)}")
            offset = offset * extent + position
        return offset

    def _fail(self, problem: str) -> None:
        raise InternalError(f"an access to {self.buffer.name} {problem}")


def _active(values: Any, mask: Mask) -> Any:
    return values if mask is None or not np.ndim(values) else values[mask]


def _spread(values: Any, mask: Mask) -> Any:
    if mask is None:
        return values
    everyone = np.zeros(mask.shape, values.dtype)
    everyone[mask] = values
    return everyone


class Private(Memory):
    """Registers or local memory: each thread has its own."""

    def __init__(self, buffer: Buffer, shape: Sequence[int], threads: int) -> None:
        super().__init__(buffer, shape)
        self._data = np.zeros((self.size, threads), buffer.dtype)
        self._set = np.zeros((self.size, threads), bool)

    def read(self, at: Sequence[Any], ids: np.ndarray, mask: Mask) -> Any:
        if mask is not None and not mask.any():
            return np.zeros((), self.buffer.dtype)
        key = self._key(at, mask)
        if not self._set[key].all():
            self._fail("reads what was never written")
        return _spread(self._data[key].copy(), mask)

    def write(self, at: Sequence[Any], value: Any, ids: np.ndarray, mask: Mask) -> None:
        key = self._key(at, mask)
        self._data[key], self._set[key] = _active(value, mask), True

    def _key(self, at: Sequence[Any], mask: Mask) -> tuple[Any, Any]:
        offset = self._offset(at, mask)
        if mask is None:
            return offset, np.arange(self._data.shape[1]) if np.ndim(offset) else slice(None)
        return offset, np.flatnonzero(mask)


class Visible(Memory):
    """Global or shared memory. Two threads race if one writes what the other touches, unless it
    is shared memory and a barrier stands between them."""

    def __init__(self, buffer: Buffer, shape: Sequence[int], data: np.ndarray, watched: bool):
        super().__init__(buffer, shape)
        self._data, self._watched = data, watched
        self._base: Any = 0  # where each thread's block keeps its copy
        self._writer = np.full(len(data) * watched, _NOBODY, np.int64)
        self._reader = self._writer.copy()
        self._set: np.ndarray | None = None

    @staticmethod
    def over(
        buffer: Buffer, shape: Sequence[int], raw: np.ndarray, written: Set[Buffer]
    ) -> Visible:
        item = ITEM_BYTES[buffer.dtype]
        count = min(math.prod(shape), len(raw) // item)
        return Visible(buffer, shape, raw[: count * item].view(buffer.dtype), buffer in written)

    @staticmethod
    def for_blocks(buffer: Buffer, shape: Sequence[int], blocks: int, threads: int) -> Visible:
        memory = Visible(buffer, shape, np.zeros(blocks * math.prod(shape), buffer.dtype), True)
        memory._base = np.repeat(np.arange(blocks) * memory.size, threads)
        memory._set = np.zeros(blocks * memory.size, bool)
        return memory

    def synchronize(self, blocks: Mask) -> None:
        for shadow in (self._writer, self._reader):
            shadow.reshape(-1, self.size)[slice(None) if blocks is None else blocks] = _NOBODY

    def read(self, at: Sequence[Any], ids: np.ndarray, mask: Mask) -> Any:
        if mask is not None and not mask.any():
            return np.zeros((), self.buffer.dtype)
        place, ids = self._places(at, ids, mask)
        if self._set is not None and not self._set[place].all():
            self._fail("reads what was never written")
        if self._watched:
            self._require_alone(self._writer[place], ids, "reads what another thread writes")
            before = self._reader[place]
            self._reader[place] = ids
            crowded = (self._reader[place] != ids) | ((before != _NOBODY) & (before != ids))
            self._reader[place[crowded]] = _SEVERAL
        return _spread(self._data[place], mask)

    def write(self, at: Sequence[Any], value: Any, ids: np.ndarray, mask: Mask) -> None:
        place, ids = self._places(at, ids, mask)
        self._require_alone(self._reader[place], ids, "writes what another thread reads")
        self._require_alone(self._writer[place], ids, "writes what another thread writes")
        self._writer[place] = ids
        self._require_alone(self._writer[place], ids, "writes what another thread writes")
        self._data[place] = _active(value, mask)
        if self._set is not None:
            self._set[place] = True

    def _places(self, at: Sequence[Any], ids: np.ndarray, mask: Mask) -> tuple[Any, np.ndarray]:
        place, ids = self._offset(at, mask) + _active(self._base, mask), _active(ids, mask)
        if len(self._data) < self.size and np.max(place) >= len(self._data):
            self._fail("is out of range: its memory is too short")
        return np.broadcast_to(place, ids.shape), ids

    def _require_alone(self, others: np.ndarray, ids: np.ndarray, problem: str) -> None:
        if ((others != _NOBODY) & (others != ids)).any():
            self._fail(f"is a race: it {problem}")
