"""What compiling for a GPU adds: its placement, and a table that holds both kinds of kernel."""

from __future__ import annotations

import logging

from loopwright import lowering
from loopwright.compute_dag.evaluate import size_of
from loopwright.cuda.lowering import ptx
from loopwright.cuda.lowering.math import why_not_on_gpu
from loopwright.cuda.placement import place_on_gpu
from loopwright.graph import ir
from loopwright.loop_state.choice import Chooser
from loopwright.lowering.native import compile_function
from loopwright.target import host_target
from loopwright.target.cuda import CudaTarget
from loopwright.vm.bytecode import HOST
from loopwright.vm.compiler.kernel_code import notes_of
from loopwright.vm.compiler.kernel_table import Compiled, KernelTable
from loopwright.vm.compiler.object_cache import ObjectCache
from loopwright.vm.program import KernelEntry

log = logging.getLogger("loopwright")


class GpuPlan:
    """Where each part of a prepared module runs. Making it reports what is left on the host."""

    def __init__(self, module: ir.Module, target: CudaTarget, choose_for_host: Chooser) -> None:
        self.target, self.choose_for_host = target, choose_for_host
        self.where = place_on_gpu(module, why_not_on_gpu)
        #: The workload keys of the kernels on the GPU.
        self.keys = {
            call.kernel.dag.workload_key
            for call, device in self.where.calls.items()
            if isinstance(call, ir.KernelCall) and device != HOST
        }
        for name, why in dict.fromkeys((_name(c), why) for c, why in self.where.fallbacks.items()):
            log.warning("%s runs on the host, not on %s: %s", name, target, why)

    def table(self, choose: Chooser, threads: int, cache: ObjectCache) -> KernelTable:
        return _GpuTable(self, choose, threads, cache)


class _GpuTable(KernelTable):
    def __init__(self, plan: GpuPlan, choose: Chooser, threads: int, cache: ObjectCache) -> None:
        super().__init__(host_target(), threads, plan.choose_for_host, cache)
        self._gpu, self._choose_for_gpu = plan.target, choose

    def _add_kernel(self, kernel: ir.Kernel, device: int) -> Compiled:
        if device == HOST:
            return super()._add_kernel(kernel, device)
        dag, choice = kernel.dag, self._choose_for_gpu(kernel.dag)
        notes = notes_of(dag, choice)
        lowered = lowering.lower(choice, self._gpu)
        code = ptx.compile_gpu(lowered.main, self._gpu, f"lw_{len(self.entries)}")
        entry = KernelEntry(kernel.name, code, dag.workload_key, choice.source, device, notes)
        prepared = [(b.dtype, [size_of(e, {}) for e in b.shape]) for b in lowered.prepared]
        early = lowered.prepare
        prepare = None if early is None else compile_function(early, self.target, "prepare")
        return Compiled(self._add(entry), lowered.unused, prepared, prepare)


def _name(call: ir.Node) -> str:
    assert isinstance(call, ir.KernelCall | ir.RoutineCall)
    return call.kernel.name if isinstance(call, ir.KernelCall) else call.routine.name
