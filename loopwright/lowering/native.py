"""A loop IR function as machine code."""

from __future__ import annotations

from dataclasses import dataclass

from loopwright.compute_dag import Dim, Extent
from loopwright.lowering.code_size import CodeTooLargeError, rolled
from loopwright.lowering.ir import Function
from loopwright.lowering.llvm import codegen
from loopwright.lowering.llvm.functions import emit_function
from loopwright.lowering.llvm.text import ModuleText
from loopwright.lowering.passes import finish
from loopwright.system import dump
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
    return _emit(function, target, symbol)[1]


def compile_function(function: Function, target: Target, symbol: str = "kernel") -> NativeFunction:
    done, text = _emit(function, target, symbol)
    dump.write("llvm", symbol, lambda: text)
    code = codegen.object_code(text, target)
    return NativeFunction(symbol, code, done.dims, done.shared_workspace, done.thread_workspace)


def _emit(function: Function, target: Target, symbol: str) -> tuple[Function, str]:
    """The function after its passes, and its LLVM IR."""
    while True:
        done, module = finish(function, target), ModuleText(target)
        try:
            emit_function(module, done, symbol)
        except CodeTooLargeError as error:
            function = rolled(function, error.buffer)
        else:
            return done, module.render()
