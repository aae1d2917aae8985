"""The CUDA backend: the only way into this folder from the rest of the package.

What only tuning or compiling needs is imported late, to keep `lw.load` light.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from loopwright import lowering
from loopwright.cuda.lowering import abi, math, ptx
from loopwright.cuda.runtime import arrays, device
from loopwright.cuda.runtime.kernel import GpuKernel
from loopwright.cuda.vm.executor import GpuExecutor
from loopwright.loop_state import Choice, Schedule
from loopwright.lowering import ir
from loopwright.target.backend import Backend
from loopwright.target.cuda import CudaTarget
from loopwright.vm.executable.file import Executable

if TYPE_CHECKING:
    from loopwright.graph.ir import Module
    from loopwright.graph.memory.placement import Placement
    from loopwright.scheduler.measure.bench import Bench
    from loopwright.scheduler.rules.context import RuleContext
    from loopwright.vm.compiler.kernel_table import KernelTable


class CudaBackend(Backend):
    is_host = False
    stored_classes = (CudaTarget, abi.GpuFunction, abi.Launch)
    kernel_class = GpuKernel
    why_unsupported = staticmethod(math.why_not_on_gpu)
    as_operand = staticmethod(arrays.as_operand)

    def __init__(self, target: CudaTarget) -> None:
        self.target = target

    def sketch_rules(self) -> Sequence[Callable[[RuleContext], None]]:
        from loopwright.cuda.rules import GPU_RULES

        return GPU_RULES

    def features(self, schedule: Schedule, sizes: Mapping[str, int], threads: int) -> np.ndarray:
        from loopwright.cuda.features import describe
        from loopwright.scheduler.cost_model.features import as_row

        return as_row(describe(schedule, sizes, self.target))

    def bench_class(self) -> type[Bench]:
        from loopwright.cuda.timing import GpuBench

        return GpuBench

    def lower(self, what: Schedule | Choice) -> lowering.Lowered:
        from loopwright.cuda.lowering.stages import GpuNestBuilder

        return lowering.lower(what, self.target, GpuNestBuilder)

    def llvm_text(self, function: ir.Function) -> str:
        return ptx.gpu_llvm_text(function, self.target)

    def assembly(self, function: ir.Function) -> str:
        return self.compile(function).ptx

    def compile(self, function: ir.Function) -> abi.GpuFunction:
        return ptx.compile_gpu(function, self.target)

    def place(self, module: Module) -> Placement:
        from loopwright.cuda.placement import place_on_gpu

        return place_on_gpu(module, self.target)

    def kernel_table_class(self) -> type[KernelTable]:
        from loopwright.cuda.vm.compiling import GpuKernelTable

        return GpuKernelTable

    def why_unrunnable(self) -> str | None:
        return device.why_unrunnable(self.target)

    def why_untimeable(self) -> str | None:
        return device.why_unfit(self.target)

    def rank(self) -> tuple[int, ...]:
        return (self.target.capability,)

    def executor(self, code: Executable, threads: int, memory_limit: int | None) -> GpuExecutor:
        return GpuExecutor(code.program, threads, memory_limit)
