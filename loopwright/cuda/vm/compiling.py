"""The kernel table of a program for a GPU, which holds PTX beside the host's machine code."""

from __future__ import annotations

from collections.abc import Iterable

from loopwright import lowering
from loopwright.compute_dag.evaluate import size_of
from loopwright.cuda.lowering import ptx
from loopwright.cuda.lowering.stages import GpuNestBuilder
from loopwright.graph import ir
from loopwright.lowering.native import compile_function
from loopwright.target import Target, host_target
from loopwright.vm.bytecode import HOST
from loopwright.vm.compiler.kernel_code import Job, notes_of
from loopwright.vm.compiler.kernel_table import Choices, Compiled, KernelTable
from loopwright.vm.compiler.object_cache import ObjectCache
from loopwright.vm.program import KernelEntry


class GpuKernelTable(KernelTable):
    """The base class builds the host's kernels. PTX is made when it is called for, uncached."""

    def __init__(self, target: Target, threads: int, choices: Choices, cache: ObjectCache) -> None:
        super().__init__(host_target(), threads, choices, cache)
        self._gpu = target

    def uncached_jobs(self, calls: Iterable[tuple[ir.Kernel, int]]) -> list[Job]:
        return super().uncached_jobs(call for call in calls if call[1] == HOST)

    def _add_kernel(self, kernel: ir.Kernel, device: int) -> Compiled:
        if device == HOST:
            return super()._add_kernel(kernel, device)
        dag, choice = kernel.dag, self.choices[kernel.dag.workload_key, self._gpu]
        notes = notes_of(dag, choice)
        lowered = lowering.lower(choice, self._gpu, GpuNestBuilder)
        code = ptx.compile_gpu(lowered.main, self._gpu, f"lw_{len(self.entries)}")
        entry = KernelEntry(kernel.name, code, dag.workload_key, choice.source, device, notes)
        prepared = [(b.dtype, [size_of(e, {}) for e in b.shape]) for b in lowered.prepared]
        early = lowered.prepare
        prepare = None if early is None else compile_function(early, self.target, "prepare")
        return Compiled(self._add(entry), lowered.unused, prepared, prepare)
