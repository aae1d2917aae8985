"""A program's machine code and constants. Equal kernels compile once, and come from the cache."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright.compute_dag import ComputeDAG
from loopwright.compute_dag.expr.rewrite import substitute_extent
from loopwright.compute_dag.serialize import encode_expr
from loopwright.graph import ir
from loopwright.loop_state.choice import Choice
from loopwright.lowering import ir as loop_ir
from loopwright.lowering.native import NativeFunction, compile_function, llvm_text
from loopwright.runtime.function import LoadedFunction
from loopwright.runtime.kernel import run_preparation
from loopwright.target import Target, host_target
from loopwright.vm.bytecode import Constant
from loopwright.vm.compiler.kernel_code import (
    Built,
    Job,
    by_place,
    native_of,
    notes_of,
    workspaces_of,
)
from loopwright.vm.compiler.object_cache import ObjectCache
from loopwright.vm.program import KernelEntry

#: The schedules of each kernel, by its workload key and the target that it runs on.
Choices = Mapping[tuple[str, Target], Choice]


@dataclass(frozen=True, eq=False)
class Compiled:
    """A kernel in the table, with what its callers must know."""

    place: int
    unused: frozenset[int] = frozenset()  # inputs that it reads only in their prepared form
    prepared: Sequence[tuple[str, Sequence[int]]] = ()
    prepare: NativeFunction | None = None


class KernelTable:
    """Collects the kernels and constants that a program's bytecode calls for."""

    def __init__(self, target: Target, threads: int, choices: Choices, cache: ObjectCache) -> None:
        """`threads` is for packing constants now; the code runs on any number."""
        self.target, self.threads, self.choices, self.cache = target, threads, choices, cache
        self.entries: list[KernelEntry] = []
        self.constants: list[np.ndarray] = []
        self._compiled: dict[Any, Compiled] = {}
        self._constants: dict[Any, list[Constant]] = {}
        self._preparers: dict[Compiled, LoadedFunction] = {}
        self._jobs: dict[tuple[str, int], Job] = {}
        self._built: dict[str, Built] = {}

    def uncached_jobs(self, calls: Iterable[tuple[ir.Kernel, int]]) -> list[Job]:
        """The builds that these kernels, each with its device, need and the cache lacks."""
        missing = []
        for job in dict.fromkeys(self._job(kernel.dag, device) for kernel, device in calls):
            if found := self.cache.get(job.key):
                self._built[job.key] = found
            else:
                missing.append(job)
        return missing

    def add_built(self, jobs: Sequence[Job], results: Sequence[Built]) -> None:
        for job, built in zip(jobs, results, strict=True):
            self._built[job.key] = built
            self.cache.put(job.key, *built)

    def constant(self, node: ir.Constant | ir.State) -> Constant:
        """Only what the bytecode refers to is stored, so a weight that was packed is left out."""
        if node not in self._constants:
            array = node.array if isinstance(node, ir.Constant) else node.initial
            self._constants[node] = self._keep([np.require(array, requirements=["C", "A"])])
        return self._constants[node][0]

    def prepared(self, kernel: Compiled, sources: Sequence[ir.Constant]) -> list[Constant]:
        """The packed or transformed forms of a kernel's constant inputs."""
        if kernel.prepare is None:
            return []
        key = (kernel.prepare.code, json.dumps(kernel.prepared), *sources)
        if key not in self._constants:
            if kernel not in self._preparers:
                self._preparers[kernel] = LoadedFunction(kernel.prepare, self.threads)
            arrays = [source.array for source in sources]
            made = run_preparation(self._preparers[kernel], arrays, kernel.prepared)
            self._constants[key] = self._keep(made)
        return self._constants[key]

    def _keep(self, arrays: list[np.ndarray]) -> list[Constant]:
        first = len(self.constants)
        self.constants += arrays
        return [Constant(place) for place in range(first, len(self.constants))]

    def kernel(self, kernel: ir.Kernel, device: int) -> Compiled:
        if (identity := (kernel.dag.workload_key, device)) not in self._compiled:
            self._compiled[identity] = self._add_kernel(kernel, device)
        return self._compiled[identity]

    def _job(self, dag: ComputeDAG, device: int) -> Job:
        if (identity := (dag.workload_key, device)) not in self._jobs:
            choice = self.choices[dag.workload_key, self.target]
            notes = notes_of(dag, choice)
            # The workload key fixes the order of the size arguments; error messages show the names.
            key = self._key(device, dag.workload_key, notes)
            self._jobs[identity] = Job(key, choice, notes, self.target)
        return self._jobs[identity]

    def _add_kernel(self, kernel: ir.Kernel, device: int) -> Compiled:
        job = self._job(kernel.dag, device)
        description, codes = self._cached(job.key, job.build)
        entry = KernelEntry(
            kernel.name,
            native_of(job.symbol, codes[0], kernel.dag.dims, description["workspaces"][0]),
            kernel.dag.workload_key,
            job.choice.source,
            device,
            job.notes,
            job.llvm,
        )
        prepare = (
            native_of("prepare", codes[1], (), description["workspaces"][1]) if codes[1:] else None
        )
        return Compiled(
            self._add(entry), frozenset(description["unused"]), description["prepared"], prepare
        )

    def routine(self, routine: loop_ir.Function, device: int) -> Compiled:
        """The layers of a model share their routines, and a large one is slow to write out."""
        if (identity := (routine, device)) not in self._compiled:
            self._compiled[identity] = self._add_routine(routine, device)
        return self._compiled[identity]

    def _add_routine(self, routine: loop_ir.Function, device: int) -> Compiled:
        target = self.target
        local = [s.buffer for s in loop_ir.walk(routine.body) if isinstance(s, loop_ir.Allocate)]
        places = by_place(routine.dims)
        workspace = [encode_expr(substitute_extent(buffer.nbytes, places)) for buffer in local]
        key = self._key(device, llvm_text(routine, target), len(places), workspace)
        if key not in self._compiled:
            symbol = f"lw_{key}"

            def build() -> Built:
                made = compile_function(routine, target, symbol)
                return workspaces_of(made), [made.code]

            workspaces, (code,) = self._cached(key, build)
            entry = KernelEntry(
                routine.name,
                native_of(symbol, code, routine.dims, workspaces),
                device=device,
                llvm=lambda: llvm_text(routine, target, symbol),
            )
            self._compiled[key] = Compiled(self._add(entry))
        return self._compiled[key]

    def _add(self, entry: KernelEntry) -> int:
        self.entries.append(entry)
        return len(self.entries) - 1

    def _key(self, *parts: Any) -> str:
        return self.cache.key(repr(self.target), repr(host_target()), *parts)

    def _cached(self, key: str, build: Callable[[], Built]) -> Built:
        if (found := self._built.get(key) or self.cache.get(key)) is None:
            found = build()
            self.cache.put(key, *found)
        return found
