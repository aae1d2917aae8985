"""`lw.compile`: from an ONNX model or a graph module to a model that runs."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from loopwright.api.model_cache import Evidence, ModelEntry, WatchedStore
from loopwright.api.model_sizes import scenarios
from loopwright.api.origin import Origin
from loopwright.api.recompiling import Recompiler
from loopwright.api.winograd_kernels import winograd_kernels
from loopwright.compute_dag import ComputeDAG
from loopwright.errors import InputError, require_flag, suggest
from loopwright.graph import ir
from loopwright.graph.estimates import Estimates, named_dims
from loopwright.graph.ir.traversal import functions_of, used_in
from loopwright.graph.pipeline import KernelUse, kernels_of, prepare
from loopwright.records import Store, open_records
from loopwright.scheduler.dispatch import ScheduleChooser, open_chooser
from loopwright.scheduler.sizes import Dims, default_size
from loopwright.system.forking import postponing_fork
from loopwright.system.memory import release_heap, release_llvm
from loopwright.target import Target, host_target, resolve_target, resolve_threads
from loopwright.target.cuda import CudaTarget
from loopwright.vm.compiler.compile_pool import build_all
from loopwright.vm.compiler.object_cache import ObjectCache
from loopwright.vm.compiler.program import compile_program
from loopwright.vm.interpreter.executor import DebugExecutor
from loopwright.vm.model import Model
from loopwright.vm.program import Program

if TYPE_CHECKING:
    from loopwright.loop_state.choice import Choice

_LARGE = 16 << 20  # bytes of weights


@dataclass(frozen=True)
class Options:
    records: Any
    targets: tuple[Target, ...]
    threads: int
    dims: Dims = None
    executor: str = "vm"
    require: str | None = None
    opt_level: int = 2
    winograd: bool = True
    memory_limit: int | None = None


@postponing_fork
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
) -> Model:
    """Compile an ONNX path, a ModelProto or a graph module, once for inputs of every size.

    Each kernel gets its best record, else a borrowed one, else the default; `require="tuned"`
    fails instead, and lists the misses. `dims` are the sizes that matter. With a list of targets
    the model holds code for each, and runs the best one that the machine can. `opt_level=0` turns
    fusion and rewrites off.
    """
    _one_of("executor", executor, ("vm", "debug"))
    _one_of("require", require, (None, "tuned"))
    require_flag("winograd", winograd)
    listed = target if isinstance(target, list | tuple) else [target]
    if not listed:
        raise InputError("target= is an empty list; leave it out to compile for this machine")
    options = Options(
        records,
        tuple(dict.fromkeys(map(resolve_target, listed))),  # type: ignore[arg-type]
        resolve_threads(threads),
        dims,
        executor,
        require,
        opt_level,
        winograd,
        memory_limit,
    )
    if isinstance(model, ir.Module):
        return compile_module(model, options)
    compiled = _through_cache(require_onnx(model), options)
    release_llvm()
    return compiled


def _for_later(options: Options) -> Options:
    """With a file of records by its absolute path: a later compile may come after a `chdir`."""
    records = options.records
    if isinstance(records, str | os.PathLike) and records and "://" not in os.fspath(records):
        return replace(options, records=Path(records).expanduser().absolute())
    return options


def _through_cache(model: Any, options: Options) -> Model:
    if (entry := ModelEntry.of(model, options)) is None:
        return _compile_onnx(model, options)
    found = entry._shelf.get(entry._key)
    again = partial(_programs_again, Path(model).absolute(), _for_later(options))
    if found and (variants := entry.get(again)):
        cached = Model(variants, options.threads, options.memory_limit)
        origin = Origin.of_file(model, entry._digest, found[0]["reads"])
        return _with_fallback(cached, origin, options)
    evidence = Evidence()
    compiled = _compile_onnx(model, options, evidence)
    if type(compiled) is Model:  # not one that is compiled when it is called
        entry.put(compiled._variants, evidence)
    return compiled


def _programs_again(path: Path, options: Options) -> list[Program]:
    return [variant.program for variant in _compile_onnx(path, options)._variants]


def _compile_onnx(model: Any, options: Options, evidence: Evidence | None = None) -> Model:
    from loopwright.api.specializing import OnnxSource, SpecializingModel
    from loopwright.frontend.onnx import NeedsValues

    source = OnnxSource(model, evidence)
    try:
        module = source.general_module()
    except NeedsValues as need:
        # Specialising fixes sizes, so the names in `dims` may be gone by then.
        source.freeze()
        later = replace(_for_later(options), dims=None)
        return SpecializingModel(source, str(need), lambda made: compile_module(made, later))
    origin = source.origin() if source.has_other_forms else None
    release = release_heap if weight_bytes(module) > _LARGE else lambda: None
    # The parsed file and each form of the graph may hold a copy of every weight.
    del source
    release()
    module = prepare(module, options.opt_level)
    release()
    programs = _programs(module, options, evidence)
    del module
    release()
    compiled = _model(programs, options)
    del programs
    release()
    return _with_fallback(compiled, origin, options) if origin else compiled


def _with_fallback(model: Model, origin: Origin, options: Options) -> Model:
    compile_other = partial(_compile_other_form, _for_later(options))
    model._fallback = Recompiler(origin, model.program, compile_other)
    return model


def _compile_other_form(options: Options, module: ir.Module) -> Model:
    """Its inputs may lack some of the dimensions that `dims` names."""
    names = named_dims(module)
    listed: Any = options.dims if isinstance(options.dims, list | tuple) else [options.dims or {}]
    kept = [{name: size for name, size in sizes.items() if name in names} for sizes in listed]
    return compile_module(module, replace(options, dims=kept if any(kept) else None))


def weight_bytes(module: ir.Module) -> int:
    used = {node for function in functions_of(module) for node in used_in(function.body)}
    return sum(node.array.nbytes for node in used if isinstance(node, ir.Constant))


def require_onnx(model: Any) -> Any:
    if isinstance(model, str | bytes | os.PathLike) or type(model).__name__ == "ModelProto":
        return model
    advice = "; use lw.build for a ComputeDAG" * isinstance(model, ComputeDAG)
    raise InputError(
        "expected the path of an ONNX file, a ModelProto, or a module made by lw.graph.trace, "
        f"not {type(model).__name__}{advice}"
    )


def compile_module(module: ir.Module, options: Options) -> Model:
    return _model(_programs(prepare(module, options.opt_level), options), options)


def _programs(
    prepared: ir.Module, options: Options, evidence: Evidence | None = None
) -> list[Program]:
    combinations = scenarios(options.dims, named_dims(prepared), prepared).combinations
    return [program_for(prepared, combinations, t, options, evidence) for t in options.targets]


def _model(programs: Sequence[Program], options: Options) -> Model:
    executor = DebugExecutor if options.executor == "debug" else None
    return Model(programs, options.threads, options.memory_limit, executor)


def program_for(
    prepared: ir.Module,
    combinations: Sequence[Mapping[str, int]],
    target: Target,
    options: Options,
    evidence: Evidence | None = None,
) -> Program:
    estimates = [Estimates(prepared, sizes, default_size) for sizes in combinations]
    uses = {use.kernel.dag.workload_key: use for use in kernels_of(prepared)}
    gpu = None
    if isinstance(target, CudaTarget):
        from loopwright.cuda.vm.compiling import GpuPlan

        gpu = GpuPlan(prepared, target, partial(_choose_for_host, options))
        uses = {key: use for key, use in uses.items() if key in gpu.keys}
    with open_records(options.records) as store:
        asked = cast(Store, WatchedStore(store, evidence)) if evidence else store
        winograd = options.winograd and winograd_kernels(prepared)
        chooser = ScheduleChooser(asked, target, options.threads, options.dims, winograd=winograd)
        chooser.prefetch(use.kernel.dag for use in uses.values())
        choices = {k: chooser(use.kernel.dag, _sizes_of(use, estimates)) for k, use in uses.items()}
    misses = [key for key, choice in choices.items() if choice.source != "tuned"]
    if options.require and misses:
        lines = [f"\n  {key}  {uses[key].kernel.name} ({choices[key].source})" for key in misses]
        raise InputError(
            f"{len(misses)} of {len(choices)} kernels have no record for {target} with "
            f"{options.threads} threads; run lw.tune with those settings first:{''.join(lines)}"
        )
    return compile_program(
        prepared,
        target,
        lambda dag: choices[dag.workload_key],
        lambda extent: max(estimate(extent) for estimate in estimates),
        options.threads,
        ObjectCache.from_environment(),
        gpu,
        build_all,
    )


def _sizes_of(use: KernelUse, estimates: Sequence[Estimates]) -> list[dict[str, int]]:
    names = [dim.name for dim in use.kernel.dag.dims]
    seen = {sizes: None for estimate in estimates for sizes in count_calls(use.calls, estimate)}
    return [dict(zip(names, sizes, strict=True)) for sizes in seen]


def _choose_for_host(options: Options, dag: ComputeDAG) -> Choice:
    host = host_target()
    with open_chooser(options.records, host, options.threads, winograd=False) as choose:
        return choose(dag, [])


def count_calls(calls: Sequence[Sequence[Any]], estimate: Estimates) -> Counter[tuple[int, ...]]:
    """How many of a kernel's call sites are expected to have each combination of sizes.

    A size that is a number is the offset of a slice. It does not change the work, so one call
    stands for all that differ only in those.
    """
    first: dict[tuple[Any, ...], Sequence[Any]] = {}
    alike = [first.setdefault(tuple(isinstance(e, int) or e for e in c), c) for c in calls]
    return Counter(tuple(map(estimate, sizes)) for sizes in alike)


def _one_of(name: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if not any(value is item or (isinstance(value, str) and value == item) for item in allowed):
        raise InputError(f"{name} cannot be {value!r}; {suggest(value, filter(None, allowed))}")
