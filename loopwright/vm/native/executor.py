"""Running a translated program from Python."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np

from loopwright.errors import ResourceError
from loopwright.lowering import abi
from loopwright.runtime import buffers
from loopwright.runtime.context import new_context, take_error
from loopwright.runtime.library import Library
from loopwright.vm.bytecode import Invoke
from loopwright.vm.native import bridge, objects
from loopwright.vm.native import layout as at
from loopwright.vm.profile import Profile
from loopwright.vm.program import Program, TensorSpec

_ARITIES = dict.fromkeys(at.ENTRY_POINTS, 1) | {at.OPEN: 4, at.START: 2}


class NativeExecutor:
    """Each call that is under way has a session to itself. Idle sessions keep their arenas."""

    def __init__(
        self, program: Program, host_code: Sequence[bytes], threads: int, memory_limit: int | None
    ) -> None:
        self.profile = Profile()
        self._program, self._bridge = program, bridge.bridge()
        self._code = _Code(program, host_code, threads, memory_limit)
        ports = (*program.inputs, *program.outputs)
        self.takes_plain_arrays = all(isinstance(port.spec, TensorSpec) for port in ports)
        self.reset()

    def try_run(self, values: list[Any]) -> list[Any] | None:
        """The fast path for `takes_plain_arrays`. Returns None if an input needs converting."""
        try:
            session = self._idle.pop()
        except IndexError:
            session = self._new_session()
        outcome = None
        try:
            outcome = self._bridge.run(session.table, values)
            if type(outcome) is list:
                return outcome
            return None if outcome == bridge.REFUSED else self._complete(session, outcome)
        finally:
            if type(outcome) is not list:
                self._code.call[at.FINISH](session.address)
            self._idle.append(session)

    def run(self, values: list[Any]) -> list[Any]:
        timings = self.profile.timings
        plain = self.takes_plain_arrays and timings is None
        if plain and (outputs := self.try_run(values)) is not None:
            return outputs
        image = objects.Image()
        inputs = objects.pack(self._program, values, image)
        invokes = _invokes(self._program) if timings else []
        profile = np.zeros(sum(at.SIZES + len(invoke.sizes) for invoke in invokes), np.int64)
        try:
            session = self._idle.pop()
        except IndexError:
            session = self._new_session()
        try:
            self._code.call[at.FINISH](session.address)  # in case Ctrl-C cut the last one short
            session.borrowed = image, profile
            session.words[at.PROFILE] = buffers.address(profile) if timings else 0
            outputs = self._complete(session, self._code.call[at.START](session.address, inputs))
        finally:
            session.words[at.PROFILE] = 0
            self._code.call[at.FINISH](session.address)
            self._idle.append(session)
        if timings:
            _add_timings(timings, invokes, profile.tolist())
        return outputs

    def reset(self) -> None:
        self._idle = (_Kept if self._program.states else list)([self._new_session()])

    def state(self) -> list[np.ndarray]:
        session, program = self._idle[-1], self._program
        arrays = []
        for place, state in enumerate(program.states):
            initial = program.constants[state.initial]
            if tensor := objects.word_at(session.words[at.STATES], place):
                shape = [objects.word_at(tensor, at.SHAPE + axis) for axis in range(initial.ndim)]
                arrays.append(array := np.empty(shape, state.dtype))
                data = objects.word_at(tensor, at.DATA)
                ctypes.memmove(buffers.address(array), data, array.nbytes)
            else:
                arrays.append(initial.copy())
        return arrays

    def _new_session(self) -> _Session:
        return _Session(self._code, self._program if self.takes_plain_arrays else None)

    def _complete(self, session: _Session, status: int) -> list[Any]:
        while status == at.PAUSED:
            status = self._code.call[at.RESUME](session.address)
        if status:
            raise take_error(session.words)

        def export(tensor: int, spec: TensorSpec) -> np.ndarray:
            port = (ctypes.c_int64 * bridge.PORT_WORDS)(*_port_words(spec))
            array: np.ndarray = self._bridge.export(session.address, tensor, ctypes.addressof(port))
            return array

        return objects.unpack(self._program, session.words[at.RESULTS], export)


class _Kept(list["_Session"]):
    """The one session of a program with state. It is never taken out, so Ctrl-C cannot lose it."""

    def pop(self, index: SupportsIndex = -1) -> _Session:
        return self[0]

    def append(self, session: _Session) -> None:
        pass


class _Code:
    """What the sessions of one executor share, and keep alive."""

    def __init__(
        self, program: Program, host_code: Sequence[bytes], threads: int, limit: int | None
    ) -> None:
        kernels = dict.fromkeys(kernel.machine_code.code for kernel in program.kernels)
        self.library = Library([*host_code, *kernels], at.ENTRY_POINTS)
        word = ctypes.c_int64
        self.call: dict[str, Any] = {
            name: ctypes.CFUNCTYPE(word, *[word] * arity)(self.library[name])
            for name, arity in _ARITIES.items()
        }
        self._constants = program.constants
        self._table = np.array([buffers.address(array) for array in self._constants], np.int64)
        limit = at.NO_LIMIT if limit is None else min(limit, at.NO_LIMIT)
        pool = new_context(threads)[abi.PARALLEL_FOR]
        self.settings = pool, threads, buffers.address(self._table), limit

    def close(self, session: int) -> None:
        self.call[at.CLOSE](session)


class _Session:
    def __init__(self, code: _Code, plain: Program | None) -> None:
        self.address: int = code.call[at.OPEN](*code.settings)
        if not self.address:
            raise ResourceError("out of memory: cannot start a call")
        self.words = (ctypes.c_int64 * at.SESSION_WORDS).from_address(self.address)
        self.borrowed: object = None  # memory that the session's objects may refer to
        self._image = objects.Image()
        self.table = 0 if plain is None else self._describe(code, plain)
        # At exit, a daemon thread may be using the session still.
        weakref.finalize(self, code.close, self.address).atexit = False

    def _describe(self, code: _Code, program: Program) -> int:
        """The address of the bridge's table."""
        image = self._image
        ports = (*program.inputs, *program.outputs)
        specs = [port.spec for port in ports if isinstance(port.spec, TensorSpec)]
        sizes = [image.add([e if isinstance(e, int) else -1 for e in s.shape]) for s in specs]
        tensors = [image.tensor(0, [0] * len(s.shape)) for s in specs[: len(program.inputs)]]
        inputs = image.add(links=tensors)
        table = image.add([self.address], [inputs])
        entry_points = code.library[at.START], code.library[at.FINISH]
        image.add([*entry_points, len(program.inputs), len(program.outputs)])
        for spec, fixed in zip(specs, sizes, strict=True):
            image.add(_port_words(spec), [fixed])
        return image.seal(table)


def _invokes(program: Program) -> list[Invoke]:
    return [i for function in program.functions for i in function.code if isinstance(i, Invoke)]


def _add_timings(timings: list[list[Any]], invokes: Sequence[Invoke], profile: list[int]) -> None:
    end = 0
    for invoke in invokes:
        begin, end = end, end + at.SIZES + len(invoke.sizes)
        row, total = profile[begin:end], timings[invoke.kernel]
        if row[at.CALLS]:
            total[0] += row[at.CALLS]
            total[1] += row[at.NANOSECONDS] / 1e9
            total.append((tuple(row[at.SIZES :]), row[at.CALLS]))


def _port_words(spec: TensorSpec) -> list[int]:
    dtype = np.dtype(spec.dtype)  # NumPy keeps one of each for ever, so its address is stable
    return [id(dtype), dtype.itemsize, len(spec.shape)]
