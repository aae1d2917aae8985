"""An ONNX model from the cache of executables. The compiler is imported only on a miss."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from loopwright.api.model_cache import Dependencies, ModelEntry
from loopwright.api.origin import Origin
from loopwright.api.recompiling import RecompilingModel
from loopwright.api.request import Request
from loopwright.system.forking import postponing_fork
from loopwright.system.memory import collecting_seldom, release_llvm
from loopwright.vm.executable.file import Executable
from loopwright.vm.interpreter.executor import DebugExecutor
from loopwright.vm.model import Model
from loopwright.vm.program import Program

if TYPE_CHECKING:
    from loopwright.graph import ir


@postponing_fork
@collecting_seldom()
def open_onnx(model: Any, request: Request, digest: str | None = None) -> Model:
    """`digest` is that of the model's bytes, if the caller has just taken it."""
    entry = ModelEntry.of(model, request, digest)
    if entry and (found := entry.get(partial(_programs_again, request.for_later()))):
        request = request.following(found.variants[0].program.plan)  # for later compiles
        opened = model_of(found.variants, request, found.origin)
    else:
        from loopwright.api.compiling import compile_onnx

        dependencies = Dependencies()
        opened = compile_onnx(model, request, dependencies if entry else None)
        # A model that is compiled when it is called has no executable.
        if entry and type(opened) in (Model, RecompilingModel):
            entry.put(opened.variants, dependencies, isinstance(opened, RecompilingModel))
    release_llvm()
    return opened


def model_of(
    programs: Sequence[Program | Executable], request: Request, origin: Origin | None = None
) -> Model:
    """With an `origin`, the model compiles that file again for calls that its code cannot take."""
    executor = DebugExecutor if request.options.executor == "debug" else None
    arguments = programs, request.threads, request.options.memory_limit, executor
    if origin is None:
        return Model(*arguments)
    return RecompilingModel(origin, partial(_other_form, request.for_later()), *arguments)


def _other_form(request: Request, module: ir.Module) -> Model:
    from loopwright.api.compiling import compile_other_form

    return compile_other_form(request, module)


def _programs_again(request: Request, origin: Origin) -> list[Program]:
    from loopwright.api.compiling import compile_onnx

    return [variant.program for variant in compile_onnx(origin.model, request).variants]
