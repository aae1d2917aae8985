"""What every call of generated code needs: the process's pool, a context, and errors from it."""

from __future__ import annotations

import ctypes
import os
from typing import TypeAlias

from loopwright.errors import InternalError, ResourceError, ShapeError
from loopwright.lowering import abi
from loopwright.lowering.llvm.text import ModuleText
from loopwright.runtime import pool
from loopwright.runtime.library import Library
from loopwright.system import forking
from loopwright.target import host_target

Context: TypeAlias = "ctypes.Array[ctypes.c_int64]"

_pool: Library | None = None
_pool_lock = forking.Lock()  # two pools would fight over the cores


def new_context(threads: int, slots: int = abi.CONTEXT_SLOTS) -> Context:
    context = (ctypes.c_int64 * slots)()
    context[abi.PARALLEL_FOR], context[abi.THREADS] = _parallel_for(), threads
    return context


def take_error(context: Context) -> Exception:
    """The failure that the context holds, which is then ready for another call."""
    status, context[abi.STATUS] = context[abi.STATUS], 0
    if status not in (abi.Status.SHAPE, abi.Status.MEMORY):
        return InternalError(f"generated code ended with status {status}")
    values = context[abi.VALUES : abi.VALUES + abi.MAX_VALUES]
    template = ctypes.string_at(context[abi.MESSAGE]).decode(errors="replace")
    first, *rest = template.split("{}", abi.MAX_VALUES)
    message = first + "".join(f"{value}{text}" for value, text in zip(values, rest, strict=False))
    return ShapeError(message) if status == abi.Status.SHAPE else ResourceError(message)


def _parallel_for() -> int:
    global _pool
    if _pool is None:
        with _pool_lock:
            _pool = _pool or _load_pool()
    return _pool[pool.PARALLEL_FOR]


def _load_pool() -> Library:
    module = ModuleText(host_target())
    pool.emit_pool(module)
    # Its time goes to atomics, which optimising cannot hasten, and every process compiles it.
    library = Library.of_glue(module, [pool.PARALLEL_FOR, pool.RESET])
    os.register_at_fork(after_in_child=ctypes.PYFUNCTYPE(None)(library[pool.RESET]))
    return library
