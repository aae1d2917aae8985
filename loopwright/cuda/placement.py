"""Placement for a GPU target, which needs no marks: a tensor lives where it is read.

Kernels run on the GPU. Routines, kernels that have no GPU code, and the small integer arithmetic
that decides a size or a branch run on the host. Whatever an operator needs from the other side,
or must leave there, is copied for it.
"""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from typing import Any

from loopwright.compute_dag.expr.dtypes import FLOATS
from loopwright.cuda.lowering.math import why_not_on_gpu
from loopwright.errors import UnsupportedError
from loopwright.graph import ir
from loopwright.graph.ir import Node
from loopwright.graph.ir.pytree import leaves, pytree_of
from loopwright.graph.ir.traversal import functions_of
from loopwright.graph.memory.placement import HOST_NAME, Analysis, Domain, Placement
from loopwright.target import Target

log = logging.getLogger("loopwright")

GPU_NAME = "cuda"

_SMALL = 16  # elements: a counter, a condition, or a shape


def place_on_gpu(module: ir.Module, target: Target) -> Placement:
    """Logs a warning for each call that is left on the host for lack of GPU code."""
    analysis = _GpuAnalysis(module)
    placement = analysis.solve(Placement([HOST_NAME, GPU_NAME]))
    placement.calls = {call: int(call not in analysis.on_host) for call in analysis.calls}
    for name, why in dict.fromkeys((_name(c), why) for c, why in analysis.on_host.items() if why):
        log.warning("%s runs on the host, not on %s: %s", name, target, why)
    return placement


class _GpuAnalysis(Analysis):
    def __init__(self, module: ir.Module) -> None:
        super().__init__(module, functions_of(module))
        self.calls: list[Node] = []
        self.reads: list[Node] = []
        self.on_host: dict[Node, str] = {}  # with the reason, unless that is where it belongs

    def visit(self, node: Node) -> None:
        if isinstance(node, ir.KernelCall | ir.RoutineCall):
            self.calls.append(node)
            return
        if isinstance(node, ir.Read) and _is_small(node.args[0]):
            self.reads.append(node)
        super().visit(node)

    def device_named(self, device: str) -> str:
        if device not in (HOST_NAME, f"{HOST_NAME}:0", GPU_NAME, f"{GPU_NAME}:0"):
            raise UnsupportedError(f"there is no device {device!r}; a CUDA target has cpu and cuda")
        return device.removesuffix(":0")

    def settle(self) -> None:
        for call in self.calls:
            if isinstance(call, ir.RoutineCall):
                sizes = self.only_gives_sizes(call)
                self.on_host[call] = "" if sizes else "it is a routine, which has no GPU schedule"
            elif all(domain.device == HOST_NAME for domain in self.written(call)):
                self.on_host[call] = ""
            elif isinstance(call, ir.KernelCall) and (why := why_not_on_gpu(call.kernel.dag)):
                self.on_host[call] = why
        control = self.keep_control_on_host()
        on_gpu = [call for call in self.calls if call not in self.on_host]
        gpu_reads = {domain for call in on_gpu for domain in self.read(call)}
        gpu_writes = {domain for call in on_gpu for domain in self.written(call)}
        host_reads = {domain for call in self.on_host for domain in self.read(call)}
        for domain in (gpu_reads - (control - gpu_writes)) | (gpu_writes - host_reads):
            domain.device = domain.device or GPU_NAME

    def keep_control_on_host(self) -> set[Domain]:
        """Moves to the host what decides a size or a branch, so loops never wait for the GPU."""
        writers: defaultdict[Domain, list[Node]] = defaultdict(list)
        for call in self.calls:
            if all(map(_is_small, (call, *call.args))):
                for domain in self.written(call):
                    writers[domain].append(call)
        shape_functions = [call for call, why in self.on_host.items() if not why]
        pending = [domain for node in self.reads + shape_functions for domain in self.read(node)]
        control: set[Domain] = set()
        while pending:
            if (domain := pending.pop()) not in control and domain.device != GPU_NAME:
                control.add(domain)
                for call in writers[domain]:
                    self.on_host[call] = ""
                    pending += self.read(call)
        return control

    def read(self, node: Node) -> list[Domain]:
        return _roots(tuple(self.domain(a) for a in node.args if not isinstance(a, ir.Constant)))

    def written(self, node: Node) -> list[Domain]:
        return _roots(self.domain(node))


def _name(call: Node) -> str:
    assert isinstance(call, ir.KernelCall | ir.RoutineCall)
    return call.kernel.name if isinstance(call, ir.KernelCall) else call.routine.name


def _roots(tree: Any) -> list[Domain]:
    return [domain.root() for domain in leaves(tree)]


def _is_small(node: Node) -> bool:
    return all(
        tensor.dtype not in FLOATS
        and all(isinstance(extent, int) for extent in tensor.shape)
        and math.prod(tensor.shape) <= _SMALL
        for tensor in leaves(pytree_of(node.type, lambda leaf: leaf))
    )
