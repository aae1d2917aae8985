"""Doing again what a run did on the GPU, for inputs of the same shapes, without the bytecode.

A tape names blocks of memory by number and holds none, so it costs nothing to keep one for every
shape. Each replay takes blocks from the pool; when the same addresses come up a second time, as
they do in a steady state, the launches become one CUDA graph.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from loopwright.cuda.runtime.device import Block, Device, Handle, Pointer

#: Asks the device for something, given the addresses of its operands.
Action: TypeAlias = Callable[[Sequence[int]], None]
_Operand: TypeAlias = tuple[int, int]  # a block's number and an offset
_ABSOLUTE = -1  # in place of a number: the offset is the address

_KEPT_GRAPHS = 8


class Tape:
    def __init__(self, inputs: Sequence[Block], constants: set[int]) -> None:
        """`constants` has the serials of the blocks that never move."""
        self._numbers = {block.serial: number for number, block in enumerate(inputs)}
        self._inputs, self._constants = len(inputs), constants
        self._sizes: list[int] = []  # of the blocks after the inputs
        self.steps: list[tuple[Action, list[_Operand]]] = []
        self.checks = False
        self._graphs: dict[tuple[int, ...], Handle | None] = {}

    @property
    def nbytes(self) -> int:
        return sum(self._sizes)

    def add(self, action: Action, operands: Sequence[Pointer | None]) -> None:
        self.steps.append((action, [self.operand(pointer) for pointer in operands]))

    def operand(self, pointer: Pointer | None) -> _Operand:
        if pointer is None or pointer.block.serial in self._constants:
            return _ABSOLUTE, pointer.address if pointer else 0
        if pointer.block.serial not in self._numbers:
            self._numbers[pointer.block.serial] = self._inputs + len(self._sizes)
            self._sizes.append(pointer.block.nbytes)
        return self._numbers[pointer.block.serial], pointer.offset

    def play(self, device: Device, inputs: Sequence[Block]) -> list[Block]:
        """All the blocks, by number. It does not wait."""
        blocks = [*inputs, *map(device.allocate, self._sizes)]
        bases = (*[block.address for block in blocks], 0)  # the last is for _ABSOLUTE

        def issue() -> None:
            for action, operands in self.steps:
                action([bases[number] + offset for number, offset in operands])

        graph = None
        if bases in self._graphs and self.steps:
            graph = self._graphs.pop(bases) or device.graph(issue)
        if graph is None:
            issue()
        else:
            device.status_pending |= self.checks
            device.driver.replay(graph.value)
        self._graphs[bases] = graph
        if len(self._graphs) > _KEPT_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        return blocks
