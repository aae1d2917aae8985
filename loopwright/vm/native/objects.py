"""Python values as objects in native memory, and those objects as Python values."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopwright.runtime import buffers
from loopwright.runtime.ir_builder import WORD
from loopwright.vm.boundary import build_object, read_object
from loopwright.vm.native import layout as at
from loopwright.vm.program import Program, TensorSpec


def word_at(address: int, slot: int = 0) -> int:
    return ctypes.c_int64.from_address(address + slot * WORD).value


class Image:
    """Words in memory that Python owns. They refer to each other by place until `seal`."""

    def __init__(self) -> None:
        self._words: list[int] = []
        self._links: list[int] = []
        self._memory = np.empty(0, np.int64)

    def add(self, words: Sequence[int] = (), links: Sequence[int] = ()) -> int:
        """Append plain words, then the addresses of earlier places; the place of the first."""
        place = len(self._words)
        self._words += words
        self._links += range(len(self._words), len(self._words) + len(links))
        self._words += links
        return place

    def tensor(self, data: int, shape: Sequence[int]) -> int:
        return self.add([at.IMMORTAL, 1, 0, at.VIEW, data, 0, 0, *shape])

    def record(self, tag: int, fields: Sequence[int] = ()) -> int:
        return self.add([at.IMMORTAL, len(fields), 0, tag, 0, 0], fields)

    def seal(self, place: int) -> int:
        """Fix every word in memory; the address of one place."""
        self._memory = np.array(self._words, np.int64)
        base = buffers.address(self._memory)
        self._memory[self._links] = self._memory[self._links] * WORD + base
        return base + place * WORD


def pack(program: Program, values: Sequence[Any], image: Image) -> int:
    """The address of a table of the checked inputs, as objects that borrow their arrays."""

    def tensor(array: np.ndarray) -> int:
        return image.tensor(buffers.address(array), array.shape)

    pairs = zip(values, program.inputs, strict=True)
    places = [build_object(program, v, port.spec, tensor, image.record) for v, port in pairs]
    return image.seal(image.add(links=places))


def unpack(
    program: Program, results: int, export: Callable[[int, TensorSpec], np.ndarray]
) -> list[Any]:
    """The outputs in a table of objects."""

    def record(item: int) -> tuple[int, list[int]]:
        fields = [word_at(item, at.BODY + place) for place in range(word_at(item, at.CHILDREN))]
        return word_at(item, at.TAG), fields

    outputs = enumerate(program.outputs)
    return [read_object(program, word_at(results, i), p.spec, export, record) for i, p in outputs]
