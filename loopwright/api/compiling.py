"""From an ONNX model or a graph module to a model that runs, when the cache has none."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from loopwright.api.exported import import_if_exported
from loopwright.api.model_cache import Dependencies, WatchedStore
from loopwright.api.opening import model_of, open_onnx
from loopwright.api.plans import module_key, plan_pass, stored_choices, with_stored_plan
from loopwright.api.request import Request
from loopwright.compute_dag import ComputeDAG
from loopwright.errors import InputError, UnsupportedError
from loopwright.graph import ir
from loopwright.graph.carry import carry_state
from loopwright.graph.estimates import Estimates, named_dims
from loopwright.graph.ir.traversal import functions_of, used_in
from loopwright.graph.pipeline import KernelUse, kernels_of, prepare
from loopwright.records import Store, open_records
from loopwright.scheduler.dispatch import Dispatcher
from loopwright.scheduler.model_sizes import scenarios
from loopwright.scheduler.sizes import default_size
from loopwright.scheduler.winograd_kernels import winograd_kernels
from loopwright.system.memory import release_heap
from loopwright.target import Target, host_target
from loopwright.target.backend import backend_of
from loopwright.vm.bytecode import HOST
from loopwright.vm.compiler.compile_pool import build_all
from loopwright.vm.compiler.kernel_table import Choices
from loopwright.vm.compiler.object_cache import ObjectCache
from loopwright.vm.compiler.program import compile_program, kernel_calls
from loopwright.vm.model import Model
from loopwright.vm.program import Program

_LARGE = 16 << 20  # bytes of weights


def compile_object(model: Any, request: Request) -> Model:
    """For whatever is neither a path nor bytes."""
    model = import_if_exported(model)
    if isinstance(model, ir.Module):
        return compile_module(model, with_stored_plan(request, partial(module_key, model)))
    return open_onnx(require_onnx(model), request)


def compile_onnx(model: Any, request: Request, dependencies: Dependencies | None = None) -> Model:
    from loopwright.api.specializing import OnnxSource, SpecializingModel
    from loopwright.frontend.onnx import NeedsValues

    source = OnnxSource(model, dependencies)
    request = with_stored_plan(request, source.fingerprint, dependencies)
    try:
        module = source.general_module()
    except NeedsValues as need:
        if request.options.carry:
            raise UnsupportedError(f"{need}, so the model cannot carry state") from None
        # Specialising fixes sizes, so the names in `dims` may be gone by then.
        source.freeze()
        later = replace(request.for_later(), dims=None)
        return SpecializingModel(source, str(need), lambda made: compile_module(made, later))
    origin = source.origin() if source.has_other_forms and not request.options.carry else None
    release = release_heap if weight_bytes(module) > _LARGE else lambda: None
    # The parsed file and each form of the graph may hold a copy of every weight.
    del source
    release()
    module = _carrying(module, request)
    module = _prepared(module, request, dependencies)
    release()
    programs = _programs(module, request, dependencies)
    del module
    release()
    compiled = model_of(programs, request, origin)
    del programs
    release()
    return compiled


def compile_other_form(request: Request, module: ir.Module) -> Model:
    """Its inputs may lack some of the dimensions that `dims` names."""
    names = named_dims(module)
    listed: Any = request.dims if isinstance(request.dims, list | tuple) else [request.dims or {}]
    kept = [{name: size for name, size in sizes.items() if name in names} for sizes in listed]
    return compile_module(module, replace(request, dims=kept if any(kept) else None))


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


def _carrying(module: ir.Module, request: Request) -> ir.Module:
    """Streams own memory on the host, so a GPU's caches are fed back like any other state."""
    on_host = all(backend_of(target).is_host for target in request.targets)
    return carry_state(module, request.options.carry, in_place=on_host)


def compile_module(module: ir.Module, request: Request) -> Model:
    module = _carrying(module, request)
    return model_of(_programs(_prepared(module, request), request), request)


def _prepared(
    module: ir.Module, request: Request, dependencies: Dependencies | None = None
) -> ir.Module:
    options, choices = request.options, stored_choices(module, request, dependencies)
    last = plan_pass(request.plan)
    return prepare(module, options.opt_level, exact=options.exact, last=last, choices=choices)


def _programs(
    prepared: ir.Module, request: Request, dependencies: Dependencies | None = None
) -> list[Program]:
    combinations = scenarios(request.dims, named_dims(prepared), prepared).combinations
    return [program_for(prepared, combinations, t, request, dependencies) for t in request.targets]


def program_for(
    prepared: ir.Module,
    combinations: Sequence[Mapping[str, int]],
    target: Target,
    request: Request,
    dependencies: Dependencies | None = None,
) -> Program:
    """Places the kernels, chooses their schedules, builds them, and then writes the bytecode."""
    estimates = [Estimates(prepared, sizes, default_size) for sizes in combinations]
    backend = backend_of(target)
    where = backend.place(prepared)
    calls = list(kernel_calls(prepared, where))
    # A model for a GPU runs on the host the kernels that have no GPU code.
    left = {kernel.dag for kernel, device in calls if device == HOST and not backend.is_host}
    keys = {k.dag.workload_key for k, device in calls if device != HOST or backend.is_host}
    uses = {
        key: use for use in kernels_of(prepared) if (key := use.kernel.dag.workload_key) in keys
    }
    options, choices = request.options, {}
    safe = winograd_kernels(prepared) if options.winograd else set()
    with open_records(request.records) as store:
        asked = cast(Store, WatchedStore(store, dependencies)) if dependencies else store
        dispatcher = Dispatcher(asked, target, request.threads, request.dims)
        dispatcher.prefetch(use.kernel.dag for use in uses.values())
        for key, use in uses.items():
            own = options.for_kernel(winograd_safe=key in safe)
            choices[key, target] = dispatcher.choose(use.kernel.dag, _sizes_of(use, estimates), own)
        if options.require:
            _require_tuned(choices, uses, target, request.threads)
        dispatcher = Dispatcher(asked, host_target(), request.threads)
        own = options.for_kernel(winograd_safe=False)
        for dag in left:
            choices[dag.workload_key, host_target()] = dispatcher.choose(dag, [], own)
    cache = ObjectCache.from_environment()
    table = backend.kernel_table_class()(target, request.threads, choices, cache)
    jobs = table.uncached_jobs(calls)
    table.add_built(jobs, build_all(jobs))
    return compile_program(prepared, target, where, table, estimates)


def _require_tuned(
    choices: Choices, uses: Mapping[str, KernelUse], target: Target, threads: int
) -> None:
    misses = [
        f"\n  {key}  {uses[key].kernel.name} ({choice.source})"
        for (key, _), choice in choices.items()
        if choice.source != "tuned"
    ]
    if misses:
        raise InputError(
            f"{len(misses)} of {len(choices)} kernels have no record for {target} with "
            f"{threads} threads; run lw.tune with those settings first:{''.join(misses)}"
        )


def _sizes_of(use: KernelUse, estimates: Sequence[Estimates]) -> list[dict[str, int]]:
    names = [dim.name for dim in use.kernel.dag.dims]
    seen = {sizes: None for estimate in estimates for sizes in count_calls(use.calls, estimate)}
    return [dict(zip(names, sizes, strict=True)) for sizes in seen]


def count_calls(calls: Sequence[Sequence[Any]], estimate: Estimates) -> Counter[tuple[int, ...]]:
    """How many of a kernel's call sites are expected to have each combination of sizes.

    A size that is a number is the offset of a slice. It does not change the work, so one call
    stands for all that differ only in those.
    """
    first: dict[tuple[Any, ...], Sequence[Any]] = {}
    alike = [first.setdefault(tuple(isinstance(e, int) or e for e in c), c) for c in calls]
    return Counter(tuple(map(estimate, sizes)) for sizes in alike)
