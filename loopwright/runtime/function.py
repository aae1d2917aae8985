"""Calling one compiled function on arrays. Nothing here checks shapes: callers do."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from loopwright.compute_dag.evaluate import size_of
from loopwright.errors import InternalError
from loopwright.lowering.llvm import codegen
from loopwright.lowering.llvm.text import ModuleText
from loopwright.lowering.native import NativeFunction
from loopwright.runtime import buffers
from loopwright.runtime.context import new_context, take_error
from loopwright.runtime.ir_builder import IRBuilder, as_int
from loopwright.runtime.library import Library
from loopwright.target import host_target

Arrays: TypeAlias = Sequence[np.ndarray | None]  # C-contiguous; None for a buffer that is unused

_Entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)
_KEPT_SIZES = 256


class LoadedFunction:
    """Several threads may call it at once. Its code unloads when it is collected."""

    def __init__(self, native: NativeFunction, threads: int, library: Library | None = None):
        self.native, self.threads = native, threads
        self.library = library or Library([native.code], [native.symbol])
        self._entry = _Entry(self.library[native.symbol])
        self._workspace_bytes: dict[tuple[int, ...], int] = {}
        self._idle: list[_Scratch] = []

    def __call__(self, arrays: Arrays, sizes: Sequence[int] = ()) -> None:
        """Run once; `sizes` follows the function's dims."""
        try:
            scratch = self._idle.pop()
        except IndexError:
            scratch = _Scratch(self.threads)
        slots = _arguments(arrays, sizes, scratch.reserve(self.workspace_bytes(sizes)))
        if self._entry((ctypes.c_int64 * len(slots))(*slots), scratch.context):
            raise take_error(scratch.context)
        self._idle.append(scratch)

    def bind(self, arrays: Arrays, sizes: Sequence[int] = (), guarded: bool = False) -> BoundCall:
        return BoundCall(self, arrays, sizes, guarded)

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        key = tuple(sizes)
        if (known := self._workspace_bytes.get(key)) is None:
            native = self.native
            named = {dim.name: int(size) for dim, size in zip(native.dims, key, strict=True)}
            known = size_of(native.shared_workspace, named)
            known += self.threads * size_of(native.thread_workspace, named)
            if len(self._workspace_bytes) >= _KEPT_SIZES:
                self._workspace_bytes.clear()
            self._workspace_bytes[key] = known
        return known


def load_functions(natives: Sequence[NativeFunction], threads: int) -> list[LoadedFunction]:
    """As one library, which links sooner than several; their symbols must differ."""
    if not natives:
        return []
    library = Library([n.code for n in natives], [n.symbol for n in natives])
    return [LoadedFunction(native, threads, library) for native in natives]


class _Scratch:
    """What one call needs to itself."""

    def __init__(self, threads: int) -> None:
        self.context = new_context(threads)
        self._workspace = buffers.empty((0,), np.uint8)

    def reserve(self, nbytes: int) -> np.ndarray:
        if nbytes > self._workspace.size:
            self._workspace = buffers.empty((nbytes,), np.uint8)
        return self._workspace


def _arguments(arrays: Arrays, sizes: Sequence[int], workspace: np.ndarray) -> list[int]:
    slots = []
    for array in arrays:
        if array is not None and not array.flags.c_contiguous:
            raise InternalError("generated code is given an array that is not contiguous")
        slots.append(0 if array is None else buffers.address(array))
    return [*slots, *sizes, buffers.address(workspace)]


class BoundCall:
    """A function with its arguments in place, for timing. One thread uses it at a time."""

    def __init__(
        self, function: LoadedFunction, arrays: Arrays, sizes: Sequence[int], guarded: bool
    ) -> None:
        shape = (function.workspace_bytes(sizes),)
        self._guard = buffers.Guarded(shape, np.uint8) if guarded else None
        workspace = self._guard.array if self._guard else buffers.empty(shape, np.uint8)
        if guarded:
            workspace.fill(0xFF)  # so that reading a float before writing it gives NaN
        self._table = np.array([_arguments(arrays, sizes, workspace)], np.int64)
        self._kept = function, workspace, list(arrays)  # the table holds only their addresses
        self._entry, self._repeat = function.library[function.native.symbol], _repeater()
        self._context = new_context(function.threads)

    def rotate(self, places: Sequence[int], shifts: np.ndarray) -> None:
        """At turn `t`, these arrays lie `shifts[t]` bytes further on, in memory that is theirs."""
        self._table = np.repeat(self._table[:1], len(shifts), axis=0)
        self._table[:, places] += shifts[:, None]

    def __call__(self) -> None:
        self.time(1)

    def time(self, number: int, turn: int = 0) -> float:
        """The seconds that `number` runs take in all, with no Python between them."""
        table = (buffers.address(self._table), *self._table.shape)
        arguments = (self._entry, ctypes.addressof(self._context), *table, turn, turn + number)
        start = time.perf_counter()
        failed = self._repeat(*arguments)
        seconds = time.perf_counter() - start
        if failed:
            raise take_error(self._context)
        return seconds

    def workspace_intact(self) -> bool:
        if self._guard is None:
            raise InternalError("the call was not bound with guarded=True")
        return self._guard.intact()


@cache
def _repeater() -> Any:
    module = ModuleText(host_target())
    code = IRBuilder(module, "lw_repeat", 7)
    entry, context, table, rows, columns, begin, end = code.parameters
    with code.each(begin, end) as turn:
        code.return_if(as_int(code.call(entry, table.at(turn % rows * columns), context)), 1)
    code.ret()
    library = Library([codegen.object_code(module.render(), module.target)], ["lw_repeat"])
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 7)
    return signature(library.keep_forever()["lw_repeat"])
