"""The CPU backend. What only tuning or compiling needs is imported late, for a light `lw.load`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from loopwright import lowering
from loopwright.compute_dag import ComputeDAG
from loopwright.loop_state import Choice, Schedule
from loopwright.lowering import ir, native
from loopwright.lowering.llvm import codegen
from loopwright.runtime import library
from loopwright.runtime.arrays import as_array
from loopwright.runtime.kernel import Kernel
from loopwright.target import Target, host_target
from loopwright.target.backend import Backend
from loopwright.vm.executable.file import Executable
from loopwright.vm.native.executor import NativeExecutor

if TYPE_CHECKING:
    from loopwright.graph.ir import Module
    from loopwright.graph.memory.placement import Placement
    from loopwright.scheduler.measure.bench import Bench
    from loopwright.scheduler.rules.context import RuleContext
    from loopwright.vm.compiler.kernel_table import KernelTable


class CpuBackend(Backend):
    is_host = True
    stored_classes = (Target, native.NativeFunction)
    kernel_class = Kernel
    as_operand = staticmethod(as_array)

    def __init__(self, target: Target) -> None:
        self.target = target

    def sketch_rules(self) -> Sequence[Callable[[RuleContext], None]]:
        from loopwright.scheduler.rules import RULES

        return RULES

    def features(self, schedule: Schedule, sizes: Mapping[str, int], threads: int) -> np.ndarray:
        from loopwright.scheduler.cost_model import features

        return features.extract(schedule, sizes, self.target, threads)

    def bench_class(self) -> type[Bench]:
        from loopwright.scheduler.measure.bench import Bench

        return Bench

    def why_unsupported(self, dag: ComputeDAG) -> str | None:
        return None

    def lower(self, what: Schedule | Choice) -> lowering.Lowered:
        return lowering.lower(what, self.target)

    def llvm_text(self, function: ir.Function) -> str:
        return native.llvm_text(function, self.target)

    def assembly(self, function: ir.Function) -> str:
        return codegen.assembly(self.llvm_text(function), self.target)

    def compile(self, function: ir.Function) -> native.NativeFunction:
        return native.compile_function(function, self.target)

    def place(self, module: Module) -> Placement:
        from loopwright.graph.memory.placement import place

        return place(module)

    def kernel_table_class(self) -> type[KernelTable]:
        from loopwright.vm.compiler.kernel_table import KernelTable

        return KernelTable

    def why_unrunnable(self) -> str | None:
        return library.why_unrunnable(self.target)

    def why_untimeable(self) -> str | None:
        return self.why_unrunnable()

    def rank(self) -> tuple[int, ...]:
        """Below every GPU; then this very CPU, the widest vectors, and the most features."""
        target = self.target
        return 0, target.cpu == host_target().cpu, target.vector_bytes, len(target.features)

    def executor(self, code: Executable, threads: int, memory_limit: int | None) -> NativeExecutor:
        return NativeExecutor(code.program, code.host_code, threads, memory_limit)
