"""Python values as a program's objects, and its objects as Python values."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopwright.runtime import buffers
from loopwright.runtime.ir_builder import WORD
from loopwright.runtime.values import DataValue
from loopwright.vm.boundary import Nested, unnest
from loopwright.vm.native import layout as at
from loopwright.vm.program import DataSpec, Program, Spec, TensorSpec, TupleSpec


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

    def visit(value: Any, spec: Spec) -> Nested[int]:
        match spec:
            case TensorSpec():
                return image.tensor(buffers.address(value), value.shape)
            case TupleSpec(fields):
                tag, items, specs = 0, value, list(fields)
            case DataSpec(name):
                constructors = program.datatypes[name]
                tag = [c.name for c in constructors].index(value.constructor)
                items, specs = value.fields, list(constructors[tag].fields)
        places = []
        for item, field in zip(items, specs, strict=True):
            places.append((yield visit(item, field)))
        return image.record(tag, places)

    pairs = zip(values, program.inputs, strict=True)
    return image.seal(image.add(links=[unnest(visit(value, port.spec)) for value, port in pairs]))


def unpack(
    program: Program, results: int, export: Callable[[int, TensorSpec], np.ndarray]
) -> list[Any]:
    """The outputs in a table of objects."""

    def visit(item: int, spec: Spec) -> Nested[Any]:
        if isinstance(spec, TensorSpec):
            return export(item, spec)
        tag, values = word_at(item, at.TAG), []
        holder = spec if isinstance(spec, TupleSpec) else program.datatypes[spec.name][tag]
        for place, field in enumerate(holder.fields):
            values.append((yield visit(word_at(item, at.BODY + place), field)))
        if isinstance(holder, TupleSpec):
            return tuple(values)
        return DataValue(holder.name, tuple(values))

    return [unnest(visit(word_at(results, i), port.spec)) for i, port in enumerate(program.outputs)]
