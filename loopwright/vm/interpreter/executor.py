"""The debug executor: interprets bytecode in Python, and checks what native code takes on trust.

New memory starts as NaN. Every view and copy must lie inside its tensor, every register must have
been written and not yet released, and a kernel must be given only memory of its own device.
"""

from __future__ import annotations

import math
import time
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loopwright.compute_dag import Extent, Var
from loopwright.compute_dag.expr.dtypes import INDEX, ITEM_BYTES, wrap
from loopwright.errors import InternalError, ResourceError, ShapeError
from loopwright.lowering.native import NativeFunction
from loopwright.runtime import buffers
from loopwright.runtime.function import load_functions
from loopwright.vm import bytecode as bc
from loopwright.vm.interpreter.values import Record, Tensor, evaluate, to_object, to_python
from loopwright.vm.profile import Profile
from loopwright.vm.program import Program

_POISON = 0xFF
_MAX_DEPTH = 5_000_000  # calls; it turns an endless recursion into an error


@dataclass(slots=True)
class Frame:
    function: int
    registers: dict[int, Any]
    results: tuple[bc.Reg, ...]  # the caller's, which receive what this returns
    sizes: dict[Var, int] = field(default_factory=dict)
    next: int = 0

    def get(self, register: bc.Reg) -> Any:
        try:
            return self.registers[register.number]
        except KeyError:
            raise InternalError(f"{register} is read while it is empty") from None

    def all(self, registers: Sequence[bc.Reg]) -> tuple[Any, ...]:
        return tuple(map(self.get, registers))

    def put(self, registers: Sequence[bc.Reg], values: Sequence[Any]) -> None:
        self.registers.update(zip([r.number for r in registers], values, strict=True))

    def numbers(self, extents: Sequence[Extent]) -> tuple[int, ...]:
        return tuple([evaluate(extent, self.sizes) for extent in extents])


class DebugExecutor:
    def __init__(self, program: Program, threads: int, memory_limit: int | None = None) -> None:
        self.program, self.memory_limit = program, memory_limit
        self.profile = Profile()
        #: While it is set, runs count their calls in it, by (kernel, sizes).
        self.calls: Counter[tuple[int, tuple[int, ...]]] | None = None
        natives = {
            place: kernel.native
            for place, kernel in enumerate(program.kernels)
            if isinstance(kernel.native, NativeFunction)
        }
        self._kernels = dict(
            zip(natives, load_functions([*natives.values()], threads), strict=True)
        )
        self._constants = [Tensor.over(array) for array in program.constants]
        self._labels = [
            {i.number: at for at, i in enumerate(function.code) if isinstance(i, bc.Label)}
            for function in program.functions
        ]
        self._live: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        self.reset()

    def reset(self) -> None:
        program = self.program
        self._states: list[Any] = [
            Tensor.over(program.constants[s.initial], s.device) for s in program.states
        ]

    def state(self) -> list[np.ndarray]:
        pairs = zip(self._states, self.program.states, strict=True)
        return [tensor.to_array(state.dtype) for tensor, state in pairs]

    def run(self, values: list[Any]) -> list[Any]:
        program = self.program
        inputs = zip(values, program.inputs, strict=True)
        arguments = [to_object(program, value, port.spec) for value, port in inputs]
        outputs = zip(self._interpret(arguments), program.outputs, strict=True)
        return [to_python(program, value, port.spec) for value, port in outputs]

    def _interpret(self, arguments: list[Any]) -> tuple[Any, ...]:
        stack = [Frame(0, dict(enumerate(arguments)), ())]
        while True:
            frame = stack[-1]
            instruction = self.program.functions[frame.function].code[frame.next]
            frame.next += 1
            match instruction:
                case bc.Jump(label, when):
                    if when is None or evaluate(when, frame.sizes):
                        frame.next = self._labels[frame.function][label]
                case bc.Call(results, callee, registers):
                    if len(stack) > _MAX_DEPTH:
                        raise ResourceError(f"calls are nested more than {_MAX_DEPTH} deep")
                    stack.append(self._enter(frame, callee, registers, results))
                case bc.TailCall(callee, registers):
                    stack[-1] = self._enter(frame, callee, registers, frame.results)
                case bc.Return(registers):
                    stack.pop()
                    if not stack:
                        return frame.all(registers)
                    stack[-1].put(frame.results, frame.all(registers))
                case _:
                    getattr(self, f"_{type(instruction).__name__}")(frame, instruction)

    def _enter(
        self, frame: Frame, callee: int | bc.Reg, registers: Sequence[bc.Reg], results: Any
    ) -> Frame:
        closure = Record(callee, ()) if isinstance(callee, int) else frame.get(callee)
        arguments = frame.all(registers) + closure.fields
        function = self.program.functions[closure.tag]
        if len(arguments) != function.parameters:
            raise InternalError(f"{function.name} is called with {len(arguments)} arguments")
        return Frame(closure.tag, dict(enumerate(arguments)), results)

    def _memory(self, frame: Frame, place: bc.Place, nbytes: int, device: int | None) -> Tensor:
        """What begins at a place, which must be at least `nbytes` long and on the device."""
        base, start = (place.base, place.offset) if isinstance(place, bc.At) else (place, 0)
        tensor = frame.get(base) if isinstance(base, bc.Reg) else self._constants[base.number]
        start = evaluate(start, frame.sizes)
        if not 0 <= start <= start + nbytes <= tensor.memory.size:
            raise InternalError(f"{nbytes} bytes at {start} of {base} lie outside its memory")
        if device not in (None, tensor.device):
            raise InternalError(f"{base} is on device {tensor.device}, but is used on {device}")
        return Tensor(tensor.memory[start:], (), tensor.device)

    def _new(self, dtype: str, shape: tuple[int, ...], device: int) -> Tensor:
        if min(shape, default=0) < 0:
            raise ShapeError(f"a tensor cannot have the shape {shape}")
        nbytes = math.prod(shape) * ITEM_BYTES[dtype]
        limit = self.memory_limit
        if limit and nbytes + sum(memory.size for memory in self._live.values()) > limit:
            raise ResourceError(f"{nbytes} more bytes would pass memory_limit={limit}")
        memory = buffers.empty((nbytes,), np.uint8)
        memory.fill(_POISON)
        if limit:
            self._live[id(memory.base)] = memory.base  # type: ignore[assignment]
        return Tensor(memory, shape, device)

    def _copy_of(self, tensor: Tensor, dtype: str) -> Tensor:
        copy = self._new(dtype, tensor.shape, tensor.device)
        copy.memory[:] = tensor.memory[: copy.memory.size]
        return copy

    def _Label(self, frame: Frame, op: bc.Label) -> None:
        pass

    def _Let(self, frame: Frame, op: bc.Let) -> None:
        frame.sizes[op.var] = evaluate(op.value, frame.sizes)

    def _Size(self, frame: Frame, op: bc.Size) -> None:
        frame.sizes[op.var] = frame.get(op.tensor).shape[op.axis]

    def _Tag(self, frame: Frame, op: bc.Tag) -> None:
        frame.sizes[op.var] = frame.get(op.record).tag

    def _Read(self, frame: Frame, op: bc.Read) -> None:
        memory = self._memory(frame, op.source, ITEM_BYTES[op.dtype], bc.HOST).memory
        frame.sizes[op.var] = wrap(int(np.ndarray((), op.dtype, memory)), INDEX)

    def _Write(self, frame: Frame, op: bc.Write) -> None:
        data = np.array(frame.numbers(op.values), INDEX).astype(op.dtype).view(np.uint8)
        self._memory(frame, op.target, data.size, bc.HOST).memory[: data.size] = data

    def _Guard(self, frame: Frame, op: bc.Guard) -> None:
        if not evaluate(op.condition, frame.sizes):
            message = op.message
            for value in frame.numbers(op.values):
                message = message.replace("{}", str(value), 1)
            raise ShapeError(message)

    def _Alloc(self, frame: Frame, op: bc.Alloc) -> None:
        frame.put([op.result], [self._new(op.dtype, frame.numbers(op.shape), op.device)])

    def _View(self, frame: Frame, op: bc.View) -> None:
        shape = frame.numbers(op.shape)
        nbytes = math.prod(shape) * ITEM_BYTES[op.dtype]
        source = self._memory(frame, op.source, nbytes, None)
        frame.put([op.result], [Tensor(source.memory[:nbytes], shape, source.device)])

    def _Copy(self, frame: Frame, op: bc.Copy) -> None:
        nbytes = evaluate(op.nbytes, frame.sizes)
        source = self._memory(frame, op.source, nbytes, op.source_device).memory
        self._memory(frame, op.target, nbytes, op.target_device).memory[:nbytes] = source[:nbytes]

    def _Invoke(self, frame: Frame, op: bc.Invoke) -> None:
        device, sizes = self.program.kernels[op.kernel].device, frame.numbers(op.sizes)
        arrays = [self._memory(frame, p, 0, device).memory if p else None for p in op.buffers]
        start = time.perf_counter()
        self._kernels[op.kernel](arrays, sizes)
        if self.profile.timings is not None:
            self.profile.timings[op.kernel][0] += 1
            self.profile.timings[op.kernel][1] += time.perf_counter() - start
        if self.calls is not None:
            self.calls[op.kernel, sizes] += 1

    def _Pack(self, frame: Frame, op: bc.Pack) -> None:
        frame.put([op.result], [Record(op.tag, frame.all(op.fields))])

    def _Field(self, frame: Frame, op: bc.Field) -> None:
        frame.put([op.result], [frame.get(op.record).fields[op.place]])

    def _Move(self, frame: Frame, op: bc.Move) -> None:
        frame.put(op.results, frame.all(op.sources))

    def _Drop(self, frame: Frame, op: bc.Drop) -> None:
        for register in op.registers:
            frame.registers.pop(register.number, None)

    def _LoadState(self, frame: Frame, op: bc.LoadState) -> None:
        if op.writable:
            dtype = self.program.states[op.state].dtype
            self._states[op.state] = self._copy_of(self._states[op.state], dtype)
        frame.put([op.result], [self._states[op.state]])

    def _StoreState(self, frame: Frame, op: bc.StoreState) -> None:
        dtype = self.program.states[op.state].dtype
        self._states[op.state] = self._copy_of(frame.get(op.tensor), dtype)
