"""From LLVM IR text to object code or assembly."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from loopwright.errors import InternalError
from loopwright.system import forking
from loopwright.target import Target

_lock = forking.Lock()  # a target machine compiles one module at a time

# llvmlite holds this lock during every call into LLVM, and has no public name for it.
forking.wait_for(llvm.ffi.lib._lock._lock)


def object_code(text: str, target: Target, optimize: bool = True) -> bytes:
    """Without `optimize`, code is generated several times sooner: right for straight-line glue."""
    machine = _machine(target, optimize)
    with parsed(text, machine, optimize) as module:
        return bytes(machine.emit_object(module))


def assembly(text: str, target: Target) -> str:
    machine = _machine(target, optimize=True)
    with parsed(text, machine) as module:
        return str(machine.emit_assembly(module))


@cache
def initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


@cache
def _machine(target: Target, optimize: bool) -> Any:
    initialize()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu="x86-64" if target.architecture == "x86_64" else "generic",
        features=",".join(f"+{feature}" for feature in target.features),
        opt=2 if optimize else 0,
        reloc="pic",
        codemodel="small",
    )


@contextmanager
def parsed(text: str, machine: Any, optimize: bool = True) -> Iterator[Any]:
    # A context of its own frees the module's types and constants; the module must close first.
    with _lock, llvm.create_context() as context:
        try:
            module = llvm.parse_assembly(
                f'target datalayout = "{machine.target_data}"\n{text}', context
            )
            module.verify()
        except RuntimeError as error:
            raise InternalError(f"generated LLVM IR is malformed: {error}") from None
        with module:
            if optimize:
                simplify(module, machine)
            yield module


def simplify(module: Any, machine: Any) -> None:
    """The emitter vectorises, unrolls and hoists by itself, so these three passes are enough."""
    with (
        llvm.create_pipeline_tuning_options(speed_level=2) as options,
        llvm.create_pass_builder(machine, options) as builder,
    ):
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)
        # ModulePassManager.close() finds an empty _dispose first, and so leaks the manager.
        llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)
        passes.detach()
