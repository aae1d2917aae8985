"""What a program says about the tensors that its streams carry, in its attribute "carry".

The program's inputs are the caller's, then the carried tensors, then an empty tensor for each group
of caches, whose first extent is their length. Its outputs are the caller's, then the next value of
each carried tensor that is not a cache. A cache has spare capacity, and is appended to in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from loopwright.vm.program import Port, Program

#: A size: a number, or the place and the axis of the caller's input that has it.
Source: TypeAlias = int | Sequence[int]


@dataclass(frozen=True, slots=True)
class CarriedTensor:
    name: str
    dtype: str
    axes: Sequence[Source | None]  # the size at the start; None for an axis that grows from 0
    group: int | None  # for a cache. Those of one group have the same length and capacity

    def first_shape(self, values: Sequence[Any]) -> tuple[int, ...]:
        return tuple(0 if source is None else size_of(source, values) for source in self.axes)


@dataclass(frozen=True, slots=True)
class Carry:
    inputs: Sequence[Port]  # the caller's
    outputs: Sequence[Port]
    tensors: Sequence[CarriedTensor]
    counts: Sequence[Source]  # for each group: the positions that a call appends

    @staticmethod
    def of(program: Program) -> Carry | None:
        if (found := program.attributes.get("carry")) is None:
            return None
        fed = len(program.inputs) - len(found["tensors"]) - len(found["counts"])
        tensors = [
            CarriedTensor(port.name, str(port.dtype), item["axes"], item["group"])
            for port, item in zip(program.inputs[fed:], found["tensors"], strict=False)
        ]
        given = len(program.outputs) - sum(tensor.group is None for tensor in tensors)
        return Carry(program.inputs[:fed], program.outputs[:given], tensors, found["counts"])


def size_of(source: Source, values: Sequence[Any]) -> int:
    return source if isinstance(source, int) else int(values[source[0]].shape[source[1]])
