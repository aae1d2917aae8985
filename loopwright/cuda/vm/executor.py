"""One call of a GPU program: its inputs and outputs, and whether a tape can stand in for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright.cuda.runtime.arrays import DeviceArray, on_device
from loopwright.cuda.runtime.device import Block, Device, Pointer
from loopwright.cuda.vm.interpreter import GPU, GpuInterpreter, GpuTensor
from loopwright.cuda.vm.replay import Tape
from loopwright.vm.bytecode import HOST
from loopwright.vm.interpreter.values import Record, Tensor, to_object, to_python
from loopwright.vm.program import Program, Spec, TensorSpec, TupleSpec

_KEPT_TAPES = 1024


@dataclass(frozen=True)
class _Recording:
    tape: Tape
    outputs: list[tuple[int, int, tuple[int, ...], int]]  # block, offset, shape and bytes

    def play(self, device: Device, inputs: list[Block]) -> list[GpuTensor]:
        blocks = self.tape.play(device, inputs)
        return [
            GpuTensor(Pointer(blocks[number], offset), shape, nbytes)
            for number, offset, shape, nbytes in self.outputs
        ]


class GpuExecutor(GpuInterpreter):
    """The results stay on the GPU if any input is there, and are NumPy arrays otherwise."""

    def __init__(self, program: Program, threads: int, memory_limit: int | None = None) -> None:
        self._recordings: dict[tuple[Any, ...], _Recording] = {}
        super().__init__(program, threads, memory_limit)
        ports = *program.inputs, *program.outputs
        self._replays = not program.states and all(type(p.spec) is TensorSpec for p in ports)

    def reset(self) -> None:
        with self.device.locked():
            super().reset()
            self._recordings.clear()
            self.device.trim()

    def run(self, values: list[Any]) -> list[Any]:
        program, stays = self.program, _any_on_gpu(values)
        with self.device.locked():
            inputs = zip(values, program.inputs, program.input_devices, strict=True)
            arguments = [self._take(value, port.spec, device) for value, port, device in inputs]
            # A result is never the caller's own memory, a weight, or another result.
            taken = self._unmoving | {block.serial for block in _blocks_in(arguments)}
            try:
                results = self._results(arguments)
            finally:
                self.tape = self._workspace = None
            taken |= self._unmoving | {block.serial for block in _blocks_in(self._states)}
            outputs = zip(results, program.outputs, strict=True)
            return [self._give(result, port.spec, stays, taken) for result, port in outputs]

    def _results(self, arguments: list[Any]) -> Sequence[Any]:
        if not self._replays or self.profile.timings is not None:
            return self._interpret(arguments)
        inputs = _blocks_in(arguments)
        serials = [block.serial for block in inputs]
        # One array that is passed twice makes another tape than two arrays do.
        key = (*[argument.shape for argument in arguments], *map(serials.index, serials))
        if recording := self._recordings.get(key):
            return recording.play(self.device, inputs)
        self.tape = Tape(inputs, self._unmoving)
        results = self._interpret(arguments)
        self._remember(key, results)
        return results

    def _remember(self, key: tuple[Any, ...], results: Sequence[Any]) -> None:
        """Keeps the tape for these input shapes. A run with a step on the host leaves none."""
        tape = self.tape
        if tape is None or not all(type(result) is GpuTensor for result in results):
            return
        if any(result.pointer.block.serial in self._unmoving for result in results):
            return
        outputs = [(*tape.operand(r.pointer), r.shape, r.nbytes) for r in results]
        if tape.nbytes <= (self.memory_limit or tape.nbytes):  # a replay holds all at once
            if len(self._recordings) >= _KEPT_TAPES:
                del self._recordings[next(iter(self._recordings))]
            self._recordings[key] = _Recording(tape, outputs)

    def _take(self, value: Any, spec: Spec, device: Any) -> Any:
        if isinstance(spec, TupleSpec):
            return Record(0, tuple(map(self._take, value, spec.fields, device)))
        if not isinstance(spec, TensorSpec):
            return to_object(self.program, value, spec)
        if device == HOST:
            return Tensor.over(np.asarray(value))
        array = on_device(self.device, value)
        return GpuTensor(array.pointer, array.shape, array.nbytes)

    def _give(self, value: Any, spec: Spec, stays: bool, taken: set[int]) -> Any:
        if isinstance(spec, TupleSpec):
            pairs = zip(value.fields, spec.fields, strict=True)
            return tuple([self._give(item, field, stays, taken) for item, field in pairs])
        if not isinstance(spec, TensorSpec):
            return to_python(self.program, value, spec)
        if not stays:
            return self.to_array(value, spec.dtype)
        if not _is_whole(value) or value.pointer.block.serial in taken:
            value = self.copy_to(value, spec.dtype, GPU)
        taken.add(value.pointer.block.serial)
        return DeviceArray(value.pointer, value.shape, np.dtype(spec.dtype))


def _is_whole(tensor: Any) -> bool:
    return type(tensor) is GpuTensor and tensor.pointer.offset == 0


def _any_on_gpu(values: Sequence[Any]) -> bool:
    return any(_any_on_gpu(v) if type(v) is tuple else type(v) is DeviceArray for v in values)


def _blocks_in(objects: Sequence[Any]) -> list[Block]:
    blocks, pending = [], list(reversed(objects))
    while pending:
        if type(item := pending.pop()) is GpuTensor:
            blocks.append(item.pointer.block)
        elif type(item) is Record:
            pending += item.fields
    return blocks
