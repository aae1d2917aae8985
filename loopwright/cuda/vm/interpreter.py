"""Bytecode for a GPU, interpreted: sizes and control on the host, and tensors where they are put.

The debug executor does everything that concerns only the host.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from loopwright.compute_dag.expr.dtypes import ITEM_BYTES
from loopwright.cuda.lowering.abi import GpuFunction
from loopwright.cuda.runtime.device import Block, Pointer, the_device
from loopwright.cuda.runtime.function import LoadedGpuFunction
from loopwright.cuda.vm.replay import Action, Tape
from loopwright.errors import InternalError, ResourceError, ShapeError
from loopwright.vm import bytecode as bc
from loopwright.vm.interpreter.executor import DebugExecutor, Frame
from loopwright.vm.interpreter.values import Tensor, evaluate
from loopwright.vm.program import Program

GPU = 1  # its place in a program's devices

_LONGEST_TAPE = 10_000


@dataclass(frozen=True, slots=True, eq=False)
class GpuTensor:
    pointer: Pointer
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True, slots=True, eq=False)
class Weight(Tensor):
    """Part of a constant. It is on the host, and on the GPU from when it is first needed there."""

    number: int = 0
    offset: int = 0


class GpuInterpreter(DebugExecutor):
    """Runs bytecode with tensors on the GPU. Its caller has locked the device."""

    def __init__(self, program: Program, threads: int, memory_limit: int | None = None) -> None:
        self.device = the_device()
        #: While it is set, what the GPU does is added to it. A step on the host unsets it.
        self.tape: Tape | None = None
        self._uploaded: dict[int, Block] = {}
        self._unmoving: set[int] = set()
        self._blocks: weakref.WeakSet[Block] = weakref.WeakSet()
        self._workspace: Block | None = None
        with self.device.locked():
            self._functions = {
                place: LoadedGpuFunction(self.device, kernel.native)
                for place, kernel in enumerate(program.kernels)
                if isinstance(kernel.native, GpuFunction)
            }
            super().__init__(program, threads, memory_limit)
        self._constants = [
            Weight(tensor.memory, tensor.shape, number=number)
            for number, tensor in enumerate(self._constants)
        ]

    def reset(self) -> None:
        with self.device.locked():
            super().reset()
            for place, state in enumerate(self.program.states):
                if state.device == GPU:
                    initial = self.program.constants[state.initial]
                    pointer = Pointer(self.device.upload(initial))
                    self._states[place] = GpuTensor(pointer, initial.shape, initial.nbytes)

    def state(self) -> list[np.ndarray]:
        with self.device.locked():
            pairs = zip(self._states, self.program.states, strict=True)
            return [self.to_array(tensor, state.dtype) for tensor, state in pairs]

    def to_array(self, tensor: Tensor | GpuTensor, dtype: str) -> np.ndarray:
        if isinstance(tensor, Tensor):
            return tensor.to_array(dtype)
        array = np.empty(tensor.shape, dtype)
        self.device.driver.download(array, tensor.pointer.address)
        return array

    def _allocate(self, nbytes: int) -> Block:
        limit = self.memory_limit
        if limit and nbytes + sum(block.nbytes for block in self._blocks) > limit:
            raise ResourceError(f"{nbytes} more bytes on the GPU would pass memory_limit={limit}")
        self._blocks.add(block := self.device.allocate(nbytes))
        return block

    def _new(self, dtype: str, shape: tuple[int, ...], device: int) -> Any:
        if device != GPU:
            return super()._new(dtype, shape, device)
        if min(shape, default=0) < 0:
            raise ShapeError(f"a tensor cannot have the shape {shape}")
        nbytes = math.prod(shape) * ITEM_BYTES[dtype]
        return GpuTensor(Pointer(self._allocate(nbytes)), shape, nbytes)

    def _memory(self, frame: Frame, place: bc.Place, nbytes: int, device: int | None) -> Any:
        base, offset = (place.base, place.offset) if isinstance(place, bc.At) else (place, 0)
        tensor: Any = frame.get(base) if isinstance(base, bc.Reg) else self._constants[base.number]
        if type(tensor) is Tensor:
            return super()._memory(frame, place, nbytes, device)
        start = evaluate(offset, frame.sizes)
        size = tensor.memory.size if isinstance(tensor, Weight) else tensor.nbytes
        if not 0 <= start <= start + nbytes <= size:
            raise InternalError(f"{nbytes} bytes at {start} of {base} lie outside its memory")
        if isinstance(tensor, Weight):
            part = replace(tensor, memory=tensor.memory[start:], offset=tensor.offset + start)
            return self._on_gpu(part) if device == GPU else part
        if device == bc.HOST:
            raise InternalError(f"{base} is on the GPU, but is used on the host")
        return GpuTensor(
            Pointer(tensor.pointer.block, tensor.pointer.offset + start), (), size - start
        )

    def _on_gpu(self, weight: Weight) -> GpuTensor:
        if weight.number not in self._uploaded:
            block = self.device.upload(self.program.constants[weight.number])
            self._uploaded[weight.number] = block
            self._unmoving.add(block.serial)
        pointer = Pointer(self._uploaded[weight.number], weight.offset)
        return GpuTensor(pointer, weight.shape, weight.memory.size)

    def _issue(self, action: Action, operands: Sequence[Pointer | None]) -> None:
        action([pointer.address if pointer else 0 for pointer in operands])
        if self.tape is not None:
            self.tape.add(action, operands)
            if len(self.tape.steps) > _LONGEST_TAPE:
                self.tape = None

    def transfer(self, target: Tensor | GpuTensor, source: Tensor | GpuTensor, nbytes: int) -> None:
        driver = self.device.driver
        if isinstance(target, GpuTensor) and isinstance(source, Weight):
            source = self._on_gpu(source)
        if isinstance(target, GpuTensor) and isinstance(source, GpuTensor):
            if target.pointer.block is source.pointer.block and (
                abs(target.pointer.offset - source.pointer.offset) < nbytes
            ):  # the driver does not copy between ranges that overlap
                self.transfer(spare := self._new("uint8", (nbytes,), GPU), source, nbytes)
                source = spare
            pointers = target.pointer, source.pointer
            self._issue(lambda at: driver.copy(at[0], at[1], nbytes), pointers)
            return
        self.tape = None
        if isinstance(target, GpuTensor):
            assert isinstance(source, Tensor)
            driver.upload(target.pointer.address, source.memory[:nbytes])
            driver.wait()
        elif isinstance(source, GpuTensor):
            driver.download(target.memory[:nbytes], source.pointer.address)
            self.device.finish()  # the host must not act on what a failed kernel left
        else:
            target.memory[:nbytes] = source.memory[:nbytes]

    def copy_to(self, tensor: Tensor | GpuTensor, dtype: str, device: int) -> Any:
        copy = self._new(dtype, tensor.shape, device)
        self.transfer(copy, tensor, math.prod(tensor.shape) * ITEM_BYTES[dtype])
        return copy

    def _copy_of(self, tensor: Any, dtype: str) -> Any:
        return self.copy_to(tensor, dtype, GPU if isinstance(tensor, GpuTensor) else bc.HOST)

    def _View(self, frame: Frame, op: bc.View) -> None:
        shape = frame.numbers(op.shape)
        nbytes = math.prod(shape) * ITEM_BYTES[op.dtype]
        source = self._memory(frame, op.source, nbytes, None)
        size = (
            {"nbytes": nbytes} if type(source) is GpuTensor else {"memory": source.memory[:nbytes]}
        )
        frame.put([op.result], [replace(source, shape=shape, **size)])

    def _Copy(self, frame: Frame, op: bc.Copy) -> None:
        nbytes = evaluate(op.nbytes, frame.sizes)
        source = self._memory(frame, op.source, nbytes, op.source_device)
        self.transfer(self._memory(frame, op.target, nbytes, op.target_device), source, nbytes)

    def _Read(self, frame: Frame, op: bc.Read) -> None:
        self.tape = None
        super()._Read(frame, op)

    def _StoreState(self, frame: Frame, op: bc.StoreState) -> None:
        if self.device.status_pending:
            self.device.finish()  # what a failed kernel left must not outlive the call
        state = self.program.states[op.state]
        self._states[op.state] = self.copy_to(frame.get(op.tensor), state.dtype, state.device)

    def _Invoke(self, frame: Frame, op: bc.Invoke) -> None:
        if (function := self._functions.get(op.kernel)) is None:
            self.tape = None
            super()._Invoke(frame, op)
            return
        grids = function.grids(frame.numbers(op.sizes))
        if grids.workspace > (self._workspace.nbytes if self._workspace else 0):
            self._workspace = self._allocate(grids.workspace)
        operands = [self._memory(frame, p, 0, GPU).pointer if p else None for p in op.buffers]
        operands.append(Pointer(self._workspace) if self._workspace else None)
        launch = partial(self._issue, partial(function.launch, grids), operands)
        if self.tape is not None:
            self.tape.checks |= function.function.checks
        if self.profile.timings is None:
            launch()
        else:
            self.profile.timings[op.kernel][0] += 1
            self.profile.timings[op.kernel][1] += self.device.driver.time(launch)
            self.profile.timings[op.kernel].append((grids.sizes, 1))
