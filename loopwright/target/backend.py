"""The interface to all that differs between kinds of device, and the registry of backends.

Backends are registered by name, so any process finds one from a target alone, and a process that
never sees a GPU target never imports GPU code.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol

from loopwright.system.forking import postponing_fork

if TYPE_CHECKING:
    import numpy as np

    from loopwright.compute_dag import ComputeDAG, Dim
    from loopwright.graph.ir import Module
    from loopwright.graph.memory.placement import Placement
    from loopwright.loop_state import Choice, Schedule
    from loopwright.lowering import Lowered
    from loopwright.lowering.ir import Function
    from loopwright.runtime.kernel import Kernel
    from loopwright.scheduler.measure.bench import Bench
    from loopwright.scheduler.rules.context import RuleContext
    from loopwright.target.description import Target
    from loopwright.vm.compiler.kernel_table import KernelTable
    from loopwright.vm.executable.file import Executable
    from loopwright.vm.model import Executor

#: By the part of a target's name before the colon.
BACKENDS = {"cpu": "loopwright.cpu:CpuBackend", "cuda": "loopwright.cuda.backend:CudaBackend"}


class CompiledFunction(Protocol):
    """One loop IR function as code for some target."""

    @property
    def symbol(self) -> str: ...
    @property
    def dims(self) -> tuple[Dim, ...]: ...
    @property
    def code(self) -> bytes: ...


class Backend(Protocol):
    """How kernels for one target are searched for, compiled and run."""

    #: Whether its kernels run on the CPU, in the memory of the calling process.
    is_host: bool
    #: The dataclasses of its targets and compiled functions, which executables store by name.
    stored_classes: tuple[type, ...]
    #: What `lw.build` returns.
    kernel_class: type[Kernel]

    def sketch_rules(self) -> Sequence[Callable[[RuleContext], None]]: ...
    def features(self, schedule: Schedule, sizes: Mapping[str, int], threads: int) -> np.ndarray:
        """The cost model's input for one schedule."""

    def bench_class(self) -> type[Bench]:
        """What checks and times its binaries in a worker process."""

    def why_unsupported(self, dag: ComputeDAG) -> str | None:
        """Why the DAG has no code for this target, or None. A model runs it on the host."""

    def lower(self, what: Schedule | Choice) -> Lowered: ...
    def llvm_text(self, function: Function) -> str: ...
    def assembly(self, function: Function) -> str: ...
    def compile(self, function: Function) -> CompiledFunction: ...
    def place(self, module: Module) -> Placement:
        """Assigns each value and call of a model to a device."""

    def kernel_table_class(self) -> type[KernelTable]: ...
    def why_unrunnable(self) -> str | None:
        """Why this machine cannot run the target's code, or None if it can."""

    def why_untimeable(self) -> str | None:
        """The same for a worker process. Asking does not claim a device that admits one process."""

    def rank(self) -> tuple[int, ...]:
        """Of a model's runnable targets, the one that ranks highest runs."""

    def executor(self, code: Executable, threads: int, memory_limit: int | None) -> Executor: ...
    def as_operand(self, value: Any, dtype: str, what: str) -> Any:
        """A user's array, checked and in a form that the executor takes."""


def backend_of(target: Target) -> Backend:
    backend: Backend = backend_class(target.name.partition(":")[0])(target)
    return backend


@cache
@postponing_fork  # a child that is forked during the import would wait for it for ever
def backend_class(name: str) -> Any:
    return pkgutil.resolve_name(BACKENDS[name])
