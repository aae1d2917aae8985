"""What `lw.compile` and `lw.load` return."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from loopwright.compute_dag.serialize import distinct
from loopwright.errors import InputError, InternalError, ResourceError, UnsupportedError
from loopwright.plan import Plan
from loopwright.runtime import buffers
from loopwright.system.files import replacing, write_for_mapping
from loopwright.system.forking import Lock
from loopwright.target import Target, host_target, resolve_threads
from loopwright.target.backend import backend_of
from loopwright.vm.boundary import checked_inputs, checked_ports, encoded, output_places
from loopwright.vm.carry import Carry
from loopwright.vm.executable import file as executable
from loopwright.vm.executable.file import Executable
from loopwright.vm.interface import Interface
from loopwright.vm.native.executor import NativeExecutor
from loopwright.vm.profile import Profile
from loopwright.vm.program import KernelEntry, Program
from loopwright.vm.stream import Stream, first_arguments

log = logging.getLogger(__name__)


class Executor(Protocol):
    profile: Profile

    def run(self, values: list[Any]) -> list[Any]: ...
    def reset(self) -> None: ...
    def state(self) -> list[np.ndarray]: ...


class KernelTiming(NamedTuple):
    """A kernel's share of one run."""

    kernel: KernelEntry
    calls: int
    seconds: float
    #: The sizes of its dims, in order, with how many of the calls had them. In a loop whose sizes
    #: change, those of the last step stand for all.
    sizes: Mapping[tuple[int, ...], int]


class Model:
    """A compiled model, for one target or several. Any number of threads may call it at once;
    calls of a model that has state take turns."""

    _carry: Carry | None = None

    def __init__(
        self,
        programs: Sequence[Program | Executable],
        threads: int | None = None,
        memory_limit: int | None = None,
        executor: Callable[[Program, int, int | None], Executor] | None = None,
    ) -> None:
        self.threads, self.memory_limit = resolve_threads(threads), _as_limit(memory_limit)
        self.variants = [
            item if isinstance(item, Executable) else Executable(_with_own_constants(item))
            for item in programs
        ]
        runnable = [v for v in self.variants if not _obstacle(v.program)]
        self._executor: Executor | None = None
        chosen = self.variants[0]
        if runnable:
            chosen, self._executor = self._start_best(runnable, executor)
        self.program = program = chosen.program
        self._carry, self._interface = Carry.of(program), Interface.of(program)
        ports = self._carry or self._interface or program
        self.inputs, self.outputs = list(ports.inputs), list(ports.outputs)
        #: The `metadata_props` of an ONNX model.
        self.metadata: dict[str, str] = dict(program.attributes.get("metadata", {}))
        #: The kernels that have a workload key. `program.kernels` also has the routines.
        self.kernels = [kernel for kernel in program.kernels if kernel.workload_key]
        self._names = [port.name for port in program.inputs]
        self._name_set = frozenset(self._names)
        self._lock = Lock()
        self._turn: AbstractContextManager[Any] = self._lock if program.states else nullcontext()
        self._try_run: Callable[[list[Any]], list[Any] | None] | None = None
        native = self._executor
        if isinstance(native, NativeExecutor) and native.takes_plain_arrays and not program.states:
            self._try_run = native.try_run

    def _start_best(
        self,
        runnable: Sequence[Executable],
        executor: Callable[[Program, int, int | None], Executor] | None,
    ) -> tuple[Executable, Executor]:
        """A device's driver may refuse code when it is loaded. The next best target then runs."""
        best, *others = sorted(runnable, key=_rank, reverse=True)
        program, settings = best.program, (self.threads, self.memory_limit)
        backend = backend_of(program.target)
        if executor and backend.is_host:
            return best, executor(program, *settings)
        try:
            return best, backend.executor(best, *settings)
        except (UnsupportedError, ResourceError, InternalError) as error:
            if backend.is_host or not others:
                raise
            log.warning("%s code does not load, so another target runs: %s", program.target, error)
        return self._start_best(others, executor)

    @property
    def target(self) -> Target:
        """The one whose code runs here."""
        return self.program.target

    @property
    def plan(self) -> Plan | None:
        """Each site's form, and the error and speed-up that were measured; None if there was no
        tolerance."""
        return self.program.plan

    @property
    def targets(self) -> list[Target]:
        return [variant.program.target for variant in self.variants]

    def run(
        self, feeds: Mapping[str, Any] | Sequence[Any] = (), outputs: Sequence[str] | None = None
    ) -> list[Any]:
        """The outputs as new arrays, from the inputs by name (or as a list in order).

        It gives those that `outputs` names, in that order, or else all. A model that carries
        state starts each such call afresh; a `stream` goes on from call to call.
        """
        if self._carry:
            return self.stream().run(feeds, outputs)
        if self._interface:
            return self._run_through(self._interface, feeds, outputs)
        if outputs is not None:
            places = output_places(self.outputs, outputs)
            results = Model.run(self, feeds)
            return [results[place] for place in places]
        if self._try_run and type(feeds) is dict and len(feeds) == len(self._names):
            # A missing name gives None, which the fast path refuses and the checks below explain.
            made = self._try_run(list(map(feeds.get, self._names)))
            if made is not None:
                return made
        executor, values = self.require_runnable(), checked_inputs(self.program, feeds)
        with self._turn:
            return executor.run(values)

    def stream(self, initial: Mapping[str, Any] | None = None) -> Stream:
        """A new conversation with a model that was compiled with `carry=`.

        The carried inputs start as `initial` has them, or else empty or as zeros.
        """
        if self._carry is None:
            raise InputError(
                "the model carries no state, so it has no streams; compile with carry="
            )
        return Stream(self.program, self._carry, self._execute, self.memory_limit, initial)

    def _execute(self, values: list[Any]) -> list[Any]:
        if self._try_run and (made := self._try_run(values)) is not None:
            return made
        executor = self.require_runnable()
        values = checked_ports(self.program, self.program.inputs, values)
        with self._turn:
            return executor.run(values)

    def _run_through(self, interface: Interface, feeds: Any, outputs: Any) -> list[Any]:
        unseen: dict[str, int] = {}
        places = (
            range(len(self.outputs)) if outputs is None else output_places(self.outputs, outputs)
        )
        if type(feeds) is dict and feeds.keys() == self._name_set:
            values = interface.encode([feeds[name] for name in self._names], unseen)
        else:
            values = list(encoded(self.program, interface, feeds, unseen))
        results = self._execute(values)
        return [interface.decode(place, results[place], unseen) for place in places]

    def profile(
        self, feeds: Mapping[str, Any] | Sequence[Any], repeat: int = 10
    ) -> list[KernelTiming]:
        """Run `repeat` times; the mean calls and seconds of each kernel in `program.kernels`."""
        if not isinstance(repeat, int | np.integer) or repeat < 1:
            raise InputError(f"repeat must be a whole number, 1 or more, not {repeat!r}")
        executor, values = self.require_runnable(), first_arguments(self.program, feeds)
        with self._lock:
            executor.profile.timings = timings = [[0, 0.0] for _ in self.program.kernels]
            try:
                for _ in range(repeat):
                    executor.run(values)
            finally:
                executor.profile.timings = None
        pairs = zip(self.program.kernels, timings, strict=True)
        return [_mean_timing(kernel, totals, repeat) for kernel, totals in pairs]

    @property
    def state(self) -> dict[str, np.ndarray]:
        """A copy of each state variable. A name that has come before gets a number."""
        if not self.program.states:
            return {}
        with self._turn:
            arrays = self.require_runnable().state()
        names = distinct(state.name for state in self.program.states)
        return dict(zip(names, arrays, strict=True))

    def reset(self) -> None:
        """Give state its initial values again, and free the memory that is kept between calls."""
        with self._turn:
            self.require_runnable().reset()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every target's code and weights, with state at its initial values."""
        chunks = executable.encode(self.variants)
        with replacing(path) as file:
            write_for_mapping(file, chunks)

    def to_bytes(self) -> bytes:
        """What `save` writes."""
        return b"".join(executable.encode(self.variants))

    def require_runnable(self) -> Executor:
        if self._executor is None:
            reasons = "; ".join(str(_obstacle(variant.program)) for variant in self.variants)
            advice = f"Compile it with target={host_target().full_name!r}, or add that to the list."
            raise UnsupportedError(f"the model cannot run here: {reasons}. {advice}")
        return self._executor

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_bytes, (self.to_bytes(), self.threads, self.memory_limit)

    def __str__(self) -> str:
        return str(self.program)

    def __repr__(self) -> str:
        targets = ", ".join(map(str, self.targets))
        return f"<Model {self.inputs} -> {self.outputs}: {len(self.kernels)} kernels for {targets}>"


def _mean_timing(kernel: KernelEntry, totals: list[Any], repeat: int) -> KernelTiming:
    calls, seconds, *seen = totals
    counts: Counter[tuple[int, ...]] = Counter()
    for sizes, count in seen:
        counts[sizes] += count
    by_sizes = {sizes: round(count / repeat) for sizes, count in counts.items()}
    return KernelTiming(kernel, round(calls / repeat), seconds / repeat, by_sizes)


def _from_bytes(data: bytes, threads: int, memory_limit: int | None) -> Model:
    return Model(executable.decode(data), threads, memory_limit)


def _obstacle(program: Program) -> str | None:
    targets = map(program.needs, filter(None, (program.target, program.host)))
    return next(filter(None, (backend_of(target).why_unrunnable() for target in targets)), None)


def _rank(variant: Executable) -> tuple[int, ...]:
    return backend_of(variant.program.target).rank()


def _with_own_constants(program: Program) -> Program:
    return replace(program, constants=buffers.gathered(program.constants))


def _as_limit(limit: int | None) -> int | None:
    if limit is None:
        return None
    is_number = isinstance(limit, int | float | np.integer) and not isinstance(limit, bool)
    if not is_number or not 1 <= limit < float("inf"):
        raise InputError(f"memory_limit must be a number of bytes, 1 or more, not {limit!r}")
    return int(limit)
