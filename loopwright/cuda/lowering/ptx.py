"""A GPU function's launches as LLVM IR, and through LLVM's NVPTX back end as PTX."""

from __future__ import annotations

from functools import cache
from typing import Any

import llvmlite.binding as llvm

from loopwright.compute_dag import Axis
from loopwright.cuda.lowering import abi
from loopwright.cuda.lowering.expressions import GLOBAL, SHARED, ThreadExpressions
from loopwright.cuda.lowering.program import Entry, Launches, static
from loopwright.errors import InternalError
from loopwright.loop_state.loops import LoopKind
from loopwright.lowering import ir
from loopwright.lowering.llvm import codegen
from loopwright.lowering.llvm.functions import StatementEmitter, written_in
from loopwright.lowering.llvm.scopes import ScopedText
from loopwright.lowering.llvm.text import ModuleText, Value, i32
from loopwright.lowering.storage import flatten_buffers
from loopwright.system import dump
from loopwright.target import Target, cuda


def compile_gpu(function: ir.Function, target: Target, symbol: str = "kernel") -> abi.GpuFunction:
    """`function` is the `main` that `lower` made for a CUDA target."""
    program = Launches(function, target, symbol)
    text = _emit(program, target)
    dump.write("llvm", symbol, lambda: text)
    return program.compiled(_assemble(text, target))


def gpu_llvm_text(function: ir.Function, target: Target, symbol: str = "kernel") -> str:
    return _emit(Launches(function, target, symbol), target)


def _emit(program: Launches, target: Target) -> str:
    module = _Module(target)
    for entry in program.entries:
        _Kernel(module, program, entry).emit()
    return module.render()


class _Module(ModuleText):
    def _attributes(self) -> str:
        return "nounwind"


class _KernelText(ScopedText):
    def __init__(self, module: ModuleText, entry: Entry, parameters: list[str]) -> None:
        launch = entry.launch
        super().__init__(module, launch.entry, parameters, "")
        types = [GLOBAL if parameter.startswith(GLOBAL) else parameter for parameter in parameters]
        self.parameters = [Value(type_, f"%p{i}") for i, type_ in enumerate(types)]
        listed = ", ".join(f"{parameter} %p{i}" for i, parameter in enumerate(parameters))
        # Told a block's size, ptxas spills a little to fit more blocks. It needs telling only
        # where all the registers that a thread can have would be too many for those wanted.
        wanted = launch.threads * entry.resident
        crowded = wanted * cuda.MAX_THREAD_REGISTERS > cuda.PROCESSOR_REGISTERS
        bounds = f'"nvvm.maxntid"="{launch.threads}" "nvvm.minctasm"="{entry.resident}"' * crowded
        self._header = f"define ptx_kernel void @{launch.entry}({listed}) #0 {bounds} {{\nentry:"


def _parameters(program: Launches, entry: Entry) -> list[str]:
    """What a launch only reads is marked so, and then comes through the read-only cache."""
    written = written_in(entry.body)

    def pointer(*buffers: ir.Buffer) -> str:
        return f"{GLOBAL} noalias{' readonly' * written.isdisjoint(buffers)}"

    sizes = ["i64"] * len(program.dims)
    return [*map(pointer, program.buffers), *sizes, pointer(*entry.workspace), GLOBAL]


class _Kernel(StatementEmitter):
    exprs: ThreadExpressions

    def __init__(self, module: ModuleText, program: Launches, entry: Entry) -> None:
        self.program, self.entry = program, entry
        text = _KernelText(module, entry, _parameters(program, entry))
        super().__init__(text, ThreadExpressions(text, text.parameters[-1]))

    def emit(self) -> None:
        text, exprs, program, entry = self.text, self.exprs, self.program, self.entry
        exprs.pointers.update(zip(program.buffers, text.parameters, strict=False))
        sizes = text.parameters[len(program.buffers) : -2]
        exprs.variables.update(zip(program.dims, sizes, strict=True))
        for buffer, offset in entry.workspace.items():
            moved = f"getelementptr i8, {text.parameters[-2]}, {exprs.value(offset)}"
            exprs.pointers[buffer] = text.pure(GLOBAL, moved)
        for var, register in ((entry.block, "ctaid"), (entry.thread, "tid")):
            number = text.call("i32", f"llvm.nvvm.read.ptx.sreg.{register}.x")
            exprs.variables[var] = text.convert("zext", number, "i64")
        function = ir.Function(entry.launch.entry, program.buffers, program.dims, entry.body)
        self.block(flatten_buffers(function, text.module.target).body)
        text.ret()

    def statement(self, stmt: ir.Stmt) -> None:
        match stmt:
            case ir.Store(buffer, (offset,), value):
                self.exprs.write(buffer, offset, self.exprs.value(value))
            case ir.For(Axis() as lane, _, (ir.Store() as store,), LoopKind.VECTOR) if (
                lane in store.indices[0].vars
            ):
                self.vector(lane, store)
            case ir.For(var, extent, body, kind) if kind is not LoopKind.SERIAL:
                for position in range(int(extent.hi)):
                    self.with_variable(var, position, body)
            case ir.Allocate():
                self.allocate(stmt)
            case ir.Barrier():
                self.text.call("void", "llvm.nvvm.barrier.cta.sync.aligned.all", i32(0))
            case _:
                super().statement(stmt)

    def vector(self, lane: Axis, store: ir.Store) -> None:
        """All the loads come before all the stores, so that LLVM is free to join each kind."""
        exprs, values, count = self.exprs, [], int(lane.extent.hi)
        for exprs.variables[lane] in range(count):
            values.append(exprs.value(store.value))
        for exprs.variables[lane], value in enumerate(values):
            exprs.write(store.buffer, store.indices[0], value)
        exprs.variables.pop(lane, None)

    def allocate(self, stmt: ir.Allocate) -> None:
        text, type_ = self.text, f"[{max(static(stmt.buffer.nbytes), abi.ALIGNMENT)} x i8]"
        if stmt.shared:
            declared = text.module.globals
            pointer = Value(SHARED, f"@{text.name}_shared{len(declared)}")
            declared.append(
                f"{pointer.ref} = internal addrspace(3) global {type_} undef, align {abi.ALIGNMENT}"
            )
        else:
            pointer = text.alloca(type_, abi.ALIGNMENT)
        self.exprs.pointers[stmt.buffer] = pointer
        text.wrote(stmt.buffer)
        self.block(stmt.body)


@cache
def _machine(target: Target) -> Any:
    codegen.initialize()
    features = ",".join(f"+{feature}" for feature in target.features)
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=features, opt=3, codemodel="default"
    )


def _assemble(text: str, target: Target) -> str:
    machine = _machine(target)
    with codegen.parsed(text, machine) as module:
        ptx = str(machine.emit_assembly(module))
    if ".extern .func" in ptx:
        raise InternalError("the PTX calls a function that it does not define")
    return ptx
