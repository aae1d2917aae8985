"""`lw.compile`, which imports the compiler only if the cache of executables misses."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from loopwright.api.model_cache import Dependencies, ModelEntry
from loopwright.api.origin import Origin
from loopwright.api.recompiling import RecompilingModel
from loopwright.api.request import Request
from loopwright.errors import InputError
from loopwright.options import Options
from loopwright.scheduler.sizes import Dims
from loopwright.system.forking import postponing_fork
from loopwright.system.memory import collecting_seldom, release_llvm
from loopwright.target import Target, resolve_target, resolve_threads
from loopwright.vm.executable.file import Executable
from loopwright.vm.interpreter.executor import DebugExecutor
from loopwright.vm.model import Model
from loopwright.vm.program import Program

if TYPE_CHECKING:
    from loopwright.graph import ir


@postponing_fork
def compile(
    model: Any,
    *,
    records: Any = None,
    target: str | Target | Sequence[str | Target] | None = None,
    threads: int | None = None,
    dims: Dims = None,
    executor: Literal["vm", "debug"] = "vm",
    require: Literal["tuned"] | None = None,
    opt_level: int = 2,
    winograd: bool = True,
    memory_limit: int | None = None,
    tolerance: float | None = None,
    carry: bool | Mapping[str, str] | None = False,
) -> Model:
    """Compile an ONNX path, ModelProto, ExportedProgram or graph module, once for every size.

    Each kernel gets its best record, else a borrowed one, else the default; `require="tuned"`
    fails instead, and lists the misses. `dims` are the sizes that matter. With a list of targets
    the model holds code for each, and runs the best one that the machine can. `opt_level=0` turns
    fusion and rewrites off. `carry` names the outputs that `model.stream()` feeds back to inputs.
    With a `tolerance`, the model follows the fastest stored plan whose tolerance is no larger.
    """
    options = Options(
        winograd, opt_level, executor, require, memory_limit, tolerance=tolerance, carry=carry
    )
    listed = target if isinstance(target, list | tuple) else [target]
    if not listed:
        raise InputError("target= is an empty list; leave it out to compile for this machine")
    targets = tuple(dict.fromkeys(map(resolve_target, listed)))  # type: ignore[arg-type]
    request = Request(records, targets, resolve_threads(threads), dims, options)
    if isinstance(model, str | bytes | os.PathLike):
        return open_onnx(model, request)
    from loopwright.api.compiling import compile_object

    return compile_object(model, request)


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
