"""A program's machine code and constants. Equal kernels compile once, and come from the cache."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright import lowering
from loopwright.compute_dag import Dim, index
from loopwright.compute_dag.rewrite import substitute_extent
from loopwright.compute_dag.serialize import decode_expr, encode_expr
from loopwright.graph import ir
from loopwright.loop_state.choice import Choice, Chooser
from loopwright.lowering import ir as loop_ir
from loopwright.lowering.native import NativeFunction, compile_function, llvm_text
from loopwright.runtime import buffers
from loopwright.runtime.function import LoadedFunction
from loopwright.target import Target, host_target
from loopwright.vm.bytecode import Constant
from loopwright.vm.object_cache import ObjectCache
from loopwright.vm.program import KernelEntry


@dataclass(frozen=True, eq=False)
class Compiled:
    """A kernel in the table, with what its callers must know."""

    place: int
    unused: frozenset[int] = frozenset()  # inputs that it reads only in their prepared form
    prepared: Sequence[tuple[str, Sequence[int]]] = ()
    prepare: NativeFunction | None = None


class KernelTable:
    def __init__(self, target: Target, threads: int, choose: Chooser, cache: ObjectCache) -> None:
        self.target, self.threads, self.choose, self.cache = target, threads, choose, cache
        self.entries: list[KernelEntry] = []
        self.constants: list[np.ndarray] = []
        self._compiled: dict[Any, Compiled] = {}
        self._constants: dict[Any, list[Constant]] = {}
        self._preparers: dict[Compiled, LoadedFunction] = {}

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
        if (
            key := (kernel.prepare.code, json.dumps(kernel.prepared), *sources)
        ) not in self._constants:
            if kernel not in self._preparers:
                self._preparers[kernel] = LoadedFunction(kernel.prepare, self.threads)
            made = [buffers.empty(shape, dtype) for dtype, shape in kernel.prepared]
            for array in made:
                array.fill(0)  # so that padding does not make saved files differ
            self._preparers[kernel](
                [np.require(c.array, requirements=["C", "A"]) for c in sources] + made
            )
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

    def _add_kernel(self, kernel: ir.Kernel, device: int) -> Compiled:
        dag, choice = kernel.dag, self.choose(kernel.dag)
        variants = [(v.schedule.to_json(), encode_expr(v.when)) for v in choice.variants]
        notes = {"dag": dag.to_json(), "variants": json.dumps(variants)}
        # The DAG's names are part of the key, since the code's error messages show them.
        key = self._key(device, notes)
        symbol = f"lw_{key}"
        facts, codes = self._cached(key, lambda: _build(choice, self.target, symbol))
        entry = KernelEntry(
            kernel.name,
            _native(symbol, codes[0], dag.dims, facts["workspaces"][0]),
            dag.workload_key,
            choice.source,
            device,
            notes,
            _llvm_of(choice, self.target, symbol),
        )
        prepare = _native("prepare", codes[1], (), facts["workspaces"][1]) if codes[1:] else None
        return Compiled(self._add(entry), frozenset(facts["unused"]), facts["prepared"], prepare)

    def routine(self, routine: loop_ir.Function, device: int) -> Compiled:
        target = self.target
        local = [s.buffer for s in loop_ir.walk(routine.body) if isinstance(s, loop_ir.Allocate)]
        places = _places(routine.dims)
        workspace = [encode_expr(substitute_extent(buffer.nbytes, places)) for buffer in local]
        key = self._key(device, llvm_text(routine, target), len(places), workspace)
        if key not in self._compiled:
            symbol = f"lw_{key}"

            def build() -> tuple[Any, list[bytes]]:
                made = compile_function(routine, target, symbol)
                return _workspaces(made), [made.code]

            workspaces, (code,) = self._cached(key, build)
            entry = KernelEntry(
                routine.name,
                _native(symbol, code, routine.dims, workspaces),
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

    def _cached(self, key: str, build: Callable[[], tuple[Any, list[bytes]]]) -> Any:
        if (found := self.cache.get(key)) is None:
            found = build()
            self.cache.put(key, *found)
        return found


def _build(choice: Choice, target: Target, symbol: str) -> tuple[Any, list[bytes]]:
    lowered = lowering.lower(choice, target)
    natives = [compile_function(lowered.main, target, symbol)]
    if lowered.prepare is not None:
        natives.append(compile_function(lowered.prepare, host_target(), "prepare"))
    facts = {
        "unused": sorted(lowered.unused),
        "prepared": [(b.dtype, [index.as_extent(e) for e in b.shape]) for b in lowered.prepared],
        "workspaces": [_workspaces(native) for native in natives],
    }
    return facts, [native.code for native in natives]


def _llvm_of(choice: Choice, target: Target, symbol: str) -> Callable[[], str]:
    return lambda: llvm_text(lowering.lower(choice, target).main, target, symbol)


def _places(dims: tuple[Dim, ...]) -> dict[Dim, Dim]:
    return {dim: Dim(str(place)) for place, dim in enumerate(dims)}


def _workspaces(native: NativeFunction) -> list[Any]:
    """Its two workspace sizes, with each dimension named by its place."""
    places = _places(native.dims)
    sizes = native.shared_workspace, native.thread_workspace
    return [encode_expr(substitute_extent(size, places)) for size in sizes]


def _native(symbol: str, code: bytes, dims: tuple[Dim, ...], workspaces: Any) -> NativeFunction:
    named = {place: dim for dim, place in _places(dims).items()}
    shared, each = (substitute_extent(decode_expr(size), named) for size in workspaces)
    return NativeFunction(symbol, code, dims, shared, each)
