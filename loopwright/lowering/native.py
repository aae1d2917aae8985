"""A loop IR function as machine code."""

from __future__ import annotations

from dataclasses import dataclass

from loopwright.compute_dag import Dim, Extent
from loopwright.lowering.ir import Function
from loopwright.lowering.llvm import backend
from loopwright.lowering.llvm.functions import emit_function
from loopwright.lowering.llvm.text import ModuleText
from loopwright.lowering.passes import finish
from loopwright.target import Target


@dataclass(frozen=True, slots=True)
class NativeFunction:
    """Object code that exports `symbol`, called as `abi` says. It needs only libc and libm."""

    symbol: str
    code: bytes
    dims: tuple[Dim, ...]
    shared_workspace: Extent  # in bytes, in terms of dims
    thread_workspace: Extent


def llvm_text(function: Function, target: Target, symbol: str = "kernel") -> str:
    return _emit(finish(function, target), target, symbol)


def compile_function(function: Function, target: Target, symbol: str = "kernel") -> NativeFunction:
    done = finish(function, target)
    code = backend.object_code(_emit(done, target, symbol), target)
    return NativeFunction(symbol, code, done.dims, done.shared_workspace, done.thread_workspace)


def _emit(function: Function, target: Target, symbol: str) -> str:
    module = ModuleText(target)
    emit_function(module, function, symbol)
    return module.render()
